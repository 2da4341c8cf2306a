//! What the programs remember of a fragmented datagram, since only its first fragment has the ports.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::Addr,
    time::{self, Ticks, seconds},
};

/// As long as Linux waits for an IPv6 datagram's fragments.
pub const LIFETIME: Ticks = seconds(60);

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct DatagramKey {
    pub src: Addr,
    pub dst: Addr,
    pub id: u32,
    pub proto: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Datagram {
    pub ports: u32,
    /// Zero while only later fragments have come.
    pub proto: u32,
    /// Its IP id if SNAT changes its source.
    pub snat_id: u32,
    pub seen_at: Ticks,
    /// The sum of its fragments' shares, which is zero once all have passed.
    pub balance: i32,
}

impl Datagram {
    /// Its id may soon be another datagram's once it is whole. Until then, duplicates still find it.
    #[inline(always)]
    pub const fn is_current(&self, now: Ticks) -> bool {
        time::since(self.seen_at, now) < if self.balance == 0 && self.proto != 0 { seconds(1) / 20 } else { LIFETIME }
    }
}
