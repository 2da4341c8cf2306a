//! What became of a flow's last packet, kept in its entry so that the next needs no other lookup.

use bytemuck::{Pod, Zeroable};

use crate::{
    macros::codes,
    time::{self, Ticks, seconds},
};

/// A packet that takes the long way also keeps its neighbour entry fresh. And this is how late a change is noticed
/// while the agent is down.
pub const LIFETIME: Ticks = seconds(1) / 4;

codes! {
    /// Where a packet goes once it is rewritten.
    Exit {
        /// There is no shortcut.
        NONE = 0, "none";
        /// Straight into the pod behind a veth.
        PEER = 3, "peer";
        /// Out of a device.
        DEVICE = 4, "device";
        /// The same, and XDP can send it there too.
        XDP_DEVICE = 5, "xdp-device";
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Shortcut {
    /// The [`crate::node::control::GENERATION`] in which it was made. In an entry it is XORed with the flow's seal, so
    /// that a shortcut which lands in reused memory is void.
    pub generation: u32,
    pub made_at: Ticks,
    /// The device at which it applies. A reply entry keeps it without a shortcut too, as the one that replies come by.
    pub ifindex: u32,
    pub exit_ifindex: u32,
    /// What the new addresses, and the new ports, add to a checksum.
    pub address_change: u32,
    pub port_change: u32,
    /// The destination and source MAC at the exit.
    pub macs: [u16; 6],
    /// The longest IP packet that fits, before any encapsulation.
    pub mtu: u16,
    /// Routing rules may test it.
    pub dscp: u8,
    pub exit: Exit,
}

impl Shortcut {
    #[inline(always)]
    pub const fn is_current(&self, generation: u32, now: Ticks) -> bool {
        self.generation == generation && self.exit.0 >= Exit::PEER.0 && time::since(self.made_at, now) < LIFETIME
    }
}
