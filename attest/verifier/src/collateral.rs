//! Certificates and revocation lists, in whatever form they come.

use std::path::Path;
use std::{fs, io};

use nestedsgx_attest_core::cert_table::{self, CertTable};
use nestedsgx_attest_core::verify::{Certificate, RevocationList};
use x509_cert::der::{Reader, SliceReader};

use crate::{input, wrappers};

/// The names of files in a directory that must hold certificates. Others may hold anything.
const EXTENSIONS: [&str; 6] = ["pem", "der", "crt", "cer", "cert", "crl"];

#[derive(Debug, thiserror::Error)]
pub enum CollateralError {
    #[error("it holds no certificate, revocation list or certificate table, in PEM or DER")]
    Unrecognised,
    #[error("a certificate or revocation list is damaged or cut short: {0}")]
    Damaged(String),
    #[error(transparent)]
    Table(#[from] cert_table::Malformed),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{path}: {error}")]
    File { path: String, error: Box<Self> },
}

fn damaged(error: impl ToString) -> CollateralError {
    CollateralError::Damaged(error.to_string())
}

/// A heap of certificates and revocation lists. Nothing is trusted for being in it.
#[derive(Clone, Default)]
pub struct Collateral {
    pub certificates: Vec<Certificate>,
    pub revocation_lists: Vec<RevocationList>,
}

impl Collateral {
    /// Reads PEM, DER, Azure's JSON or the certificate table of an extended report, with any number
    /// of items.
    pub fn parse(bytes: &[u8]) -> Result<Self, CollateralError> {
        let names_an_entry = |slot: &[u8]| cert_table::KNOWN.iter().any(|id| slot.starts_with(id));
        let mut collateral = Self::default();
        let azures = wrappers::azure_certificates(bytes);
        match collateral.add_pem_or_der(azures.as_ref().map_or(bytes, String::as_bytes)) {
            Err(_) if bytes.chunks(24).any(names_an_entry) => {
                Self::from_table(&CertTable::parse(bytes)?)
            }
            added => added.map(|()| collateral),
        }
    }

    /// Reads the entries that we know, and skips the others.
    pub fn from_table(table: &CertTable<'_>) -> Result<Self, CollateralError> {
        let mut collateral = Self::default();
        for entry in cert_table::KNOWN.iter().filter_map(|id| table.get(id)) {
            collateral.add_pem_or_der(entry)?;
        }
        Ok(collateral)
    }

    /// Reads a file, or the files in a directory whatever they are called.
    pub fn load(path: &Path) -> Result<Self, CollateralError> {
        let at = |path: &Path, error| CollateralError::File {
            path: path.display().to_string(),
            error: Box::new(error),
        };
        let load_file = |path: &Path| Self::parse(&input::read(path)?);
        if !path.is_dir() {
            return load_file(path).map_err(|error| at(path, error));
        }
        let mut files: Vec<_> = fs::read_dir(path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|error| at(path, error.into()))?;
        files.sort();

        let mut collateral = Self::default();
        for file in files.iter().filter(|file| file.is_file()) {
            let extension = file.extension().unwrap_or_default();
            let hidden = file
                .file_name()
                .unwrap_or_default()
                .as_encoded_bytes()
                .starts_with(b".");
            let required = !hidden
                && EXTENSIONS
                    .iter()
                    .any(|one| extension.eq_ignore_ascii_case(one));
            match load_file(file) {
                Ok(more) => collateral.extend(more),
                Err(CollateralError::Unrecognised | CollateralError::Io(_)) if !required => {}
                Err(error) => return Err(at(file, error)),
            }
        }
        Ok(collateral)
    }

    pub fn extend(&mut self, more: Self) {
        self.certificates.extend(more.certificates);
        self.revocation_lists.extend(more.revocation_lists);
    }

    fn add_pem_or_der(&mut self, bytes: &[u8]) -> Result<(), CollateralError> {
        // A SEQUENCE with a length of two bytes, which no text begins with.
        if bytes.starts_with(&[0x30, 0x82]) {
            return self.add_der(bytes);
        }
        let text = input::text(bytes);
        let begun = text.matches("-----BEGIN").count();
        // JSON may quote PEM, as evidence that lies beside the certificates does.
        if begun == 0
            || text.trim_start().starts_with('{')
            || text.trim_end_matches('\0').contains('\0')
        {
            return Err(CollateralError::Unrecognised);
        }
        let blocks = pem::parse_many(&*text).map_err(damaged)?;
        if blocks.len() != begun || text.matches("-----END").count() != begun {
            return Err(damaged("a PEM block lacks its BEGIN or END line"));
        }
        for block in blocks.iter().filter(|block| !block.tag().contains("KEY")) {
            if block.tag() != "EC PARAMETERS" {
                self.add_der(block.contents())?;
            }
        }
        Ok(())
    }

    /// Takes items until only padding is left.
    fn add_der(&mut self, mut bytes: &[u8]) -> Result<(), CollateralError> {
        while !bytes
            .iter()
            .all(|&byte| byte == 0 || byte.is_ascii_whitespace())
        {
            let item = SliceReader::new(bytes)
                .and_then(|mut reader| reader.tlv_bytes())
                .map_err(damaged)?;
            match (Certificate::from_der(item), RevocationList::from_der(item)) {
                (Ok(certificate), _) => self.certificates.push(certificate),
                (_, Ok(list)) => self.revocation_lists.push(list),
                (Err(error), _) => return Err(damaged(error)),
            }
            bytes = &bytes[item.len()..];
        }
        Ok(())
    }
}
