//! `bench-verify FOLDER`: times our verifier and the `sev` crate's on the report in FOLDER, and
//! prints the figures as `nestedsgx bench --json` does.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nestedsgx_attest::{Collateral, Verifier};
use serde_json::{Value, json};

const BACK_END: &str = if cfg!(feature = "openssl") {
    "openssl"
} else {
    "rustcrypto"
};
const ROUNDS: usize = 9;
const REPORTS: usize = 10;

struct Evidence {
    report: Vec<u8>,
    /// The ARK, the ASK and the VCEK, in DER.
    chain: [Vec<u8>; 3],
    /// A time at which the VCEK is valid.
    at: u64,
}

fn read(folder: &Path) -> Result<Evidence> {
    let certificate = |name| {
        let mut found = Collateral::load(&folder.join(name))?.certificates;
        found.pop().context("no certificate")
    };
    let chain = [
        certificate("ark.pem")?,
        certificate("ask.pem")?,
        certificate("vcek.der")?,
    ];
    Ok(Evidence {
        report: fs::read(folder.join("report.bin"))?,
        at: chain[2].validity().0,
        chain: chain.map(|certificate| certificate.der().to_vec()),
    })
}

fn ours(verifier: &mut Verifier, evidence: &Evidence) -> Result<()> {
    verifier.collateral = Collateral::parse(&evidence.chain.concat())?;
    let verdict = verifier.verify(&evidence.report);
    ensure!(verdict.verified(), "{verdict}");
    Ok(())
}

#[cfg(any(feature = "openssl", feature = "rustcrypto"))]
fn theirs(evidence: &Evidence) -> Result<()> {
    use sev::certs::snp::{Chain, Verifiable};
    use sev::firmware::guest::AttestationReport;
    use sev::parser::ByteParser;

    let [ark, ask, vcek] = &evidence.chain;
    let report = AttestationReport::from_bytes(&evidence.report)?;
    Ok((&Chain::from_der(ark, ask, vcek)?, &report).verify()?)
}

#[cfg(not(any(feature = "openssl", feature = "rustcrypto")))]
fn theirs(_: &Evidence) -> Result<()> {
    anyhow::bail!("build this with the feature openssl or rustcrypto")
}

fn microseconds(reports: usize, mut verify: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..reports).try_for_each(|_| verify())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / reports as f64)
}

fn compare(evidence: &Evidence, reports: usize, suffix: &str) -> Result<Value> {
    let mut verifier = Verifier::new();
    verifier.at = Some(evidence.at);
    // Published reports are from chips with the firmware of their day.
    verifier.expectations.allow_outdated = true;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        times[0].push(microseconds(reports, || ours(&mut verifier, evidence))?);
        times[1].push(microseconds(reports, || theirs(evidence))?);
    }
    let [ours, theirs] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    Ok(json!({
        "name": format!("verify.time_to_sev_{BACK_END}{suffix}"),
        "value": ours / theirs,
        "unit": "ratio",
        "method": format!(
            "native: parsing and verifying a real report and its three certificates takes us \
             {ours:.0} µs, and the sev crate on {BACK_END} {theirs:.0} µs; medians of {ROUNDS} \
             rounds of {reports}, in turns"
        ),
        "goal": "at most 1",
        "met": ours <= theirs,
    }))
}

fn main() -> Result<()> {
    let folder = PathBuf::from(
        std::env::args_os()
            .nth(1)
            .context("usage: bench-verify FOLDER")?,
    );
    let evidence = read(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let results = [
        compare(&evidence, REPORTS, "")?,
        compare(&evidence, 10 * REPORTS, ".x10")?,
    ];
    println!("{:#}", json!({ "version": 1, "results": results }));
    Ok(())
}
