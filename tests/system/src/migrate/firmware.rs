//! Other firmware than the built one, and ID blocks and a policy for it.

use nestedsgx_rig::{Credentials, Launch, Run, built, nestedsgx};
use std::fs;
use std::path::{Path, PathBuf};

fn built_firmware() -> PathBuf {
    built("lib/nestedsgx/svsm.igvm")
}

/// The built firmware, with `new` in the place of the first `old`.
fn patched(old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut file = fs::read(built_firmware()).unwrap();
    let start = file.windows(old.len()).position(|it| it == old);
    let start = start.expect("the firmware lacks the bytes to change");
    file[start..start + old.len()].copy_from_slice(new);
    file
}

/// Writes another build to the credentials' folder: one letter of a message differs.
pub fn next_firmware(credentials: &Credentials) -> PathBuf {
    let path = credentials.path("next.igvm");
    let file = patched(b"must be a decimal number", b"must be a decimal numbeR");
    fs::write(&path, file).unwrap();
    path
}

/// Writes the built firmware to the credentials' folder, with debugging in its guest policy.
pub fn debug_firmware(credentials: &Credentials) -> PathBuf {
    // The policy header's type and length, and the policy as far as bit 19, which allows debugging.
    let header = |policy| [1, 1, 0, 0, 16, 0, 0, 0, 0, 0, policy];
    let mut file = patched(&header(0x03), &header(0x0b));
    // The checksum is at 20, and covers the headers, whose start and size are at 8 and 12.
    let field = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    let end = field(8) + field(12);
    file[20..24].fill(0);
    let checksum = crc32fast::hash(&file[..end]);
    file[20..24].copy_from_slice(&checksum.to_le_bytes());
    let path = credentials.path("debug.igvm");
    fs::write(&path, file).unwrap();
    path
}

/// The built firmware and the next, as releases 1 and 2 of a signer whom a policy names.
pub struct Releases {
    folder: PathBuf,
}

impl Releases {
    /// Makes their files in the credentials' folder.
    pub fn sign(credentials: &Credentials) -> Self {
        let key = credentials.path("id.pem");
        nestedsgx().args(["policy", "keygen"]).arg(&key).run().ok();
        let sign = |firmware: &Path, svn: &str| -> serde_json::Value {
            let mut measure = nestedsgx();
            measure.args(["measure", "--json", "--guest-svn", svn]);
            measure.arg(firmware).arg("--key").arg(&key);
            let block = credentials.path(&format!("{svn}.id"));
            measure.arg("--id-block").arg(block).run().json()
        };
        sign(&built_firmware(), "1");
        let id_key = &sign(&next_firmware(credentials), "2")["id_key"];
        let lines = format!("[[signed-firmware]]\nid-key = {id_key}\nmin-guest-svn = 1");
        credentials.sign_policy("signed", "owner", &Credentials::policy_text(&lines));
        Self::of(credentials)
    }

    /// The releases that [`Self::sign`] has made.
    pub fn of(credentials: &Credentials) -> Self {
        let folder = credentials.path("");
        Self { folder }
    }

    fn signed(&self, launch: Launch, block: &str) -> Launch {
        let launch = launch.option("--policy", self.folder.join("signed.policy"));
        launch.option("--id-block", self.folder.join(block))
    }

    /// Has a machine run release 1.
    pub fn first(&self, launch: Launch) -> Launch {
        self.signed(launch, "1.id")
    }

    /// Has a machine run release 2.
    pub fn second(&self, launch: Launch) -> Launch {
        let launch = launch.option("--igvm", self.folder.join("next.igvm"));
        self.signed(launch, "2.id")
    }
}
