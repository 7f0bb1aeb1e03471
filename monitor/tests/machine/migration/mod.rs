//! Migration between two machines.

mod calls;
mod forgeries;
mod handover;
pub mod key_service;
mod model;
mod pages;
mod peers;
mod share_requests;

use crate::rig::moving::*;
use crate::rig::*;
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::policy::{Permissions, Platform, Rule};
use nestedsgx_attest_core::product::Product;
use nestedsgx_monitor::Processor;
use nestedsgx_monitor::keys::SecureProcessor;
use p384::pkcs8::EncodePublicKey;
