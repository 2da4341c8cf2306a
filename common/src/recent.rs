//! What the programs remember of a flow that they have left to netfilter.
//!
//! They cannot see the kernel's conntrack, so this is how they know a flow's second datagram from its first, and whose
//! answer a SYN-ACK is. It is only a cache: the kernel's entry decides where an open flow's packets go.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{Addr, AddrPort},
    flow::{Path, Side, Tuple},
    health::Watch,
    netfilter::Directive,
    service::MemberKey,
    time::{self, Ticks, seconds},
};

pub const MOST_RECENT: u32 = 8192;

/// Its key is the client's tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Recent {
    /// The key's [`Tuple::digest`], which a reader checks after copying the rest.
    pub tag: u32,
    pub directive: Directive,
    pub backend: MemberKey,
    /// The [`crate::node::Config::epoch`] and the time at which the choice was last checked.
    pub epoch: u32,
    pub checked_at: Ticks,
    pub opened_at: Ticks,
    /// Of a TCP flow's SYN.
    pub seq: u32,
    pub watch: Watch,
    /// Where the client's packets arrive, and their destination and source MAC.
    pub ifindex: u32,
    pub macs: [u16; 6],
    pub path: Path,
    pub _pad: [u8; 7],
}

impl Recent {
    /// As long as the kernel remembers an unanswered datagram by default.
    const LIFETIME: Ticks = seconds(30);
    const CHECK_PERIOD: Ticks = seconds(1) / 4;

    #[inline(always)]
    pub const fn is_alive(&self, now: Ticks) -> bool {
        time::since(self.checked_at, now) < Self::LIFETIME
    }

    /// The key of a copy of the record, by which an admitted packet finds it. There, `backend` has the frontend's address.
    #[inline(always)]
    pub const fn key_once_admitted(tuple: &Tuple, admitted: Directive) -> Tuple {
        let destination = AddrPort::new(Addr::v4(admitted.0), tuple.dst_port);
        Tuple::new(tuple.source(), destination, tuple.proto, Side::EGRESS)
    }

    /// The next packet can have the same directive, with no look at its Service.
    #[inline(always)]
    pub const fn is_current(&self, epoch: u32, now: Ticks) -> bool {
        self.epoch == epoch && time::since(self.checked_at, now) < Self::CHECK_PERIOD
    }
}

/// A flow that has repeated its SYN. If its backend is ejected, the agent removes it from the kernel's conntrack, so that
/// its next SYN can go to another.
pub type Unanswered = Tuple;
