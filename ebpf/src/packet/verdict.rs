//! How a packet's way through the programs ends.

use aya_ebpf::bindings::{TC_ACT_OK, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};

/// What the kernel is told.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Verdict(pub i32);

impl Verdict {
    /// On to the device's other programs, then the stack.
    pub const NEXT: Self = Self(TC_ACT_UNSPEC);
    /// On to the stack, past the device's other programs.
    pub const ACCEPT: Self = Self(TC_ACT_OK);
    pub const DROP: Self = Self(TC_ACT_SHOT);
    pub const REDIRECT: Self = Self(TC_ACT_REDIRECT);
}
