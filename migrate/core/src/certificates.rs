//! This chip's certificates, which a peer needs to check our report.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_abi::protocol::migration::MAX_CERTIFICATES;
use nestedsgx_abi::snp_report::{AttestationReport, SigningKey};
use nestedsgx_attest::Collateral;
use nestedsgx_attest_core::cert_table::{self, CertTable, Guid};
use nestedsgx_attest_core::verify::{Certificate, Role, key_name, signing_certificate};
use zerocopy::FromBytes;

/// Where the operator's certificates are, unless an option says otherwise. It need not exist.
pub const DEFAULT: &str = "/etc/nestedsgx/certs";
const TABLE_ENTRY: usize = 24;

/// The certificates in the operator's file or folder.
pub fn supplied(path: Option<&Path>) -> Result<Vec<Certificate>> {
    let Some(path) = path.or(Some(Path::new(DEFAULT)).filter(|path| path.exists())) else {
        return Ok(Vec::new());
    };
    let collateral = Collateral::load(path).context("cannot read the chip's certificates")?;
    Ok(collateral.certificates)
}

fn ask_host(request: &Path) -> std::io::Result<Vec<u8>> {
    let level = fs::read(request.join("privlevel_floor"))?;
    fs::write(request.join("privlevel"), level)?;
    fs::write(request.join("inblob"), [0; 64])?;
    // configfs takes the blob at the file's last close. A child that another thread has just forked
    // holds the file until its `exec`, and the request is invalid meanwhile.
    for _ in 0..200 {
        match fs::read(request.join("auxblob")) {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            result => return result,
        }
    }
    fs::read(request.join("auxblob"))
}

/// The certificates that the host attaches to an extended report.
fn attached() -> Result<Vec<Certificate>> {
    let made = tempfile::Builder::new()
        .prefix("nestedsgx-")
        .tempdir_in("/sys/kernel/config/tsm/report");
    // The files in it cannot be removed, as dropping it would try to.
    let request = made.context("load sev-guest, and mount configfs")?.keep();
    let table = ask_host(&request);
    fs::remove_dir(&request)?;
    Ok(Collateral::from_table(&CertTable::parse(&table?)?)?.certificates)
}

fn pack(entries: &[(Guid, &Certificate)]) -> Vec<u8> {
    let (mut head, mut values) = (Vec::new(), Vec::new());
    let start = (entries.len() + 1) * TABLE_ENTRY;
    for (guid, certificate) in entries {
        head.extend(guid);
        head.extend(((start + values.len()) as u32).to_le_bytes());
        head.extend((certificate.der().len() as u32).to_le_bytes());
        values.extend(certificate.der());
    }
    head.resize(start, 0);
    [head, values].concat()
}

/// The chain above the key that signed `report`, as far as `heap` has it. A peer has AMD's roots
/// built in, and judges the chain itself.
fn choose(report: &AttestationReport, heap: &[Certificate]) -> Option<Vec<u8>> {
    let signing = signing_certificate(report, heap).filter(|one| one.signed_report(report))?;
    let above = |below: &Certificate, role| {
        heap.iter()
            .find(|one| one.role() == role && below.names_as_issuer(one))
    };
    let intermediate = above(signing, Role::Intermediate);
    let root = intermediate.and_then(|below| above(below, Role::Root));
    let mut entries = vec![match report.signing_key()? {
        SigningKey::Vcek => (cert_table::VCEK, signing),
        SigningKey::Vlek => (cert_table::VLEK, signing),
        SigningKey::Csvcek => return None,
    }];
    entries.extend(intermediate.map(|one| (cert_table::ASK, one)));
    entries.extend(root.map(|one| (cert_table::ARK, one)));
    Some(pack(&entries))
}

fn table_from(
    report: &[u8],
    supplied: &[Certificate],
    attached: impl FnOnce() -> Result<Vec<Certificate>>,
) -> Result<Vec<u8>> {
    let (report, _) = AttestationReport::read_from_prefix(report)
        .map_err(|_| anyhow!("a report is cut short"))?;
    let key = key_name(report.signing_key().context("the report is not signed")?);
    let mut heap = supplied.to_vec();
    // A host that fails is no obstacle if the operator has what is needed.
    let host = match attached() {
        Ok(more) if more.is_empty() => "its host attaches none to reports".into(),
        Ok(more) => {
            heap.extend(more);
            "its host attaches one of another chip or TCB".into()
        }
        Err(error) => format!("its host cannot be asked ({error:#})"),
    };
    let operator = match supplied.is_empty() {
        true => "",
        false => ", and those supplied are not for this chip and its reported TCB",
    };
    let table = choose(&report, &heap).with_context(|| {
        format!(
            "the machine lacks its {key} certificate: {host}{operator}. \
             Put it in {DEFAULT}, or name it with --certs"
        )
    })?;
    ensure!(
        table.len() <= MAX_CERTIFICATES,
        "the chip's certificates take more than {MAX_CERTIFICATES} bytes"
    );
    Ok(table)
}

/// A certificate table that vouches for `report`, which is this machine's. The operator's
/// certificates come before the host's. They are at `path`, or else at [`DEFAULT`]: a file or a
/// folder, in PEM or DER, which may hold a whole fleet's.
pub fn table(report: &[u8], path: Option<&Path>) -> Result<Vec<u8>> {
    table_from(report, &supplied(path)?, attached)
}

#[cfg(test)]
mod tests {
    use super::*;
    use nestedsgx_attest_core::quote::Quote;
    use zerocopy::IntoBytes;

    const QUOTE: &[u8] = include_bytes!("../../../attest/samples/quote.bin");
    const FOREIGN: &[u8] = include_bytes!("../../../attest/core/roots/milan-ask.der");

    /// A report, and its VCEK, ASK and ARK.
    fn sample() -> (Vec<u8>, Vec<Certificate>) {
        let quote = Quote::parse(QUOTE).unwrap();
        let chain = Collateral::from_table(&quote.certificates()).unwrap();
        (quote.snp_report().as_bytes().into(), chain.certificates)
    }

    fn entries(table: &[u8]) -> Vec<Option<Vec<u8>>> {
        let table = CertTable::parse(table).unwrap();
        let guids = [cert_table::VCEK, cert_table::ASK, cert_table::ARK];
        guids.map(|guid| table.get(&guid).map(Vec::from)).into()
    }

    #[test]
    fn the_chain_is_picked_from_the_operator_and_the_host() {
        let (report, chain) = sample();
        let whole: Vec<_> = chain.iter().map(|one| Some(one.der().into())).collect();
        let mut heap = chain.clone();
        heap.push(Certificate::from_der(FOREIGN).unwrap());
        heap.reverse();
        let tables = [
            table_from(&report, &heap, || Ok(Vec::new())),
            table_from(&report, &heap, || Err(anyhow!("no"))),
            table_from(&report, &[], || Ok(heap.clone())),
            table_from(&report, &chain[..1], || Ok(chain[1..].into())),
        ];
        for table in tables {
            assert_eq!(entries(&table.unwrap()), whole);
        }
        let alone = table_from(&report, &chain[..1], || Ok(Vec::new())).unwrap();
        assert_eq!(entries(&alone), [whole[0].clone(), None, None]);
    }

    #[test]
    fn a_missing_or_foreign_vcek_is_named() {
        let (mut report, chain) = sample();
        let cause = |report: &[u8], supplied| {
            let error = table_from(report, supplied, || Ok(Vec::new())).unwrap_err();
            error.to_string()
        };
        assert!(cause(&report, &[]).contains("VCEK certificate: its host attaches none"));
        report[0x1a0] ^= 1;
        assert!(cause(&report, &chain).contains("not for this chip"));
    }
}
