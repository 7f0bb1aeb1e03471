//! Intel's results for quotes from chips under a test authority, which the simulator cannot make.

use nestedsgx_attest::Product;
use nestedsgx_attest_authority as authority;
use nestedsgx_attest_core::quote::{self, Contents};

use crate::judge::judge_with;
use crate::{QuoteResult, Status};
use authority::{Chip, ec_key};

const REFUSED: Result<QuoteResult, (Status, QuoteResult)> =
    Err((Status::TcbMismatch, QuoteResult::Unspecified));

fn firmware(byte: &str) -> String {
    format!("measurement = '{}'\n", byte.repeat(48))
}

fn judge(outdated: bool, settings: &str) -> Result<QuoteResult, (Status, QuoteResult)> {
    let mut chip = Chip::new(Product::Genoa);
    chip.report.report_data = quote::aik_report_data(ec_key(2).verifying_key());
    if outdated {
        chip.report.launch_tcb.0[6] = 0x1a;
    }
    let mut report_body = [0; 384];
    report_body[..8].copy_from_slice(&chip.report.committed_tcb.0);
    let contents = Contents {
        report_body: &report_body,
        snp_report: &chip.signed_report(),
        policy: None,
        restored: false,
        floors: Default::default(),
        root_mitigations: chip.report.launch_mit_vector,
        certificates: Default::default(),
    };
    let mut out = [0; quote::MAX_SIZE];
    let size = quote::encode(&contents, &ec_key(2), &mut out).unwrap();
    let mut verifier = chip.verifier(&[&chip.certificate()]);
    verifier.expect_toml(settings.as_bytes()).unwrap();
    judge_with(verifier, &out[..size])
        .map(|(result, _)| result)
        .map_err(|refusal| (refusal.status, refusal.result))
}

#[test]
fn an_outdated_chip_is_out_of_date_unless_the_settings_allow_it() {
    assert_eq!(judge(false, &firmware("4d")), Ok(QuoteResult::Ok));
    assert_eq!(judge(true, &firmware("4d")), Ok(QuoteResult::OutOfDate));
    let allowed = firmware("4d") + "allow-outdated = true";
    assert_eq!(judge(true, &allowed), Ok(QuoteResult::Ok));
}

#[test]
fn out_of_date_never_hides_a_refusal() {
    assert_eq!(judge(true, &firmware("4e")), REFUSED);
    let least = firmware("4d") + "min-tcb = 'snp=27'";
    assert_eq!(judge(true, &least), REFUSED);
}

#[test]
fn settings_that_name_no_firmware_accept_no_quote() {
    for outdated in [false, true] {
        assert_eq!(judge(outdated, "allow-simulated = true"), REFUSED);
    }
}
