//! The guest's first code: it validates memory, sets up the chipset and starts Linux or OVMF.
//!
//! It runs at the guest's level, outside the trusted base. Like what it starts, it can harm only
//! the guest.

#![no_std]
#![no_main]

/// Ends the VM, with a line that names the cause.
macro_rules! fatal {
    ($($argument:tt)*) => {
        nestedsgx_ghcb::console::fatal(crate::memory::GHCB, format_args!($($argument)*))
    };
}

mod chipset;
mod memory;
mod uefi;

use core::arch::{asm, global_asm};
use core::ops::Range;
use memory::{Allocator, GHCB};
use nestedsgx_abi::snp::PAGE;
use nestedsgx_abi::snp::cpuid::CpuidPage;
use nestedsgx_ghcb::fw_cfg::FwCfg;
use nestedsgx_stub::linux::{self, BootParams, ConfidentialComputingBlob, E820};
use nestedsgx_stub::{acpi, efi};
use nestedsgx_svsm_core::cpuid;
use nestedsgx_svsm_core::fw_cfg::{Device, DeviceError, File};
use nestedsgx_svsm_core::launch::{self, Handover};
use zerocopy::IntoBytes;

const KERNEL: &str = "opt/org.nestedsgx/kernel";
const INITRD: &str = "opt/org.nestedsgx/initrd";
const COMMAND_LINE: &str = "opt/org.nestedsgx/cmdline";
/// A second kernel would find the calling area moved and the first one's pages still shared, and hang.
const NO_KEXEC: &[u8] = b"sysctl.kernel.kexec_load_disabled=1 ";
const ACPI_BYTES: usize = 1 << 20;

global_asm!(include_str!("entry.s"), main = sym main, options(att_syntax));

extern "C" fn main() -> ! {
    // SAFETY: the firmware has filled these pages, and nothing else refers to them.
    let (handover, cpuid_page) = unsafe {
        (
            &*(launch::HANDOVER as *const Handover),
            &mut *(launch::GUEST_CPUID as *mut CpuidPage),
        )
    };
    memory::share();
    chipset::set_up();
    // That can make QEMU map low RAM afresh, which it does as private memory.
    memory::share();

    // Runtimes such as Gramine read the time inside an enclave only if this leaf tells them how.
    if let Some(kilohertz) = chipset::tsc_kilohertz() {
        let _ = cpuid::add(cpuid_page, cpuid::TSC_FREQUENCY, 0, [1, 1000, kilohertz, 0]);
    }

    let (entry, params) = match load(handover) {
        Ok(Some(linux)) => linux,
        Ok(None) => uefi::start(handover, cpuid_page),
        Err(error) => fatal!("{error}"),
    };
    memory::stop_sharing();
    // SAFETY: the machine is as Linux's boot protocol asks, and the stub has finished.
    unsafe { asm!("jmp {}", in(reg) entry, in("rsi") params, options(noreturn)) }
}

fn range_of(bytes: &[u8]) -> Range<u64> {
    bytes.as_ptr() as u64..bytes.as_ptr() as u64 + bytes.len() as u64
}

/// Gives the kernel's entry point and the address of its parameters, if the host gave a kernel.
fn load(handover: &Handover) -> Result<Option<(u64, u64)>, DeviceError> {
    let device = FwCfg::new(GHCB, memory::BUFFER)?;
    let Some(file) = device.find(KERNEL.as_bytes())? else {
        return Ok(None);
    };
    let (mut params, place) = examine_kernel(&device, file)?;
    let initrd_bytes = device.find(INITRD.as_bytes())?.map_or(0, |file| file.size);
    let lazy = &efi::lazy_part_after(&handover.ram, place.end, (initrd_bytes + file.size) as u64);
    let ready = efi::ready_part(&handover.ram, lazy);
    memory::validate_all(&ready);
    let mut allocator = Allocator::new(&ready);
    let kernel = allocator.at("the kernel", place.clone());
    device.read(file.selector, &mut kernel[..params.setup_bytes()])?;
    device.read_on(&mut kernel[..file.size - params.setup_bytes()])?;

    let tables = allocator.highest("the ACPI tables", ACPI_BYTES + efi::bytes_needed(lazy));
    let tables_range = range_of(tables);
    let (acpi_tables, efi_tables) = tables.split_at_mut(ACPI_BYTES);
    let rsdp = load_acpi(&device, &mut allocator, acpi_tables)?;
    let initrd = read_file(&device, &mut allocator, INITRD, &[])?;
    let has_lazy = lazy.bytes() > 0;
    let prefix = [NO_KEXEC, if has_lazy { efi::COMMAND_LINE } else { &[] }];
    // The page's zeros end the string.
    let command_line = read_file(&device, &mut allocator, COMMAND_LINE, &prefix)?;
    if command_line.len() > params.longest_command_line() {
        fatal!(
            "{COMMAND_LINE} has {} bytes, and the kernel takes {}",
            command_line.len(),
            params.longest_command_line()
        );
    }

    let boot_data = allocator.highest("the boot parameters", 2 * PAGE as usize);
    let (page, rest) = boot_data.split_at_mut(PAGE as usize);
    let blob = ConfidentialComputingBlob::new(
        range_of(rest).start,
        launch::GUEST_SECRETS,
        launch::GUEST_CPUID,
    );
    rest[..size_of_val(&blob)].copy_from_slice(blob.as_bytes());
    params.set_addresses(
        range_of(command_line).start,
        &range_of(initrd),
        rsdp,
        range_of(rest).start,
    );

    let ram = handover
        .ram
        .without(&memory::LEGACY)
        .without(&launch::GUEST_BOOT)
        .without(&tables_range);
    if has_lazy {
        let base = range_of(efi_tables).start;
        params.set_efi_info(efi::write(efi_tables, base, &ram, lazy));
    }
    ram.ranges()
        .for_each(|range| params.add_memory(range, E820::Ram));
    params.add_memory(tables_range, E820::Acpi);
    let reserved = handover
        .reserved
        .ranges()
        .chain([launch::GUEST_BOOT, chipset::PCI_CONFIGURATION]);
    reserved.for_each(|range| params.add_memory(range, E820::Reserved));
    page.copy_from_slice(&params.0);
    Ok(Some((
        place.start + linux::ENTRY_OFFSET,
        range_of(page).start,
    )))
}

/// Gives the kernel's parameters, and the memory that it needs.
fn examine_kernel(device: &FwCfg, file: File) -> Result<(BootParams, Range<u64>), DeviceError> {
    let File { selector, size } = file;
    let mut header = [0; linux::HEADER_BYTES];
    device.read(selector, &mut header)?;
    let params =
        BootParams::from_header(&header).unwrap_or_else(|cause| fatal!("{KERNEL} {cause}"));
    let place_from = |lowest: u64| {
        let place = params.kernel_place(lowest)?;
        Some(place.start..place.end.max(place.start.saturating_add(size as u64)))
    };
    let place = place_from(memory::LOWEST)
        .filter(|place| place.end <= launch::FIXED.start)
        .or_else(|| place_from(launch::FIXED.end));
    let (Some(1..), Some(place)) = (size.checked_sub(params.setup_bytes()), place) else {
        fatal!("{KERNEL} is damaged");
    };
    Ok((params, place))
}

/// A file that is absent is empty. The parts of `prefix` come before its contents, and at
/// least one zero after.
fn read_file(
    device: &FwCfg,
    allocator: &mut Allocator,
    name: &str,
    prefix: &[&[u8]],
) -> Result<&'static [u8], DeviceError> {
    let file = device.find(name.as_bytes())?;
    let prefix = prefix.iter().copied().flatten();
    let prefix_bytes = prefix.clone().count();
    let size = prefix_bytes + file.map_or(0, |file| file.size);
    let all = &mut allocator.highest(name, size + 1)[..size];
    let (start, contents) = all.split_at_mut(prefix_bytes);
    (start.iter_mut().zip(prefix)).for_each(|(to, from)| *to = *from);
    file.map_or(Ok(()), |file| device.read(file.selector, contents))?;
    Ok(all)
}

fn load_acpi(
    device: &FwCfg,
    allocator: &mut Allocator,
    memory: &mut [u8],
) -> Result<u64, DeviceError> {
    let script = read_file(device, allocator, acpi::SCRIPT, &[])?;
    let read = |name: &[u8], to: &mut [u8]| {
        let file = device.find(name).ok()??;
        device
            .read(file.selector, to.get_mut(..file.size)?)
            .ok()
            .map(|()| file.size)
    };
    let base = range_of(memory).start;
    Ok(acpi::load(script, memory, base, read).unwrap_or_else(|error| fatal!("{error}")))
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    fatal!("panic in the stub: {}", info.message())
}
