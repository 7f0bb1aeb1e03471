//! A `nestedsgx migrate` in the background, which stops at chosen steps so that a fault can come.

use super::service::Service;
use nestedsgx_rig::{GuestProcess, Output, Signal, Status, built, quote};

/// The running command. `tests/migrate/stepper.c` stops it, and needs a machine with one vCPU.
pub struct Stepper(pub GuestProcess);

impl Stepper {
    /// Starts the command on the program's side. It will stop as it logs each of `steps`, in turn.
    #[track_caller]
    pub fn start(service: &Service, arguments: &str, steps: &[&str]) -> Self {
        let (stepper, steps) = (quote(built("tests/migrate/stepper")), steps.join(" "));
        let command = format!("exec {stepper} {steps} -- nestedsgx migrate --json {arguments}");
        Self(service.here().spawn(&command))
    }

    /// Starts the command, and waits until it has stopped at one step.
    #[track_caller]
    pub fn stopped_at(service: &Service, arguments: &str, step: &str) -> Self {
        let command = Self::start(service, arguments, &[step]);
        command.await_stop(step);
        command
    }

    #[track_caller]
    pub fn await_stop(&self, step: &str) {
        self.0.await_output(&format!("stopped at {step}"));
    }

    /// Lets it run to its next stop.
    #[track_caller]
    pub fn go_on(&self) {
        self.0.signal(Signal::CONT);
    }

    /// Lets it run to its end.
    #[track_caller]
    pub fn finish(&self) -> Output {
        self.go_on();
        self.0.wait()
    }

    /// Kills it, and requires that it had not ended by itself.
    #[track_caller]
    pub fn kill(&self) {
        self.0.signal(Signal::KILL);
        assert_eq!(self.0.wait().status, Status::Signalled(9));
    }
}
