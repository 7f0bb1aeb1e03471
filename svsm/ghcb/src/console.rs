//! The log, on COM1.

use crate::{Ghcb, Width, msr};
use core::fmt::{self, Write};

const DATA: u16 = 0x3f8;
const LINE_STATUS: u16 = 0x3fd;
const TRANSMITTER_EMPTY: u32 = 1 << 5;

struct Serial(Ghcb);

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            // A port that nobody drains must not stop the boot.
            let _ =
                (0..1000).any(|_| self.0.input(LINE_STATUS, Width::Byte) & TRANSMITTER_EMPTY != 0);
            self.0.output(DATA, Width::Byte, byte.into());
        }
        Ok(())
    }
}

/// Writes a line to the log. The host reads it, so nothing secret may be in it.
pub fn log(ghcb: Ghcb, message: fmt::Arguments<'_>) {
    let _ = write!(Serial(ghcb), "svsm: {message}\r\n");
}

/// Names the cause, and ends the VM.
pub fn fatal(ghcb: Ghcb, cause: fmt::Arguments<'_>) -> ! {
    log(ghcb, format_args!("fatal: {cause}"));
    msr::terminate()
}
