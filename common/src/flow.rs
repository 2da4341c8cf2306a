//! Connection tracking: a flow is two entries, one for each direction, that point at each other.

use bytemuck::{Pod, Zeroable};

use crate::{
    Addr, Peer, Port, codes, flags, hash,
    routing::FLIPPED_PORT_BIT,
    tcp::{Half, Marks},
    time::{self, Ticks, seconds},
    wire::Proto,
};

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
    pub const fn new(src: Peer, dst: Peer, proto: Proto, side: Side) -> Self {
        Self { src: src.addr, dst: dst.addr, src_port: src.port, dst_port: dst.port, proto, side, _pad: 0 }
    }

    #[inline(always)]
    pub const fn source(&self) -> Peer {
        Peer::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub const fn destination(&self) -> Peer {
        Peer::new(self.dst, self.dst_port)
    }

    #[inline(always)]
    #[must_use]
    pub const fn reversed(&self) -> Self {
        Self::new(self.destination(), self.source(), self.proto, self.side)
    }

    /// Both ports, as they stand in a packet.
    #[inline(always)]
    pub const fn ports(&self) -> u32 {
        self.src_port.0 as u32 | (self.dst_port.0 as u32) << 16
    }

    /// Its place in [`Hints`], which it shares with the packets that would answer it at the same device.
    #[inline(always)]
    pub const fn hint(&self) -> usize {
        let part = if self.proto.0 == Proto::UDP.0 { HINT_PART } else { 0 };
        part | if self.side.0 == Side::INGRESS.0 {
            hash::pair(&self.src, self.src_port, &self.dst, self.dst_port)
        } else {
            hash::pair(&self.dst, self.dst_port, &self.src, self.src_port)
        } as usize
    }
}

/// When an entry with each hash was last known to exist. A stale hint spares other people's packets every lookup.
///
/// A part for TCP and SCTP, one for UDP, and one for the node's own UDP, whose tuples SNAT keeps off.
pub type Hints = [Ticks; 3 * HINT_PART];
pub const HINT_PART: usize = 1 << 16;

/// Longer than a new flow lives, and than an established flow's timer sleeps.
pub const HINT_LIFETIME: Ticks = seconds(180);
pub const TIMER_PERIOD: Ticks = seconds(60);
/// How long a flow is kept after a RST, and how long its timer first sleeps.
pub const RESET_LIFETIME: Ticks = seconds(10);
pub const NEW_FLOW_LIFETIME: Ticks = seconds(120);

/// The slots of the `flows` map. TCP and UDP have a table each, so that neither can starve the other.
pub const TCP_TABLE: u32 = 0;
pub const UDP_TABLE: u32 = 1;

codes! {
    /// What to do with a packet of a flow.
    Action {
        /// Translate, and let it go on.
        PASS = 0, "pass";
        /// Translate, and send it back where it came from.
        TURN = 1, "turn";
        /// Translate, and send it where the routing table says.
        ROUTE = 2, "route";
        /// Translate, and send it out of the device that the flow came in by.
        RETURN = 3, "return";
        /// Translate, and make it arrive at the device that the flow was leaving by.
        INJECT = 4, "inject";
        /// Wrap it, untranslated, for the node in `to.src`.
        WRAP = 5, "wrap";
        /// Translate, and make it arrive at the device that leads to its new source.
        REENTER = 6, "reenter";
    }
}

codes! {
    /// The way that a flow takes through the node.
    Path {
        SOCKET = 0, "socket";
        /// DNAT, then the node's network stack.
        STACK = 1, "stack";
        HAIRPIN = 2, "hairpin";
        /// From the node itself, caught on its way out.
        NODE = 3, "node";
        /// DNAT and SNAT, straight from device to device.
        SNAT = 4, "snat";
        DSR_ENTRY = 5, "dsr-entry";
        DSR_BACKEND = 6, "dsr-backend";
        /// The second stage of a `stack` flow: SNAT on the way out.
        MASQUERADE = 7, "masquerade";
        /// Someone else's flow, moved to another port because a translated flow has its tuple.
        REMAP = 8, "remap";
    }
}

impl Path {
    /// The flow's destination is a frontend.
    #[inline(always)]
    pub const fn is_to_frontend(self) -> bool {
        self.0 < Self::MASQUERADE.0
    }
}

flags! {
    FlowFlags: u16 {
        /// This entry is for packets from the backend.
        const REPLY = 1;
        /// The flow gets a [`Path::MASQUERADE`] stage.
        const MASQUERADE = 1 << 1;
        /// It was picked up in mid-stream.
        const ADOPTED = 1 << 2;
        /// Its translated tuple turned out to be another connection's; the next SYN gets a new port.
        const CONTESTED = 1 << 3;
        const NODE_PORT = 1 << 4;
        /// Its timer sleeps for long, so it must be woken when the flow closes.
        const LONG_LIVED = 1 << 5;
        /// The translated port has [`FLIPPED_PORT_BIT`] flipped, for netfilter to flip back.
        const PORT_FLIPPED = 1 << 6;
        /// It skipped the stack until the node's routing changed, and keeps the source port that it had.
        const REROUTED = 1 << 7;
        /// It goes from the node straight to one of its pods, so no mark or IPsec policy can concern it.
        const STAYS_ON_NODE = 1 << 8;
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
    /// A client's packet as it leaves the stack.
    #[inline(always)]
    pub const fn delivered(&self) -> Tuple {
        let mut to = self.to;
        to.dst_port = self.backend().port;
        to
    }

    /// Where a client's packets end up.
    #[inline(always)]
    pub const fn backend(&self) -> Peer {
        let is_flipped = self.flags.contains(FlowFlags::PORT_FLIPPED);
        Peer::new(self.to.dst, if is_flipped { self.to.dst_port.xor(FLIPPED_PORT_BIT) } else { self.to.dst_port })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    pub rule: Rule,
    pub half: Half,
    /// The destination and source MAC of a reply that has no route.
    pub macs: [u16; 6],
    /// The [`crate::node::Config::epoch`] in which a UDP flow's backend was last checked.
    pub epoch: u32,
}

impl Flow {
    /// A wrapped flow's replies never come this way, so it has one entry only.
    #[inline(always)]
    pub const fn has_partner(&self) -> bool {
        self.rule.action.0 != Action::WRAP.0
    }

    #[inline(always)]
    pub const fn is_reply(&self) -> bool {
        self.rule.flags.contains(FlowFlags::REPLY)
    }

    /// How long the flow may be idle. `other` is the partner's half, or this one again if it has none.
    #[inline(always)]
    pub const fn timeout(&self, other: &Half) -> Ticks {
        let (either, both) = (self.half.marks.union(other.marks), self.half.marks.intersection(other.marks));
        if either.contains(Marks::RESET) {
            RESET_LIFETIME
        } else if !both.contains(Marks::SEEN) {
            seconds(30)
        } else if self.rule.to.proto.0 == Proto::UDP.0 {
            seconds(120)
        } else if both.contains(Marks::FIN) {
            // Without a partner, the backend may still be sending.
            if self.has_partner() { seconds(30) } else { seconds(120) }
        } else if self.rule.to.proto.0 == Proto::SCTP.0 || self.is_cheap_to_lose() {
            seconds(600)
        } else if either.contains(Marks::FIN) {
            seconds(3600)
        } else {
            seconds(24 * 3600)
        }
    }

    #[inline(always)]
    const fn is_cheap_to_lose(&self) -> bool {
        !self.has_partner() && self.rule.flags.contains(FlowFlags::ADOPTED)
    }

    #[inline(always)]
    pub const fn idle(&self, other: &Half, now: Ticks) -> Ticks {
        let (own, other) = (time::since(self.half.seen_at, now), time::since(other.seen_at, now));
        if own < other { own } else { other }
    }

    /// Whether an entry among the new flows, which have no timer, has run out.
    #[inline(always)]
    pub const fn has_lapsed(&self, other: &Half, now: Ticks) -> bool {
        let idle = self.idle(other, now);
        idle >= NEW_FLOW_LIFETIME || idle >= self.timeout(other)
    }
}

/// The kernel finds a timer in a map value by this name.
#[allow(non_camel_case_types)]
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct bpf_timer {
    opaque: [u64; 2],
}

/// An established flow's entry. The client's direction holds the timer that removes both.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TimedFlow {
    pub flow: Flow,
    pub timer: bpf_timer,
}

/// The fragments of one datagram.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FragmentKey {
    pub src: Addr,
    pub dst: Addr,
    pub id: u32,
    pub proto: u32,
}

/// What only a datagram's first fragment carries.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FragmentPorts {
    pub ports: u32,
    pub proto: u32,
}
