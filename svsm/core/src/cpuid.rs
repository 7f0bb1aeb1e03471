//! Reading the CPUID page that the AMD-SP validated, and making the guest's from it.

use nestedsgx_abi::snp::cpuid::{CpuidFunction, CpuidPage, MAX_FUNCTIONS};
use zerocopy::FromZeros;

/// The index of EAX in a CPUID leaf's output.
pub const EAX: usize = 0;
/// The index of EBX.
pub const EBX: usize = 1;
/// The index of ECX.
pub const ECX: usize = 2;
/// The index of EDX.
pub const EDX: usize = 3;

const XSAVE: u32 = 0xd;
const SGX: u32 = 0x12;
/// The CPUID leaf that gives the TSC's frequency.
pub const TSC_FREQUENCY: u32 = 0x15;

/// Leaves that describe what no SNP guest has (Intel's cache descriptors, `MONITOR`, nested SVM)
/// or give only hints. They go first when the table is full.
const EXPENDABLE: [u32; 7] = [
    2,
    5,
    0x8000_000a,
    0x8000_0019,
    0x8000_001a,
    0x8000_001b,
    0x8000_0022,
];

/// State components that go together, and the feature bit that is useless without them.
const COMPONENT_FEATURES: [(u64, u32, usize, u32); 5] = [
    (0b100, 1, ECX, 28),
    (0b1_1000, 7, EBX, 14),
    (0b1110_0000, 7, EBX, 16),
    (1 << 9, 7, ECX, 3),
    (0b11 << 11, 7, ECX, 7),
];

/// The error when a CPUID page has no room for an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableFull;

fn selects(function: &CpuidFunction, leaf: u32, subleaf: u32) -> bool {
    let indexed = matches!(
        leaf,
        4 | 7 | 0xb | 0xd | 0xf | 0x10 | 0x12 | 0x8000_001d | 0x8000_0020 | 0x8000_0026
    );
    function.eax_in == leaf && (!indexed || function.ecx_in == subleaf)
}

fn functions(page: &CpuidPage) -> &[CpuidFunction] {
    &page.functions[..MAX_FUNCTIONS.min(page.count as usize)]
}

/// The output of a CPUID leaf. A leaf that the page leaves out reads as zeros, as it does for
/// Linux.
pub fn lookup(page: &CpuidPage, leaf: u32, subleaf: u32) -> [u32; 4] {
    let found = functions(page)
        .iter()
        .find(|function| selects(function, leaf, subleaf));
    found.map_or([0; 4], |function| function.output)
}

/// The output of a CPUID leaf for the firmware's own code, which has turned `XSAVE` on. The
/// cryptographic crates ask what the processor has, and the host has no say in the answer.
pub fn own_lookup(page: &CpuidPage, leaf: u32, subleaf: u32) -> [u32; 4] {
    const OSXSAVE: u32 = 1 << 27;
    let mut output = lookup(page, leaf, subleaf);
    if leaf == 1 {
        output[ECX] |= OSXSAVE;
    }
    output
}

/// The name of a processor feature that the firmware needs and the page does not show.
pub fn missing_feature(page: &CpuidPage) -> Option<&'static str> {
    [
        (1, ECX, 26, "XSAVE"),
        (1, ECX, 30, "RDRAND"),
        (7, EBX, 0, "FSGSBASE"),
        (7, EBX, 7, "SMEP"),
        (7, EBX, 20, "SMAP"),
        (7, ECX, 2, "UMIP"),
        (7, ECX, 3, "PKU"),
        (0x8000_0001, EDX, 26, "1 GiB pages"),
    ]
    .into_iter()
    .find_map(|(leaf, register, bit, name)| {
        (lookup(page, leaf, 0)[register] & (1 << bit) == 0).then_some(name)
    })
}

/// A state component's offset and size in the standard `XSAVE` format. Sizes come from here, never
/// from sub-leaf 0, whose EBX holds only for the XCR0 that the host asked about.
pub fn component(page: &CpuidPage, number: u32) -> (u32, u32) {
    let [size, offset, ..] = lookup(page, XSAVE, number);
    (offset, size)
}

/// The state components, user and supervisor, that have a sub-leaf, as have their partners.
fn described_components(page: &CpuidPage) -> u64 {
    let described = (2..64).filter(|&number| component(page, number).1 != 0);
    let mut mask = described.fold(0b11u64, |mask, number| mask | (1 << number));
    for (group, ..) in COMPONENT_FEATURES {
        if mask & group != group {
            mask &= !group;
        }
    }
    // AVX-512 builds on AVX.
    if mask & 0b100 == 0 {
        mask & !0b1110_0000
    } else {
        mask
    }
}

/// The bits that XCR0 may have.
pub fn supported_xcr0(page: &CpuidPage) -> u64 {
    let [low, _, _, high] = lookup(page, XSAVE, 0);
    ((u64::from(high) << 32) | u64::from(low)) & described_components(page)
}

fn edit(page: &mut CpuidPage, leaf: u32, subleaf: u32, change: impl Fn(&mut [u32; 4])) {
    let matching = page
        .functions
        .iter_mut()
        .filter(|function| selects(function, leaf, subleaf));
    matching.for_each(|function| change(&mut function.output));
}

/// Adds a basic leaf, and raises the highest basic leaf to it.
pub fn add(
    page: &mut CpuidPage,
    leaf: u32,
    subleaf: u32,
    output: [u32; 4],
) -> Result<(), TableFull> {
    let listed = functions(page);
    let index = match listed
        .iter()
        .position(|function| selects(function, leaf, subleaf))
    {
        Some(index) => index,
        None if listed.len() < MAX_FUNCTIONS => listed.len(),
        None => listed
            .iter()
            .position(|function| EXPENDABLE.contains(&function.eax_in))
            .ok_or(TableFull)?,
    };
    page.count = page.count.max(index as u32 + 1);
    page.functions[index] = CpuidFunction {
        eax_in: leaf,
        ecx_in: subleaf,
        output,
        ..Default::default()
    };
    edit(page, 0, 0, |output| output[EAX] = output[EAX].max(leaf));
    Ok(())
}

/// The guest's table: the validated one, with SGX, and without state that it does not describe.
pub fn guest_table(own: &CpuidPage, sgx_cpuid: &[[u32; 4]]) -> Result<CpuidPage, TableFull> {
    let mut page = CpuidPage::new_zeroed();
    for function in functions(own) {
        if function.output != [0; 4] && function.eax_in != SGX {
            page.functions[page.count as usize] = *function;
            page.count += 1;
        }
    }

    let described = described_components(own);
    let (low, high) = (described as u32, (described >> 32) as u32);
    edit(&mut page, XSAVE, 0, |output| {
        [output[EAX], output[EDX]] = [output[EAX] & low, output[EDX] & high]
    });
    edit(&mut page, XSAVE, 1, |output| {
        [output[ECX], output[EDX]] = [output[ECX] & low, output[EDX] & high]
    });
    for (group, leaf, register, bit) in COMPONENT_FEATURES {
        if described & group == 0 {
            edit(&mut page, leaf, 0, |output| output[register] &= !(1 << bit));
        }
    }

    // SGX, and flexible launch control.
    edit(&mut page, 7, 0, |output| {
        output[EBX] |= 1 << 2;
        output[ECX] |= 1 << 30;
    });
    for (subleaf, &output) in (0..).zip(sgx_cpuid) {
        if output != [0; 4] {
            add(&mut page, SGX, subleaf, output)?;
        }
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SGX_CPUID: [[u32; 4]; 4] = [
        [3, 1, 0, 0x2424],
        [0xb6, 0, 7, 0],
        [1, 0, 0x400_0001, 0],
        [0; 4],
    ];

    fn table(entries: &[(u32, u32, [u32; 4])]) -> CpuidPage {
        let mut page = CpuidPage::new_zeroed();
        for (function, &(eax_in, ecx_in, output)) in page.functions.iter_mut().zip(entries) {
            *function = CpuidFunction {
                eax_in,
                ecx_in,
                output,
                ..Default::default()
            };
        }
        page.count = entries.len() as u32;
        page
    }

    /// AVX and PKRU are described. AVX-512 lacks one sub-leaf, and shadow stacks both.
    fn milan() -> Vec<(u32, u32, [u32; 4])> {
        vec![
            (0, 0, [0x10, 1, 2, 3]),
            (1, 0, [0xa00f11, 0, (1 << 26) | (1 << 28) | (1 << 30), 0]),
            (7, 0, [0, 0x11_0081, 0x8c, 0]),
            (XSAVE, 0, [0x2e7, 0x240, 0x988, 0]),
            (XSAVE, 1, [0xf, 0x240, 0x1800, 0]),
            (XSAVE, 2, [0x100, 0x240, 0, 0]),
            (XSAVE, 5, [0x40, 0x340, 0, 0]),
            (XSAVE, 6, [0x200, 0x380, 0, 0]),
            (XSAVE, 9, [8, 0x980, 0, 0]),
            (0x8000_0001, 0, [0, 0, 0, 1 << 26]),
        ]
    }

    #[test]
    fn the_guest_sees_sgx() {
        let guest = guest_table(&table(&milan()), &SGX_CPUID).unwrap();
        assert_eq!(lookup(&guest, 0, 0), [SGX, 1, 2, 3]);
        let [_, ebx, ecx, _] = lookup(&guest, 7, 0);
        assert_eq!((ebx & 4, ecx >> 30), (4, 1));
        assert!(
            (0..4)
                .map(|subleaf| lookup(&guest, SGX, subleaf))
                .eq(SGX_CPUID)
        );
    }

    #[test]
    fn state_without_its_subleaves_is_not_advertised() {
        let own = table(&milan());
        assert_eq!(supported_xcr0(&own), 0x207);
        let guest = guest_table(&own, &SGX_CPUID).unwrap();
        assert_eq!(lookup(&guest, XSAVE, 0)[EAX], 0x207);
        assert_eq!(lookup(&guest, XSAVE, 1)[ECX], 0);
        let [_, ebx, ecx, _] = lookup(&guest, 7, 0);
        assert_eq!((ebx & (1 << 16), ecx & 0x88), (0, 8));
    }

    #[test]
    fn the_firmwares_own_code_sees_that_xsave_is_on() {
        let page = table(&milan());
        assert_eq!(
            own_lookup(&page, 1, 0)[ECX],
            lookup(&page, 1, 0)[ECX] | (1 << 27)
        );
        assert_eq!(own_lookup(&page, 7, 0), lookup(&page, 7, 0));
    }

    #[test]
    fn component_sizes_do_not_come_from_the_smallest_entry() {
        assert_eq!(component(&table(&milan()), 2), (0x240, 0x100));
    }

    #[test]
    fn a_full_table_gives_up_only_leaves_that_no_guest_needs() {
        let needed = |entries: &mut Vec<_>| {
            let room = (MAX_FUNCTIONS - entries.len()) as u32;
            entries.extend((0..room).map(|subleaf| (0x8000_001d, subleaf, [1; 4])));
        };
        let mut entries = milan();
        entries.extend([(2, 0, [1; 4]), (3, 0, [0; 4]), (0x8000_000a, 0, [1; 4])]);
        needed(&mut entries);
        let guest = guest_table(&table(&entries), &SGX_CPUID).unwrap();
        assert_eq!(lookup(&guest, SGX, 2), SGX_CPUID[2]);
        for (leaf, subleaf, _) in entries
            .iter()
            .filter(|entry| ![2, 3, 0x8000_000a].contains(&entry.0))
        {
            assert_ne!(lookup(&guest, *leaf, *subleaf), [0; 4]);
        }

        let mut entries = milan();
        needed(&mut entries);
        assert_eq!(
            guest_table(&table(&entries), &SGX_CPUID).err(),
            Some(TableFull)
        );
    }

    #[test]
    fn a_missing_processor_feature_is_named() {
        let mut entries = milan();
        assert_eq!(missing_feature(&table(&entries)), None);
        entries[2].2[EBX] &= !(1 << 20);
        assert_eq!(missing_feature(&table(&entries)), Some("SMAP"));
    }

    #[test]
    fn a_count_past_the_table_reads_no_further() {
        let mut page = table(&milan());
        page.count = u32::MAX;
        assert_eq!(lookup(&page, 0x99, 0), [0; 4]);
    }
}
