//! The settings of the user's terminal, which the program's terminal starts with.

use rustix::termios::{InputModes, LocalModes, OutputModes, SpecialCodeIndex as Key, Termios};
use serde::{Deserialize, Serialize};

const KEYS: [Key; 12] = [
    Key::VINTR,
    Key::VQUIT,
    Key::VERASE,
    Key::VKILL,
    Key::VEOF,
    Key::VEOL,
    Key::VSTART,
    Key::VSTOP,
    Key::VSUSP,
    Key::VREPRINT,
    Key::VWERASE,
    Key::VLNEXT,
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Modes {
    input: u32,
    output: u32,
    local: u32,
    keys: [u8; KEYS.len()],
}

impl Modes {
    pub fn of(settings: &Termios) -> Self {
        Self {
            input: settings.input_modes.bits(),
            output: settings.output_modes.bits(),
            local: settings.local_modes.bits(),
            keys: KEYS.map(|key| settings.special_codes[key]),
        }
    }

    pub fn apply(&self, settings: &mut Termios) {
        settings.input_modes = InputModes::from_bits_retain(self.input);
        settings.output_modes = OutputModes::from_bits_retain(self.output);
        settings.local_modes = LocalModes::from_bits_retain(self.local);
        for (key, code) in KEYS.into_iter().zip(self.keys) {
            settings.special_codes[key] = code;
        }
    }
}
