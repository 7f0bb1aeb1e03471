//! The launch parameters that keys depend on: the chip, the owner and the ID block.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nestedsgx_amd_sp::Settings;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_attest_tools::firmware;
use nestedsgx_attest_tools::id_block::Signed;

use crate::binding::Binding;
use crate::installation::FIRMWARE;
use crate::state::{self, Request};
use crate::{Installation, Machine, SimOption, kept_firmware};

// The simulator's settings that a state folder gives.
const CHIP: &str = "chip";
const KEY_MEASUREMENT: &str = "key-measurement";

/// Which simulated machine a run uses.
pub enum Chip {
    /// The user's own, of which there is one for each owner, ID key and bundle's name.
    Default(Option<String>),
    /// One that ends with the run.
    New,
    /// The one in this state folder.
    Kept(PathBuf),
}

/// What the user says about a run's keys.
pub struct Trust {
    pub chip: Chip,
    /// The measurement that the keys of a state folder of version 1 depend on.
    pub sealed_by: Option<[u8; 48]>,
    /// A signed policy. Its owner's key becomes `HOST_DATA`.
    pub policy: Option<Vec<u8>>,
    /// An ID block, followed by its authentication page.
    pub id_block: Option<Vec<u8>>,
    /// The firmware's file `cpusvn`.
    pub cpusvn: Option<[u8; 16]>,
    /// Makes the machine seal to its latest CPUSVN from now on.
    pub advance_cpusvn: bool,
}

/// Sets an option of the simulator, unless the user's `--sim` does.
fn offer(machine: &mut Machine, name: &str, value: impl Into<Vec<u8>>) {
    let (name, value) = (name.into(), value.into());
    machine.sim_options.insert(0, SimOption { name, value });
}

/// What the simulated AMD-SP will be told, apart from the chip.
fn settings(options: &[SimOption]) -> Result<Settings> {
    Ok(Settings::parse(|name| {
        let option = options.iter().rfind(|option| option.name == name);
        let any_chip = || (name == CHIP).then(|| vec![0; 32]);
        option.map(|option| option.value.clone()).or_else(any_chip)
    })?)
}

fn binding(installation: &Installation, machine: &Machine) -> Result<Binding> {
    let path = match &machine.igvm {
        Some(path) => path.clone(),
        None => {
            // This error names the cure.
            installation.open(FIRMWARE)?;
            installation.directory.join(FIRMWARE.name)
        }
    };
    let (_, launch) = firmware::read(&path)?;
    let settings = settings(&machine.sim_options)?;
    let id_block = settings
        .id_block
        .as_deref()
        .map(Signed::parse)
        .transpose()?;
    // Before a new folder is bound to an ID block with which it cannot boot.
    ensure!(
        id_block.as_ref().is_none_or(|block| block.launch == launch),
        "the ID block is for other firmware (BAD_MEASUREMENT): sign one for {} with `nestedsgx \
         approve`, or with `nestedsgx measure --id-block`",
        path.display()
    );
    Ok(Binding::new(settings.host_data, &launch, id_block.as_ref()))
}

impl Trust {
    pub fn apply(self, machine: &mut Machine, notify: impl Fn(&str)) -> Result<()> {
        if !machine.has_firmware {
            return Ok(());
        }
        if let Some(bytes) = &self.policy {
            let policy = Policy::of_any_owner(bytes)
                .context("--policy needs a file from `nestedsgx policy sign`")?;
            offer(machine, "host-data", hex::encode(policy.owner()));
        }
        if let Some(id_block) = &self.id_block {
            Signed::parse(id_block)?;
            offer(machine, "id-block", &id_block[..]);
        }
        settings(&machine.sim_options)?;
        self.choose_chip(machine, &notify)?;
        machine.keys.policy = self.policy;
        machine.keys.advance_cpusvn = self.advance_cpusvn;
        if let Some(cpusvn) = self.cpusvn {
            (machine.firmware_files).push(("cpusvn", hex::encode(cpusvn).into()));
        }
        Ok(())
    }

    fn choose_chip(&self, machine: &mut Machine, notify: &dyn Fn(&str)) -> Result<()> {
        // Such a guest would leave records in the default folder that no other run can open.
        let has_own_keys = (machine.sim_options.iter())
            .any(|option| [CHIP, KEY_MEASUREMENT].contains(&&option.name[..]));
        let (folder, name) = match &self.chip {
            Chip::Kept(folder) => (Some(folder), None),
            Chip::Default(name) if !has_own_keys => (None, name.as_deref()),
            Chip::Default(_) | Chip::New => {
                offer(machine, CHIP, state::new_chip()?);
                return Ok(());
            }
        };
        let installation = Installation::locate()?;
        let request = Request {
            binding: binding(&installation, machine)?,
            sealed_by: self.sealed_by,
            cpusvn: self.cpusvn,
            guess: &|| kept_firmware::unrecorded_measurement(&installation.directory),
            notify,
        };
        let opened = match folder {
            Some(folder) => state::open(folder, &request)
                .with_context(|| format!("cannot use {} for --state", folder.display()))?,
            None => state::open_default(&state::home()?, name, &request)?,
        };
        offer(machine, CHIP, opened.chip);
        if let Some(measurement) = opened.measurement {
            offer(machine, KEY_MEASUREMENT, hex::encode(measurement));
        }
        machine.guest_state = Some(opened.guest);
        Ok(())
    }
}
