//! Layout 1's conntrack entries, which release 0.1.0 pinned, and what they become.
//!
//! It had one table for established TCP flows, one for established UDP flows and an LRU for the rest. An established
//! flow could also have a stale copy in the LRU.

use bytemuck::{Pod, Zeroable};

use crate::{
    conntrack::Entry,
    flow::{FlowFlags, Rule},
    tcp::{Direction, DirectionFlags},
    wire::Proto,
};

/// Said that the flow's timer slept for long.
const LONG_LIVED: FlowFlags = FlowFlags::from_bits_retain(1 << 5);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Flow {
    pub rule: Rule,
    pub direction: Direction,
    _pad: u32,
    pub macs: [u16; 6],
    pub epoch: u32,
}

/// The value in the two tables of established flows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TimedFlow {
    pub flow: Flow,
    _timer: [u64; 2],
}

impl Flow {
    /// Sets what `entry` has in common with this one. `other` is the opposite direction, or its own again.
    #[inline(always)]
    pub fn convert(&self, other: &Direction, is_established: bool, entry: &mut Entry) {
        // Any UDP flow that had an answer was given the long timeout.
        let is_stream = self.rule.to.proto == Proto::UDP
            && self.direction.flags.intersection(other.flags).contains(DirectionFlags::SEEN);
        (entry.rule, entry.direction, entry.macs, entry.epoch) = (self.rule, self.direction, self.macs, self.epoch);
        entry.rule.flags -= LONG_LIVED;
        entry.direction.flags.set(DirectionFlags::CONFIRMED, is_established || is_stream);
        // It did not record who closed first.
        entry.direction.flags.set(DirectionFlags::ACTIVE_CLOSE, self.direction.flags.contains(DirectionFlags::FIN));
    }
}

/// The packet programs of one layout, in the order of their slots in the `programs` map: Ethernet ingress and egress,
/// then the same for devices with no link header. Layout 1's come first.
pub const PROGRAMS_PER_LAYOUT: u32 = 4;
