//! Counts instructions with the trap flag, which no load on the machine changes.

use std::arch::{asm, global_asm};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

// The firmware's `memcmp` stops at the first byte that differs. The host's would hide that.
global_asm!(include_str!("../../../../svsm/ghcb/src/libc.s"));

static STEPS: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    static __executable_start: u8;
    static etext: u8;
}

/// The C library's instructions do not count: `malloc` takes one path or another.
extern "C" fn count(_: c_int, _: *mut c_void, context: &libc::ucontext_t) {
    let own = (&raw const __executable_start).addr()..(&raw const etext).addr();
    let rip = context.uc_mcontext.gregs[libc::REG_RIP as usize];
    STEPS.fetch_add(own.contains(&(rip as usize)).into(), Relaxed);
}

/// One thread at a time may call it.
pub fn instructions(work: impl FnOnce()) -> u64 {
    // SAFETY: the handler only counts, and the flag is clear again at the end.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: count as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut());
        asm!("pushfq", "bts qword ptr [rsp], 8", "popfq");
        work();
        asm!("pushfq", "btr qword ptr [rsp], 8", "popfq");
    }
    STEPS.swap(0, Relaxed)
}
