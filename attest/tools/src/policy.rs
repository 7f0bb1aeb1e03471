//! A policy as its owner writes it, and as it is shown.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_attest::{
    PlatformFeatures, Product, Tcb, chip_id_hex, flag_names, input, parse_chip_id, parse_flags,
    parse_tcb, tcb_json,
};
use nestedsgx_attest_core::policy::{
    self, Draft, Permissions, Platform, Policy, Rule, SignedFirmware,
};
use p384::ecdsa::{SigningKey, VerifyingKey};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::key;

/// A policy that allows nothing, with every setting explained.
pub const TEMPLATE: &str = include_str!("policy-template.toml");

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Source {
    number: u64,
    #[serde(default)]
    allow: Vec<String>,
    #[serde(default)]
    measurements: Vec<String>,
    #[serde(default)]
    revoked: Vec<String>,
    #[serde(default)]
    require_platform: Vec<String>,
    chips: Option<Vec<String>>,
    key_service: Option<PathBuf>,
    #[serde(default)]
    platform: Vec<PlatformSource>,
    #[serde(default)]
    signed_firmware: Vec<FirmwareSource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct PlatformSource {
    product: String,
    min_tcb: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct FirmwareSource {
    id_key: String,
    family_id: Option<String>,
    image_id: Option<String>,
    #[serde(default)]
    min_guest_svn: u32,
}

fn field<T>(name: &str, parsed: Result<T, String>) -> Result<T> {
    parsed.map_err(|reason| anyhow!("{name}: {reason}"))
}

impl PlatformSource {
    fn rule(&self) -> Result<Rule> {
        let product = Product::from_name(&self.product).with_context(|| {
            let known = Product::ALL.map(Product::name).join(", ");
            format!("product: {:?} is not one of {known}", self.product)
        })?;
        let least_tcb = self
            .min_tcb
            .as_deref()
            .map_or(Ok(Tcb::default()), parse_tcb);
        let least_tcb = field("min-tcb", least_tcb)?;
        ensure!(
            product.has_fmc() || least_tcb.fmc == 0,
            "min-tcb: {product} has no fmc"
        );
        ensure!(
            !product.has_extended_tcb() || least_tcb.bootloader == 0,
            "min-tcb: {product} has no bootloader"
        );
        Ok(Rule::Platform(Platform { product, least_tcb }))
    }
}

impl FirmwareSource {
    fn rule(&self) -> Result<Rule> {
        let id = |text: &Option<String>| text.as_deref().map_or(Ok([0; 16]), input::hex_padded);
        Ok(Rule::SignedFirmware(SignedFirmware {
            id_key_digest: field("id-key", input::hex_array(&self.id_key))?,
            family_id: field("family-id", id(&self.family_id))?,
            image_id: field("image-id", id(&self.image_id))?,
            least_svn: self.min_guest_svn.into(),
        }))
    }
}

/// Signs the TOML in `source`. A path in it is relative to `folder`.
pub fn sign(source: &[u8], folder: &Path, owner: &SigningKey) -> Result<Vec<u8>> {
    ensure!(
        !source.starts_with(&policy::MAGIC),
        "this policy is already signed; give its TOML"
    );
    let source: Source = toml::from_str(&input::text(source))?;
    let permissions: Permissions = field("allow", parse_flags(&source.allow))?;

    let mut rules = Vec::new();
    for text in &source.measurements {
        rules.push(Rule::Measurement(field(
            "measurements",
            input::hex_array(text),
        )?));
    }
    for firmware in &source.signed_firmware {
        rules.push(firmware.rule()?);
    }
    for platform in &source.platform {
        rules.push(platform.rule()?);
    }
    for text in &source.revoked {
        rules.push(Rule::Revoked(field("revoked", input::hex_array(text))?));
    }
    if let Some(path) = &source.key_service {
        let service = key::load_public(&folder.join(path)).context("key-service")?;
        rules.push(Rule::KeyService(key::spki(&service)?));
    }
    let features: PlatformFeatures =
        field("require-platform", parse_flags(&source.require_platform))?;
    if !features.is_empty() {
        rules.push(Rule::Features(features.bits()));
    }
    ensure!(
        !source.chips.as_ref().is_some_and(Vec::is_empty),
        "chips: the list is empty; leave it out to admit any chip"
    );
    for text in source.chips.iter().flatten() {
        rules.push(Rule::Chip(field("chips", parse_chip_id(text))?));
    }

    let draft = Draft {
        number: source.number,
        permissions,
        rules: &rules,
    };
    let mut out = [0; policy::MAX_SIZE];
    Ok(draft
        .sign(owner, &key::spki(owner.verifying_key())?, &mut out)?
        .to_vec())
}

/// The `HOST_DATA` that names `key` as a machine's owner, in hex.
pub fn owner(key: &VerifyingKey) -> Result<String> {
    Ok(hex::encode(policy::key_digest(&key::spki(key)?)))
}

/// What a signed policy says, once its signature has been checked.
pub fn describe(signed: &[u8]) -> Result<Value> {
    let policy = Policy::of_any_owner(signed)?;
    let (mut measurements, mut firmware, mut platforms, mut revoked) =
        (vec![], vec![], vec![], vec![]);
    let (mut key_service, mut features, mut chips) = (None, PlatformFeatures::empty(), vec![]);
    for rule in policy.rules() {
        match rule {
            Rule::Measurement(measurement) => measurements.push(hex::encode(measurement)),
            Rule::SignedFirmware(signed) => firmware.push(json!({
                "id_key": hex::encode(signed.id_key_digest),
                "family_id": hex::encode(signed.family_id),
                "image_id": hex::encode(signed.image_id),
                "min_guest_svn": signed.least_svn.get(),
            })),
            Rule::Platform(Platform { product, least_tcb }) => {
                let mut min_tcb = tcb_json(product, least_tcb);
                // Venice has it in the extended TCB version.
                min_tcb["microcode"] = least_tcb.microcode.into();
                platforms.push(json!({"product": product.name(), "min_tcb": min_tcb}));
            }
            Rule::Features(bits) => features |= PlatformFeatures::from_bits_retain(bits),
            Rule::Chip(id) => chips.push(chip_id_hex(&id)),
            Rule::Revoked(digest) => revoked.push(hex::encode(digest)),
            Rule::KeyService(key) => key_service = Some(hex::encode(policy::key_digest(&key))),
        }
    }
    Ok(json!({
        "owner": hex::encode(policy.owner()),
        "number": policy.number(),
        "allow": flag_names(policy.permissions()),
        "measurements": measurements,
        "signed_firmware": firmware,
        "platforms": platforms,
        "require_platform": flag_names(features),
        "only_chips": chips,
        "revoked": revoked,
        "key_service": key_service,
    }))
}
