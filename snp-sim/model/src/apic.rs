//! VMPL0's own interrupt controller: an x2APIC whose timer counts nanoseconds, as KVM's does.

pub const MSR_BASE: u32 = 0x1b;
pub const MSR_ID: u32 = 0x802;
const MSR_VERSION: u32 = 0x803;
const MSR_TPR: u32 = 0x808;
const MSR_EOI: u32 = 0x80b;
const MSR_SPURIOUS: u32 = 0x80f;
pub const MSR_ICR: u32 = 0x830;
pub const MSR_TIMER: u32 = 0x832;
pub const MSR_INITIAL_COUNT: u32 = 0x838;
pub const MSR_CURRENT_COUNT: u32 = 0x839;
pub const MSR_DIVIDE: u32 = 0x83e;
const MSR_SELF_IPI: u32 = 0x83f;

const X2APIC_MODE: u64 = 3 << 10;
const SOFTWARE_ENABLE: u32 = 1 << 8;
pub const LVT_MASKED: u32 = 1 << 16;
pub const LVT_PERIODIC: u32 = 1 << 17;
/// KVM's floor for a periodic timer, in nanoseconds.
const SHORTEST_PERIOD: u64 = 200_000;

/// The power of two that a divide configuration register selects.
pub fn divide_shift(register: u32) -> u32 {
    ((register & 3 | (register >> 1) & 4) + 1) & 7
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Vectors([u128; 2]);

impl Vectors {
    pub fn insert(&mut self, vector: u8) {
        self.0[usize::from(vector / 128)] |= 1 << (vector % 128);
    }

    pub fn take_highest(&mut self) -> Option<u8> {
        let vector = self.highest()?;
        self.0[usize::from(vector / 128)] &= !(1 << (vector % 128));
        Some(vector)
    }

    fn highest(&self) -> Option<u8> {
        let high = self.0[1].checked_ilog2().map(|bit| bit + 128);
        high.or(self.0[0].checked_ilog2()).map(|bit| bit as u8)
    }
}

#[derive(Clone, Debug)]
pub struct Apic {
    id: u32,
    base: u64,
    spurious: u32,
    priority: u8,
    requested: Vectors,
    in_service: Vectors,
    timer: u32,
    divide: u32,
    initial_count: u32,
    expiry: Option<u64>,
}

impl Apic {
    pub fn new(id: u32) -> Self {
        Self {
            id,
            base: 0xfee0_0800 | if id == 0 { 0x100 } else { 0 },
            spurious: 0xff,
            priority: 0,
            requested: Vectors::default(),
            in_service: Vectors::default(),
            timer: LVT_MASKED,
            divide: 0,
            initial_count: 0,
            expiry: None,
        }
    }

    fn answers(&self, msr: u32) -> Option<()> {
        (msr == MSR_BASE || self.base & X2APIC_MODE == X2APIC_MODE).then_some(())
    }

    /// `RDMSR`. `None` is a #GP.
    pub fn read(&self, msr: u32, now: u64) -> Option<u64> {
        self.answers(msr)?;
        self.read_register(msr, now)
    }

    /// `WRMSR`. `None` is a #GP.
    pub fn write(&mut self, msr: u32, value: u64, now: u64) -> Option<()> {
        self.answers(msr)?;
        self.write_register(msr, value, now)
    }

    pub fn read_register(&self, msr: u32, now: u64) -> Option<u64> {
        Some(match msr {
            MSR_BASE => self.base,
            MSR_ID => self.id.into(),
            MSR_VERSION => 0x5_0014,
            MSR_TPR => self.priority.into(),
            MSR_SPURIOUS => self.spurious.into(),
            MSR_TIMER => self.timer.into(),
            MSR_INITIAL_COUNT => self.initial_count.into(),
            MSR_CURRENT_COUNT => {
                self.expiry.unwrap_or(0).saturating_sub(now) >> divide_shift(self.divide)
            }
            MSR_DIVIDE => self.divide.into(),
            _ => return None,
        })
    }

    pub fn write_register(&mut self, msr: u32, value: u64, now: u64) -> Option<()> {
        match msr {
            MSR_BASE => self.base = value,
            MSR_TPR => self.priority = u8::try_from(value).ok()?,
            MSR_EOI if value == 0 => drop(self.in_service.take_highest()),
            MSR_SPURIOUS => self.spurious = u32::try_from(value).ok()?,
            MSR_TIMER => self.timer = u32::try_from(value).ok()?,
            MSR_DIVIDE => self.divide = u32::try_from(value).ok()? & 0xb,
            MSR_INITIAL_COUNT => {
                self.initial_count = u32::try_from(value).ok()?;
                self.expiry = (value != 0).then(|| now + self.period());
            }
            MSR_SELF_IPI => self.request(u8::try_from(value).ok()?),
            _ => return None,
        }
        if self.spurious & SOFTWARE_ENABLE == 0 {
            self.timer |= LVT_MASKED;
        }
        Some(())
    }

    fn period(&self) -> u64 {
        let period = u64::from(self.initial_count) << divide_shift(self.divide);
        if self.timer & LVT_PERIODIC == 0 {
            period
        } else {
            period.max(SHORTEST_PERIOD)
        }
    }

    pub fn request(&mut self, vector: u8) {
        if vector >= 16 && self.spurious & SOFTWARE_ENABLE != 0 {
            self.requested.insert(vector);
        }
    }

    /// Makes a running timer expire that much later.
    pub fn postpone(&mut self, nanoseconds: u64) {
        self.expiry = self.expiry.map(|time| time + nanoseconds);
    }

    /// When the timer will next raise an interrupt.
    pub fn deadline(&self) -> Option<u64> {
        self.expiry.filter(|_| self.timer & LVT_MASKED == 0)
    }

    /// Brings the timer up to `now`. Returns whether it raised its interrupt.
    pub fn advance(&mut self, now: u64) -> bool {
        let Some(expiry) = self.expiry.filter(|&expiry| expiry <= now) else {
            return false;
        };
        let period = self.period();
        self.expiry =
            (self.timer & LVT_PERIODIC != 0).then(|| now + period - (now - expiry) % period);
        let fires = self.timer & LVT_MASKED == 0;
        if fires {
            self.request(self.timer as u8);
        }
        fires
    }

    pub fn has_interrupt(&self) -> bool {
        let floor = self.priority.max(self.in_service.highest().unwrap_or(0));
        let highest = self.requested.highest();
        highest.is_some_and(|vector| vector >> 4 > floor >> 4)
    }

    /// Puts the most urgent interrupt in service, if its priority allows.
    pub fn acknowledge(&mut self) -> Option<u8> {
        if !self.has_interrupt() {
            return None;
        }
        let vector = self.requested.take_highest()?;
        self.in_service.insert(vector);
        Some(vector)
    }
}

/// Whether an x2APIC interrupt command from `sender` is addressed to `id`.
pub fn is_destination(command: u64, sender: u32, id: u32) -> bool {
    let destination = (command >> 32) as u32;
    match (command >> 18) & 3 {
        1 => id == sender,
        2 => true,
        3 => id != sender,
        _ if destination == u32::MAX => true,
        _ if command & (1 << 11) == 0 => id == destination,
        _ => destination >> 16 == id >> 4 && destination & (1 << (id & 15)) != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_periodic_timer_waits_for_the_end_of_interrupt() {
        let mut apic = Apic::new(0);
        assert_eq!(apic.write(MSR_SPURIOUS, 0x1ff, 0), None);
        apic.write(MSR_BASE, 0xfee0_0d00, 0).unwrap();
        apic.write(MSR_SPURIOUS, 0x1ff, 0).unwrap();
        apic.write(MSR_TIMER, 0x2_0040, 0).unwrap();
        apic.write(MSR_INITIAL_COUNT, 500_000, 0).unwrap();
        assert!(!apic.advance(999_999));
        assert!(apic.advance(3_500_000));
        assert_eq!(apic.deadline(), Some(4_000_000));
        assert_eq!(apic.acknowledge(), Some(0x40));
        assert!(apic.advance(4_000_000));
        assert_eq!(apic.acknowledge(), None);
        apic.write(MSR_EOI, 0, 0).unwrap();
        assert_eq!(apic.acknowledge(), Some(0x40));
    }

    #[test]
    fn a_postponed_timer_rings_that_much_later_and_a_stopped_one_never() {
        let mut apic = Apic::new(0);
        apic.write(MSR_BASE, 0xfee0_0d00, 0).unwrap();
        apic.write(MSR_SPURIOUS, 0x1ff, 0).unwrap();
        apic.write(MSR_TIMER, 0x40, 0).unwrap();
        apic.write(MSR_INITIAL_COUNT, 500, 0).unwrap();
        apic.postpone(300);
        assert!(!apic.advance(1_299));
        assert!(apic.advance(1_300));
        apic.postpone(300);
        assert_eq!(apic.deadline(), None);
    }
}
