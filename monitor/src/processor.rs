//! What the processor offers to enclaves, and the CPUID leaf that says so.

use crate::Region;
use core::ops::Range;
use nestedsgx_abi::protocol::XSAVE_BYTES;
use nestedsgx_abi::sgx::{AttributeFlags, Attributes, GprSgx, MISC_EXINFO, PAGE_SIZE, xfrm};

/// The legacy region and the header, which every XSAVE area has.
const XSAVE_MINIMUM: usize = 576;
const COMPONENTS: usize = 10;
/// Where each component lies. The host writes the CPUID page, and a size that is too small would
/// cut an enclave's saved state short. PKRU has two places among the processors that we know.
const KNOWN: [(usize, Range<usize>); 6] = [
    (2, 576..832),
    (5, 832..896),
    (6, 896..1408),
    (7, 1408..2432),
    (9, 2432..2440),
    (9, 2688..2696),
];
const MAX_ENCLAVE_BITS: u32 = 46;
/// `ECREATE` refuses the size that CPUID gives as the limit.
pub(crate) const MAX_ENCLAVE_SIZE: u64 = 1 << (MAX_ENCLAVE_BITS - 1);

// So the XSAVE area lies within the first page of any SSA frame.
const _: () = assert!(XSAVE_BYTES + size_of::<GprSgx>() + 16 <= PAGE_SIZE as usize);

/// The state components that the processor has, and their places in an XSAVE area.
#[derive(Clone, Debug)]
pub struct Processor {
    xfrm: u64,
    mxcsr_mask: u32,
    components: [Range<usize>; COMPONENTS],
}

impl Processor {
    /// Describes a processor. `component` gives a state component's offset and size, from CPUID
    /// leaf 0xD. A feature whose components are not described as we know them is not offered.
    pub fn new(xcr0: u64, mxcsr_mask: u32, component: impl Fn(u32) -> (u32, u32)) -> Self {
        let components: [Range<usize>; COMPONENTS] = core::array::from_fn(|bit| {
            if bit < 2 || xcr0 >> bit & 1 == 0 {
                return 0..0;
            }
            let (offset, size) = component(bit as u32);
            offset as usize..offset as usize + size as usize
        });
        let usable =
            |feature: u64| bits(feature).all(|bit| KNOWN.contains(&(bit, components[bit].clone())));
        let features = [xfrm::AVX, xfrm::AVX | xfrm::AVX512, xfrm::PKRU];
        Self {
            xfrm: features
                .into_iter()
                .filter(|&feature| usable(feature))
                .fold(xfrm::LEGACY, |all, feature| all | feature),
            // A processor that reports no mask has the architectural default.
            mxcsr_mask: if mxcsr_mask == 0 { 0xffbf } else { mxcsr_mask },
            components,
        }
    }

    /// The state components that an enclave may enable.
    pub const fn xfrm(&self) -> u64 {
        self.xfrm
    }

    /// EAX, EBX, ECX and EDX of CPUID leaf 0x12, for sub-leaves 0 to 3.
    pub fn sgx_cpuid(&self, epc: Region) -> [[u32; 4]; 4] {
        const SGX1_SGX2_EDECCSSA: u32 = 1 | 1 << 1 | 1 << 11;
        /// The limit outside 64-bit mode is Intel's. Tools take a smaller one for a broken machine.
        const SIZE_LIMITS: u32 = MAX_ENCLAVE_BITS << 8 | 31;
        const VALID_SECTION: u32 = 1;
        const CONFIDENTIAL_AND_INTACT: u32 = 1;
        let attributes = self.attributes();
        let halves = |value: u64| (value as u32, (value >> 32) as u32);
        let ((start_low, start_high), (size_low, size_high)) =
            (halves(epc.start), halves(epc.bytes));
        [
            [SGX1_SGX2_EDECCSSA, MISC_EXINFO, 0, SIZE_LIMITS],
            [attributes.flags as u32, 0, attributes.xfrm as u32, 0],
            [
                start_low | VALID_SECTION,
                start_high,
                size_low | CONFIDENTIAL_AND_INTACT,
                size_high,
            ],
            [0; 4],
        ]
    }

    pub(crate) fn attributes(&self) -> Attributes {
        Attributes {
            flags: (AttributeFlags::all() - AttributeFlags::INIT).bits(),
            xfrm: self.xfrm,
        }
    }

    /// Whether `XSETBV` would take it.
    pub(crate) fn accepts_xfrm(&self, wanted: u64) -> bool {
        let has = |feature: u64| wanted & feature == feature;
        wanted & !self.xfrm == 0
            && has(xfrm::LEGACY)
            && (wanted & xfrm::AVX512 == 0 || has(xfrm::AVX512 | xfrm::AVX))
    }

    pub(crate) const fn mxcsr_mask(&self) -> u32 {
        self.mxcsr_mask
    }

    /// Where the extended components of `mask` lie in an XSAVE area.
    pub(crate) fn components(&self, mask: u64) -> impl Iterator<Item = Range<usize>> {
        bits(mask & self.xfrm & !xfrm::LEGACY).map(|bit| self.components[bit].clone())
    }

    /// The offset and end of each component of `mask`, by its bit.
    pub(crate) fn layout(&self, mask: u64) -> [[u32; 2]; 32] {
        core::array::from_fn(|bit| {
            let bytes = self.components(mask & 1 << bit).next().unwrap_or_default();
            [bytes.start as u32, bytes.end as u32]
        })
    }
}

/// How much of an XSAVE area an XFRM that a processor has accepted takes, PKRU apart.
pub(crate) const fn xsave_size(accepted: u64) -> usize {
    let [(_, avx), _, _, (_, avx512), ..] = &KNOWN;
    match (accepted & xfrm::AVX512, accepted & xfrm::AVX) {
        (0, 0) => XSAVE_MINIMUM,
        (0, _) => avx.end,
        _ => avx512.end,
    }
}

/// The numbers of the bits that are set.
fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        bit
    })
}
