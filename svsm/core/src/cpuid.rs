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

const CACHE_DESCRIPTORS: u32 = 2;
const CACHES: u32 = 4;
const XSAVE: u32 = 0xd;
const SGX: u32 = 0x12;
/// The CPUID leaf that gives the TSC's frequency.
pub const TSC_FREQUENCY: u32 = 0x15;

/// Leaves that describe what no SNP guest has (`MONITOR`, nested SVM) or give only hints. They go
/// first when the table is full.
const EXPENDABLE: [u32; 6] = [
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

/// The sub-leaves of Intel's leaf 4 for the caches that AMD's leaves 0x8000_0005 and 6 describe.
fn intel_caches(page: &CpuidPage) -> impl Iterator<Item = [u32; 4]> {
    const SELF_INITIALIZING: u32 = 1 << 8;
    let [_, _, data, code] = lookup(page, 0x8000_0005, 0);
    let [_, _, second, third] = lookup(page, 0x8000_0006, 0);
    // Code 9 refers to a leaf that the host may leave out. Zen's third level has 16 ways.
    const WAYS: [u32; 16] = [1, 1, 2, 3, 4, 6, 8, 1, 16, 16, 32, 48, 64, 96, 128, 1];
    let ways = |word: u32| WAYS[(word >> 12 & 0xf) as usize];
    let other_threads = (lookup(page, 1, 0)[EBX] >> 16 & 0xff).saturating_sub(1);
    let shared = other_threads << 14;
    // The type and level as in EAX, AMD's word, the size in KiB, and the ways.
    [
        (0x21, data, data >> 24, data >> 16 & 0xff),
        (0x22, code, code >> 24, code >> 16 & 0xff),
        (0x43, second, second >> 16, ways(second)),
        (0x63 | shared, third, (third >> 18) * 512, ways(third)),
    ]
    .into_iter()
    .filter_map(|(kind, word, kib, ways)| {
        let line = word & 0xff;
        let sets = (u64::from(kib) * 1024).checked_div((ways * line).into())?;
        let last_set = u32::try_from(sets.checked_sub(1)?).ok()?;
        let shape = (ways - 1) << 22 | (line - 1);
        Some([kind | SELF_INITIALIZING, shape, last_set, 0])
    })
}

/// Describes the caches in Intel's leaves too, if that leaves room for the TSC's frequency.
///
/// Gramine tells its programs that the processor is Intel's, so their glibc reads these leaves, and
/// sizes `memcpy`'s strides by them. Linux reads them only under Intel's name.
fn add_intel_caches(page: &mut CpuidPage, own: &CpuidPage) -> Result<(), TableFull> {
    /// One round of descriptors, of which the only one says to read leaf 4.
    const SEE_LEAF_4: [u32; 4] = [0xff01, 0, 0, 0];
    let needed = (functions(page).iter()).filter(|function| !EXPENDABLE.contains(&function.eax_in));
    if needed.count() + intel_caches(own).count() + 2 > MAX_FUNCTIONS {
        return Ok(());
    }
    add(page, CACHE_DESCRIPTORS, 0, SEE_LEAF_4)?;
    (intel_caches(own).zip(0..)).try_for_each(|(cache, index)| add(page, CACHES, index, cache))
}

/// The guest's table: the validated one, with SGX and Intel's leaves for the caches, and without
/// state that it does not describe.
pub fn guest_table(own: &CpuidPage, sgx_cpuid: &[[u32; 4]]) -> Result<CpuidPage, TableFull> {
    let mut page = CpuidPage::new_zeroed();
    for function in functions(own) {
        if function.output != [0; 4] && !matches!(function.eax_in, CACHE_DESCRIPTORS | CACHES | SGX)
        {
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
    add_intel_caches(&mut page, own)?;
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

    /// As an EPYC 7763 gives them: 32 KiB twice, 512 KiB and 256 MiB.
    const AMD_CACHES: [(u32, u32, [u32; 4]); 2] = [
        (0x8000_0005, 0, [0, 0, 0x2008_0140, 0x2008_0140]),
        (0x8000_0006, 0, [0, 0, 0x0200_6140, 0x0800_9140]),
    ];

    /// The level, type, ways, line size and KiB of each cache, decoded as Intel's SDM says.
    fn caches(page: &CpuidPage) -> Vec<[u64; 5]> {
        let leaves = (0..).map(|index| lookup(page, CACHES, index).map(u64::from));
        let decode = |[a, b, c, _]: [u64; 4]| {
            let (ways, partitions, line) = ((b >> 22) + 1, (b >> 12 & 0x3ff) + 1, (b & 0xfff) + 1);
            let kib = ways * partitions * line * (c + 1) / 1024;
            [a >> 5 & 7, a & 0x1f, ways, line, kib]
        };
        leaves.map(decode).take_while(|it| it[1] != 0).collect()
    }

    #[test]
    fn intels_leaves_describe_amds_caches_under_amds_name() {
        let hosts = [(2, 0, [1; 4]), (4, 4, [0x21; 4])];
        let own = table(&[&milan()[..], &AMD_CACHES, &hosts].concat());
        let guest = guest_table(&own, &SGX_CPUID).unwrap();
        assert_eq!(lookup(&guest, 0, 0)[EBX..], lookup(&own, 0, 0)[EBX..]);
        assert_eq!(lookup(&guest, 2, 0), [0xff01, 0, 0, 0]);
        let expected = [
            [1, 1, 8, 64, 32],
            [1, 2, 8, 64, 32],
            [2, 3, 8, 64, 512],
            [3, 3, 16, 64, 256 << 10],
        ];
        assert_eq!(caches(&guest), expected);
    }

    #[test]
    fn a_cache_that_cannot_be_is_left_out() {
        // No size, no line, and more sets than a register holds.
        for third in [0x8140, 0x0800_8100, 0xfffc_1101] {
            let mut entries = [&milan()[..], &AMD_CACHES].concat();
            entries.last_mut().unwrap().2[EDX] = third;
            let guest = guest_table(&table(&entries), &SGX_CPUID).unwrap();
            assert_eq!(caches(&guest).len(), 3);
        }
    }

    #[test]
    fn the_caches_are_described_whole_or_not_at_all_and_leave_room_for_the_tsc() {
        for (others, described) in [(43, 4), (44, 0)] {
            let mut entries = [&milan()[..], &AMD_CACHES].concat();
            entries.push((EXPENDABLE[1], 0, [1; 4]));
            entries.extend((0..others).map(|subleaf| (0x8000_001d, subleaf, [1; 4])));
            let mut guest = guest_table(&table(&entries), &SGX_CPUID).unwrap();
            assert_eq!(add(&mut guest, TSC_FREQUENCY, 0, [1; 4]), Ok(()));
            assert_eq!(caches(&guest).len(), described);
        }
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
