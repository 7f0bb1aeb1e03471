# Intel's SGX device plugin, unchanged, on the nodes with the label nestedsgx=true.
# It gives sgx.intel.com/enclave, sgx.intel.com/provision and sgx.intel.com/epc.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devices
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nestedsgx-epc
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nestedsgx-epc
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nestedsgx-epc}
subjects:
  - {kind: ServiceAccount, name: devices, namespace: nestedsgx}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: devices
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nestedsgx-devices}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nestedsgx-devices}
    spec:
      nodeSelector: {nestedsgx: "true"}
      priorityClassName: system-node-critical
      serviceAccountName: devices
      initContainers:
        # Reads the EPC's size from CPUID, and makes it the node's capacity.
        - name: epc
          image: intel/intel-sgx-initcontainer
          command: [/usr/local/bin/sgx-sw/intel-sgx-epchook, -register, -affirm]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
      containers:
        - name: plugin
          image: intel/intel-sgx-plugin
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: /var/lib/kubelet/device-plugins}
            - {name: enclave, mountPath: /dev/sgx_enclave, readOnly: true}
            - {name: provision, mountPath: /dev/sgx_provision, readOnly: true}
      volumes:
        - {name: kubelet, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: enclave, hostPath: {path: /dev/sgx_enclave, type: CharDevice}}
        - {name: provision, hostPath: {path: /dev/sgx_provision, type: CharDevice}}
