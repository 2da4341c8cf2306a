//! The table of the pinned maps. A snapshot test pins it, and the bytes of every type that it names.
//!
//! Adding a map needs no new version: an agent makes those that it does not find. Changing a pinned type does.

#[cfg(test)]
mod tests;

use crate::{
    addr::{Addr, AddrPort},
    conntrack::{Entry, Settings, TicketKey, TicketPage, Timeouts, Usage},
    failover::{Ejection, Target},
    flow::Tuple,
    fragment::{Datagram, DatagramKey},
    health::{Connection, Health},
    neighbour::Announced,
    netfilter::BackendId,
    node::{AddrPair, AddressFlags, Config, Device, PortRange},
    progress::Progress,
    recent::Recent,
    report::{Counters, Rejections},
    routing::Routing,
    service::{
        Affinity, AffinityKey, Backend, Frontend, FrontendKey, MemberKey, NodeId, OverflowKey, Page, PortBlock, PortId,
        PortInfo, RangeKey, SlotKey, Spares, Translation, Translations,
    },
    shortcut::Permit,
    snat::Cursor,
    time::Ticks,
};

/// Raise it, with a migration, when an older release could no longer serve from what is pinned.
pub const VERSION: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Agent,
    Programs,
    /// Commands, and the programs too.
    Anyone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// As the bytecode declares it.
    Fixed,
    /// A hash table that starts with this many entries. It sits in a slot of an outer map, pinned as `<name>_slots`, so
    /// that the agent can replace it under the programs.
    Resizable(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct MapSpec {
    /// At most 15 bytes, so that the kernel keeps all of it.
    pub name: &'static str,
    pub key_size: u32,
    pub value_size: u32,
    pub writer: Writer,
    pub size: Size,
    /// The first layout whose map of this name is the very same. An upgrade from an older one makes a new map.
    pub since: u32,
}

macro_rules! maps {
    ($($name:literal: $key:ty => $value:ty, $writer:ident, $size:expr, $since:literal;)*) => {
        pub const MAPS: &[MapSpec] = &[$(MapSpec {
            name: $name,
            key_size: size_of::<$key>() as u32,
            value_size: size_of::<$value>() as u32,
            writer: Writer::$writer,
            size: { use Size::*; $size },
            since: $since,
        }),*];
    };
}

maps! {
    "frontends": FrontendKey => Frontend, Agent, Resizable(4096), 1;
    "backends": SlotKey => Backend, Agent, Resizable(4096), 1;
    "pages": SlotKey => Page, Agent, Resizable(256), 1;
    "members": MemberKey => Backend, Agent, Resizable(4096), 1;
    "ports": PortId => PortInfo, Agent, Resizable(4096), 1;
    "spares": PortId => Spares, Agent, Resizable(256), 3;
    "backend_ids": AddrPort => BackendId, Agent, Resizable(4096), 3;
    "ranges": RangeKey => u32, Agent, Fixed, 1;
    "port_ranges": PortBlock => PortRange, Agent, Fixed, 3;

    "config": u32 => Config, Agent, Fixed, 1;
    "control": u32 => u32, Anyone, Fixed, 1;
    "addresses": Addr => AddressFlags, Agent, Resizable(256), 1;
    "devices": u32 => Device, Agent, Resizable(256), 1;
    "nodes": NodeId => AddrPair, Agent, Resizable(256), 1;
    "greetings": Addr => Ticks, Programs, Fixed, 2;
    "routing": u32 => Routing, Agent, Fixed, 3;

    "conntrack": Tuple => Entry, Programs, Resizable(256), 2;
    "tickets": TicketKey => TicketPage, Programs, Resizable(256), 2;
    "flow_usage": u32 => Usage, Programs, Fixed, 2;
    "flow_settings": u32 => Settings, Agent, Fixed, 2;
    "timeouts": u32 => Timeouts, Agent, Fixed, 3;
    "server_filter": u32 => u32, Programs, Fixed, 2;
    "snat_cursors": u32 => Cursor, Programs, Fixed, 2;
    "untranslated": Tuple => Ticks, Programs, Fixed, 2;
    "datagram_ports": DatagramKey => Datagram, Programs, Fixed, 2;
    "datagram_count": u32 => u32, Programs, Fixed, 2;

    "recent": Tuple => Recent, Programs, Fixed, 3;
    "permits": Tuple => Permit, Anyone, Fixed, 3;
    "progress": u32 => Progress, Anyone, Fixed, 3;
    "health": MemberKey => Health, Programs, Fixed, 2;
    "ejected": Target => Ejection, Agent, Fixed, 3;
    "avoided": u64 => Ticks, Programs, Fixed, 3;
    "answering": PortId => u32, Programs, Fixed, 3;
    "announced": Addr => Announced, Anyone, Fixed, 2;
    "affinity": AffinityKey => Affinity, Programs, Resizable(256), 3;
    "connected": i32 => Translation, Programs, Fixed, 1;
    "connections": i32 => Connection, Programs, Fixed, 2;
    "datagrams": i32 => Translations, Programs, Fixed, 1;
    "udp_overflow": OverflowKey => Translation, Programs, Fixed, 2;
    "udp_sockets": u64 => Translation, Programs, Fixed, 1;

    "counters": u32 => Counters, Programs, Fixed, 1;
    "rejections": PortId => Rejections, Programs, Fixed, 3;
    "monitors": u32 => u32, Anyone, Fixed, 2;
    "events0": () => (), Programs, Fixed, 2;
    "events1": () => (), Programs, Fixed, 2;
    "events2": () => (), Programs, Fixed, 2;
    "events3": () => (), Programs, Fixed, 2;
    "events4": () => (), Programs, Fixed, 2;
    "events5": () => (), Programs, Fixed, 2;
    "events6": () => (), Programs, Fixed, 2;
    "events7": () => (), Programs, Fixed, 2;
    "unanswered": () => (), Programs, Fixed, 3;
    "permit_requests": () => (), Programs, Fixed, 3;
    "suspicions": () => (), Programs, Fixed, 3;
    "wakeups": () => (), Programs, Fixed, 1;
}
