//! The table of the pinned maps. A snapshot test pins it, and the bytes of every type that it names.
//!
//! Adding a map needs no new version: an agent makes those that it does not find. Changing a pinned type does.

#[cfg(test)]
mod tests;

use crate::{
    addr::Addr,
    conntrack::{Entry, Settings, TicketKey, TicketPage, Usage},
    flow::Tuple,
    fragment::{Datagram, DatagramKey},
    health::{Connection, Health},
    neighbour::Announced,
    node::{AddrPair, AddressFlags, Config, Device, Inherited},
    report::Counters,
    routing::{Routing, Selectors},
    service::{
        Affinity, AffinityKey, Backend, Frontend, FrontendKey, MemberKey, NodeId, OverflowKey, Page, PortId, PortInfo,
        RangeKey, SlotKey, Translation, Translations,
    },
    snat::Cursor,
    time::Ticks,
};

/// Raise it, with a migration, when a pinned type changes.
pub const VERSION: u32 = 2;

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
    /// The same, as an LRU.
    ResizableLru(u32),
}

/// What a map holds after an upgrade from layout 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Migration {
    /// The very same map is pinned in both layouts.
    Shared,
    /// Layout 1's flows are converted into it.
    Converted,
    /// It starts empty.
    New,
}

#[derive(Clone, Copy, Debug)]
pub struct MapSpec {
    /// At most 15 bytes, so that the kernel keeps all of it.
    pub name: &'static str,
    pub key_size: u32,
    pub value_size: u32,
    pub writer: Writer,
    pub size: Size,
    pub migration: Migration,
}

macro_rules! maps {
    ($($name:literal: $key:ty => $value:ty, $writer:ident, $size:expr, $migration:ident;)*) => {
        pub const MAPS: &[MapSpec] = &[$(MapSpec {
            name: $name,
            key_size: size_of::<$key>() as u32,
            value_size: size_of::<$value>() as u32,
            writer: Writer::$writer,
            size: { use Size::*; $size },
            migration: Migration::$migration,
        }),*];
    };
}

maps! {
    "frontends": FrontendKey => Frontend, Agent, Resizable(4096), Shared;
    "backends": SlotKey => Backend, Agent, Resizable(4096), Shared;
    "pages": SlotKey => Page, Agent, Resizable(256), Shared;
    "members": MemberKey => Backend, Agent, Resizable(4096), Shared;
    "ports": PortId => PortInfo, Agent, Resizable(4096), Shared;
    "ranges": RangeKey => u32, Agent, Fixed, Shared;

    "config": u32 => Config, Agent, Fixed, Shared;
    "control": u32 => u32, Anyone, Fixed, Shared;
    "addresses": Addr => AddressFlags, Agent, Resizable(256), Shared;
    "devices": u32 => Device, Agent, Resizable(256), Shared;
    "nodes": NodeId => AddrPair, Agent, Resizable(256), Shared;
    "greetings": Addr => Ticks, Programs, Fixed, New;
    "inherited": Tuple => Inherited, Agent, Resizable(256), Shared;
    "routing": u32 => Routing, Agent, Fixed, New;
    "ipsec": RangeKey => Selectors, Agent, Fixed, New;

    "conntrack": Tuple => Entry, Programs, Resizable(256), Converted;
    "tickets": TicketKey => TicketPage, Programs, Resizable(256), Converted;
    "flow_usage": u32 => Usage, Programs, Fixed, Converted;
    "flow_settings": u32 => Settings, Agent, Fixed, New;
    "server_filter": u32 => u32, Programs, Fixed, Converted;
    "snat_cursors": u32 => Cursor, Programs, Fixed, New;
    "untranslated": Tuple => Ticks, Programs, Fixed, New;
    "datagram_ports": DatagramKey => Datagram, Programs, Fixed, New;
    "datagram_count": u32 => u32, Programs, Fixed, New;

    "health": MemberKey => Health, Programs, Fixed, New;
    "announced": Addr => Announced, Anyone, Fixed, New;
    "affinity": AffinityKey => Affinity, Programs, ResizableLru(256), Shared;
    "connected": i32 => Translation, Programs, Fixed, Shared;
    "connections": i32 => Connection, Programs, Fixed, New;
    "datagrams": i32 => Translations, Programs, Fixed, Shared;
    "udp_overflow": OverflowKey => Translation, Programs, Fixed, New;
    "udp_sockets": u64 => Translation, Programs, Fixed, Shared;

    "counters": u32 => Counters, Programs, Fixed, Shared;
    "monitors": u32 => u32, Anyone, Fixed, New;
    "unbound": u64 => u32, Programs, Fixed, New;
    "events0": () => (), Programs, Fixed, New;
    "events1": () => (), Programs, Fixed, New;
    "events2": () => (), Programs, Fixed, New;
    "events3": () => (), Programs, Fixed, New;
    "events4": () => (), Programs, Fixed, New;
    "events5": () => (), Programs, Fixed, New;
    "events6": () => (), Programs, Fixed, New;
    "events7": () => (), Programs, Fixed, New;
    "wakeups": () => (), Programs, Fixed, Shared;
}
