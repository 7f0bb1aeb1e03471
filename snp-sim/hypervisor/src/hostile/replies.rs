//! Lies in the GHCB page of VMPL0.

use super::{Attack, commits, random};
use crate::vcpu::Vcpu;
use nestedsgx_snp_model::Page;
use nestedsgx_snp_model::fields::Fields;
use nestedsgx_snp_model::ghcb::{self, Field};

impl Vcpu {
    /// Ports still work, so that the firmware can say why it stops.
    pub fn refuses_request(&self, code: u64) -> bool {
        self.vmpl == 0 && code != ghcb::EXIT_IO && commits(Attack::RefuseRequests)
    }

    /// Leaves only the word that says whether the request was refused.
    pub fn scramble_reply(&self, page: &mut Page) {
        if self.vmpl == 0 && commits(Attack::ScrambleReplies) {
            for offset in (0..page.len()).step_by(8) {
                if offset != Field::Info1 as usize {
                    page.put_u64(offset, random());
                }
            }
        }
    }
}
