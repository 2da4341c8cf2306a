//! The maps that describe this node and the agent's settings.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{Addr, Port},
    macros::flags,
    time::Ticks,
    wire::Proto,
};

/// The same in every network namespace.
pub const LOOPBACK_IFINDEX: u32 = 1;

/// The `SO_PRIORITY` of the agent's own sockets. They reach a load balancer as an outsider would, not by stale maps.
pub const AGENT_SOCKET_PRIORITY: u32 = 0x5348_0000;

flags! {
    ConfigFlags: u32 {
        /// A complete sync has been written at least once.
        const PROGRAMMED = 1;
        const BALANCE_HOST_SOCKETS = 1 << 1;
        const BALANCE_POD_SOCKETS = 1 << 2;
        const TRANSLATE_CONNECTED_UDP = 1 << 3;
        const SERVE_OUTSIDE = 1 << 4;
        const MASQUERADE_ALL = 1 << 5;
        const DETECTS_V4_PODS = 1 << 6;
        const DETECTS_V6_PODS = 1 << 7;
        /// Some frontend [looks at TCP segments in mid-stream](crate::service::Frontend::sees_mid_stream).
        const SEES_MID_STREAM = 1 << 8;
        const WATCHING_PEERS = 1 << 9;
        const COUNT_BY_SERVICE = 1 << 10;
        /// A pod that has netfilter output hooks, as for a sidecar, takes the packet path.
        const SKIP_PODS_WITH_HOOKS = 1 << 11;
        /// A TCP socket is translated only until [`control::SOCKET_WAY_UNTIL`].
        const SOCKET_WAY_IS_LEASED = 1 << 12;
        /// Some frontend is a range of ports.
        const HAS_PORT_RANGES = 1 << 13;
        /// The node has kube-proxy's IPVS device.
        const BESIDE_IPVS = 1 << 14;
    }
}

/// An inclusive range of port numbers; empty when `first` is above `last`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub const EMPTY: Self = Self { first: u16::MAX, last: 0 };

    #[inline(always)]
    pub const fn contains(self, port: Port) -> bool {
        self.first <= port.number() && port.number() <= self.last
    }

    #[inline(always)]
    pub const fn count(self) -> u32 {
        (self.last as u32 + 1).saturating_sub(self.first as u32)
    }

    /// The smallest range that covers both.
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

/// A set of ports that may hold more than was put in.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PortFilter([u64; 16]);

impl PortFilter {
    pub const EMPTY: Self = Self([0; 16]);

    pub const fn insert(&mut self, port: Port) {
        self.0[port.number() as usize / 64 % 16] |= 1 << (port.number() % 64);
    }

    pub fn insert_all(&mut self, ports: PortRange) {
        (ports.first..=ports.last).take(16 * 64).for_each(|number| self.insert(Port::new(number)));
    }

    #[inline(always)]
    pub const fn may_contain(&self, port: Port) -> bool {
        self.0[port.number() as usize / 64 % 16] >> (port.number() % 64) & 1 != 0
    }
}

/// An address of each family; zero where there is none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct AddrPair {
    pub v4: Addr,
    pub v6: Addr,
}

impl AddrPair {
    pub fn first_of(ips: impl Iterator<Item = core::net::IpAddr> + Clone) -> Self {
        let first = |v6: bool| ips.clone().find(|ip| ip.is_ipv6() == v6).map_or(Addr::ZERO, Addr::from);
        Self { v4: first(false), v6: first(true) }
    }

    #[inline(always)]
    pub const fn of(&self, v6: bool) -> Addr {
        if v6 { self.v6 } else { self.v4 }
    }
}

/// Written by the agent alone. Each field makes sense by itself, as a reader may see half an update.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Config {
    pub flags: ConfigFlags,
    /// Changes whenever a UDP flow may have lost its backend or frontend.
    pub epoch: u32,
    /// Covers every NodePort, so that other ports need no second lookup.
    pub node_ports: PortRange,
    /// The NodePorts and the ephemeral ports, which SNAT would rather leave to others.
    pub reserved_ports: PortRange,
    pub dsr_port: Port,
    /// The `tc_index` of a packet that these programs redirected and need not look at again.
    pub redirect_tag: u16,
    /// Added to the programs' clock. It is zero except in tests, which cannot wait for a day.
    pub clock_offset: Ticks,
    pub host_netns: u64,
    pub node: AddrPair,
    /// Covers the frontends that look at every packet: those of UDP, and those that see mid-stream.
    pub watched_ports: PortFilter,
}

impl Config {
    /// Whether any frontend could have this port.
    #[inline(always)]
    pub const fn may_serve(&self, port: Port, proto: Proto) -> bool {
        proto.0 != Proto::UDP.0 || self.watched_ports.may_contain(port) || self.node_ports.contains(port)
    }
}

/// The indexes of the `control` map: single words that commands and programs set without the agent.
pub mod control {
    /// Non-zero: new flows are left to the kernel.
    pub const DRAINING: u32 = 0;
    /// The tick until which the agent is asked to let kube-proxy have its ports.
    pub const YIELD_PORTS: u32 = 1;
    /// Some monitor wants events until this tick. The programs clear it afterwards.
    pub const MONITOR_UNTIL: u32 = 2;
    /// The tick at which another node last sent a DSR packet.
    pub const DSR_HEARD_AT: u32 = 3;
    /// Non-zero: the programs of this layout have taken over from those of layout 1.
    pub const MIGRATED: u32 = 4;
    /// Until this tick, only the nodes that have sent a greeting get DSR packets.
    pub const DSR_STARTING_UNTIL: u32 = 5;
    /// Changes with any route, neighbour, device or routing rule, which voids every flow's shortcut.
    pub const GENERATION: u32 = 6;
    /// Counts the agent's ejections.
    pub const EJECTIONS: u32 = 7;
    /// Non-zero: shunt's nftables table has the rules that DSR needs.
    pub const DSR_RULES: u32 = 8;
    /// Counts the agent's looks at the `affinity` map that found it full.
    pub const AFFINITY_FULL: u32 = 9;
    /// Until this tick, the agent vouches that no firewall rule could tell a translated socket from a flow with NAT.
    pub const SOCKET_WAY_UNTIL: u32 = 10;
    /// Counts the agent's probes.
    pub const PROBES: u32 = 11;
    /// Until this tick, the agent vouches that nothing on the node needs to see every packet of a flow.
    pub const SHORTCUTS_UNTIL: u32 = 12;
    /// Non-zero: shunt's conntrack has never had an entry, as on most nodes.
    pub const CONNTRACK_UNUSED: u32 = 13;
    /// Until this tick, the agent vouches that the maps follow the API server, so the node may keep its pool addresses.
    pub const IN_SYNC_UNTIL: u32 = 14;
    /// Until this tick, `shunt drain` waits for the connections that IPVS could break, so no more may be opened.
    pub const HANDOVER_UNTIL: u32 = 15;
    pub const LEN: usize = 16;
    /// No deadline is set further ahead.
    pub const LONGEST_LEASE: crate::time::Ticks = crate::time::seconds(600);
}

flags! {
    /// The value for each address of the node.
    AddressFlags: u32 {
        const NODE_PORTS = 1;
        /// On 127.0.0.1: all of 127.0.0.0/8 serves NodePorts.
        const LOOPBACK_RANGE = 1 << 1;
    }
}

flags! {
    DeviceFlags: u32 {
        /// Packets that arrive by it meet shunt's programs.
        const WATCHED = 1;
        /// It leads to a pod or VM.
        const POD_SIDE = 1 << 1;
        /// The interface-based local-traffic detector matches it.
        const DETECTED = 1 << 2;
        const LOOPBACK = 1 << 3;
        /// It cannot send without a route's help, as a catch-all IPIP device.
        const RECEIVE_ONLY = 1 << 4;
        /// Its packets have no Ethernet header.
        const L3 = 1 << 5;
        /// Frames for this node may bear another MAC than its own: that of its bridge.
        const RECEIVES_FOR_OTHERS = 1 << 6;
        /// A VPN or an overlay.
        const TUNNEL = 1 << 7;
        /// A macvlan or an ipvlan: what it sends crosses its parent's hooks too.
        const STACKED = 1 << 8;
        /// It hands a packet for an ipvlan's address to that ipvlan, before the stack sees it.
        const IPVLAN_PARENT = 1 << 9;
        /// It gets its programs once the CNI is done with it.
        const WAITING = 1 << 11;
        /// It is a veth whose other end is in a pod.
        const HAS_PEER = 1 << 12;
        /// It has shunt's XDP program, and its driver can redirect frames and send redirected ones.
        const XDP_REDIRECT = 1 << 13;
        /// A packet that crosses the stack may teach a shortcut from it, or to it.
        const SHORTCUTS = 1 << 14;
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Device {
    pub flags: DeviceFlags,
    pub mtu: u32,
    /// The device that routes name: its bridge, or itself.
    pub routed_as: u32,
    pub _pad: u32,
    /// The source of packets masqueraded out of it. Zero where that depends on their destination.
    pub source: AddrPair,
}
