use super::*;
use nestedsgx_svsm_core::launch::FIRMWARE;
use nestedsgx_svsm_core::memory_map::MemoryMap;

const MIB: u64 = 1 << 20;

/// The layout of edk2-stable202608.
const SEV: [[u32; 3]; 7] = [
    [0x80_0000, 0x9000, 1],
    [0x80_a000, 0x3000, 1],
    [0x80_d000, 0x1000, 2],
    [0x80_e000, 0x1000, 3],
    [0x80_f000, 0x1000, 4],
    [0x81_1000, 0x1_f000, 1],
    [0x81_0000, 0x1000, 0x10],
];
const IGVM: [[u32; 3]; 2] = [[0x81_2000, 0x1000, 0x100], [0, 0xc0, 0x101]];

fn with_trailer(contents: &[u8], guid: Guid) -> Vec<u8> {
    [contents, &(contents.len() as u16 + 18).to_le_bytes(), &guid].concat()
}

/// A list with no sections is left out.
fn image(sev: &[[u32; 3]], igvm: &[[u32; 3]]) -> Vec<u8> {
    let mut image = vec![0; 1024];
    let mut table = with_trailer(&[1; 8], [2; 16]);
    for (at, signature, guid, list) in [
        (0, b"ASEV", SEV_METADATA, sev),
        (256, b"IGVM", IGVM_METADATA, igvm),
    ] {
        let count = list.len() as u32;
        let header = [u32::from_le_bytes(*signature), 16 + 12 * count, 1, count];
        let words = header.iter().chain(list.as_flattened());
        let bytes: Vec<u8> = words.flat_map(|word| word.to_le_bytes()).collect();
        image[at..][..bytes.len()].copy_from_slice(&bytes);
        if count > 0 {
            table.extend(with_trailer(&(1024 - at as u32).to_le_bytes(), guid));
        }
    }
    let table = with_trailer(&table, TABLE);
    image[1024 - 32 - table.len()..1024 - 32].copy_from_slice(&table);
    image
}

fn refusal(image: &[u8]) -> Option<Error> {
    Ovmf::parse(image).err()
}

/// All in MiB. Gives each entry's start, end and type.
fn map_of(host: &[(u64, u64)], epc: Range<u64>) -> Result<Vec<(u64, u64, u16)>, Error> {
    let (mut ram, mut reserved) = (MemoryMap::default(), MemoryMap::default());
    host.iter()
        .for_each(|(start, end)| ram.push(start * MIB..end * MIB));
    let epc = epc.start * MIB..epc.end * MIB;
    let ram = ram.without(&FIRMWARE).without(&epc);
    reserved.push(FIRMWARE);
    reserved.push(epc);
    let map = Ovmf::parse(&image(&SEV, &IGVM))?.memory_map(&Handover { ram, reserved })?;
    assert_eq!(map[MAP_ENTRIES - 1].pages, 0);
    let listed = map.iter().take_while(|entry| entry.pages != 0);
    Ok(listed
        .map(|it| {
            (
                it.first_page / 256,
                (it.first_page + it.pages) / 256,
                it.kind,
            )
        })
        .collect())
}

#[test]
fn the_pages_come_from_the_metadata() {
    let image = image(&SEV, &IGVM);
    let ovmf = Ovmf::parse(&image).unwrap();
    assert_eq!(
        [ovmf.secrets, ovmf.cpuid, ovmf.calling_area],
        [0x80_d000, 0x80_e000, 0x80_f000]
    );
    assert_eq!(ovmf.map_area, 0x81_2000..0x81_20c0);
    // All but its first GHCB, which must stay shared.
    let pages: u64 = ovmf
        .sections()
        .map(|range| (range.end - range.start) / PAGE)
        .sum();
    assert_eq!(pages, 0x2f);
}

#[test]
fn other_files_and_older_builds_are_told_apart() {
    for other in [&[][..], &[0; 49], &[0; 4096], &[0xff; 4096]] {
        assert_eq!(refusal(other), Some(Error::NotOvmf));
    }
    assert_eq!(refusal(&image(&SEV, &[])), Some(Error::TooOld));
    let without_calling_area = [&SEV[..4], &SEV[5..]].concat();
    assert_eq!(
        refusal(&image(&without_calling_area, &IGVM)),
        Some(Error::TooOld)
    );
}

#[test]
fn an_image_gets_only_whole_pages_of_low_ram_and_each_once() {
    let firmware = FIXED.start as u32;
    for [start, bytes] in [
        [firmware, 0x1000],
        [firmware - 0x1000, 0x2000],
        [0xffff_f000, 0x2000],
        [0, 0x1000],
        [0x90_0000, 0],
        [0x90_0800, 0x1000],
        [0x90_0000, 0x800],
        [0x80_8000, 0x1000],
    ] {
        let mut sev = SEV;
        sev[2] = [start, bytes, kind::SECRETS];
        assert_eq!(
            refusal(&image(&sev, &IGVM)),
            Some(Error::Damaged),
            "{start:#x}"
        );
    }
    for igvm in [
        [IGVM[0], [0, 0xa8, 0x101]],
        [IGVM[0], [0x1_dff0, 0xc0, 0x101]],
        [[0x80_d000, 0x1000, 0x100], IGVM[1]],
        [[u32::MAX, 0x1000, 0x100], [u32::MAX, u32::MAX, 0x101]],
    ] {
        assert_eq!(
            refusal(&image(&SEV, &igvm)),
            Some(Error::Damaged),
            "{igvm:x?}"
        );
    }
}

#[test]
fn no_changed_byte_or_cut_leads_outside_low_ram() {
    let whole = image(&SEV, &IGVM);
    for at in 0..whole.len() {
        for value in [0, 1, 0x11, 0x80, 0xff] {
            let mut changed = whole.clone();
            changed[at] = value;
            for ovmf in [&changed, &changed[at..]].into_iter().flat_map(Ovmf::parse) {
                let pages = [ovmf.secrets, ovmf.cpuid, ovmf.calling_area].map(|at| at..at + PAGE);
                for written in pages.iter().chain([&ovmf.map_area]) {
                    assert!(ovmf.sections().any(|range| holds(&range, written)));
                }
                assert!(ovmf.sections().all(|range| holds(&LOW_RAM, &range)));
            }
        }
    }
}

#[test]
fn the_map_reserves_the_firmware_the_stub_and_the_epc() {
    let low = [(0, 128, 0), (128, 136, 1)];
    assert_eq!(
        map_of(&[(0, 2048)], 1780..2048).unwrap(),
        [low, [(136, 1780, 0), (1780, 2048, 1)]].concat()
    );
    let high = [
        (136, 2048, 0),
        (4096, 5000, 0),
        (5000, 6000, 1),
        (6000, 6001, 0),
    ];
    assert_eq!(
        map_of(&[(0, 2048), (4096, 6001)], 5000..6000).unwrap(),
        [&low[..], &high].concat()
    );
}

#[test]
fn ram_that_ovmf_cannot_use_is_refused() {
    assert_eq!(
        map_of(&[(0, 16), (17, 512)], 400..512),
        Err(Error::NoLowRam)
    );
    assert_eq!(map_of(&[(0, 2560)], 2000..2560), Err(Error::RamInPciWindow));
    let pieces = [(0, 200), (201, 202), (203, 204), (205, 206), (207, 512)];
    assert_eq!(map_of(&pieces[..4], 205..206).map(|map| map.len()), Ok(6));
    assert_eq!(map_of(&pieces, 400..512), Err(Error::TooManyRanges));
}
