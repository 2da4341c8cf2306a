//! What the programs tell user space: counters and events.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::AddrPort,
    flow::{Path, Tuple},
    health::Handshake,
    macros::codes,
    service::PortId,
    time::Ticks,
};

codes! {
    /// Why a packet or a connection was not served.
    Reason {
        /// Rejected: the Service has no endpoint that can serve.
        NO_ENDPOINTS = 1, "no-endpoints";
        /// The traffic policy is Local and this node has no endpoint.
        NO_LOCAL_ENDPOINTS = 2, "no-local-endpoints";
        SOURCE_RANGE = 3, "source-range";
        /// No source port was free towards the backend.
        PORTS_EXHAUSTED = 4, "snat-exhausted";
        NO_ROUTE = 5, "no-route";
        /// Answered with the MTU that fits.
        TOO_BIG = 6, "too-big";
        TTL_EXPIRED = 7, "ttl-expired";
        /// Passed on untouched: its headers are cut short or contradict each other.
        MALFORMED = 8, "malformed";
        /// A fragmented SCTP packet's first fragment does not show its length, which its checksum depends on.
        SCTP_FRAGMENT = 9, "sctp-fragment";
        /// An ICMP redirect about a translated flow, which would mislead its client.
        ICMP_REDIRECT = 10, "icmp-redirect";
        /// Not decapsulated: the sender is not a node of the cluster.
        DSR_NOT_FROM_NODE = 11, "dsr-not-from-node";
        /// Not decapsulated: it names no local backend of an external frontend.
        DSR_NO_SUCH_BACKEND = 12, "dsr-no-such-backend";
        DSR_UNREADABLE = 13, "dsr-unreadable";
        /// Reset: a DSR connection's backend has been removed and no longer answers.
        BACKEND_GONE = 14, "backend-gone";
        /// The handshake is being repeated from another port.
        PORT_CONTESTED = 15, "port-contested";
        /// The maps changed several times during one lookup, or someone else damaged them.
        MAPS_INCONSISTENT = 16, "maps-inconsistent";
        /// The kernel refused to change the packet or to store the flow.
        KERNEL_REFUSED = 17, "kernel-refused";
        /// A pod sent it, with the addresses and ports of a flow from outside.
        FORGED_SOURCE = 18, "forged-source";
        /// An IPsec policy covers the translated packet, which has passed the point where the node encrypts.
        IPSEC_POLICY = 19, "ipsec-policy";
        /// Conntrack has no room for a new flow, and nothing that it may evict.
        TABLE_FULL = 20, "table-full";
        /// A FIN or a RST of a connection with shortcuts has a number that its receiver does not expect.
        STRAY_SEGMENT = 21, "stray-segment";
        /// A SYN would have gone to the unfit backend of a connection that has just been reset.
        PORT_REUSED = 22, "port-reused";
    }
}

/// Totals for one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counters {
    /// By [`Path`].
    pub new_flows: [u64; 15],
    /// Packets that were forwarded from the driver.
    pub xdp_packets: u64,
    /// By [`Reason`].
    pub drops: [u64; 31],
    /// Packets that took a shortcut at a TC hook.
    pub shortcut_packets: u64,
    /// Layout 1 left its counts of flows here.
    pub _unused: [u64; 4],
    /// Packets whose new flow found no room, by quota.
    pub table_full: [u64; 2],
}

/// For how many Service ports a node remembers [`Rejections`].
pub const MOST_REJECTING: u32 = 1024;

/// The flows that one Service port had no backend for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Rejections {
    pub count: u64,
    pub last_at: Ticks,
    /// The last one's [`Reason`].
    pub reason: u32,
}

/// How many monitors can watch at once. Each has a ring, and two words of the `monitors` map.
pub const MONITORS: u32 = 8;

/// The word that has the tick until which this monitor wants events.
#[inline(always)]
pub const fn monitor_lease(monitor: u32) -> u32 {
    monitor
}

/// The word that counts the events for which its ring had no room.
#[inline(always)]
pub const fn monitor_losses(monitor: u32) -> u32 {
    MONITORS + monitor
}

/// A new flow or a drop, reported while someone is monitoring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    /// For a socket, the source is what it was bound to: often nothing yet.
    pub tuple: Tuple,
    /// Zero where none was chosen.
    pub backend: AddrPort,
    /// Zero where no frontend was looked up.
    pub id: PortId,
    /// The cookies of a socket and of its network namespace. Zero for a packet's flow.
    pub socket: u64,
    pub netns: u64,
    /// Zero for a socket.
    pub ifindex: u32,
    pub path: Path,
    /// Zero for a new flow.
    pub reason: Reason,
    /// Non-zero: it only adds the client's address, and `handshake`, to the event that had this socket or tuple.
    pub is_sequel: u8,
    pub handshake: Handshake,
}
