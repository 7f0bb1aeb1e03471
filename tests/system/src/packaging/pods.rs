//! Pods on two simulated nodes of one fleet, with a kubelet, containerd and Intel's device plugin.
//!
//! The control plane runs on the host. `KUBERNETES_BIN` must also have [`NODE_PROGRAMS`].

use super::kubernetes::Cluster;
use super::succeed;
use nestedsgx_rig::{Cases, Counter, GuestProcess, Machine, Pair, Run, Side, Suite};
use nestedsgx_rig::{built, cases, folder, measurement, needs, quote, skip, wait_until};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

const NODE_PROGRAMS: [&str; 5] = [
    "kubelet",
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "sgx_plugin",
];
const NODES: [&str; 2] = ["a", "b"];
const IMAGE: &str = "localhost/teller:1";
/// The teller's port, which the rig takes from a counter's PID.
const TELLER: Counter = Counter { pid: 7000 };

pub fn suite() -> Box<dyn Cases> {
    let suite = Suite::new("packaging::pods", || ()).machines(2).slow();
    let cases = cases![a_drained_pod_opens_its_sealed_data_on_another_node];
    suite.cases(cases).boxed()
}

/// Makes `image.tar` in a folder, as `docker save` would. By default it sleeps, as a pod's sandbox must.
fn make_image(work: &Path) {
    let script = r#"set -e; mkdir -p root/app root/run
        cp "$@" root/app
        cp -L --parents /bin/sh /bin/sleep $(ldd root/app/quotes.app | grep -o '/lib[^ ]*' | grep -v nestedsgx) root
        tar -C root -cf layer.tar .; sha256sum layer.tar"#;
    let files = [
        "examples/hsm/teller.app",
        "examples/hsm/counter.enclave",
        "sdk-patches/tests/quotes/quotes.app",
        "sdk-patches/tests/quotes/enclave.enclave",
        "lib/nestedsgx/dcap/libsgx_dcap_ql.so.1",
        "lib/nestedsgx/dcap/libsgx_dcap_quoteverify.so.1",
    ];
    let mut shell = Command::new("sh");
    let digest = succeed(
        shell
            .args(["-c", script, "-"])
            .args(files.map(built))
            .current_dir(work),
    );
    let config = json!({
        "architecture": "amd64", "os": "linux",
        "config": { "Entrypoint": ["/bin/sleep", "infinity"], "Env": ["LD_LIBRARY_PATH=/app"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])] },
    });
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
    fs::write(work.join("config.json"), config.to_string()).unwrap();
    fs::write(work.join("manifest.json"), manifest.to_string()).unwrap();
    let archive = "-cf image.tar manifest.json config.json layer.tar".split(' ');
    succeed(Command::new("tar").args(archive).current_dir(work));
}

fn configure_nodes(work: &Path) {
    let containerd = format!(
        r#"version = 2
        root = "/run/containerd-root"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        disable_apparmor = true
        cni.conf_dir = "{}/cni""#,
        work.display()
    );
    // The pod has the node's network, but a node is ready only with some configuration for CNI.
    let network = json!({ "cniVersion": "0.3.1", "name": "lo", "type": "loopback" });
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "enableServer": false, "healthzPort": 0, "resolvConf": "", "failSwapOn": false,
        "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false, "evictionHard": { "memory.available": "1Mi" },
    });
    fs::write(work.join("containerd.toml"), containerd).unwrap();
    fs::create_dir(work.join("cni")).unwrap();
    fs::write(work.join("cni/lo.conf"), network.to_string()).unwrap();
    fs::write(work.join("kubelet.yaml"), kubelet.to_string()).unwrap();
}

/// Starts a node's services. They end with the value, and their logs are in the transcript.
fn start_node(side: &Side, name: &str, cluster: &Cluster, work: &Path) -> GuestProcess {
    let (programs, work, address) = (quote(&cluster.programs), quote(work), &side.address);
    let config = quote(cluster.folder.path().join("config"));
    side.spawn(&format!(
        "set -e; PATH={programs}:$PATH:/usr/sbin; cd {work}; exec >{name}.log 2>&1
         for folder in /var/lib/kubelet /var/log; do mount --mkdir -t tmpfs tmpfs $folder; done
         containerd --config containerd.toml --log-level warn &
         until test -S /run/containerd/containerd.sock; do sleep 1; done
         ctr --timeout 170s --namespace k8s.io images import image.tar
         kubelet --config kubelet.yaml --kubeconfig {config} --hostname-override {name} --node-ip {address} &
         until test -S /var/lib/kubelet/device-plugins/kubelet.sock; do sleep 1; done
         while :; do sgx_plugin -enclave-limit 2 -provision-limit 1 || sleep 1; done"
    ))
}

/// A StatefulSet of one teller, which first gets and verifies a quote through our DCAP library.
fn stateful_set(owner: &str) -> Value {
    let labels = json!({ "app": "teller" });
    let firmware = measurement(&built("lib/nestedsgx/svsm.igvm"));
    let script = "test ! -e /dev/NestedSGX && \
        /app/quotes.app the_quote_library_gives_evidence_that_verifies && \
        exec /app/teller.app /app/counter.enclave 7000";
    let container = json!({
        "name": "teller", "image": IMAGE, "imagePullPolicy": "Never",
        "command": ["/bin/sh", "-c", script],
        "env": [
            { "name": "FIRMWARE_MEASUREMENT", "value": firmware },
            { "name": "MACHINE_OWNER", "value": owner },
        ],
        "resources": { "limits": { "sgx.intel.com/enclave": 1 } },
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": { "name": "teller" },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": {
                "hostNetwork": true, "automountServiceAccountToken": false, "dnsPolicy": "Default",
                "terminationGracePeriodSeconds": 1, "containers": [container],
            } },
            "volumeClaimTemplates": [{ "metadata": { "name": "data" }, "spec": {
                "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Mi" } },
            } }],
        },
    })
}

/// Puts the ends of the nodes' logs and the pod's state into the transcript of a failure.
struct Diagnosis<'a>(&'a Cluster, &'a Path);

impl Drop for Diagnosis<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut tail = Command::new("tail");
            let _ = tail
                .args(["-n30", "a.log", "b.log"])
                .current_dir(self.1)
                .run();
            let _ = self.0.kubectl("describe pods");
        }
    }
}

fn a_drained_pod_opens_its_sealed_data_on_another_node(_: &mut ()) {
    let programs = needs("KUBERNETES_BIN");
    if let Some(name) = NODE_PROGRAMS.iter().find(|it| !programs.join(it).exists()) {
        skip(&format!("KUBERNETES_BIN has no {name}"));
    }
    let (work, storage) = (folder(), folder());
    make_image(work.path());
    configure_nodes(work.path());
    let cluster = Cluster::start();
    let launch = Machine::launch().args(["--memory=1536M", "--epc=32M", "--watchdog=0"]);
    let pair = Pair::boot(launch.option("--reach", format!("127.0.0.1:{}", cluster.port)));
    let [a, b] = &pair.sides;
    b.sh(&format!("nestedsgx fleet join {}", a.agent_address()))
        .ok();
    let _nodes = [0, 1].map(|it| start_node(&pair.sides[it], NODES[it], &cluster, work.path()));
    let _diagnosis = Diagnosis(&cluster, work.path());
    for node in NODES {
        cluster.await_state(&format!("node {node}"), |_| true);
        let capacity = r"-o jsonpath={.status.allocatable.sgx\.intel\.com/enclave}";
        cluster.await_state(&format!("node {node} {capacity}"), |it| it == "2");
    }

    // A folder that both nodes share stands for a network's storage.
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "storage" },
        "spec": { "capacity": { "storage": "1Mi" }, "accessModes": ["ReadWriteOnce"],
                  "hostPath": { "path": storage.path() } },
    });
    let set = stateful_set(&pair.credentials.owner());
    cluster.write("teller.json", format!("{volume}\n{set}\n"));
    cluster
        .kubectl("apply --validate=strict -f teller.json")
        .ok();
    let running = || {
        let state = "pod teller-0 -o jsonpath={.status.phase}";
        cluster.await_state(state, |it| it == "Running");
        let node = cluster.kubectl("get pod teller-0 -o jsonpath={.spec.nodeName}");
        let index = NODES.iter().position(|&it| it == node.ok()).unwrap();
        let listens = "sleep 1; ss -Hltn sport = 7000 | grep .";
        wait_until("the teller listens", || {
            pair.sides[index].sh(listens).succeeded()
        });
        (NODES[index], &pair.sides[index])
    };
    let (first, side) = running();
    for count in 1..=3 {
        assert_eq!(TELLER.tell(side, "next"), count);
    }
    assert_eq!(TELLER.tell(side, "seal /data/count"), 3);

    cluster.kubectl(&format!("drain {first}")).ok();
    let (second, side) = running();
    assert_ne!(second, first);
    assert_eq!(TELLER.tell(side, "unseal /data/count"), 3);
    let pod = cluster.kubectl("get pod teller-0 -o json").ok();
    assert!(!pod.contains("hostPath") && pod.contains("persistentVolumeClaim"));
}
