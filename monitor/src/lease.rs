//! An enclave's lock, which a thread's entry and exit pass without touching it.
//!
//! Each vCPU has a seat, where it keeps a lease on the enclave that it last entered. Holding the
//! seat is as good as holding that enclave's lock for reading, because a writer first takes back
//! every lease. So vCPUs that only enter and leave write to no cache line but their own.
//!
//! The lock comes before the seat: nothing takes an enclave's lock while it holds a seat.

use crate::enclave::{COUNTS, Count, Enclave};
use crate::thread::Recent;
use alloc::sync::Arc;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU64, Ordering};
use spin::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// More vCPUs than this share seats, which is only slower.
const SEATS: usize = 256;

/// What a vCPU notes down for as long as its lease lasts.
#[derive(Default)]
pub(crate) struct Notes {
    pub recent: Recent,
    counts: [u64; COUNTS],
}

impl Notes {
    /// The enclave's own counts have it once the lease has ended.
    pub fn count(&mut self, event: Count) {
        self.counts[event as usize] += 1;
    }
}

struct Lease {
    /// Which lock it came from.
    number: usize,
    enclave: Arc<Enclave>,
    notes: Notes,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.enclave.add_counts(&self.notes.counts);
    }
}

#[repr(align(64))]
struct Seat(Mutex<Option<Lease>>);

pub(crate) struct Seats([Seat; SEATS]);

impl Seats {
    pub fn new() -> Arc<Self> {
        Arc::new(Self([const { Seat(Mutex::new(None)) }; SEATS]))
    }
}

struct Shelf {
    enclave: Arc<Enclave>,
    /// A bit for each seat that may have a lease.
    lent_to: [AtomicU64; SEATS / 64],
}

pub(crate) struct EnclaveLock {
    number: usize,
    shelf: RwLock<Shelf>,
    seats: Arc<Seats>,
}

impl EnclaveLock {
    /// Each of the locks that share the seats has its own number.
    pub fn new(number: usize, seats: Arc<Seats>) -> Self {
        Self {
            number,
            shelf: RwLock::new(Shelf {
                enclave: Arc::new(Enclave::vacant()),
                lent_to: Default::default(),
            }),
            seats,
        }
    }

    pub fn read(&self) -> Shared<'_> {
        Shared(self.shelf.read())
    }

    pub fn write(&self) -> Exclusive<'_> {
        let mut shelf = self.shelf.write();
        for (word, seats) in shelf.lent_to.iter_mut().zip(self.seats.0.chunks(64)) {
            let mut bits = core::mem::take(word.get_mut());
            while bits != 0 {
                let mut seat = seats[bits.trailing_zeros() as usize].0.lock();
                seat.take_if(|lease| lease.number == self.number);
                bits &= bits - 1;
            }
        }
        Exclusive(shelf)
    }

    #[inline(always)]
    pub fn lease(&self, vcpu: usize) -> Leased<'_> {
        let seat = self.seats.0[vcpu % SEATS].0.lock();
        if seat.as_ref().is_some_and(|it| it.number == self.number) {
            return Leased(seat);
        }
        drop(seat);
        self.lend(vcpu % SEATS)
    }

    #[cold]
    #[inline(never)]
    fn lend(&self, index: usize) -> Leased<'_> {
        let shelf = self.shelf.read();
        shelf.lent_to[index / 64].fetch_or(1 << (index % 64), Ordering::Relaxed);
        let mut seat = self.seats.0[index].0.lock();
        // An earlier lease ends while the seat is held, so its enclave's writer finds it gone.
        *seat = Some(Lease {
            number: self.number,
            enclave: Arc::clone(&shelf.enclave),
            notes: Notes::default(),
        });
        Leased(seat)
    }
}

pub(crate) struct Leased<'a>(MutexGuard<'a, Option<Lease>>);

impl Leased<'_> {
    #[inline(always)]
    pub fn parts(&mut self) -> (&Enclave, &mut Notes) {
        let lease = self.0.as_mut().expect("the seat has been held since");
        (&lease.enclave, &mut lease.notes)
    }
}

pub(crate) struct Shared<'a>(RwLockReadGuard<'a, Shelf>);

impl Deref for Shared<'_> {
    type Target = Enclave;

    fn deref(&self) -> &Enclave {
        &self.0.enclave
    }
}

pub(crate) struct Exclusive<'a>(RwLockWriteGuard<'a, Shelf>);

impl Deref for Exclusive<'_> {
    type Target = Enclave;

    fn deref(&self) -> &Enclave {
        &self.0.enclave
    }
}

impl DerefMut for Exclusive<'_> {
    fn deref_mut(&mut self) -> &mut Enclave {
        Arc::get_mut(&mut self.0.enclave).expect("every lease was taken back")
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    fn locks() -> [EnclaveLock; 2] {
        let seats = Seats::new();
        [0, 1].map(|number| EnclaveLock::new(number, seats.clone()))
    }

    #[test]
    fn a_second_entry_does_not_touch_the_lock() {
        let [lock, _] = locks();
        drop(lock.lease(3));
        let shelf = lock.shelf.write();
        std::thread::scope(|scope| {
            let entry = scope.spawn(|| drop(lock.lease(3)));
            let start = std::time::Instant::now();
            while !entry.is_finished() && start.elapsed().as_secs() < 60 {
                std::thread::yield_now();
            }
            let passed = entry.is_finished();
            drop(shelf);
            assert!(passed);
        });
    }

    #[test]
    fn no_lease_sees_half_a_change_and_no_count_is_lost() {
        const ROUNDS: u64 = 2000;
        let locks = &locks();
        std::thread::scope(|scope| {
            for vcpu in [0, 70, SEATS] {
                scope.spawn(move || {
                    for round in 0..2 * ROUNDS {
                        let mut lease = locks[round as usize / 4 % 2].lease(vcpu);
                        let (enclave, notes) = lease.parts();
                        assert_eq!(enclave.base, enclave.size);
                        notes.count(Count::Eenter);
                    }
                });
            }
            for lock in locks.iter().cycle().take(ROUNDS as usize) {
                let mut enclave = lock.write();
                enclave.base += 1;
                enclave.size += 1;
            }
        });
        for lock in locks {
            assert_eq!(lock.write().counted(Count::Eenter), 3 * ROUNDS);
        }
    }
}
