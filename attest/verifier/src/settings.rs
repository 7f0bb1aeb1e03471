//! Expectations by name, as flags, TOML files and the C API give them.

use std::str::FromStr;

use nestedsgx_attest_core::product::Tcb;

use crate::{Verifier, input};

#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error("{0:?} is not an expectation; the names are {names}", names = NAMES.join(", "))]
    Unknown(String),
    #[error("{name}: {reason}")]
    Value { name: String, reason: String },
    #[error("there are no expectations in it")]
    Empty,
    #[error(transparent)]
    Toml(#[from] toml::de::Error),
}

const NAMES: [&str; 19] = [
    "mrenclave",
    "mrsigner",
    "product-id",
    "min-svn",
    "min-cpusvn",
    "report-data",
    "measurement",
    "id-key",
    "author-key",
    "family-id",
    "image-id",
    "min-guest-svn",
    "owner",
    "min-policy",
    "min-tcb",
    "allow-debug",
    "allow-simulated",
    "require-crl",
    "refuse-restored",
];

/// Reads `bootloader=3,snp=8,microcode=115`. A component that is left out is 0.
pub fn parse_tcb(text: &str) -> Result<Tcb, String> {
    let mut tcb = Tcb::default();
    for part in text.split(',') {
        let (name, level) = part.split_once('=').unwrap_or((part, ""));
        let component = match name.trim().to_ascii_lowercase().as_str() {
            "fmc" => &mut tcb.fmc,
            "bootloader" => &mut tcb.bootloader,
            "tee" => &mut tcb.tee,
            "snp" => &mut tcb.snp,
            "microcode" => &mut tcb.microcode,
            _ => {
                return Err(format!(
                    "{part:?} is not a TCB component; write fmc=N,bootloader=N,tee=N,snp=N,microcode=N"
                ));
            }
        };
        *component = scalar(level)?;
    }
    Ok(tcb)
}

fn scalar<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<T, String> {
    text.trim()
        .parse()
        .map_err(|error| format!("{text:?}: {error}"))
}

type Parser<T> = fn(&str) -> Result<T, String>;

/// An empty list is refused: it reads as "accept none", and would check nothing.
fn list<T>(values: &[&str], parse: Parser<T>) -> Result<Vec<T>, String> {
    if values.is_empty() {
        return Err("the list is empty".into());
    }
    values.iter().map(|value| parse(value)).collect()
}

fn one<T>(values: &[&str], parse: Parser<T>) -> Result<T, String> {
    match values {
        [value] => parse(value),
        _ => Err("one value is needed".into()),
    }
}

impl Verifier {
    /// Sets the expectation called `name` (see docs/attestation.md), replacing its earlier value.
    pub fn expect(&mut self, name: &str, values: &[&str]) -> Result<(), SettingError> {
        use input::{hex_array, hex_padded};
        let to = &mut self.expectations;
        let outcome = match name.replace('_', "-").as_str() {
            "mrenclave" => list(values, hex_array).map(|v| to.mrenclave = v),
            "mrsigner" => list(values, hex_array).map(|v| to.mrsigner = v),
            "product-id" => one(values, scalar).map(|v| to.product_id = Some(v)),
            "min-svn" => one(values, scalar).map(|v| to.min_svn = Some(v)),
            "min-cpusvn" => one(values, hex_array).map(|v| to.min_cpusvn = Some(v)),
            "report-data" => one(values, hex_padded).map(|v| to.report_data = Some(v)),
            "measurement" => list(values, hex_array).map(|v| to.measurement = v),
            "id-key" => list(values, hex_array).map(|v| to.id_key = v),
            "author-key" => list(values, hex_array).map(|v| to.author_key = v),
            "family-id" => one(values, hex_padded).map(|v| to.family_id = Some(v)),
            "image-id" => one(values, hex_padded).map(|v| to.image_id = Some(v)),
            "min-guest-svn" => one(values, scalar).map(|v| to.min_guest_svn = Some(v)),
            "owner" => list(values, hex_array).map(|v| to.owner = v),
            "min-policy" => one(values, scalar).map(|v| to.min_policy = Some(v)),
            "min-tcb" => one(values, parse_tcb).map(|v| to.min_tcb = Some(v)),
            "allow-debug" => one(values, scalar).map(|v| to.allow_debug = v),
            "allow-simulated" => one(values, scalar).map(|v| to.allow_simulated = v),
            "require-crl" => one(values, scalar).map(|v| self.require_crl = v),
            "refuse-restored" => one(values, scalar).map(|v| self.refuse_restored = v),
            _ => return Err(SettingError::Unknown(name.into())),
        };
        outcome.map_err(|reason| SettingError::Value {
            name: name.into(),
            reason,
        })
    }

    /// Sets each expectation in a TOML file.
    pub fn expect_toml(&mut self, file: &[u8]) -> Result<(), SettingError> {
        let table: toml::Table = input::text(file).parse()?;
        if table.is_empty() {
            return Err(SettingError::Empty);
        }
        for (name, value) in &table {
            let items = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            // TOML would turn 0x10 into 16, which is hex too.
            let is_bytes =
                ["report-data", "family-id", "image-id"].contains(&name.replace('_', "-").as_str());
            if is_bytes && items.iter().any(toml::Value::is_integer) {
                return Err(SettingError::Value {
                    name: name.clone(),
                    reason: "put hex in quotes".into(),
                });
            }
            let values: Option<Vec<String>> = items.iter().map(as_flag).collect();
            let values = values.ok_or_else(|| SettingError::Value {
                name: name.clone(),
                reason: format!("this {} is not a value that it takes", value.type_str()),
            })?;
            self.expect(name, &values.iter().map(String::as_str).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

/// A TOML value as it would be written after a flag.
fn as_flag(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Boolean(flag) => Some(flag.to_string()),
        toml::Value::Table(table) => {
            let parts = table
                .iter()
                .map(|(name, level)| Some(format!("{name}={}", as_flag(level)?)));
            Some(parts.collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}
