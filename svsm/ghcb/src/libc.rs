//! `memcpy` and its kin. They move 64 bytes a turn with SSE, which suits the short copies of a
//! call better than the start-up cost of `rep movs`.

core::arch::global_asm!(include_str!("libc.s"));

unsafe extern "C" {
    /// `memcpy`, under a name that the compiler does not know. It can therefore not replace a use
    /// of the copy with a second read of the source.
    pub fn opaque_copy(to: *mut u8, from: *const u8, length: usize);
}
