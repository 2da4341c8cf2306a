//! What the programs remember of a fragmented datagram, since only its first fragment has the ports.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::Addr,
    time::{Ticks, seconds},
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
}
