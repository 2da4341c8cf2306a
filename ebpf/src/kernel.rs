//! Safe forms of the helpers and instructions that both paths use.
//!
//! No `asm!` here is empty: that would put two source lines on one instruction, which the kernel refuses.

use core::{arch::asm, ffi::c_void};

use aya_ebpf::helpers::generated as helpers;
use shunt_common::time::{self, Ticks};

#[inline(always)]
pub fn clock() -> Ticks {
    // SAFETY: the helper takes no arguments.
    time::from_nanos(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Calls `step` up to `times` times, until it returns [`STOP`]. The verifier checks it once, not once for each round.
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
    increase_shared(counter, 1);
}

#[inline(always)]
pub fn increase_shared(counter: &mut u64, amount: u64) {
    // SAFETY: the reference is valid and aligned, and the instruction touches nothing else.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount, options(nostack)) };
}

#[inline(always)]
pub fn add_shared(counter: &mut i32, change: i32) {
    // SAFETY: as in `increase_shared`.
    unsafe { asm!("lock *(u32 *)({0} + 0) += {1}", in(reg) counter, in(wreg) change, options(nostack)) };
}

/// Atomic, and a full memory barrier. Returns the old value.
#[inline(always)]
pub fn fetch_add(word: &mut u32, mut value: u32) -> u32 {
    // SAFETY: as in `increase_shared`.
    unsafe { asm!("{1} = atomic_fetch_add((u32 *)({0} + 0), {1})", in(reg) word, inout(wreg) value, options(nostack)) };
    value
}

/// Atomic, and a full memory barrier. Returns the old value.
#[inline(always)]
pub fn exchange(word: &mut u32, mut value: u32) -> u32 {
    // SAFETY: as in `increase_shared`.
    unsafe { asm!("{1} = xchg32_32({0} + 0, {1})", in(reg) word, inout(wreg) value, options(nostack)) };
    value
}

/// Atomic, and a full memory barrier. Returns whether the word held `old`, and so now holds `new`.
#[inline(always)]
pub fn compare_exchange(word: &mut u32, old: u32, new: u32) -> bool {
    let mut found = old;
    // SAFETY: as in `increase_shared`.
    unsafe {
        asm!("w0 = cmpxchg32_32({0} + 0, w0, {1})", in(reg) word, in(wreg) new, inout("w0") found, options(nostack));
    }
    found == old
}

/// Keeps the compiler from moving memory accesses across this point.
#[inline(always)]
pub fn barrier() {
    // SAFETY: the jump goes to the next instruction, and the verifier removes it.
    unsafe { asm!("goto +0", options(nostack)) };
}

/// Hides a value's origin from the compiler, so that a bounds check stays where the verifier can use it.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} += 0", inout(reg) value, options(nostack, nomem)) };
    value
}

/// Counts as a use of the pointer. The compiler passes no argument that is never used, but the verifier wants each.
#[inline(always)]
pub fn used<T>(mut pointer: *mut T) -> *mut T {
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) pointer, options(nostack)) };
    pointer
}
