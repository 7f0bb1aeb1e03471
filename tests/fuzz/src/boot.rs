//! What the host supplies at boot: the memory map, the CPUID page, and through fw_cfg the launch's
//! parameters, the kernel's header, the ACPI script and OVMF's tables. It goes through the firmware's
//! and the stub's functions in their order.
//! The code that calls those touches hardware, and is not run.

use crate::Target;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_abi::snp::cpuid::{CpuidFunction, CpuidPage};
use nestedsgx_monitor::{Processor, Region};
use nestedsgx_ovmf::Ovmf;
use nestedsgx_stub::linux::{BootParams, E820, HEADER_BYTES};
use nestedsgx_stub::{acpi, efi};
use nestedsgx_svsm_core::fw_cfg::Device;
use nestedsgx_svsm_core::layout::{Layout, Needs};
use nestedsgx_svsm_core::memory_map::{ADDRESS_LIMIT, IgvmEntry, MemoryMap};
use nestedsgx_svsm_core::parameters::Parameters;
use nestedsgx_svsm_core::tests::device::{Items, directory};
use nestedsgx_svsm_core::{cpuid, launch};
use zerocopy::{FromZeros, IntoBytes};

pub const TARGET: Target = Target { run, seeds };

/// Between the parts of an input: the memory map, the CPUID page, the two counts of vCPUs, the
/// directory, then the files.
const SEPARATOR: &[u8; 4] = b"\xffNXT";

fn parts(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(end) = memchr::memmem::find(input, SEPARATOR) {
        parts.push(&input[..end]);
        input = &input[end + 4..];
    }
    parts.push(input);
    parts
}

fn padded<T: zerocopy::FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

fn read_file(device: &Items, name: &[u8], to: &mut [u8]) -> Option<usize> {
    let file = device.find(name).ok()??;
    device.read(file.selector, to.get_mut(..file.size)?).ok()?;
    Some(file.size)
}

fn file(device: &Items, name: &str) -> Option<Vec<u8>> {
    let mut buffer = [0; 4096];
    read_file(device, name.as_bytes(), &mut buffer).map(|size| buffer[..size].to_vec())
}

fn run(input: &[u8]) -> bool {
    let [map, page, present, most, items @ ..] = &parts(input)[..] else {
        return false;
    };
    let device = Items::new([present, most], items);
    let memory = lay_out(&device, &padded(map));
    let outcomes = [
        describe_processor(&padded(page)),
        (memory.as_ref()).and_then(|memory| place_kernel(&device, &memory.ram)),
        memory.and_then(|memory| examine_ovmf(&device, &memory)),
        load_acpi(&device),
    ];
    !outcomes.contains(&None)
}

fn describe_processor(page: &CpuidPage) -> Option<()> {
    let component = |number: u32| cpuid::component(page, number);
    let processor = Processor::new(cpuid::supported_xcr0(page), 0xffff, component);
    let leaves = processor.sgx_cpuid(Region {
        start: 1 << 30,
        bytes: 1 << 26,
    });
    let mut table = cpuid::guest_table(page, &leaves).ok()?;
    let _ = cpuid::add(&mut table, cpuid::TSC_FREQUENCY, 0, [1; 4]);
    for (subleaf, leaf) in (0..).zip(leaves) {
        assert_eq!(cpuid::lookup(&table, 0x12, subleaf), leaf);
    }
    cpuid::missing_feature(page).is_none().then_some(())
}

fn lay_out(device: &Items, entries: &[IgvmEntry; 170]) -> Option<launch::Handover> {
    let parameters = Parameters::read(device).map_err(|error| error.to_string());
    let Parameters {
        vcpus,
        epc_bytes: epc,
        guest_vmpl,
        ..
    } = parameters.ok()?;
    assert!((1..=3).contains(&guest_vmpl) && (1..=launch::MAX_VCPUS).contains(&vcpus));
    let ram = MemoryMap::from_igvm(entries).map_err(|error| error.to_string());
    let ram = ram.ok()?;
    let needs = Needs {
        vcpus: (vcpus as u64 - 1) << 18,
        heap: 8 << 20,
        tables: nestedsgx_monitor::Layout::table_bytes(ram.bytes(), epc),
        epc,
    };
    let layout = Layout::plan(&ram, needs).map_err(|error| error.to_string());
    let layout = layout.ok()?;

    let guest_ram = layout.guest_ram(&ram);
    assert!(layout.record.end - layout.record.start >= guest_ram.end() / PAGE * 2);
    assert!(guest_ram.contains(&launch::GUEST_BOOT));
    let mut all: Vec<_> = guest_ram.ranges().collect();
    all.extend([launch::FIRMWARE, layout.vcpus, layout.record]);
    all.extend([layout.heap, layout.tables, layout.epc]);
    all.sort_by_key(|range| range.start);
    assert!(all.iter().all(|range| ram.contains(range)) && ram.end() <= ADDRESS_LIMIT);
    assert!(all.is_sorted_by(|lower, higher| lower.end <= higher.start));
    let mut reserved = MemoryMap::default();
    reserved.push(launch::FIRMWARE);
    reserved.push(layout.reserved);
    Some(launch::Handover {
        ram: guest_ram,
        reserved,
    })
}

fn place_kernel(device: &Items, ram: &MemoryMap) -> Option<()> {
    let kernel = device.find(b"kernel").ok()??;
    let mut header = [0; HEADER_BYTES];
    device.read(kernel.selector, &mut header).ok()?;
    let mut params = BootParams::from_header(&header).ok()?;
    kernel.size.checked_sub(params.setup_bytes())?;
    let place = params.kernel_place(launch::FIXED.end)?;
    let lazy = efi::lazy_part_after(ram, place.end, kernel.size as u64);
    let ready = efi::ready_part(ram, &lazy);
    assert_eq!(ready.bytes() + lazy.bytes(), ram.bytes());
    ready.contains(&place).then_some(())?;

    let bytes = efi::bytes_needed(&lazy);
    let free = ready.without(&place).without(&(4 << 30..u64::MAX));
    let tables = free.highest_fit(bytes as u64, PAGE)?;
    let ram = ram.without(&launch::GUEST_BOOT).without(&tables);
    params.set_efi_info(efi::write(&mut vec![0; bytes], tables.start, &ram, &lazy));
    (ram.ranges()).for_each(|range| params.add_memory(range, E820::Ram));
    Some(())
}

fn examine_ovmf(device: &Items, memory: &launch::Handover) -> Option<()> {
    let image = file(device, "ovmf")?;
    let ovmf = Ovmf::parse(&image).ok()?;
    assert!(
        ovmf.sections()
            .all(|range| range.end <= launch::FIXED.start)
    );
    // Linux can use maps that OVMF cannot.
    let _ = ovmf.memory_map(memory);
    Some(())
}

fn load_acpi(device: &Items) -> Option<()> {
    let read = |name: &[u8], to: &mut [u8]| read_file(device, name, to);
    let (script, base) = (file(device, acpi::SCRIPT)?, 0x7000);
    let rsdp = acpi::load(&script, &mut [0; 4096], base, read).ok()?;
    assert!((base..=base + 4096).contains(&rsdp));
    Some(())
}

fn name(text: &str) -> [u8; 56] {
    padded(text.as_bytes())
}

fn kernel_header() -> Vec<u8> {
    let mut header = vec![0; 0x270];
    for (at, bytes) in [
        (0x201, &b"\x6aHdrS\x0f\x02"[..]),
        (0x230, &[0, 0, 0x20, 0, 1, 0, 0x7f]),
        (0x260, &[0, 0, 0, 4]),
    ] {
        header[at..][..bytes.len()].copy_from_slice(bytes);
    }
    header
}

fn ovmf_tables() -> Vec<u8> {
    let entry = |contents: &[u8], guid: u128| {
        [
            contents,
            (contents.len() as u16 + 18).as_bytes(),
            guid.as_bytes(),
        ]
        .concat()
    };
    let sev = [1, 2, 3, 4].map(|kind: u32| [0x80_0000 + kind * 0x1000, 0x1000, kind]);
    let igvm = [[0x80_1000u32, 0x1000, 0x100], [0, 0xc0, 0x101]];
    // Each says how far from the image's end its list is.
    let pointers = [
        entry(198u32.as_bytes(), 0xcc67_bfa7_8555_5ea7_4798_984a_dc88_6566),
        entry(134u32.as_bytes(), 0x74e3_9986_b604_208a_4677_3176_784f_a70e),
    ];
    let parts: [&[u8]; 8] = [
        b"ASEV",
        [64u32, 1, 4].as_bytes(),
        sev.as_bytes(),
        b"IGVM",
        [40u32, 1, 2].as_bytes(),
        igvm.as_bytes(),
        &entry(
            &pointers.concat(),
            0x2d08_5ac5_66a3_eaba_45f7_1fb2_96b5_82de,
        ),
        &[0; 32],
    ];
    parts.concat()
}

fn cpuid_page(further_leaves: u32) -> Vec<u8> {
    let known = [
        (0, 0, [0x10, 1, 2, 3]),
        (1, 0, [!0; 4]),
        (2, 0, [1; 4]),
        (7, 0, [!0; 4]),
        (0xd, 0, [0x207, 0x240, 0x988, 0]),
        (0xd, 2, [0x100, 0x240, 0, 0]),
        (0xd, 9, [8, 0x980, 0, 0]),
        (0x8000_0001, 0, [!0; 4]),
    ];
    let further = (0..further_leaves).map(|subleaf| (4, subleaf, [1; 4]));
    let function = |(eax_in, ecx_in, output)| CpuidFunction {
        eax_in,
        ecx_in,
        output,
        ..CpuidFunction::new_zeroed()
    };
    let functions: Vec<_> = known.into_iter().chain(further).map(function).collect();
    [(functions.len() as u128).as_bytes(), functions.as_bytes()].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let (rsdp, tables) = (name("etc/acpi/rsdp"), name("etc/acpi/tables"));
    let command = |kind: u32, fields: &[&[u8]]| -> [u8; 128] {
        padded(&[kind.as_bytes(), &fields.concat()].concat())
    };
    let script = [
        command(1, &[&rsdp, &[16]]),
        command(1, &[&tables, &[64]]),
        command(2, &[&rsdp, &tables, &[4, 0, 0, 0, 4]]),
        command(3, &[&rsdp, [0u32, 0, 8].as_bytes()]),
    ];
    let files: [(_, &[u8]); 9] = [
        (
            "opt/org.nestedsgx/cpusvn",
            b"04000000000018db0100000000000000\n",
        ),
        ("opt/org.nestedsgx/epc-size", b"67108864"),
        ("opt/org.nestedsgx/guest-vmpl", b"2"),
        ("opt/org.nestedsgx/measurement", &[b'4'; 96]),
        ("kernel", &kernel_header()),
        ("ovmf", &ovmf_tables()),
        (acpi::SCRIPT, script.as_bytes()),
        ("etc/acpi/rsdp", &[1; 8]),
        ("etc/acpi/tables", &[2; 16]),
    ];
    let directory = directory(&files);
    // The second has as many ranges as a host may list, and a table that is nearly full.
    let seed = |(ranges, further_leaves): (u64, u32)| {
        let map: Vec<_> = (0..ranges).map(|n| [n << 18, 0x3_0001, 0]).collect();
        let page = cpuid_page(further_leaves);
        let mut parts = vec![map.as_bytes(), &page, &[2], &[6], &directory];
        parts.extend(files.map(|(_, bytes)| bytes));
        parts.join(&SEPARATOR[..])
    };
    [(2, 0), (24, 54)].map(seed).into()
}
