use nestedsgx_snp_model::layout::Layout;
use nestedsgx_snp_model::rmp::{Access, Entry, Failure, HostPages, Rmp, Size, Verdict};

const REGION: u64 = 0x20_0000;

fn with_rmp(test: impl FnOnce(&mut Rmp<'_>)) {
    let mut layout = Layout::new(std::iter::once(0x10_0000..0x7f_0000));
    layout.withhold_from(0x60_0000).unwrap();
    let mut entries = vec![Entry::default(); layout.ram_bytes() as usize / 4096];
    test(&mut Rmp::new(&layout, &mut entries, HostPages::Large));
}

#[test]
fn a_page_that_the_host_takes_back_loses_validation_and_permissions() {
    with_rmp(|rmp| {
        rmp.make_private(REGION, Size::Large);
        rmp.pvalidate(REGION, Size::Large, true).unwrap();
        rmp.rmpadjust(REGION, Size::Large, 0, 0xf01, false).unwrap();
        rmp.make_shared(REGION, Size::Small);
        rmp.make_private(REGION, Size::Small);
        assert_eq!(
            rmp.check(REGION, true, 0, Access::Read),
            Verdict::NotValidated
        );
        assert_eq!(
            rmp.pvalidate(REGION, Size::Large, true),
            Err(Failure::SizeMismatch)
        );
        assert_eq!(rmp.pvalidate(REGION, Size::Small, true), Ok(true));
        assert!(matches!(
            rmp.check(REGION, true, 1, Access::Read),
            Verdict::Violation(_)
        ));
        assert_eq!(
            rmp.check(REGION + 4096, true, 1, Access::Write),
            Verdict::Allowed
        );
    });
}

#[test]
fn rescinding_a_page_leaves_its_permissions() {
    with_rmp(|rmp| {
        rmp.launch_page(REGION);
        rmp.rmpadjust(REGION, Size::Small, 0, 0x101, false).unwrap();
        rmp.pvalidate(REGION, Size::Small, false).unwrap();
        assert_eq!(
            rmp.check(REGION, true, 1, Access::Read),
            Verdict::NotValidated
        );
        rmp.pvalidate(REGION, Size::Small, true).unwrap();
        assert_eq!(rmp.check(REGION, true, 1, Access::Read), Verdict::Allowed);
    });
}

#[test]
fn only_vmpl0_makes_a_vmsa() {
    with_rmp(|rmp| {
        rmp.launch_page(REGION);
        rmp.rmpadjust(REGION, Size::Small, 0, 0xf01, false).unwrap();
        rmp.rmpadjust(REGION, Size::Small, 1, 0x1_0002, false)
            .unwrap();
        assert!(!rmp.entry(REGION).unwrap().is_vmsa());
        rmp.rmpadjust(REGION, Size::Small, 0, 0x1_0001, false)
            .unwrap();
        assert!(rmp.entry(REGION).unwrap().is_vmsa());
    });
}

#[test]
fn no_large_page_reaches_into_the_simulator() {
    with_rmp(|rmp| {
        assert!(rmp.covers(0x7f_0000, Size::Small));
        assert!(!rmp.covers(0x7f_0000, Size::Large));
        assert_eq!(rmp.entry(0x60_0000), None);
    });
}
