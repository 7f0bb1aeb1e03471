# kubectl apply -k packaging/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nestedsgx
resources:
  - namespace.yaml
  - devices.yaml
  - agent.yaml
images:
  - name: intel/intel-sgx-plugin
    newTag: 0.36.0
  - name: intel/intel-sgx-initcontainer
    newTag: 0.36.0
  - name: debian
    newTag: 12-slim
