//! From the loader's hand-over to a launched guest.

use crate::events::{self, stop};
use crate::machine::{MACHINE, Machine};
use crate::mailbox::{MAX_CPUS, Mailbox};
use crate::memory::{self, Memory};
use crate::nested::NestedTables;
use crate::vcpu::Vcpu;
use crate::{HEAP, cpu, flash, fw_cfg, host_timer, hostile, lapic};
use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::slice;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use nestedsgx_amd_sp::{self as amd_sp, AmdSp};
use nestedsgx_snp_model::fields::Fields;
use nestedsgx_snp_model::habits::Habits;
use nestedsgx_snp_model::layout::{ADDRESS_LIMIT, Layout};
use nestedsgx_snp_model::misdeeds::Misdeeds;
use nestedsgx_snp_model::options::Options;
use nestedsgx_snp_model::rmp::Rmp;
use nestedsgx_snp_model::{LARGE_PAGE, PAGE, Page, VMPLS, cpuid, igvm};
use spin::Mutex;

const STACK_SIZE: u64 = 256 << 10;
const HEAP_SIZE: u64 = 4 << 20;
const TRAMPOLINE: u64 = 0x8000;

static NEXT_INDEX: AtomicU32 = AtomicU32::new(1);
/// With `parallel`, the first vCPU's number counts from QEMU's second processor.
static SPARE_CPUS: AtomicU32 = AtomicU32::new(0);
/// The APIC ID of the processor that stands in for QEMU's first, and the launch's VMSA.
static HANDOVER: Mutex<Option<(u32, &'static mut Page)>> = Mutex::new(None);
static STACKS: AtomicU64 = AtomicU64::new(0);

core::arch::global_asm!(
    include_str!("boot.s"),
    first_cpu = sym first_cpu,
    other_cpu = sym other_cpu,
    next_index = sym NEXT_INDEX,
    stacks = sym STACKS,
    stack_size = const STACK_SIZE,
    trampoline = const TRAMPOLINE,
    options(att_syntax),
);

unsafe extern "C" {
    static trampoline_start: u8;
    static trampoline_end: u8;
    static other_cpu_entry: u8;
    static page_tables: u8;
}

/// # Safety
/// The range must be RAM that nothing changes while the slice is in use.
unsafe fn physical(address: u32, size: u32) -> &'static [u8] {
    // SAFETY: physical memory is mapped to itself, and the caller vouches for the range.
    unsafe { slice::from_raw_parts(address as usize as *const u8, size as usize) }
}

/// Hands out the RAM below the image, downwards.
struct Arena {
    bottom: u64,
    /// The end of what the loader placed.
    floor: u64,
}

impl Arena {
    fn take(&mut self, size: u64) -> u64 {
        self.bottom = self.bottom.saturating_sub(size) & !(PAGE - 1);
        if self.bottom < self.floor + LARGE_PAGE {
            stop!(
                LaunchFailed,
                "the VM has too little memory for the simulator"
            );
        }
        self.bottom
    }

    fn take_zeroed(&mut self, size: u64) -> u64 {
        let start = self.take(size);
        // SAFETY: the arena has just given this RAM to nobody else.
        unsafe { (start as *mut u8).write_bytes(0, size as usize) };
        start
    }
}

extern "C" fn first_cpu(multiboot: u32, image: u64) -> ! {
    cpu::set_up();
    // SAFETY: the loader's structures stay as they are until the guest's pages are placed.
    let (memory_map, module) = unsafe {
        let info = physical(multiboot, 52);
        if info.u32_at(20) == 0 {
            stop!(
                LaunchFailed,
                "no firmware: give QEMU an IGVM file as -initrd"
            );
        }
        let module = physical(info.u32_at(24), 8);
        (
            physical(info.u32_at(48), info.u32_at(44)),
            physical(module.u32_at(0), module.u32_at(4) - module.u32_at(0)),
        )
    };
    let mut arena = Arena {
        bottom: image,
        floor: module.as_ptr_range().end as u64,
    };
    let heap = arena.take(HEAP_SIZE);
    // SAFETY: the arena has just given this RAM to nobody else.
    unsafe { HEAP.lock().init(heap as usize, HEAP_SIZE as usize) };
    let free = memory_map.chunks_exact(24).filter(|e| e.u32_at(20) == 1);
    let layout = Layout::new(free.map(|e| e.u64_at(4)..e.u64_at(4) + e.u64_at(12)));
    match launch(arena, layout, module) {
        Ok((machine, vmsa)) if machine.options.parallel => stand_aside(machine, vmsa),
        Ok((machine, vmsa)) => Vcpu::new(MACHINE.call_once(|| machine), 0).boot(vmsa),
        Err(cause) => stop!(LaunchFailed, "{cause}"),
    }
}

/// In QEMU 7.2, any processor's `XRSTOR` rewrites without a lock the word that holds the first
/// one's SVM state. So the first runs no guest. Linux then leaves it out, as it does the first
/// processor when it is booted on another after a crash.
fn stand_aside(machine: Machine, vmsa: &'static mut Page) -> ! {
    let next = machine.mailboxes().min_by_key(|other| other.apic_id());
    let next = next.expect("there is a vCPU");
    lapic::reset();
    *HANDOVER.lock() = Some((next.apic_id(), vmsa));
    MACHINE.call_once(|| machine);
    next.kick();
    cpu::stop_for_good()
}

extern "C" fn other_cpu(arrival: u32) -> ! {
    cpu::set_up();
    let index = arrival - SPARE_CPUS.load(Ordering::SeqCst);
    let mailbox = Mailbox::of(index as usize);
    mailbox.announce(lapic::id());
    loop {
        if let Some(machine) = MACHINE.get() {
            let handover = HANDOVER.lock().take_if(|(id, _)| *id == mailbox.apic_id());
            let vcpu = Vcpu::new(machine, index as usize);
            match handover {
                Some((_, vmsa)) => vcpu.boot(vmsa),
                None => vcpu.run(),
            }
        }
        mailbox.sleep();
    }
}

fn start_other_cpus(count: usize, spare: usize) -> Result<(), String> {
    SPARE_CPUS.store(spare as u32, Ordering::SeqCst);
    if spare == 0 {
        Mailbox::of(0).announce(lapic::id());
    }
    if count + spare == 1 {
        return Ok(());
    }
    // SAFETY: the symbols delimit the trampoline, and the guest has not been given low RAM yet.
    unsafe {
        let size = (&raw const trampoline_end).addr() - (&raw const trampoline_start).addr();
        let copy = slice::from_raw_parts_mut(TRAMPOLINE as *mut u8, size);
        copy.copy_from_slice(slice::from_raw_parts(&raw const trampoline_start, size));
        copy.put_u64(size - 16, &raw const page_tables as u64);
        copy.put_u64(size - 8, &raw const other_cpu_entry as u64);
    }
    lapic::start_all_others((TRAMPOLINE / PAGE) as u8);
    let deadline = host_timer::now() + 60_000_000_000;
    while !(0..count).all(|index| Mailbox::of(index).is_announced()) {
        if host_timer::now() > deadline {
            return Err("a processor did not start".into());
        }
        host_timer::nap();
    }
    Ok(())
}

/// The secrets page (firmware ABI, 8.17.2.5).
fn secrets_page(entropy: &[u8; 32]) -> Page {
    let mut page = [0; PAGE as usize];
    page.put_u32(0, 3);
    page.put_u32(8, cpuid::SIGNATURE);
    for vmpl in 0..VMPLS {
        page.put(0x20 + 32 * vmpl, &amd_sp::vmpck(entropy, vmpl));
    }
    page
}

fn setting(name: &str) -> Option<Vec<u8>> {
    fw_cfg::file(&format!("opt/snp-sim/{name}"))
}

fn launch(
    mut arena: Arena,
    mut layout: Layout,
    module: &[u8],
) -> Result<(Machine, &'static mut Page), String> {
    let options = Options::parse(setting)?;
    let habits = Habits::parse(setting)?;
    hostile::begin(Misdeeds::parse(setting)?);
    if options.count_instructions && hostile::is_active() {
        return Err("count-instructions does not work with hostile".into());
    }
    let spare = usize::from(options.parallel);
    let cpus = usize::from(fw_cfg::cpu_count()) - spare;
    if cpus == 0 {
        return Err("parallel needs one processor more than there are vCPUs".into());
    }
    if cpus > MAX_CPUS {
        return Err(format!("the simulator takes at most {MAX_CPUS} vCPUs"));
    }
    if options.count_instructions && (cpus != 1 || !host_timer::counts_instructions()) {
        return Err("count-instructions needs one vCPU, and QEMU's -icount shift=0".into());
    }
    if layout.high_end > ADDRESS_LIMIT / 4 {
        return Err("the simulator takes at most 126 GiB of memory".into());
    }
    let pages = layout.ram_bytes() / PAGE;
    // SAFETY: the arena gives each range to nobody else, and zero is a valid RMP entry.
    let (file, entries) = unsafe {
        let file = arena.take(module.len() as u64) as *mut u8;
        let entries = arena.take_zeroed(2 * pages);
        (
            slice::from_raw_parts_mut(file, module.len()),
            slice::from_raw_parts_mut(entries as *mut _, pages as usize),
        )
    };
    file.copy_from_slice(module);
    let stacks = arena.take(STACK_SIZE * (cpus + spare - 1) as u64);
    STACKS.store(stacks, Ordering::SeqCst);
    let directories = arena.take_zeroed(NestedTables::directory_bytes(&layout));
    let tables = arena.take(NestedTables::table_bytes(&layout));
    // SAFETY: the arena gives the range to nobody else, and no other processor runs yet.
    unsafe { flash::map(&raw const page_tables as u64, arena.take(flash::ROOM)) };
    layout
        .withhold_from(arena.bottom & !(LARGE_PAGE - 1))
        .ok_or("the BIOS's memory map does not hold the simulator")?;
    let layout: &'static Layout = Box::leak(Box::new(layout));
    // SAFETY: both ranges have the sizes asked for, and only the tables use them.
    let nested = unsafe { NestedTables::new(layout, directories, tables, options.trap_devices) };
    host_timer::calibrate();
    start_other_cpus(cpus, spare)?;

    let entropy = cpu::random();
    let mut rmp = Rmp::new(layout, entries, options.host_pages);
    let host = igvm::Host {
        ram: &hostile::memory_map(&layout.usable),
        vcpus: cpus as u32,
        cpuid: &cpuid::page(cpu::cpuid),
        secrets: &secrets_page(&entropy),
        options: &options,
    };
    let launched = igvm::launch(file, &host, |gpa, page| {
        rmp.launch_page(gpa);
        // SAFETY: the launch places pages only in the guest's RAM.
        unsafe { memory::write(gpa, page) };
    })?;
    let settings = amd_sp::Settings::parse(|name| match name {
        "id-block" => setting(name).or_else(|| launched.id_block.clone()),
        _ => setting(name),
    });
    let launch = amd_sp::Launch {
        measurement: launched.measurement,
        policy: launched.policy,
        entropy,
    };
    let amd_sp = settings.and_then(|settings| AmdSp::launch(settings, &launch));
    let amd_sp = amd_sp.map_err(|error| error.to_string())?;
    events::launch(&launched.measurement);
    let machine = Machine {
        layout,
        cpus,
        roots: core::array::from_fn(|vmpl| nested.root(vmpl)),
        intercepts: crate::svm::Intercepts::new(options.trap_devices),
        memory: Mutex::new(Memory::new(layout, rmp, nested)),
        amd_sp: Mutex::new(amd_sp),
        options,
        habits,
    };
    Ok((machine, Box::leak(Box::new(launched.vmsa))))
}
