//! Refusals of the formats' own, which a signature check behind them would hide.

use nestedsgx_attest_core::cert_table::{CertTable, VCEK};
use nestedsgx_attest_core::policy::{self, Draft, Error, Permissions, Policy};
use nestedsgx_attest_core::quote::{self, Quote};

use crate::authority::ec_key;
use crate::{flipped, table};

const POLICY: &[u8] = include_bytes!("../../../samples/policy.bin");
const QUOTE: &[u8] = include_bytes!("../../../samples/quote.bin");

#[test]
fn a_policy_of_the_wrong_kind_or_size_is_named_so() {
    let longer = |bytes: usize| [POLICY, &vec![0; bytes]].concat();
    for (bytes, error) in [
        (flipped(POLICY, 0), Error::NotAPolicy),
        (flipped(POLICY, 8), Error::Version(0)),
        (longer(1), Error::Size),
        (longer(policy::MAX_SIZE), Error::TooLarge),
    ] {
        assert_eq!(Policy::of_any_owner(&bytes).err(), Some(error));
    }
}

#[test]
fn a_policy_is_signed_only_by_the_key_that_it_names() {
    let draft = Draft {
        number: 1,
        permissions: Permissions::empty(),
        rules: &[],
    };
    let (owner, mut out) = (POLICY[24..144].try_into().unwrap(), [0; policy::MAX_SIZE]);
    assert_eq!(
        draft.sign(&ec_key(1), owner, &mut out),
        Err(Error::OwnerKey)
    );
}

/// `Quote::with_certificates` copies a quote into a buffer of the largest size.
#[test]
fn a_quote_of_the_wrong_kind_or_size_is_named_so() {
    let refusal = |bytes: &[u8]| Quote::parse(bytes).err();
    assert_eq!(refusal(&flipped(QUOTE, 12)), Some(quote::Error::NotAQuote));
    let mut long = [QUOTE, &[1, 0x80, 0, 0x20], &[0; 0x2000]].concat();
    let length = long.len() as u32 - 436;
    long[432..436].copy_from_slice(&length.to_le_bytes());
    assert_eq!(refusal(&long), Some(quote::Error::TooLarge));
}

#[test]
fn an_empty_entry_of_a_certificate_table_is_absent() {
    let table = table(&[(VCEK, &[])]);
    assert_eq!(CertTable::parse(&table).unwrap().get(&VCEK), None);
}

#[test]
fn an_entry_that_runs_past_its_certificate_table_is_refused() {
    let table = table(&[(VCEK, &[1; 8])]);
    assert!(CertTable::parse(&table[..56]).is_ok());
    assert!(CertTable::parse(&table[..55]).is_err());
}
