//! The two parts of an RA-TLS certificate that count: its key and its extensions.
//!
//! The rest is left unread, since runtimes write what a strict reader refuses. EGo's certificates
//! begin in the year 1.

use der::asn1::{AnyRef, BitStringRef, ObjectIdentifier, OctetStringRef};
use der::{Decode, Encode, Sequence};
use x509_cert::spki::SubjectPublicKeyInfoRef;

/// RFC 5280's `Certificate`. It borrows each value, so a claimed length allocates nothing.
#[derive(Sequence)]
pub struct PeerCertificate<'a> {
    body: Body<'a>,
    algorithm: AnyRef<'a>,
    signature: AnyRef<'a>,
}

#[derive(Sequence)]
struct Body<'a> {
    #[asn1(context_specific = "0", optional = "true")]
    version: Option<u8>,
    serial_number: AnyRef<'a>,
    algorithm: AnyRef<'a>,
    issuer: AnyRef<'a>,
    validity: AnyRef<'a>,
    subject: AnyRef<'a>,
    key: SubjectPublicKeyInfoRef<'a>,
    #[asn1(context_specific = "1", tag_mode = "IMPLICIT", optional = "true")]
    issuer_id: Option<BitStringRef<'a>>,
    #[asn1(context_specific = "2", tag_mode = "IMPLICIT", optional = "true")]
    subject_id: Option<BitStringRef<'a>>,
    #[asn1(context_specific = "3", optional = "true")]
    extensions: Option<Vec<Extension<'a>>>,
}

#[derive(Sequence)]
struct Extension<'a> {
    /// `ObjectIdentifier` cannot hold every ID, such as one made of a UUID.
    id: AnyRef<'a>,
    critical: Option<bool>,
    value: OctetStringRef<'a>,
}

impl<'a> PeerCertificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, String> {
        Self::from_der(der)
            .map_err(|error| format!("the certificate is damaged or cut short: {error}"))
    }

    /// Its key, as DER.
    pub fn key(&self) -> Result<Vec<u8>, String> {
        self.body.key.to_der().map_err(|error| error.to_string())
    }

    /// The value of the first extension that has one of these IDs.
    pub fn extension(&self, ids: &[&str]) -> Option<&'a [u8]> {
        let is_wanted = |id: ObjectIdentifier| ids.contains(&id.to_string().as_str());
        let mut all = self.body.extensions.iter().flatten();
        let found = all.find(|one| one.id.decode_as().is_ok_and(is_wanted));
        found.map(|one| one.value.as_bytes())
    }
}
