//! What the firmware, Linux, the simulator and QEMU said, and what that tells about a crash.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::process::ExitStatus;

use serde_json::{Map, Value};

/// Enough for a kernel oops with its call trace.
const KEPT_LINES: usize = 80;
const LONGEST_LINE: u64 = 16 * 1024;
/// What Linux and our driver say. A cgroup's limit has other words.
const OUT_OF_MEMORY: [&str; 2] = ["] Out of memory", "] nestedsgx: no memory is left"];

#[derive(Clone, Copy)]
pub enum Source {
    /// The serial port, which the firmware and Linux share.
    Console,
    Simulator,
    Qemu,
}

pub fn lines(source: impl Read) -> impl Iterator<Item = String> {
    let mut source = BufReader::new(source);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = source
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
            .ok()?;
        (length > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    })
}

#[derive(Default)]
pub struct Logs {
    recent: VecDeque<String>,
    /// The first report of a crash on the console.
    crash: Option<String>,
    /// The simulator's cause and message.
    stop: Option<(String, String)>,
    qemu_error: Option<String>,
    /// Whether a process was killed, or an enclave refused pages, for lack of memory.
    pub is_out_of_memory: bool,
    pub stats: Option<Map<String, Value>>,
}

impl Logs {
    /// Takes in a line, and gives it back as it should be shown.
    pub fn record(&mut self, source: Source, line: String) -> &str {
        let shown = match source {
            Source::Console => {
                self.crash = self.crash.take().or_else(|| crash_in(&line));
                self.is_out_of_memory |= OUT_OF_MEMORY.iter().any(|words| line.contains(words));
                line
            }
            Source::Simulator => format!("snp-sim: {}", self.simulator_event(line)),
            Source::Qemu => self.qemu_error.insert(line).clone(),
        };
        if self.recent.len() == KEPT_LINES {
            self.recent.pop_front();
        }
        self.recent.push_back(shown);
        &self.recent[self.recent.len() - 1]
    }

    fn simulator_event(&mut self, line: String) -> String {
        let Ok(mut event) = serde_json::from_str::<Map<String, Value>>(&line) else {
            return line;
        };
        let text = |key: &str| {
            event
                .get(key)
                .and_then(Value::as_str)
                .unwrap_or_default()
                .to_owned()
        };
        match &text("event")[..] {
            "log" => return text("message"),
            "launch" => return format!("launch measurement {}", text("measurement")),
            "stop" => self.stop = self.stop.take().or(Some((text("cause"), text("message")))),
            "stats" => {
                event.remove("event");
                self.stats = Some(event);
            }
            _ => {}
        }
        line
    }

    pub fn recent(&self) -> impl Iterator<Item = &str> {
        self.recent.iter().map(String::as_str)
    }

    /// What went wrong in the machine, if it said so.
    pub fn fault(&self) -> Option<String> {
        let stop = self.stop.as_ref().and_then(|(cause, message)| {
            let what = match &cause[..] {
                "poweroff" | "reset" => return None,
                "terminated" => "the guest asked the host to end it",
                "rmp_violation" => "the simulator stopped the VM for an RMP violation",
                "triple_fault" => "the VM crashed with a triple fault",
                "launch_failed" => "the launch failed",
                _ => "the simulator failed",
            };
            Some(format!("{what} ({cause}): {message}"))
        });
        self.crash.clone().or(stop)
    }

    /// Why the machine ended before the program did.
    pub fn cause_of_end(&self, qemu: ExitStatus) -> String {
        self.fault()
            .unwrap_or_else(|| match (&self.stop, &self.qemu_error) {
                (Some((cause, _)), _) => {
                    format!("the guest stopped ({cause}) before the program ended")
                }
                _ if qemu.success() => {
                    "the guest reset or powered off before the program ended".into()
                }
                (None, Some(error)) if qemu.code().is_some() => format!("QEMU failed: {error}"),
                _ => format!("QEMU ended unexpectedly ({qemu})"),
            })
    }
}

fn crash_in(line: &str) -> Option<String> {
    [
        ("svsm: fatal: ", "the firmware stopped the VM"),
        (
            "Kernel panic - not syncing: ",
            "the guest's kernel panicked",
        ),
    ]
    .into_iter()
    .find_map(|(marker, what)| Some(format!("{what}: {}", line.split_once(marker)?.1)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn cause(lines: &[(Source, &str)], wait_status: i32) -> String {
        let mut logs = Logs::default();
        for &(source, line) in lines {
            logs.record(source, line.into());
        }
        logs.cause_of_end(ExitStatus::from_raw(wait_status))
    }

    #[test]
    fn the_firmwares_words_come_before_the_termination_that_follows() {
        let stop = (
            Source::Simulator,
            r#"{"event":"stop","cause":"terminated","message":"0:0"}"#,
        );
        let fatal = (Source::Console, "svsm: fatal: no EPC");
        assert_eq!(
            cause(&[stop, fatal], 1 << 8),
            "the firmware stopped the VM: no EPC"
        );
        assert!(cause(&[stop], 1 << 8).ends_with("(terminated): 0:0"));
    }

    #[test]
    fn a_killed_qemu_is_not_blamed_on_an_earlier_warning() {
        let warning = (Source::Qemu, "warning: x");
        assert!(cause(&[warning], 9).contains("SIGKILL"));
        assert_eq!(
            cause(&[warning, (Source::Qemu, "no RAM")], 1 << 8),
            "QEMU failed: no RAM"
        );
    }

    #[test]
    fn a_cgroups_limit_is_not_blamed_on_the_machine() {
        let mut logs = Logs::default();
        let mut record = |line: &str| {
            logs.record(Source::Console, line.into());
            logs.is_out_of_memory
        };
        assert!(!record(
            "[ 9.1] Memory cgroup out of memory: Killed process 7"
        ));
        assert!(record("[ 9.2] Out of memory: Killed process 8"));
    }

    #[test]
    fn a_flood_on_the_console_takes_bounded_memory() {
        let mut logs = Logs::default();
        for line in lines(std::io::repeat(b'x').take(LONGEST_LINE * 200)) {
            logs.record(Source::Console, line);
        }
        assert_eq!(
            logs.recent().map(str::len).sum::<usize>(),
            KEPT_LINES * LONGEST_LINE as usize
        );
    }
}
