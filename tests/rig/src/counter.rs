//! The counting enclave of `examples/hsm`, whose program listens on the port that is its PID.

use crate::{Machine, Output, built, quote, wait_until};

/// A counter's program, on whichever machine it runs now.
#[derive(Clone, Copy)]
pub struct Counter {
    pub pid: u32,
}

impl Counter {
    /// Starts one with the enclave `counter`, or with `other`, which is another product.
    #[track_caller]
    pub fn start(machine: &Machine, pid: u32, enclave: &str) -> Self {
        let program = quote(built("examples/hsm/teller.app"));
        let enclave = quote(built(&format!("examples/hsm/{enclave}.enclave")));
        machine.start_daemon(pid, &format!("{program} {enclave} {pid}"), "/dev/null");
        let counter = Self { pid };
        wait_until("the counter answers", || {
            counter.send(machine, "hello").succeeded()
        });
        counter
    }

    fn send(self, machine: &Machine, line: &str) -> Output {
        let script = r#"exec 3<>"/dev/tcp/127.0.0.1/$0" && echo "$1" >&3 && head -n 1 <&3"#;
        let port = self.pid.to_string();
        machine.start(["bash", "-c", script, &port, line]).wait()
    }

    /// Sends `next`, `quote FILE`, `seal FILE` or `unseal FILE`. The answer to a failure is -1.
    #[track_caller]
    pub fn tell(self, machine: &Machine, line: &str) -> i64 {
        self.send(machine, line).json()
    }

    /// Ends the program, and waits until its PID is free.
    #[track_caller]
    pub fn stop(self, machine: &Machine) {
        let pid = self.pid;
        let stop = format!("kill {pid} && while kill -0 {pid} 2>/dev/null; do sleep 0.1; done");
        machine.sh(&stop).ok();
    }
}
