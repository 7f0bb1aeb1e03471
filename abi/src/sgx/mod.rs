//! SGX's structures and constants (Intel SDM volume 3D, "Enclave Access Control and Data
//! Structures").

mod error;
mod leaf;
mod page;
mod report;
mod secs;
mod sigstruct;
mod thread;

pub use error::ErrorCode;
pub use leaf::{ENCLU, enclu, pkey, protection};
pub use page::{PAGE_SIZE, PageType, SecInfo, SecInfoFlags};
pub use report::{KeyPolicy, KeyRequest, Report, ReportBody, TargetInfo, key_name};
pub use secs::{AttributeFlags, Attributes, MISC_EXINFO, Secs, xfrm};
pub use sigstruct::SigStruct;
pub use thread::{ExInfo, GprSgx, Registers, Tcs, TcsFlags};
