//! The user's list of calls: `NAME` or `NAME unless PARAMETER=NUMBER` on each line, and comments
//! from `#`.

use anyhow::{Context, Result, bail, ensure};

use crate::bridge::Bridge;

/// For each call of the bridge, whether it is listed.
pub struct Selection {
    pub ecalls: Vec<bool>,
    pub ocalls: Vec<bool>,
    pub exceptions: Vec<Exception>,
}

/// A listed OCALL is ordinary when this parameter has this value.
pub struct Exception {
    pub ocall: usize,
    pub parameter: String,
    pub value: i32,
}

impl Exception {
    fn parse(name: &str, condition: &str, bridge: &Bridge) -> Result<Self> {
        let ocall = (bridge.ocalls.iter().position(|call| call.name == name))
            .with_context(|| format!("{name} is an ECALL, and `unless` is for OCALLs"))?;
        let (parameter, value) = (condition.strip_prefix("unless "))
            .and_then(|rest| rest.split_once('='))
            .context("expected one name, or NAME unless PARAMETER=NUMBER")?;
        let (parameter, value) = (parameter.trim().to_owned(), value.trim());
        let known = &bridge.ocalls[ocall].parameters;
        ensure!(
            known.contains(&parameter),
            "{name} has no parameter {parameter:?}; it has {known:?}"
        );
        let value = (value.parse().ok())
            .with_context(|| format!("{value:?} is not a decimal number of 32 bits"))?;
        Ok(Self {
            ocall,
            parameter,
            value,
        })
    }
}

impl Selection {
    pub fn parse(text: &str, bridge: &Bridge) -> Result<Self> {
        let mut selection = Self {
            ecalls: vec![false; bridge.ecalls.len()],
            ocalls: vec![false; bridge.ocalls.len()],
            exceptions: Vec::new(),
        };
        let lines = text.trim_start_matches('\u{feff}').lines();
        for (number, line) in (1..).zip(lines.flat_map(|line| line.split('\r'))) {
            let entry = line.split('#').next().unwrap_or_default();
            if let [name, condition @ ..] = &entry.split_whitespace().collect::<Vec<_>>()[..] {
                (selection.add(name, &condition.join(" "), bridge))
                    .with_context(|| format!("line {number}"))?;
            }
        }
        ensure!(
            selection.ecalls.contains(&true) || selection.ocalls.contains(&true),
            "no call is listed; put the name of an ECALL or OCALL on each line"
        );
        Ok(selection)
    }

    fn add(&mut self, name: &str, condition: &str, bridge: &Bridge) -> Result<()> {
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
        if !condition.is_empty() {
            (self.exceptions).push(Exception::parse(name, condition, bridge)?);
        }
        Ok(())
    }
}
