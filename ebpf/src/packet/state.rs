//! What the stages know of the packet in hand. It lives in a per-CPU map, since TC programs are not preempted.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shunt_common::{
    Addr, Peer, Port,
    checksum::CrcPatch,
    flow::{Flow, Rule, Side, TimedFlow, Tuple},
    node::{Device, DeviceFlags},
    report::Event,
    tcp::{Half, Segment},
    time::Ticks,
    wire::Proto,
};

use super::Verdict;
use crate::{maps::Table, select::Choice};

#[btf_map(name = "scratch")]
static SCRATCH: PerCpuArray<State, 1> = PerCpuArray::new();

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Marks(pub u32);

impl Marks {
    pub const V6: Self = Self(1);
    pub const FIRST_FRAGMENT: Self = Self(1 << 1);
    /// It has no transport header.
    pub const LATER_FRAGMENT: Self = Self(1 << 2);
    /// An ICMP error. The key is that of the quoted packet, reversed, and `quoted` says where that is.
    pub const ICMP_ERROR: Self = Self(1 << 3);
    /// It could be the first packet of a flow.
    pub const OPENS: Self = Self(1 << 4);
    /// It came wrapped for DSR. Everything else describes the inner packet.
    pub const WRAPPED: Self = Self(1 << 5);
    /// `rule` and `macs` say what to do with it.
    pub const HAS_RULE: Self = Self(1 << 6);
    pub const HAS_FRONTEND: Self = Self(1 << 7);
    /// A flow with this tuple, in either direction, may exist.
    pub const HINTED: Self = Self(1 << 8);
    /// A new flow must not keep its source port.
    pub const MOVE_PORT: Self = Self(1 << 9);
    /// The flow goes on only if its backend is still serving, selected or present.
    pub const NEEDS_SERVING: Self = Self(1 << 10);
    pub const NEEDS_SELECTED: Self = Self(1 << 11);
    pub const NEEDS_PRESENT: Self = Self(1 << 12);
    /// The flow is over; this packet starts another.
    pub const RESTARTS: Self = Self(1 << 13);
    pub const ICMP_REDIRECT: Self = Self(1 << 14);
    /// The client is a pod, by the local-traffic detector.
    pub const FROM_POD: Self = Self(1 << 15);
    /// UDP with a checksum of zero.
    pub const NO_CHECKSUM: Self = Self(1 << 16);
    /// A pod sent it, with the tuple of a client from outside.
    pub const FORGED: Self = Self(1 << 17);
    /// It skips the stack, so these programs do the router's part and lower its TTL.
    pub const HOP: Self = Self(1 << 18);
    /// This node encapsulated it, and it has crossed the stack since.
    pub const ENCAPSULATED_HERE: Self = Self(1 << 19);
    /// Once encapsulated, it crosses the stack.
    pub const ENCAPSULATES_FOR_STACK: Self = Self(1 << 20);
    /// Its flow skipped the stack, and is being opened again to cross it. `named` has the backend.
    pub const REROUTES: Self = Self(1 << 21);

    pub const FRAGMENT: Self = Self::FIRST_FRAGMENT.or(Self::LATER_FRAGMENT);
    /// Packets that belong to a flow but say nothing of its state.
    pub const PASSENGER: Self = Self::LATER_FRAGMENT.or(Self::ICMP_ERROR);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// One IP header, and where things are in the packet.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Layers {
    pub src: Addr,
    pub dst: Addr,
    pub l3: u32,
    pub l4: u32,
    /// The offset after the IP packet's last byte.
    pub end: u32,
    pub fragment_id: u32,
    /// The header's word that has the TTL, as it stands in the packet.
    pub ttl_word: u32,
    /// [`Marks::FIRST_FRAGMENT`], [`Marks::LATER_FRAGMENT`] or neither.
    pub fragment: Marks,
    pub proto: Proto,
    pub ttl: u8,
    pub tos: u8,
}

/// The kernel's `struct bpf_fib_lookup`, without its unions.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub family: u8,
    pub proto: Proto,
    pub src_port: Port,
    pub dst_port: Port,
    /// The packet's length going in; the MTU coming out, if it does not fit.
    pub length: u16,
    pub ifindex: u32,
    pub tos: u32,
    pub src: [u32; 4],
    /// The destination going in, the next hop coming out.
    pub dst: [u32; 4],
    pub link: [u32; 4],
}

#[repr(C)]
pub struct State {
    pub marks: Marks,
    pub now: Ticks,
    /// The packet's tuple as it arrived.
    pub key: Tuple,
    pub ip: Layers,
    pub segment: Segment,
    /// The length of the transport header.
    pub l4_len: u32,
    /// The length of the link header: zero on an L3 device.
    pub link_len: u32,
    /// Headers being read or written.
    pub words: [u32; 10],
    pub rule: Rule,
    pub macs: [u16; 6],
    pub verdict: Option<Verdict>,
    pub choice: Choice,

    pub quoted: Layers,
    /// The backend that a wrapped packet names, or that a rerouted flow had.
    pub named: Peer,
    /// The source port that a rerouted flow had.
    pub kept_port: Port,
    /// The length of an SCTP packet, of which this may be the first fragment.
    pub sctp_len: u32,
    /// The device that the packet is at.
    pub device: Device,
    pub route: Route,
    /// The MTU to report for a packet that is too big.
    pub mtu: u32,
    /// The TCP option being looked at.
    pub option_at: u32,
    /// The key of the other direction's entry, or of an entry being removed.
    pub other: Tuple,
    pub spare: Tuple,
    pub entry: TimedFlow,
    pub reply: Flow,
    /// Stands in for the direction that a wrapped flow never sees.
    pub no_half: Half,
    pub crc: CrcPatch,
    pub event: Event,
    pub errors_since: Ticks,
    pub errors_sent: u32,
    pub buffer: [u64; 20],
}

impl State {
    #[inline(always)]
    pub fn get() -> Option<&'static mut Self> {
        SCRATCH.find(&0)
    }

    #[inline(always)]
    pub fn begin(&mut self, side: Side, link_len: u32) {
        self.marks = Marks(0);
        self.key.side = side;
        self.link_len = link_len;
        self.ip.l3 = link_len;
    }

    /// Any of `marks` is set.
    #[inline(always)]
    pub fn has(&self, marks: Marks) -> bool {
        self.marks.0 & marks.0 != 0
    }

    #[inline(always)]
    pub fn mark(&mut self, marks: Marks) {
        self.marks.0 |= marks.0;
    }

    #[inline(always)]
    pub fn unmark(&mut self, marks: Marks) {
        self.marks.0 &= !marks.0;
    }

    /// The device that the packet is at has any of `flags`.
    #[inline(always)]
    pub fn is_at(&self, flags: DeviceFlags) -> bool {
        self.device.flags.intersects(flags)
    }

    #[inline(always)]
    pub fn is_v6(&self) -> bool {
        self.has(Marks::V6)
    }

    #[inline(always)]
    pub fn is_ingress(&self) -> bool {
        self.key.side == Side::INGRESS
    }
}
