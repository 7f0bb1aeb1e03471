//! The codes that SGX leaves return in RAX.

/// The subset of the SDM's error codes that this machine can return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ErrorCode {
    /// The SIGSTRUCT is malformed.
    InvalidSigStruct = 1,
    /// The enclave's attributes do not allow this.
    InvalidAttribute = 2,
    /// The SIGSTRUCT is for another measurement.
    InvalidMeasurement = 4,
    /// The SIGSTRUCT's signature is wrong.
    InvalidSignature = 8,
    /// A page or a report is not authentic.
    MacCompareFail = 9,
    /// A thread is inside the enclave.
    EnclaveAct = 14,
    /// A running thread is using the page.
    EpcPageConflict = 7,
    /// The page is not as the SECINFO says.
    PageAttributesMismatch = 19,
    /// An earlier change of the page has not been accepted.
    PageNotModifiable = 20,
    /// The page is pending or modified.
    PageNotDebuggable = 21,
    /// The CPUSVN is beyond the machine's.
    InvalidCpuSvn = 32,
    /// The ISVSVN or CONFIGSVN is beyond the enclave's.
    InvalidIsvSvn = 64,
    /// There is no such key.
    InvalidKeyName = 256,
}
