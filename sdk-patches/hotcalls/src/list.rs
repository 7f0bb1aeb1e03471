//! The user's list of calls: a name on each line, and comments from `#`.

use anyhow::{Context, Result, bail, ensure};

use crate::bridge::Bridge;

/// For each call of the bridge, whether it is listed.
pub struct Selection {
    pub ecalls: Vec<bool>,
    pub ocalls: Vec<bool>,
}

impl Selection {
    pub fn parse(text: &str, bridge: &Bridge) -> Result<Self> {
        let mut selection = Self {
            ecalls: vec![false; bridge.ecalls.len()],
            ocalls: vec![false; bridge.ocalls.len()],
        };
        let lines = text.trim_start_matches('\u{feff}').lines();
        for (number, line) in (1..).zip(lines.flat_map(|line| line.split('\r'))) {
            let name = line.split('#').next().unwrap_or_default().trim();
            if !name.is_empty() {
                (selection.add(name, bridge)).with_context(|| format!("line {number}"))?;
            }
        }
        ensure!(
            selection.ecalls.contains(&true) || selection.ocalls.contains(&true),
            "no call is listed; put the name of an ECALL or OCALL on each line"
        );
        Ok(selection)
    }

    fn add(&mut self, name: &str, bridge: &Bridge) -> Result<()> {
        let switchless = if let Some(i) = bridge.ecalls.iter().position(|call| call.name == name) {
            ensure!(
                !bridge.ecalls[i].private,
                "{name} is a private ECALL, which a queue would open to anyone; take it off the list"
            );
            self.ecalls[i] = true;
            bridge.ecalls[i].switchless
        } else if let Some(i) = bridge.ocalls.iter().position(|call| call.name == name) {
            ensure!(
                !bridge.ocalls[i].allows.contains(&true),
                "{name} allows nested ECALLs, which need the caller's thread; take it off the list"
            );
            self.ocalls[i] = true;
            bridge.ocalls[i].switchless
        } else {
            bail!("the enclave has no ECALL or OCALL named {name:?}");
        };
        ensure!(
            !switchless,
            "{name} is already transition_using_threads; take it off the list"
        );
        Ok(())
    }
}
