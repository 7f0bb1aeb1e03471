//! A machine for the monitor to run on, on which the test plays the guest and the processor.

pub mod chip;
mod cpu;
pub mod forger;
mod hardware;
mod loader;
pub mod moving;
pub mod service;

pub use cpu::*;
pub use hardware::*;
pub use loader::*;
pub use nestedsgx_abi::protocol::page_fault::{FETCH, KEY, PRESENT, SGX, USER, WRITE};
pub use nestedsgx_abi::protocol::*;
pub use nestedsgx_abi::sgx::*;
pub use zerocopy::{FromBytes, FromZeros, IntoBytes};

use nestedsgx_monitor::platform::GuestAddress;
use nestedsgx_monitor::{Arguments, Layout, Monitor, Platform, Processor, Region};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use zerocopy::Immutable;

pub const OK: u32 = status::SUCCESS;
pub const GP: u32 = status::GENERAL_PROTECTION;

pub fn sgx(code: ErrorCode) -> u32 {
    status::SGX_ERROR + code as u32
}

/// An AMD processor with AVX-512 and PKU.
pub fn processor() -> Processor {
    Processor::new(0x2e7, 0xffff, |component| match component {
        2 => (576, 256),
        5 => (832, 64),
        6 => (896, 512),
        7 => (1408, 1024),
        9 => (PKRU_AT as u32, 8),
        _ => (0, 0),
    })
}

pub const PKRU_AT: u64 = 2432;

#[derive(Clone)]
pub struct Rig {
    pub hardware: Arc<Hardware>,
    pub monitor: Arc<Monitor>,
    next_page: Arc<AtomicU64>,
    /// Where arguments go.
    scratch: u64,
    /// Where records and roots go. The machine has one such buffer.
    pub record: u64,
    /// The root of the process's page tables.
    pub space: u64,
}

impl Rig {
    pub fn new() -> Self {
        Self::sized(256, 256)
    }

    pub fn sized(epc_pages: u64, table_pages: u64) -> Self {
        let rig = Self::on(chip::Chip::default(), processor(), epc_pages, table_pages);
        rig.change(fleet::call::FOUND, &[]).unwrap();
        rig
    }

    /// A machine that has no fleet record yet.
    pub fn on(chip: chip::Chip, processor: Processor, epc_pages: u64, table_pages: u64) -> Self {
        let epc = Region {
            start: EPC,
            bytes: epc_pages * PAGE_SIZE,
        };
        let tables = Region {
            start: EPC + epc.bytes,
            bytes: table_pages * PAGE_SIZE,
        };
        Self {
            hardware: Arc::new(Hardware::new(tables.start + tables.bytes, chip)),
            monitor: Arc::new(Monitor::new(processor, Layout { epc, tables }).unwrap()),
            next_page: Arc::new(AtomicU64::new(0x1000 + fleet::RECORD_BYTES as u64)),
            scratch: 0,
            record: 0x1000,
            space: 0,
        }
        .another_process()
    }

    /// The same machine, as another process on another vCPU has it.
    pub fn another_process(&self) -> Self {
        let space = self.page();
        Self {
            space,
            ..self.another_thread()
        }
    }

    pub fn another_thread(&self) -> Self {
        Self {
            scratch: self.pages(13),
            ..self.clone()
        }
    }

    pub fn pages(&self, count: u64) -> u64 {
        let first = self
            .next_page
            .fetch_add(count * PAGE_SIZE, Ordering::Relaxed);
        assert!(
            first + count * PAGE_SIZE <= EPC,
            "the guest is out of memory"
        );
        first
    }

    pub fn page(&self) -> u64 {
        self.pages(1)
    }

    /// Puts back the guest's memory from address 0, and hands out again the pages above it.
    pub fn rewind(&self, memory: &[u8]) {
        let end = self.next_page.swap(memory.len() as u64, Ordering::Relaxed);
        self.hardware.with(0, end as usize, |bytes| {
            bytes[..memory.len()].copy_from_slice(memory);
            bytes[memory.len()..].fill(0);
        });
    }

    pub fn vcpu(&self) -> Vcpu {
        Vcpu::new(&self.hardware)
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, at: u64, value: &T) -> u64 {
        self.vcpu()
            .write_guest(GuestAddress(at), value.as_bytes())
            .unwrap();
        at
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, at: u64) -> T {
        self.vcpu().guest_value(GuestAddress(at)).unwrap()
    }

    pub fn argument<T: IntoBytes + Immutable + ?Sized>(&self, value: &T) -> u64 {
        self.put(self.scratch, value)
    }

    /// Returns the status and RCX.
    pub fn call(&self, number: u32, [rcx, rdx, r8, r9]: [u64; 4]) -> (u32, u64) {
        let mut arguments = Arguments { rcx, rdx, r8, r9 };
        let status = self.monitor.call(&self.vcpu(), number, &mut arguments);
        (status, arguments.rcx)
    }

    /// What a call has written to [`record`](Self::record).
    pub fn output(&self, (status, size): (u32, u64)) -> Result<Vec<u8>, u32> {
        let read = || {
            self.hardware
                .with(self.record, size as usize, |it| it.to_vec())
        };
        (status == OK).then(read).ok_or(status)
    }

    pub fn fleet_call(&self, number: u32, input: &[u8]) -> Result<Vec<u8>, u32> {
        self.output(self.call(
            number,
            [self.put(self.record, input), input.len() as u64, 0, 0],
        ))
    }

    /// Has a record proposed, and loads it.
    pub fn change(&self, number: u32, input: &[u8]) -> Result<Vec<u8>, u32> {
        let record = self.fleet_call(number, input)?;
        self.fleet_call(fleet::call::LOAD, &record).map(|_| record)
    }

    pub fn batch(&self, number: u32, id: u64, ops: &mut [PageOp]) -> (u32, u64) {
        let result = self.call(number, [id, self.argument(ops), ops.len() as u64, 0]);
        (self
            .vcpu()
            .read_guest(GuestAddress(self.scratch), ops.as_mut_bytes()))
        .unwrap();
        result
    }

    /// A batch of one page.
    pub fn op(&self, number: u32, id: u64, offset: u64, flags: u64) -> u32 {
        let op = PageOp {
            offset,
            flags,
            ..PageOp::default()
        };
        self.batch(number, id, &mut [op]).0
    }

    /// Returns the entry, with its result, ready for `ELDU`.
    pub fn evict(&self, id: u64, offset: u64, flags: u64) -> PageOp {
        let mut ops = [PageOp {
            offset,
            flags,
            address: self.page(),
            ..PageOp::default()
        }];
        let (status, evicted) = self.batch(call::EWB, id, &mut ops);
        assert_eq!((status, evicted), (OK, u64::from(ops[0].result == OK)));
        ops[0]
    }

    pub fn reload(&self, id: u64, op: PageOp) -> u32 {
        self.batch(call::ELDU, id, &mut [op]).0
    }

    pub fn info(&self) -> MachineInfo {
        assert_eq!(self.call(call::MACHINE_INFO, [self.scratch, 0, 0, 0]).0, OK);
        self.get(self.scratch)
    }

    pub fn enclave_info(&self, id: u64) -> EnclaveInfo {
        assert_eq!(
            self.call(call::ENCLAVE_INFO, [id, self.scratch, 0, 0]).0,
            OK
        );
        self.get(self.scratch)
    }

    pub fn grant(&self, id: u64, start: u64, end: u64, permissions: u64) -> u32 {
        let grant = self.argument(&Grant {
            start,
            end,
            permissions,
        });
        self.call(call::GRANT, [id, grant, self.space, 0]).0
    }

    pub fn withdraw(&self, start: u64, end: u64, mode: u64) {
        assert_eq!(
            self.call(call::WITHDRAW, [self.space, start, end, mode]).0,
            OK
        );
    }

    pub fn destroy(&self, id: u64) -> u32 {
        let status = || self.call(call::DESTROY, [id, 0, 0, 0]).0;
        (std::iter::repeat_with(status).find(|&status| status != status::INCOMPLETE)).unwrap()
    }

    /// Sets the process's entry for `address` at `level`, and returns where that entry is.
    pub fn set_entry(&self, address: u64, level: u32, entry: u64) -> u64 {
        let slot = |table: u64, level: u32| table + (address >> (12 + 9 * level)) % 512 * 8;
        let top = 3 + (self.space & SPACE_FIVE_LEVEL) as u32;
        let table = (level + 1..=top)
            .rev()
            .fold(self.space & !0xfff, |table, level| {
                if self.get::<u64>(slot(table, level)) == 0 {
                    self.put(slot(table, level), &(self.page() | USER_RW));
                }
                self.get::<u64>(slot(table, level)) & !USER_RW
            });
        self.put(slot(table, level), &entry)
    }

    /// Maps a new page of the process's, and returns its frame.
    pub fn map(&self, address: u64) -> u64 {
        let frame = self.page();
        self.set_entry(address, 0, frame | USER_RW);
        frame
    }
}

impl Default for Rig {
    fn default() -> Self {
        Self::new()
    }
}

impl nestedsgx_fleet::Monitor for Rig {
    fn call(&self, number: u32, input: &[u8]) -> anyhow::Result<Vec<u8>> {
        Ok(self
            .fleet_call(number, input)
            .map_err(nestedsgx_fleet::Refused)?)
    }
}
