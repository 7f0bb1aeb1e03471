//! The Python package's native module. nestedsgx/_verifier.pyi documents each call.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use nestedsgx_attest::Collateral;
use nestedsgx_attest::kds::{AMD_URL, KeyServer};
use nestedsgx_attest::tls::ServerCertificate;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBool, PyDict, PyInt, PyList, PyString, PyTuple};

#[derive(FromPyObject)]
enum Certificates {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[derive(FromPyObject)]
enum Evidence {
    Bytes(PyBackedBytes),
    Text(PyBackedStr),
}

fn bad_value(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// One value of an expectation, as the command's flag would give it.
fn text(name: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
    if let Ok(bytes) = value.extract::<PyBackedBytes>() {
        Ok(hex::encode(bytes))
    } else if value.is_instance_of::<PyBool>() {
        Ok(value.is_truthy()?.to_string())
    } else if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyString>() {
        Ok(value.to_string())
    } else {
        // That includes `None`: a lookup that found nothing must not turn a check off.
        let kinds = "str, bytes, int or bool, or a list of those";
        Err(PyTypeError::new_err(format!("{name} must be {kinds}")))
    }
}

fn texts(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        value.try_iter()?.map(|item| text(name, &item?)).collect()
    } else {
        Ok(vec![text(name, value)?])
    }
}

#[pyclass(frozen, module = "nestedsgx")]
struct Verifier(nestedsgx_attest::Verifier);

#[pymethods]
impl Verifier {
    #[new]
    #[pyo3(signature = (*, settings=None, certs=Vec::new(), at=None, fetch_into=None, kds_url=None, **expectations))]
    fn new(
        settings: Option<PathBuf>,
        certs: Vec<Certificates>,
        at: Option<u64>,
        fetch_into: Option<PathBuf>,
        kds_url: Option<&str>,
        expectations: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let mut verifier = nestedsgx_attest::Verifier::new();
        verifier.at = at;
        if let Some(path) = settings {
            let file = std::fs::read(path)?;
            verifier.expect_toml(&file).map_err(bad_value)?;
        }
        for (name, value) in expectations.into_iter().flatten() {
            let name = name.to_string();
            let texts = texts(&name, &value)?;
            let values: Vec<&str> = texts.iter().map(String::as_str).collect();
            (verifier.expect(&name.replace('_', "-"), &values)).map_err(bad_value)?;
        }
        for source in certs {
            let collateral = match source {
                Certificates::Bytes(bytes) => Collateral::parse(&bytes),
                Certificates::Path(path) => Collateral::load(&path),
            };
            verifier.collateral.extend(collateral.map_err(bad_value)?);
        }
        verifier.key_server = match (fetch_into, kds_url) {
            (Some(cache), url) => Some(KeyServer::new(url.unwrap_or(AMD_URL), &cache)),
            (None, Some(_)) => return Err(bad_value("kds_url needs fetch_into")),
            (None, None) => None,
        };
        Ok(Self(verifier))
    }

    fn verify(&self, python: Python<'_>, evidence: Evidence) -> Verdict {
        let bytes: &[u8] = match &evidence {
            Evidence::Bytes(bytes) => bytes,
            Evidence::Text(text) => text.as_bytes(),
        };
        Verdict(python.detach(|| self.0.verify(bytes)))
    }

    #[pyo3(signature = (address, timeout=10.0))]
    fn verify_server(&self, python: Python<'_>, address: &str, timeout: f64) -> PyResult<Verdict> {
        let timeout = Duration::try_from_secs_f64(timeout).map_err(bad_value)?;
        python.detach(|| {
            let certificate = ServerCertificate::fetch(address, timeout)?;
            Ok(Verdict(self.0.verify_server(&certificate)))
        })
    }
}

#[pyclass(frozen, module = "nestedsgx")]
struct Verdict(nestedsgx_attest::Verdict);

#[pymethods]
impl Verdict {
    #[getter]
    fn verified(&self) -> bool {
        self.0.verified()
    }

    #[getter]
    fn cause(&self) -> Option<String> {
        self.0.to_json()["cause"].as_str().map(String::from)
    }

    #[getter]
    fn report_data(&self) -> Option<&[u8]> {
        Some(self.0.claims().ok()?.report_data())
    }

    fn to_dict<'py>(&self, python: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = self.0.to_json().to_string();
        python.import("json")?.call_method1("loads", (json,))
    }

    fn __bool__(&self) -> bool {
        self.0.verified()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pymodule]
mod _verifier {
    #[pymodule_export]
    use super::{Verdict, Verifier};
}
