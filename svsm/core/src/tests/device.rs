//! A fw_cfg device whose items are the caller's.

use crate::fw_cfg::{CPUS, DIRECTORY, Device, DeviceError, MAX_CPUS};
use std::cell::{Cell, RefCell};

#[derive(Default)]
pub struct Items {
    /// By selector.
    items: Vec<Vec<u8>>,
    unread: RefCell<std::vec::IntoIter<u8>>,
    /// Unless it is 0, the transfer that fails, counted from the next.
    pub failing_transfer: Cell<usize>,
}

impl Items {
    /// `named` are the directory, and then the files that it lists.
    pub fn new([present, most]: [&[u8]; 2], named: &[&[u8]]) -> Self {
        let mut items = vec![Vec::new(); DIRECTORY.into()];
        (items[usize::from(CPUS)], items[usize::from(MAX_CPUS)]) = (present.into(), most.into());
        items.extend(named.iter().map(|item| item.to_vec()));
        Self {
            items,
            ..Self::default()
        }
    }
}

/// The directory of these files, which follow it in order.
pub fn directory(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut directory = (files.len() as u32).to_be_bytes().to_vec();
    for (selector, (name, bytes)) in (u32::from(DIRECTORY) + 1..).zip(files) {
        directory.extend(
            [bytes.len() as u32, selector << 16]
                .map(u32::to_be_bytes)
                .concat(),
        );
        directory.extend(name.bytes().chain(std::iter::repeat(0)).take(56));
    }
    directory
}

impl Device for Items {
    fn read(&self, selector: u16, to: &mut [u8]) -> Result<(), DeviceError> {
        let item = self.items.get(usize::from(selector)).ok_or(DeviceError)?;
        self.unread.replace(item.clone().into_iter());
        self.read_on(to)
    }

    /// As QEMU's does, it reads zeros past an item's end.
    fn read_on(&self, to: &mut [u8]) -> Result<(), DeviceError> {
        let mut unread = self.unread.borrow_mut();
        to.fill_with(|| unread.next().unwrap_or(0));
        let left = self.failing_transfer.get();
        self.failing_transfer.set(left.saturating_sub(1));
        (left != 1).then_some(()).ok_or(DeviceError)
    }
}
