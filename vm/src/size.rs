//! How large a machine is, where the user does not say.

use crate::machine::MIB;

const GIB: u64 = 1024 * MIB;
/// A larger machine is slower to resume, and few enclaves need it.
const MOST_MEMORY: u64 = 16 * GIB;
const MOST_CPUS: usize = 4;

/// What a machine may take.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub memory: u64,
    pub cores: usize,
}

impl Host {
    /// The host for which the defaults are the least: 1 GiB and one vCPU.
    pub const SMALLEST: Self = Self {
        memory: 2 * GIB,
        cores: 1,
    };

    /// This host, or our container's share of it.
    pub fn this() -> Self {
        let system = rustix::system::sysinfo();
        let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
        let limit = limit.and_then(|text| text.trim().parse().ok());
        Self {
            memory: (system.totalram * u64::from(system.mem_unit)).min(limit.unwrap_or(u64::MAX)),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }

    pub fn default_cpus(self) -> u8 {
        self.cores.min(MOST_CPUS) as u8
    }

    /// The bytes of memory and of EPC, of which the user may have chosen either.
    pub fn memory_and_epc(self, memory: Option<u64>, epc: Option<u64>) -> (u64, u64) {
        let half = ((self.memory + GIB) / 2 / GIB * GIB).clamp(GIB, MOST_MEMORY);
        let memory = memory.unwrap_or_else(|| {
            let for_epc = epc.map_or(0, |epc| epc.saturating_mul(2).saturating_add(768 * MIB));
            half.max(for_epc.min(self.memory / MIB * MIB))
        });
        // The other half holds the pages that are evicted from it.
        let half = memory.saturating_sub(GIB) / 2 / MIB * MIB;
        (memory, epc.unwrap_or(half.max(64 * MIB)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In MiB.
    fn sizes(host: u64, memory: Option<u64>, epc: Option<u64>) -> (u64, u64) {
        let host = Host {
            memory: host * MIB,
            cores: 1,
        };
        let (memory, epc) = host.memory_and_epc(memory.map(|it| it * MIB), epc.map(|it| it * MIB));
        (memory / MIB, epc / MIB)
    }

    #[test]
    fn a_machine_has_half_of_the_host_within_bounds() {
        assert_eq!(sizes(1500, None, None), (1024, 64));
        assert_eq!(sizes(2048, None, None), (1024, 64));
        assert_eq!(sizes(7800, None, None), (4096, 1536));
        assert_eq!(sizes(1 << 20, None, None), (16384, 7680));
    }

    #[test]
    fn a_small_memory_has_a_small_epc() {
        assert_eq!(sizes(65536, Some(512), None), (512, 64));
        assert_eq!(sizes(65536, Some(1024), None), (1024, 64));
    }

    #[test]
    fn the_memory_grows_for_a_large_epc_as_far_as_the_host_allows() {
        assert_eq!(sizes(2048, None, Some(64)), (1024, 64));
        assert_eq!(sizes(7800, None, Some(2048)), (4864, 2048));
        assert_eq!(sizes(7800, None, Some(4096)), (7800, 4096));
    }
}
