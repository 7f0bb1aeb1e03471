//! The program finds the host's files, environment and streams.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use super::shell;
use super::writes::saved_folder;
use nestedsgx_rig::{Cases, Run, Suite, cases, quote};

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        arguments_environment_and_files_are_the_hosts,
        streams_are_binary_clean_and_separate_and_the_status_is_ours,
        a_terminal_stays_one_and_the_root_folder_is_not_shared,
    ];
    Suite::new("run::environment", || ()).cases(cases).boxed()
}

fn arguments_environment_and_files_are_the_hosts(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    let work = top.path().join(OsStr::from_bytes(b"a,readonly=on b\xff"));
    fs::create_dir(&work).unwrap();
    fs::write(top.path().join("outside"), "host").unwrap();
    fs::write(work.join("doomed"), "").unwrap();
    let script = r#"set -e
        printf '[%s]' "$0" "$@" "$ODD" "$(pwd -P)" >seen
        rm doomed
        cat ../outside; echo guest >../outside; cat ../outside; touch ../new
        id -u; umask
        awk '$2 ~ "^/(dev|dev/pts|dev/shm|run|proc|sys|sys/fs/cgroup)$" && $4 !~ /noexec/' /proc/mounts | wc -l
        ls /sys/class/net; cat /sys/class/net/lo/flags
        ls -d /dev/sev-guest /dev/sgx_enclave
        PATH=$PATH:/sbin; modprobe zram; echo 16M >/sys/block/zram0/disksize
        mkswap -q /dev/zram0; swapon /dev/zram0; grep -c zram0 /proc/swaps
        nestedsgx --version | cut -d ' ' -f 1
        sleep 1000 &"#;
    let long = "x".repeat(100_000);
    let mut command = shell(&["--state", "s,t", "--stats", "c,d.json"], script);
    command
        .args(["", "-v", "a b\n'\"$x,", &long])
        .arg(OsStr::from_bytes(b"\xfe"));
    command
        .env("ODD", OsStr::from_bytes(b"=\n\xfd"))
        .env("PATH", "/usr/bin:/bin")
        .current_dir(&work);
    let stdout = command.run().ok();

    let umask = Command::new("sh").args(["-c", "umask"]).run().ok();
    assert_eq!(
        stdout,
        format!(
            "hostguest\n0\n{umask}\n7\nlo\n0x9\n/dev/sev-guest\n/dev/sgx_enclave\n1\nnestedsgx"
        )
    );
    let place = work.canonicalize().unwrap();
    let seen = [
        b"[][-v][a b\n'\"$x,][",
        long.as_bytes(),
        b"][\xfe][=\n\xfd][",
        place.as_os_str().as_bytes(),
        b"]",
    ];
    assert!(fs::read(work.join("seen")).unwrap() == seen.concat());
    assert_eq!(fs::read(top.path().join("outside")).unwrap(), b"guest\n");
    assert!(top.path().join("new").exists() && !work.join("doomed").exists());
    assert_eq!(fs::read(work.join("s,t/chip")).unwrap().len(), 32);
    let stats: serde_json::Value =
        serde_json::from_slice(&fs::read(work.join("c,d.json")).unwrap()).unwrap();
    assert!(stats["vmpl_switches"].as_u64().unwrap() > 0);
}

fn streams_are_binary_clean_and_separate_and_the_status_is_ours(_: &mut ()) {
    let data: Vec<u8> = (0..3_000_000u32)
        .map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    let mut child = shell(&[], "tee /dev/stderr; exit 42")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let input = data.clone();
    std::thread::spawn(move || stdin.write_all(&input).unwrap());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert!(output.stdout == data);
    let notice = String::from_utf8_lossy(output.stderr.strip_suffix(&data[..]).unwrap());
    assert!(
        notice.contains("no protection") && notice.lines().count() == 1,
        "{notice}"
    );
}

fn a_terminal_stays_one_and_the_root_folder_is_not_shared(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    let inner = r#"test -t 1 && cat && pwd && for i in 1 2 3; do echo o$i; echo e$i >&2; done; touch /guests-own"#;
    let run = shell(&[], inner);
    let words = std::iter::once(run.get_program()).chain(run.get_args());
    let line = words.map(quote).collect::<Vec<_>>().join(" ");
    let mut command = Command::new("script");
    command
        .args(["-qec", &line, "/dev/null"])
        .env("XDG_STATE_HOME", top.path())
        .env("SHELL", "/bin/sh");
    let shown = command.current_dir("/").run().ok();
    assert!(
        shown.contains("\r\n/\r\no1\r\ne1\r\no2\r\ne2\r\no3\r\ne3\r\n"),
        "{shown:?}"
    );
    assert!(!fs::exists("/guests-own").unwrap());
    assert!(saved_folder(&shown).join("guests-own").exists());
}
