//! QEMU's command line on an SEV-SNP host that runs COCONUT's Linux and QEMU.
//!
//! No option turns on Restricted Injection or DebugSwap: QEMU reads the SEV features from the VMSA
//! in the IGVM file, and fails if KVM lacks one.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nestedsgx_vm::Publish;
use nestedsgx_vm::doctor::C_BIT;
use serde_json::json;

use crate::kernel;

const MIB: u64 = 1 << 20;
/// What the firmware, Linux and its bounce buffers need beside the EPC.
const LEAST_GUEST_MEMORY: u64 = 384 * MIB;
/// With this much memory or more, `q35` puts only `LOW_MEMORY` below 4 GiB.
const SPLIT_MEMORY: u64 = 2816 * MIB;
const LOW_MEMORY: u64 = 2048 * MIB;
/// An SNP guest reaches its devices through shared bounce buffers only.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
/// The firmware does not start without these, and the older EPYC models lack them. Without the last
/// four, KVM intercepts the MSRs that control speculation.
const CPU_FEATURES: &str = "+pku,+umip,+ibpb,+ibrs,+amd-stibp,+amd-ssbd";
/// Linux's own SGX driver would claim the device names.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 nosgx";

#[derive(Default)]
#[non_exhaustive]
pub struct Launch {
    pub igvm: PathBuf,
    /// The IGVM file's. QEMU starts the launch before it has read that.
    pub guest_policy: u64,
    /// The IGVM file's. The firmware stops if the host launches it with another.
    pub measurement: Option<[u8; 48]>,
    pub host_data: Option<[u8; 32]>,
    pub cpusvn: Option<[u8; 16]>,
    /// A bundle, which root in the guest can then read.
    pub bundle: Option<PathBuf>,
    pub guest_vmpl: u8,
    pub cpu_model: String,
    pub cpus: u8,
    /// In bytes, the EPC included.
    pub memory: u64,
    pub epc: u64,
    /// The IGVM file has an OVMF, which boots the first disk. The next three are then unused.
    pub boots_from_disk: bool,
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    pub kernel_arguments: Vec<String>,
    pub disks: Vec<PathBuf>,
    pub has_network: bool,
    pub published: Vec<Publish>,
}

/// Text that QEMU takes as one value in a list of options.
fn value(text: &str) -> String {
    text.replace(',', ",,")
}

/// Absolute, so that a printed command works from any folder.
fn path_text(path: &Path) -> Result<String> {
    let absolute = std::path::absolute(path)?;
    let text = absolute.to_str().context("its path is not UTF-8")?;
    Ok(text.into())
}

fn file_value(path: &Path, role: &str, check: fn(&Path) -> Result<()>) -> Result<String> {
    let text = || {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        check(path)?;
        Ok(value(&path_text(path)?))
    };
    text().with_context(|| format!("cannot use {} as the {role}", path.display()))
}

/// The name decides the format. The content must not: a guest could write a qcow2 header to its
/// raw disk, and name any file of the host as the backing file.
fn block_device(path: &Path, node: &str) -> Result<String> {
    let kind = fs::metadata(path)?.file_type();
    let is_qcow2 = path
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("qcow2"));
    let protocol = if kind.is_block_device() {
        "host_device"
    } else {
        ensure!(kind.is_file(), "it is neither a file nor a block device");
        let mut magic = Vec::new();
        File::open(path)?.take(4).read_to_end(&mut magic)?;
        ensure!(
            is_qcow2 == (magic == b"QFI\xfb"),
            "its name and its content disagree: a qcow2 image must end in .qcow2, and a raw one must not"
        );
        "file"
    };
    let file = json!({ "driver": protocol, "filename": path_text(path)? });
    let format = if is_qcow2 { "qcow2" } else { "raw" };
    Ok(json!({ "driver": format, "node-name": node, "file": file }).to_string())
}

#[derive(Default)]
struct Arguments(Vec<String>);

impl Arguments {
    fn option(&mut self, name: &str, value: impl Into<String>) {
        self.0.extend([name.into(), value.into()]);
    }

    fn parameter(&mut self, name: &str, source: &str, value: impl std::fmt::Display) {
        self.option(
            "-fw_cfg",
            format!("name=opt/org.nestedsgx/{name},{source}={value}"),
        );
    }
}

impl Launch {
    fn check_memory(&self) -> Result<()> {
        let (memory, epc) = (self.memory / MIB, self.epc / MIB);
        ensure!(
            self.memory.saturating_sub(self.epc) >= LEAST_GUEST_MEMORY,
            "an EPC of {epc} MiB does not fit in {memory} MiB of memory: lower --epc, or give \
             --memory {}M or more",
            epc + LEAST_GUEST_MEMORY / MIB
        );
        let is_split =
            self.memory >= SPLIT_MEMORY || self.boots_from_disk && self.memory > LOW_MEMORY;
        ensure!(
            !is_split || self.epc < LOW_MEMORY.max(self.memory - LOW_MEMORY),
            "an EPC of {epc} MiB must lie in one piece, and QEMU splits memory at 2 GiB: lower \
             --epc, or give --memory {}M or more",
            epc + (LOW_MEMORY + LEAST_GUEST_MEMORY) / MIB
        );
        Ok(())
    }

    fn machine(&self, qemu: &mut Arguments) -> Result<()> {
        qemu.option("-accel", "kvm");
        qemu.option(
            "-machine",
            format!(
                "q35,confidential-guest-support=snp,memory-backend=ram,igvm-cfg=igvm,\
                 kernel-irqchip=split,device-plane={}",
                self.guest_vmpl
            ),
        );
        if self.boots_from_disk {
            // OVMF puts its PCI devices from there up.
            qemu.option(
                "-machine",
                format!("max-ram-below-4g={}M", LOW_MEMORY / MIB),
            );
        }
        qemu.option("-cpu", format!("{},{CPU_FEATURES}", self.cpu_model));
        qemu.option("-smp", self.cpus.to_string());
        let size = format!("{}M", self.memory / MIB);
        qemu.option("-m", &size);
        qemu.option(
            "-object",
            format!(
                "memory-backend-memfd,id=ram,size={size},share=true,prealloc=false,reserve=false"
            ),
        );
        let mut guest = format!(
            "sev-snp-guest,id=snp,cbitpos={C_BIT},reduced-phys-bits=1,policy={:#x}",
            self.guest_policy
        );
        if let Some(host_data) = self.host_data {
            guest += &format!(",host-data={}", STANDARD.encode(host_data));
        }
        qemu.option("-object", guest);
        let igvm = file_value(&self.igvm, "firmware", |_| Ok(()))?;
        qemu.option("-object", format!("igvm-cfg,id=igvm,file={igvm}"));
        Ok(())
    }

    fn parameters(&self, qemu: &mut Arguments) -> Result<()> {
        qemu.parameter("guest-vmpl", "string", self.guest_vmpl);
        qemu.parameter("epc-size", "string", self.epc);
        if let Some(measurement) = self.measurement {
            qemu.parameter("measurement", "string", hex::encode(measurement));
        }
        if let Some(cpusvn) = self.cpusvn {
            qemu.parameter("cpusvn", "string", hex::encode(cpusvn));
        }
        if let Some(bundle) = &self.bundle {
            qemu.parameter("bundle", "file", file_value(bundle, "bundle", |_| Ok(()))?);
        }
        if self.boots_from_disk {
            return Ok(());
        }
        let kernel = file_value(&self.kernel, "kernel", kernel::check)?;
        qemu.parameter("kernel", "file", kernel);
        if let Some(initrd) = &self.initrd {
            qemu.parameter("initrd", "file", file_value(initrd, "initrd", |_| Ok(()))?);
        }
        let mut line = vec![KERNEL_ARGUMENTS];
        line.extend(self.kernel_arguments.iter().map(String::as_str));
        qemu.parameter("cmdline", "string", value(&line.join(" ")));
        Ok(())
    }

    fn devices(&self, qemu: &mut Arguments) -> Result<()> {
        qemu.option("-display", "none");
        qemu.option("-serial", "mon:stdio");
        for (index, disk) in self.disks.iter().enumerate() {
            let node = format!("disk{index}");
            let device = block_device(disk, &node)
                .with_context(|| format!("cannot use {} as a disk", disk.display()))?;
            qemu.option("-blockdev", device);
            let boots = if self.boots_from_disk && index == 0 {
                ",bootindex=1"
            } else {
                ""
            };
            qemu.option(
                "-device",
                format!("virtio-blk-pci,drive={node},{VIRTIO}{boots}"),
            );
        }
        if self.has_network {
            let mut netdev = String::from("user,id=net");
            for port in &self.published {
                netdev += &format!(",hostfwd=tcp:{}-:{}", port.host, port.guest_port);
            }
            qemu.option("-netdev", netdev);
            qemu.option(
                "-device",
                format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}"),
            );
        }
        Ok(())
    }

    /// QEMU's arguments, once the sizes and the files have been checked.
    pub fn arguments(&self) -> Result<Vec<String>> {
        self.check_memory()?;
        // An SEV-SNP guest cannot be reset.
        let first = ["-nodefaults", "-no-user-config", "-no-reboot"];
        let mut qemu = Arguments(first.map(Into::into).into());
        self.machine(&mut qemu)?;
        self.parameters(&mut qemu)?;
        self.devices(&mut qemu)?;
        Ok(qemu.0)
    }
}
