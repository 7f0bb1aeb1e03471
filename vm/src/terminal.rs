//! The user's terminal, when the program is to have it as its own.

use std::sync::atomic::{AtomicBool, Ordering};

use nestedsgx_init::{Modes, Size};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcgetwinsize,
    tcsetattr,
};

/// How much input Linux keeps for a terminal.
const TYPE_AHEAD: usize = 4096;

static IS_RAW: AtomicBool = AtomicBool::new(false);

/// What ends a line of ours.
pub fn newline() -> &'static str {
    match IS_RAW.load(Ordering::Relaxed) && rustix::termios::isatty(rustix::stdio::stderr()) {
        true => "\r\n",
        false => "\n",
    }
}

pub fn size(stream: impl std::os::fd::AsFd) -> Option<Size> {
    tcgetwinsize(stream).ok().map(|size| Size {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// The terminal's modes, if it is both our input and our output and we are its foreground job.
/// In a pipeline or in the background, it is another program's too, and must be left as it is.
pub fn modes() -> Option<Modes> {
    let is_ours = |stream| tcgetpgrp(stream) == Ok(rustix::process::getpgrp());
    let modes = tcgetattr(stdin()).ok()?;
    (is_ours(stdin()) && is_ours(stdout())).then(|| Modes::of(&modes))
}

/// Takes the lines that were typed during boot. Raw mode would turn their Ctrl-D into a zero byte.
pub fn typed_lines() -> Vec<u8> {
    let mut typed = Vec::new();
    let by_line = |it: &Termios| it.local_modes.contains(LocalModes::ICANON);
    let Some(modes) = tcgetattr(stdin()).ok().filter(by_line) else {
        return typed;
    };
    let mut line = [0; TYPE_AHEAD];
    let is_ready = || {
        poll(
            &mut [PollFd::new(&stdin(), PollFlags::IN)],
            Some(&Timespec::default()),
        )
    };
    while typed.len() < TYPE_AHEAD && is_ready() == Ok(1) {
        let length = rustix::io::read(stdin(), &mut line).unwrap_or(0);
        typed.extend(&line[..length]);
        if !line[..length].ends_with(b"\n") {
            typed.push(modes.special_codes[SpecialCodeIndex::VEOF]);
        }
    }
    typed
}

/// While this lives, the terminal passes every key on, and the guest's terminal acts on it.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        IS_RAW.store(true, Ordering::Relaxed);
        Some(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
        IS_RAW.store(false, Ordering::Relaxed);
    }
}
