//! Why a stage does not hand a packet on.

use core::num::NonZeroU32;

use shunt_common::report::Reason;

use super::frame::Refused;

/// It is one word, so that it is returned in a register.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stop(NonZeroU32);

pub type Staged<T = ()> = Result<T, Stop>;

impl Stop {
    const DROP: u32 = 2;
    const REJECT: u32 = 4;

    /// The packet is not shunt's: it goes on as it is.
    pub const PASS: Self = Self(NonZeroU32::MIN);

    #[inline(always)]
    fn new(kind: u32, reason: Reason) -> Self {
        Self(NonZeroU32::MIN | kind | u32::from(reason.0) << 8)
    }

    /// It goes on as it is, and is counted.
    #[inline(always)]
    pub fn ignore(reason: Reason) -> Self {
        Self::new(0, reason)
    }

    #[inline(always)]
    pub fn drop(reason: Reason) -> Self {
        Self::new(Self::DROP, reason)
    }

    /// It is answered with a TCP reset or an ICMP error.
    #[inline(always)]
    pub fn reject(reason: Reason) -> Self {
        Self::new(Self::REJECT, reason)
    }

    /// It is answered with the MTU that fits.
    #[inline(always)]
    pub fn too_big(mtu: u32) -> Self {
        Self(Self::reject(Reason::TOO_BIG).0 | mtu.min(0xffff) << 16)
    }

    #[inline(always)]
    pub fn into_word(self) -> u32 {
        self.0.get()
    }

    /// A stop's word is odd.
    #[inline(always)]
    pub fn decode(word: u32) -> Staged {
        if word & 1 == 0 { Ok(()) } else { Err(Self(NonZeroU32::MIN | word)) }
    }

    #[inline(always)]
    pub fn is_drop(self) -> bool {
        self.0.get() & Self::DROP != 0
    }

    #[inline(always)]
    pub fn is_reject(self) -> bool {
        self.0.get() & Self::REJECT != 0
    }

    /// Zero for [`Self::PASS`].
    #[inline(always)]
    pub fn reason(self) -> Reason {
        Reason((self.0.get() >> 8) as u8)
    }

    #[inline(always)]
    pub fn mtu(self) -> u32 {
        self.0.get() >> 16
    }
}

impl From<Refused> for Stop {
    #[inline(always)]
    fn from(_: Refused) -> Self {
        Self::drop(Reason::KERNEL_REFUSED)
    }
}
