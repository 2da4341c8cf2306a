//! Safe forms of the helpers that both paths use.

use core::{arch::asm, ffi::c_void};

use aya_ebpf::helpers::generated as helpers;
use shunt_common::time::{self, Ticks};

#[inline(always)]
pub fn now() -> Ticks {
    // SAFETY: the helper takes no arguments.
    time::from_nanos(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Calls `step` up to `times` times, until it returns [`STOP`]. The verifier checks it once, not once for each turn.
#[inline(always)]
pub fn repeat<T>(times: u32, mut state: &mut T, step: extern "C" fn(u32, &mut &mut T) -> u64) {
    // SAFETY: `step` has the signature that the helper calls, and its context is on the stack, as it must be.
    unsafe { helpers::bpf_loop(times, step as *mut c_void, (&raw mut state).cast(), 0) };
}

pub const AGAIN: u64 = 0;
pub const STOP: u64 = 1;

/// Adds one to a counter that all CPUs share.
#[inline(always)]
pub fn increment_shared(counter: &mut u64) {
    // SAFETY: the reference is valid and aligned, and the instruction touches nothing else.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) 1_u64, options(nostack)) };
}

/// Keeps the compiler from moving memory accesses across this point.
#[inline(always)]
pub fn barrier() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack)) };
}

/// Hides a value's origin from the compiler, so that a bounds check stays where the verifier can use it.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nostack, nomem)) };
    value
}
