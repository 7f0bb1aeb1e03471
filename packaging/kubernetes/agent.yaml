# Runs the node's own `nestedsgx agent`, from the package nestedsgx-guest, with the certificates in
# the node's /etc/nestedsgx. The image gives only nsenter.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nestedsgx-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nestedsgx-agent}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7448"
    spec:
      nodeSelector: {nestedsgx: "true"}
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      hostNetwork: true
      hostPID: true
      containers:
        - name: agent
          image: debian
          # Programs that arrive need the node's files, and stay in the agent's cgroup. The scope
          # takes that out of this pod, so that they outlive it.
          command: [nsenter, --target=1, --mount, --uts, --ipc, --cgroup, --,
                    systemd-run, --scope, --collect, --property=TasksMax=infinity, --,
                    nestedsgx, agent]
          args: ["--listen=$(NODE_IP):7447", "--metrics=$(NODE_IP):7448"]
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: migration, containerPort: 7447}
            - {name: metrics, containerPort: 7448}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          securityContext:
            privileged: true
