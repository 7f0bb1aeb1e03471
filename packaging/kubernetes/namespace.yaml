# Whoever may create or exec into a pod here is root on the nodes.
apiVersion: v1
kind: Namespace
metadata:
  name: nestedsgx
  labels:
    pod-security.kubernetes.io/enforce: privileged
