//! The codes that SGX leaves return in RAX.

/// The subset of the SDM's error codes that this machine can return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ErrorCode {
    InvalidSigStruct = 1,
    InvalidAttribute = 2,
    InvalidMeasurement = 4,
    InvalidSignature = 8,
    MacCompareFail = 9,
    EnclaveAct = 14,
    EpcPageConflict = 7,
    PageAttributesMismatch = 19,
    PageNotModifiable = 20,
    PageNotDebuggable = 21,
    InvalidCpuSvn = 32,
    InvalidIsvSvn = 64,
    InvalidKeyName = 256,
}
