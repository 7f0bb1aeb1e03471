//! An input as a list of steps. Each step makes a valid message, and may then overwrite a part of
//! it, so that one mutation gets past all checks but one.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Step {
    pub action: u8,
    /// Each of these four chooses from a list of the action's.
    pub kind: u8,
    pub whose: u8,
    pub page: u8,
    pub flags: u8,
    /// How many bytes of `value` to write. More than 8 is none, so most new steps are valid.
    pub width: u8,
    pub at: little_endian::U16,
    pub value: [u8; 8],
}

impl Step {
    /// `action` is one of `actions`, and `kind` of `kinds`.
    pub fn of<A: PartialEq, K: PartialEq>(actions: &[A], action: A, kinds: &[K], kind: K) -> Self {
        Self {
            action: choice(actions, action),
            kind: choice(kinds, kind),
            ..Self::default()
        }
    }

    pub fn whose(self, whose: u8) -> Self {
        Self { whose, ..self }
    }

    pub fn patch(&self, bytes: &mut [u8]) {
        let value = self.value.get(..self.width.into()).unwrap_or_default();
        let at = usize::from(self.at.get()) % bytes.len().max(1);
        (bytes[at..].iter_mut().zip(value)).for_each(|(byte, new)| *byte = *new);
    }

    pub fn patched<T: FromBytes + IntoBytes>(&self, mut message: T) -> T {
        self.patch(message.as_mut_bytes());
        message
    }
}

/// Runs every step, and returns whether all succeeded.
pub fn play(input: &[u8], mut step: impl FnMut(&Step) -> bool) -> bool {
    const MOST: usize = 96;
    let steps = <[Step]>::ref_from_prefix(input).map_or(&[][..], |(steps, _)| steps);
    let refused = steps.iter().take(MOST).filter(|one| !step(one));
    refused.count() == 0
}

pub fn pick<T: Copy>(list: &[T], choice: u8) -> T {
    list[usize::from(choice) % list.len()]
}

/// The choice for which [`pick`] gives `value`.
pub fn choice<T: PartialEq>(list: &[T], value: T) -> u8 {
    list.iter().position(|one| *one == value).unwrap() as u8
}
