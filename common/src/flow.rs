//! What names a flow, and the rule that says what to do with its packets.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{Addr, AddrPort, Port},
    macros::{codes, flags},
    wire::Proto,
};

/// The bit of a backend's port that a flow with [`FlowFlags::PORT_FLIPPED`] has flipped.
pub const FLIPPED_PORT_BIT: Port = Port::new(0x8000);

codes! {
    /// Which of a device's two hooks sees a packet.
    Side {
        INGRESS = 0, "ingress";
        EGRESS = 1, "egress";
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Tuple {
    pub src: Addr,
    pub dst: Addr,
    pub src_port: Port,
    pub dst_port: Port,
    pub proto: Proto,
    pub side: Side,
    _pad: u16,
}

impl Tuple {
    #[inline(always)]
    pub const fn new(src: AddrPort, dst: AddrPort, proto: Proto, side: Side) -> Self {
        Self { src: src.addr, dst: dst.addr, src_port: src.port, dst_port: dst.port, proto, side, _pad: 0 }
    }

    #[inline(always)]
    pub const fn source(&self) -> AddrPort {
        AddrPort::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub const fn destination(&self) -> AddrPort {
        AddrPort::new(self.dst, self.dst_port)
    }

    #[inline(always)]
    #[must_use]
    pub const fn reversed(&self) -> Self {
        Self::new(self.destination(), self.source(), self.proto, self.side)
    }

    /// Equality with one branch.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let ([a, b, c, d, e], [v, w, x, y, z]): ([u64; 5], [u64; 5]) = (bytemuck::cast(*self), bytemuck::cast(*other));
        a ^ v | b ^ w | c ^ x | d ^ y | e ^ z == 0
    }

    /// Both ports, as they stand in a packet.
    #[inline(always)]
    pub const fn ports(&self) -> u32 {
        self.src_port.0 as u32 | (self.dst_port.0 as u32) << 16
    }

    #[inline(always)]
    pub const fn is_v6(&self) -> bool {
        !self.dst.is_v4()
    }

    /// A quick hash, which tells one flow's memory from another's. It is odd, and so never zero.
    #[inline(always)]
    pub const fn digest(&self) -> u32 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let source = (self.src.head ^ self.src.tail ^ self.ports() as u64).wrapping_mul(ODD);
        ((source ^ source >> 32 ^ self.dst.head ^ self.dst.tail).wrapping_mul(ODD) >> 32) as u32 | 1
    }
}

/// What [`crate::conntrack::Entry::seal`] holds at `key`, in a flow whose other entry is at `other`. It is never zero,
/// and differs between the two: a new flow's reply often gets the memory of the last one's original.
#[inline(always)]
pub const fn seal_of(key: &Tuple, other: &Tuple) -> u32 {
    key.digest().wrapping_mul(other.digest() ^ 2)
}

codes! {
    /// What to do with a packet of a flow. Only flows from layouts 1 and 2 have `REFLECT`, `INJECT` or `REENTER`.
    Action {
        /// Translate, and let it go on.
        PASS = 0, "pass";
        /// Translate, and send it back where it came from.
        REFLECT = 1, "reflect";
        /// Translate, and send it where the routing table says.
        ROUTE = 2, "route";
        /// Translate, and send it out of the device that the flow came in by.
        RETURN = 3, "return";
        /// Translate, and make it arrive at the device that the flow was leaving by.
        INJECT = 4, "inject";
        /// Encapsulate it, untranslated, for the node in `to.src`.
        ENCAPSULATE = 5, "encapsulate";
        /// Translate, and make it arrive at the device that leads to its new source.
        REENTER = 6, "reenter";
        /// Leave it to netfilter. The entry only counts the flow for least-connections, or keeps its way back.
        COUNT = 7, "count";
    }
}

codes! {
    /// The way that a flow takes through the node.
    Path {
        SOCKET = 0, "socket";
        /// Netfilter translates it.
        STACK = 1, "stack";
        /// The same, from a pod to itself.
        HAIRPIN = 2, "hairpin";
        /// The same, from the node itself.
        NODE = 3, "node";
        /// DNAT and SNAT, straight from device to device.
        SNAT = 4, "snat";
        DSR_ENTRY = 5, "dsr-entry";
        DSR_BACKEND = 6, "dsr-backend";
        /// In layouts 1 and 2, the second stage of a `stack` flow: SNAT on the way out.
        MASQUERADE = 7, "masquerade";
        /// Someone else's flow, moved to another port because a translated flow has its tuple.
        REMAP = 8, "remap";
        /// From outside straight into a local pod, and straight out.
        DIRECT = 9, "direct";
    }
}

impl Path {
    /// The flow's destination is a frontend.
    #[inline(always)]
    pub const fn is_to_frontend(self) -> bool {
        !matches!(self, Self::MASQUERADE | Self::REMAP)
    }
}

flags! {
    FlowFlags: u16 {
        /// This entry is for packets from the backend.
        const REPLY = 1;
        /// From layout 1 or 2: the flow has a [`Path::MASQUERADE`] stage.
        const MASQUERADE = 1 << 1;
        /// It was picked up in mid-stream.
        const ADOPTED = 1 << 2;
        /// Its translated tuple turned out to be another connection's; the next SYN gets a new port.
        const CONTESTED = 1 << 3;
        const NODE_PORT = 1 << 4;
        /// No port was free, so it took one that the backend may still hold in TIME_WAIT.
        const REUSES_PORT = 1 << 5;
        /// From layout 2: the translated port has [`FLIPPED_PORT_BIT`] flipped, which the kernel's entry flips back.
        const PORT_FLIPPED = 1 << 6;
        /// An early copy of a flow that layout 1's programs are still serving. It only reserves the tuples.
        const PROVISIONAL = 1 << 10;
        /// It skips the stack on its way to a local pod. Netfilter could not pick it up later, so it always will.
        const DIRECT = 1 << 11;
        /// Its replies go back through the entry node. At the backend's node, that is the rule's `to.src`.
        const TUNNEL = 1 << 12;
    }
}

/// The part of an entry that says what to do with its packets.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Rule {
    /// The tuple after translation. Reversed, it is the key of the other direction's entry.
    pub to: Tuple,
    /// The device at which the client's packets are seen.
    pub ifindex: u32,
    pub action: Action,
    pub path: Path,
    pub flags: FlowFlags,
}

impl Rule {
    #[inline(always)]
    pub const fn has(&self, flags: FlowFlags) -> bool {
        self.flags.intersects(flags)
    }

    #[inline(always)]
    pub const fn is_reply(&self) -> bool {
        self.has(FlowFlags::REPLY)
    }

    #[inline(always)]
    pub const fn encapsulates(&self) -> bool {
        self.action.0 == Action::ENCAPSULATE.0
    }

    /// At the backend's node of a tunnel flow.
    #[inline(always)]
    pub const fn is_way_back(&self) -> bool {
        self.action.0 == Action::COUNT.0 && self.has(FlowFlags::TUNNEL)
    }

    /// The programs translate none of its replies, so it has no reply entry.
    #[inline(always)]
    pub const fn is_one_way(&self) -> bool {
        self.encapsulates() || self.action.0 == Action::COUNT.0
    }

    /// Whether this is the rule of the entry opposite the one at `key`, not of a later flow that took its place.
    #[inline(always)]
    pub fn points_to(&self, key: &Tuple) -> bool {
        self.to.ports() == key.ports().rotate_left(16) && self.to.src == key.dst && self.to.dst == key.src
    }

    /// Where a client's packets end up.
    #[inline(always)]
    pub const fn backend(&self) -> AddrPort {
        let is_flipped = self.flags.contains(FlowFlags::PORT_FLIPPED);
        AddrPort::new(self.to.dst, if is_flipped { self.to.dst_port.xor(FLIPPED_PORT_BIT) } else { self.to.dst_port })
    }
}
