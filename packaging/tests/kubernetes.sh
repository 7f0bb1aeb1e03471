#!/bin/bash
# Applies the manifests to a real control plane on loopback. Its nodes have no kubelet, so no
# container runs. KUBERNETES_BIN names a folder with etcd, kubectl and the kube-* servers.
set -euo pipefail
[[ -n ${KUBERNETES_BIN-} ]] || { echo "SKIP: KUBERNETES_BIN is not set" && exit; }
PATH=$KUBERNETES_BIN:$PATH
work=$(mktemp -d) servers=()
export KUBECONFIG=$work/config KUBECACHEDIR=$work/cache
trap 'kill -KILL "${servers[@]}"; wait 2>/dev/null; rm -rf "$work"' EXIT
trap 'echo "line $LINENO failed" >&2; tail -n 5 "$work"/*.log >&2' ERR

free_port() {
    perl -MIO::Socket::INET -e 'print IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 1)->sockport'
}

serve() {
    "$@" >"$work/$1.log" 2>&1 &
    servers+=($!)
}

eventually() {
    local deadline=$((SECONDS + 240))
    until "$@" &>"$work/last.log"; do
        ((SECONDS < deadline)) || return
        sleep 2
    done
}

# shows TEXT TEMPLATE ARGUMENT...: `kubectl get` gives exactly that.
shows() {
    [[ $(kubectl get "${@:3}" -o jsonpath="$2") == "$1" ]]
}

store=http://127.0.0.1:$(free_port) port=$(free_port) token=$(openssl rand -hex 16)
openssl genrsa -out "$work/accounts.key" 2048
echo "$token,admin,admin,system:masters" >"$work/tokens"
serve etcd --data-dir "$work/etcd" --listen-client-urls "$store" --advertise-client-urls "$store" \
    --listen-peer-urls "http://127.0.0.1:$(free_port)"
serve kube-apiserver --etcd-servers "$store" --bind-address 127.0.0.1 --secure-port "$port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir "$work" \
    --token-auth-file "$work/tokens" --authorization-mode RBAC --allow-privileged \
    --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
    --service-account-issuer test --disable-admission-plugins TaintNodesByCondition
cat >"$KUBECONFIG" <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster":
   {"server": "https://127.0.0.1:$port", "certificate-authority": "$work/apiserver.crt"}}],
 "users": [{"name": "test", "user": {"token": "$token"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}
END
eventually kubectl get --raw /readyz
client=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
serve kube-controller-manager "${client[@]}" --controllers daemonset,job,serviceaccount
serve kube-scheduler "${client[@]}"

# sgx.intel.com/enclave is as the plugin would report it through the kubelet.
kubectl create -f - <<'END'
{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "plain"}, "status": {"capacity": {"pods": 9}}}
{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "sgx", "labels": {"nestedsgx": "true"}},
 "status": {"capacity": {"pods": 9, "sgx.intel.com/enclave": 9}}}
END
kubectl apply --validate=strict --warnings-as-errors -k packaging/kubernetes
eventually shows 'sgx sgx' '{..spec.nodeName}' pods -n nestedsgx

kubectl apply --validate=strict -f packaging/kubernetes/example.yaml
waiting() { kubectl get pods -o jsonpath='{..message}' | grep 'Insufficient sgx.intel.com/epc'; }
eventually waiting

# The two requests of Intel's init container. A kubelet would copy the capacity to `allocatable`.
account=--as=system:serviceaccount:nestedsgx:devices
kubectl "$account" get node sgx
kubectl "$account" replace --dry-run=server -f <(kubectl get node sgx -o json) 2>/dev/null && false
[[ $(kubectl "$account" auth can-i patch nodes --subresource=status 2>/dev/null) == yes ]]
kubectl patch node sgx --subresource=status --type=json -p '[
    {"op": "add", "path": "/status/capacity/sgx.intel.com~1epc", "value": 12582912},
    {"op": "add", "path": "/status/allocatable/sgx.intel.com~1epc", "value": 12582912}]'
eventually shows sgx '{..spec.nodeName}' pods

# 12 MiB of EPC have no room for a second pod of 8.
sed 's/nestedsgx-example/second/' packaging/kubernetes/example.yaml | kubectl apply -f -
eventually waiting

# The agent's pod is found as docs/kubernetes.md says, and a drain spares it.
kubectl get pods -n nestedsgx -l app.kubernetes.io/name=nestedsgx-agent \
    --field-selector spec.nodeName=sgx -o name | grep '^pod/agent-'
evicted=$(kubectl drain sgx --ignore-daemonsets --dry-run=client | grep evicting)
[[ $evicted == *nestedsgx-example* && $evicted != *agent* ]]
echo "the manifests hold"
