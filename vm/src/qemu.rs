//! QEMU's command line and its process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_attest_tools::firmware::{LARGEST_FILE, measure};
use nestedsgx_files::QUEUE_SIZE;
use nestedsgx_init::{Job, Port};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, set_parent_process_death_signal, waitid,
};

use crate::installation::{FIRMWARE, KERNEL, SIMULATOR};
use crate::{Installation, Machine, Publish, files, tsc};

pub const CURE: &str = "install Debian's package qemu-system-x86";
const PROGRAM: &str = "qemu-system-x86_64";
/// An SNP guest reaches its devices through shared bounce buffers only.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";

const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0",
    // Linux's own SGX driver would claim the device names.
    "nosgx",
    // A crash ends the VM.
    "oops=panic",
    "panic=-1",
    // On a busy host an emulated timer is late, not broken.
    "no_timer_check",
    "tsc=reliable",
    // These only cost time on an emulated CPU.
    "mitigations=off",
    "cryptomgr.notests",
    "pci=lastbus=0",
    "noreplace-smp",
    // So do a source of entropy for FIPS mode, a keyboard, and TCP algorithms written in BPF.
    "initcall_blacklist=jent_mod_init,i8042_init,bpf_tcp_ca_kfunc_init,bpf_dummy_struct_ops_init",
];

// The options of the simulator that need QEMU's help.
const COUNT_INSTRUCTIONS: &str = "count-instructions";
const PARALLEL: &str = "parallel";

/// Reads a switch as the simulator does.
fn is_on(machine: &Machine, name: &str) -> bool {
    let mut options = machine.sim_options.iter();
    options.rfind(|it| it.name == name).is_some_and(|option| {
        let text = String::from_utf8_lossy(&option.value);
        let text = text.trim_start_matches('\u{feff}').trim();
        text.eq_ignore_ascii_case("on")
    })
}

fn not_started(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound => anyhow!("QEMU is missing: there is no {PROGRAM} on PATH"),
        _ => anyhow!("cannot start QEMU ({PROGRAM}): {error}"),
    }
}

/// What QEMU prints for arguments such as `--version`.
pub fn ask(arguments: &[&str]) -> Result<String> {
    let output = Command::new(PROGRAM)
        .args(arguments)
        .output()
        .map_err(not_started)?;
    ensure!(
        output.status.success(),
        "{PROGRAM} failed: {}",
        output.status
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Our ends of QEMU's channels.
pub struct Channels {
    pub console: UnixStream,
    pub simulator: UnixStream,
    /// QEMU's own messages.
    pub errors: UnixStream,
    pub control: UnixStream,
    pub stdin: UnixStream,
    pub stdout: UnixStream,
    pub stderr: UnixStream,
    pub reach: Option<UnixStream>,
}

/// What the machine's devices are connected to.
pub struct Backends<'a> {
    pub file_systems: [files::Device; 2],
    /// Where QEMU listens for each published port.
    pub forwards: &'a [Publish],
    /// The cable to a private network.
    pub cable: Option<UnixStream>,
}

/// A running QEMU, which is killed when this is dropped or when the calling thread dies.
pub struct Qemu(Child);

/// Blocks until the process has ended, and leaves its status for [`Qemu::wait`].
pub fn wait_for_end(pid: Pid) {
    let _ = retry_on_intr(|| {
        waitid(
            WaitId::Pid(pid),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )
    });
}

impl Qemu {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn kill(&mut self) {
        // This fails only if it has ended already.
        let _ = self.0.kill();
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.0.wait()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
        let _ = self.wait();
    }
}

struct Builder {
    command: Command,
    inherited: Vec<OwnedFd>,
}

impl Builder {
    fn option(&mut self, name: &str, value: impl AsRef<str>) {
        self.command.args([name, value.as_ref()]);
    }

    fn inherit(&mut self, fd: impl Into<OwnedFd>) -> i32 {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.inherited.push(fd);
        number
    }

    fn path_of(&mut self, file: File) -> String {
        format!("/proc/self/fd/{}", self.inherit(file))
    }

    fn file_option(&mut self, name: &str, file: File) {
        let path = self.path_of(file);
        self.option(name, path);
    }

    fn fw_cfg(&mut self, name: &str, file: File) {
        let path = self.path_of(file);
        self.option("-fw_cfg", format!("name=opt/{name},file={path}"));
    }

    fn channel(&mut self, id: &str, device: &str) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let fd = self.inherit(theirs);
        self.option("-chardev", format!("socket,id={id},fd={fd}"));
        self.option("-device", format!("{device},chardev={id}"));
        Ok(ours)
    }

    fn port(&mut self, port: Port) -> Result<UnixStream> {
        self.channel(
            &format!("{port:?}"),
            &format!("virtserialport,nr={}", port as u8),
        )
    }

    fn file_system(&mut self, (tag, server): files::Device) {
        let fd = self.inherit(server);
        self.option("-chardev", format!("socket,id={tag},fd={fd}"));
        // It has no legacy mode to disable.
        let options = format!("chardev={tag},tag={tag},queue-size={QUEUE_SIZE},iommu_platform=on");
        self.option("-device", format!("vhost-user-fs-pci,{options}"));
    }

    fn user_network(&mut self, forwards: &[Publish]) {
        let mut netdev = String::from("user,id=net,restrict=on,ipv6=off");
        for port in forwards {
            netdev += &format!(",hostfwd=tcp:{}-:{}", port.host, port.guest_port);
        }
        self.option("-netdev", netdev);
        self.option(
            "-device",
            format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}"),
        );
    }

    fn private_network(&mut self, mac: &str, cable: UnixStream) {
        let fd = self.inherit(cable);
        self.option("-netdev", format!("socket,id=private,fd={fd}"));
        self.option(
            "-device",
            format!("virtio-net-pci,netdev=private,mac={mac},romfile=,{VIRTIO}"),
        );
    }

    fn simulator(&mut self, installation: &Installation, machine: &Machine) -> Result<()> {
        self.file_option("-kernel", installation.open(SIMULATOR)?);
        let firmware = match &machine.igvm {
            Some(path) => File::open(path)
                .with_context(|| format!("cannot open the firmware, {}", path.display()))?,
            None => installation.open(FIRMWARE)?,
        };
        ensure!(
            firmware.metadata()?.is_file(),
            "the firmware is not a regular file"
        );
        let mut bytes = Vec::new();
        (&firmware).take(LARGEST_FILE).read_to_end(&mut bytes)?;
        // The simulator says what is wrong with a file that cannot be measured.
        if let Ok(launch) = measure(&bytes) {
            let measurement = in_memory(hex::encode(launch.measurement).as_bytes())?;
            self.fw_cfg("org.nestedsgx/measurement", measurement);
        }
        self.file_option("-initrd", firmware);
        self.option("-device", "isa-debug-exit,iobase=0xf4,iosize=4");
        let options: BTreeMap<_, _> = (machine.sim_options.iter())
            .map(|option| (&option.name[..], &option.value[..]))
            .collect();
        for (name, value) in options {
            self.fw_cfg(&format!("snp-sim/{name}"), in_memory(value)?);
        }
        Ok(())
    }

    fn boot(
        &mut self,
        installation: &Installation,
        machine: &Machine,
        initramfs: &[u8],
        verbose: bool,
    ) -> Result<()> {
        let (kernel, initramfs) = (installation.open(KERNEL)?, in_memory(initramfs)?);
        let mut arguments = KERNEL_ARGUMENTS.to_vec();
        arguments.push(if verbose {
            "earlyprintk=serial"
        } else {
            "quiet"
        });
        let tsc = format!("tsc_early_khz={}", tsc::kilohertz());
        // With -icount the guest's counter is not the host's.
        let counts = is_on(machine, COUNT_INSTRUCTIONS);
        if counts {
            arguments.push("tsc_early_khz=1000000");
        }
        if counts || machine.qemu_arguments.iter().any(|word| word == "-icount") {
            // Validating memory on first use would show in the counts of whatever uses it.
            arguments.push("accept_memory=eager");
        } else {
            arguments.push(&tsc);
        }
        if !machine.has_firmware {
            // QEMU does not see the file server's writes, and would go on running the code that a
            // page held before. Bounce buffers, which an SNP guest always uses, never hold code.
            arguments.push("swiotlb=force");
        }
        arguments.extend(machine.kernel_arguments.iter().map(String::as_str));
        let arguments = arguments.join(" ");
        if !machine.has_firmware {
            self.file_option("-kernel", kernel);
            self.file_option("-initrd", initramfs);
            self.option("-append", arguments);
            return Ok(());
        }
        self.fw_cfg("org.nestedsgx/kernel", kernel);
        self.fw_cfg("org.nestedsgx/initrd", initramfs);
        self.fw_cfg("org.nestedsgx/cmdline", in_memory(arguments.as_bytes())?);
        self.fw_cfg(
            "org.nestedsgx/epc-size",
            in_memory(machine.epc.to_string().as_bytes())?,
        );
        for (name, content) in &machine.firmware_files {
            self.fw_cfg(&format!("org.nestedsgx/{name}"), in_memory(content)?);
        }
        self.simulator(installation, machine)
    }

    fn spawn(self, errors: UnixStream) -> Result<Qemu> {
        let Self {
            mut command,
            inherited,
        } = self;
        let errors = OwnedFd::from(errors);
        // In a group of its own, Ctrl-C reaches only us, and we pass it on to the program.
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(errors.try_clone()?)
            .stderr(errors);
        let parent = getpid();
        // SAFETY: the closure makes only system calls, which is safe after `fork`.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::KILL))?;
                if getppid() != Some(parent) {
                    return Err(ErrorKind::Interrupted.into());
                }
                Ok(inherited
                    .iter()
                    .try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?)
            })
        };
        command
            .spawn()
            .map(Qemu)
            .map_err(|error| anyhow!("{}; {CURE}", not_started(error)))
    }
}

fn in_memory(content: &[u8]) -> Result<File> {
    let mut file = File::from(memfd_create("nestedsgx", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    Ok(file)
}

pub fn start(
    installation: &Installation,
    machine: &Machine,
    job: &Job,
    initramfs: &[u8],
    backends: Backends,
    verbose: bool,
) -> Result<(Qemu, Channels)> {
    let mut qemu = Builder {
        command: Command::new(PROGRAM),
        inherited: Vec::new(),
    };
    qemu.command
        .args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    qemu.option("-display", "none");
    // With a thread for each processor, QEMU corrupts the first one's SVM state. The simulator
    // then leaves that one out: see docs/simulator.md.
    let parallel = is_on(machine, PARALLEL);
    let threads = if parallel { "multi" } else { "single" };
    qemu.option("-accel", format!("tcg,thread={threads}"));
    if is_on(machine, COUNT_INSTRUCTIONS) {
        ensure!(
            machine.cpus == 1 && !parallel,
            "instructions can be counted on one vCPU only: leave out --cpus and --parallel"
        );
        qemu.option("-icount", "shift=0");
    }
    // The file server maps the machine's memory.
    let memory = format!("memory-backend-memfd,id=ram,size={}B", machine.memory);
    qemu.option("-object", memory + ",share=on");
    qemu.option("-machine", "q35,memory-backend=ram");
    qemu.option("-cpu", "max,phys-bits=48,la57=off");
    let processors = u16::from(machine.cpus) + u16::from(parallel);
    qemu.option("-smp", processors.to_string());
    qemu.option("-m", format!("{}B", machine.memory));
    qemu.boot(installation, machine, initramfs, verbose)?;
    for device in backends.file_systems {
        qemu.file_system(device);
    }
    if job.is_published {
        qemu.user_network(backends.forwards);
    }
    if let Some((card, cable)) = job.card.as_ref().zip(backends.cable) {
        qemu.private_network(&card.mac, cable);
    }
    qemu.option("-device", format!("virtio-serial-pci,max_ports=6,{VIRTIO}"));
    let (errors, their_errors) = UnixStream::pair()?;
    let channels = Channels {
        console: qemu.channel("console", "isa-serial")?,
        simulator: qemu.channel("simulator", "isa-debugcon,iobase=0xe9")?,
        errors,
        control: qemu.port(Port::Control)?,
        stdin: qemu.port(Port::Stdin)?,
        stdout: qemu.port(Port::Stdout)?,
        stderr: qemu.port(Port::Stderr)?,
        reach: (!job.reached.is_empty())
            .then(|| qemu.port(Port::Reach))
            .transpose()?,
    };
    qemu.command.args(&machine.qemu_arguments);
    Ok((qemu.spawn(their_errors)?, channels))
}
