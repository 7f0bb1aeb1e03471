//! The JSON that the attesters of Confidential Containers send to Trustee. It holds the report as
//! the `sev` crate serialises it, field by field, in a form that changed with that crate's version 6.

use nestedsgx_abi::snp_report::{
    AttestationReport, ExtendedTcbVersion, GuestPolicy, Signature, TcbVersion,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use zerocopy::{FromZeros, IntoBytes};

use super::{Opened, azure};
use crate::input;

/// The components of an extended TCB version, from its first byte on.
const EXTENDED: [&str; 14] = [
    "ip_key_manager",
    "mp1",
    "art_fmc",
    "art_rt",
    "had_driver",
    "boot_driver",
    "pre_esid",
    "tmpm",
    "microcode",
    "soc_driver",
    "asp_os_driver",
    "fhp_driver",
    "dpe_driver",
    "arg",
];

pub fn open_snp(json: &Value) -> Result<Opened, String> {
    let damaged = |name| format!("in Trustee's JSON, {name} is missing or damaged");
    let entries = json["cert_chain"].as_array().into_iter().flatten();
    // Other entries are named by a GUID, and may hold anything.
    let known =
        entries.filter(|entry| entry["cert_type"].is_string() && entry["cert_type"] != "Empty");
    Ok(Opened {
        evidence: rebuild(&json["attestation_report"])
            .map_err(damaged)?
            .as_bytes()
            .into(),
        wrapper: Some("Trustee's JSON"),
        certificates: known
            .map(|entry| get(entry, "data"))
            .collect::<Result<_, _>>()
            .map_err(damaged)?,
        ..Opened::default()
    })
}

/// Opens the form for Azure's vTPM: version 0 has an array and PEM, and later ones have base64.
pub fn open_azure(json: &Value) -> Result<Opened, String> {
    let bytes = |name| {
        let bytes = match json[name].as_str() {
            Some(text) if text.contains("-----BEGIN") => Some(text.into()),
            Some(text) => input::binary(text.as_bytes()).ok().map(Vec::from),
            None => get(json, name).ok(),
        };
        bytes.ok_or(format!("in Trustee's JSON, {name} is missing or damaged"))
    };
    let name = if json["hcl_report"].is_null() {
        "report"
    } else {
        "hcl_report"
    };
    let opened = azure::open(&bytes(name)?)?;
    Ok(Opened {
        wrapper: Some("Trustee's JSON, around Azure's HCL report"),
        certificates: vec![bytes("vcek")?],
        unchecked: Some("the vTPM's quote, with its nonce and PCRs"),
        ..opened
    })
}

/// The field `name`. The error is that name.
fn get<T: DeserializeOwned>(object: &Value, name: &'static str) -> Result<T, &'static str> {
    T::deserialize(&object[name]).or(Err(name))
}

/// A field that some versions of the report lack.
fn or_zero<T: DeserializeOwned + Default>(
    object: &Value,
    name: &'static str,
) -> Result<T, &'static str> {
    get::<Option<T>>(object, name).map(Option::unwrap_or_default)
}

fn array<const N: usize>(object: &Value, name: &'static str) -> Result<[u8; N], &'static str> {
    get::<Vec<u8>>(object, name)?.try_into().or(Err(name))
}

/// The components that are there tell the processor's layout.
fn tcb(report: &Value, name: &'static str) -> Result<TcbVersion, &'static str> {
    let levels = &report[name];
    let (tee, snp) = (
        get(levels, "tee").or(Err(name))?,
        get(levels, "snp").or(Err(name))?,
    );
    let microcode = or_zero(levels, "microcode")?;
    Ok(TcbVersion(
        match (get(levels, "fmc")?, get(levels, "bootloader")?) {
            (Some(fmc), None) => [fmc, tee, snp, 0, 0, 0, 0, 0],
            (Some(fmc), Some(bootloader)) => [fmc, bootloader, tee, snp, 0, 0, 0, microcode],
            (None, Some(bootloader)) => {
                let [a, b, c, d] = or_zero(levels, "_reserved")?;
                [bootloader, tee, a, b, c, d, snp, microcode]
            }
            (None, None) => return Err(name),
        },
    ))
}

fn extended_tcb(levels: &Value) -> Result<ExtendedTcbVersion, &'static str> {
    let mut version = [0; 32];
    for (byte, name) in version.iter_mut().zip(EXTENDED) {
        *byte = or_zero(levels, name)?;
    }
    Ok(ExtendedTcbVersion(version))
}

/// The version of the AMD-SP's firmware: an object, or three fields in the older form.
fn firmware(report: &Value, name: &'static str) -> Result<[u8; 4], &'static str> {
    let part = |part| {
        let value = report[name]
            .get(part)
            .or(report.get(format!("{name}_{part}")));
        value
            .and_then(|value| u8::try_from(value.as_u64()?).ok())
            .ok_or(name)
    };
    Ok([part("build")?, part("minor")?, part("major")?, 0])
}

/// The report's signature shows whether these are the bytes that the chip wrote.
fn rebuild(from: &Value) -> Result<AttestationReport, &'static str> {
    // The older form knows no CPUID, and keeps it among its reserved bytes.
    let cpuid = match array::<24>(from, "_reserved_1") {
        Ok([family, model, stepping, ..]) => [family, model, stepping],
        Err(_) => [
            or_zero(from, "cpuid_fam_id")?,
            or_zero(from, "cpuid_mod_id")?,
            or_zero(from, "cpuid_step")?,
        ],
    };
    Ok(AttestationReport {
        version: get(from, "version")?,
        guest_svn: get(from, "guest_svn")?,
        policy: GuestPolicy(get(from, "policy")?),
        family_id: array(from, "family_id")?,
        image_id: array(from, "image_id")?,
        vmpl: get(from, "vmpl")?,
        signature_algo: get(from, "sig_algo")?,
        current_tcb: tcb(from, "current_tcb")?,
        platform_info: get(from, "plat_info")?,
        key_info: get(from, "_author_key_en").or_else(|_| get(from, "key_info"))?,
        report_data: array(from, "report_data")?,
        measurement: array(from, "measurement")?,
        host_data: array(from, "host_data")?,
        id_key_digest: array(from, "id_key_digest")?,
        author_key_digest: array(from, "author_key_digest")?,
        report_id: array(from, "report_id")?,
        report_id_ma: array(from, "report_id_ma")?,
        reported_tcb: tcb(from, "reported_tcb")?,
        cpuid,
        chip_id: array(from, "chip_id")?,
        committed_tcb: tcb(from, "committed_tcb")?,
        current_version: firmware(from, "current")?,
        committed_version: firmware(from, "committed")?,
        launch_tcb: tcb(from, "launch_tcb")?,
        launch_mit_vector: or_zero(from, "launch_mit_vector")?,
        current_mit_vector: or_zero(from, "current_mit_vector")?,
        current_etcb: extended_tcb(&from["current_etcb"])?,
        launch_etcb: extended_tcb(&from["launch_etcb"])?,
        committed_etcb: extended_tcb(&from["committed_etcb"])?,
        signature: Signature {
            r: array(&from["signature"], "r")?,
            s: array(&from["signature"], "s")?,
            reserved: [0; 368],
        },
        ..AttestationReport::new_zeroed()
    })
}
