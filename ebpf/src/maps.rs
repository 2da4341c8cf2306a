//! Every pinned map. `shunt_common::layout` has their table, and `docs/architecture.md` says what each holds.
//!
//! A map whose size can change sits in a slot of an outer map, so that the agent can swap it for all programs at once.

use core::{
    ffi::c_void,
    ptr::{from_ref, read_volatile},
};

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    helpers::generated as helpers,
    macros::btf_map,
};
use shunt_common::{
    Addr, AddrPort,
    conntrack::{Entry, FILTER_SLOTS, Settings, TicketKey, TicketPage, Timeouts, Usage},
    failover::{Ejection, MOST_AVOIDED, MOST_EJECTED, Suspicion, Target},
    flow::Tuple,
    fragment::{Datagram, DatagramKey},
    health::{Connection, Health, MOST_RECORDS},
    neighbour::{Announced, MOST_ANNOUNCED},
    netfilter::BackendId,
    node::{AddrPair, AddressFlags, Config, Device, PortRange, control},
    policy::Tables,
    progress::{self, Progress},
    recent::{MOST_RECENT, Recent, Unanswered},
    report::{self, Counters, Event},
    routing::{Routing, RoutingFlags},
    service::{
        Affinity, AffinityKey, Backend, Frontend, FrontendKey, MemberKey, NodeId, OverflowKey, Page, PortBlock, PortId,
        PortInfo, RangeKey, SlotKey, Spares, Translation, Translations,
    },
    shortcut::{MOST_PERMITS, Permit},
    snat::{CURSORS, Cursor},
    time::{self, Ticks},
};

use crate::kernel;

pub type Sparse<K, V, const SIZE: usize = 1> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub type Lru<K, V, const SIZE: usize = 1> = LruHashMap<K, V, SIZE>;
pub type Slots<M, const COUNT: usize = 1> = ArrayOfMaps<M, COUNT>;
pub type Events = RingBuf<Event, { 1 << 17 }>;

macro_rules! maps {
    ($($name:literal $item:ident: $kind:ty;)*) => {
        $(#[btf_map(name = $name)] pub static $item: $kind = <$kind>::new();)*
    };
}

maps! {
    "frontends" FRONTENDS: Slots<Sparse<FrontendKey, Frontend>>;
    "backends" BACKENDS: Slots<Sparse<SlotKey, Backend>>;
    "pages" PAGES: Slots<Sparse<SlotKey, Page>>;
    "members" MEMBERS: Slots<Sparse<MemberKey, Backend>>;
    "ports" PORTS: Slots<Sparse<PortId, PortInfo>>;
    "spares" SPARES: Slots<Sparse<PortId, Spares>>;
    "backend_ids" BACKEND_IDS: Slots<Sparse<AddrPort, BackendId>>;
    "ranges" RANGES: LpmTrie<[u32; 7], u32, { 1 << 24 }>;
    "port_ranges" PORT_RANGES: LpmTrie<[u32; 5], PortRange, { 1 << 24 }>;

    "config" CONFIG: Array<Config, 1>;
    "control" CONTROL: Array<u32, { control::LEN }>;
    "addresses" ADDRESSES: Slots<Sparse<Addr, AddressFlags>>;
    "devices" DEVICES: Slots<Sparse<u32, Device>>;
    "nodes" NODES: Slots<Sparse<NodeId, AddrPair>>;
    "greetings" GREETINGS: Lru<Addr, Ticks, 1024>;
    "routing" ROUTING: Array<Routing, 1>;

    "conntrack" CONNTRACK: Slots<Sparse<Tuple, Entry>, 2>;
    "tickets" TICKETS: Slots<Sparse<TicketKey, TicketPage>, 2>;
    "flow_usage" USAGE: Array<Usage, 2>;
    "flow_settings" SETTINGS: Array<Settings, 1>;
    "timeouts" TIMEOUTS: Array<Timeouts, 1>;
    "server_filter" SERVER_FILTER: Array<u32, { FILTER_SLOTS as usize }>;
    "snat_cursors" SNAT_CURSORS: Array<Cursor, { CURSORS as usize }>;
    "untranslated" UNTRANSLATED: Lru<Tuple, Ticks, 8192>;
    "datagram_ports" DATAGRAM_PORTS: Lru<DatagramKey, Datagram, 4096>;
    "datagram_count" DATAGRAM_COUNT: Array<u32, 1>;

    "recent" RECENT: Lru<Tuple, Recent, { MOST_RECENT as usize }>;
    "permits" PERMITS: Lru<Tuple, Permit, { MOST_PERMITS as usize }>;
    "progress" PROGRESS: Sparse<u32, Progress, { progress::MOST_RECORDS as usize }>;
    "health" HEALTH: Sparse<MemberKey, Health, { MOST_RECORDS as usize }>;
    "ejected" EJECTED: Sparse<Target, Ejection, { MOST_EJECTED as usize }>;
    "avoided" AVOIDED: Lru<u64, Ticks, { MOST_AVOIDED as usize }>;
    "answering" ANSWERING: Lru<PortId, u32, 1024>;
    "announced" ANNOUNCED: Sparse<Addr, Announced, { MOST_ANNOUNCED as usize }>;
    "affinity" AFFINITY: Slots<Sparse<AffinityKey, Affinity>>;
    "connected" CONNECTED: SkStorage<Translation>;
    "connections" CONNECTIONS: SkStorage<Connection>;
    "udp_sockets" UDP_SOCKETS: Sparse<u64, Translation, { 1 << 15 }>;
    "datagrams" DATAGRAMS: SkStorage<Translations>;
    // Only earlier releases write it, so a new one can be as small as possible.
    "udp_overflow" UDP_OVERFLOW: Lru<OverflowKey, Translation>;

    "counters" COUNTERS: PerCpuArray<Counters, 1>;
    "rejections" REJECTIONS: Lru<PortId, report::Rejections, { report::MOST_REJECTING as usize }>;
    "monitors" MONITORS: Array<u32, { 2 * report::MONITORS as usize }>;
    "events0" EVENTS_0: Events;
    "events1" EVENTS_1: Events;
    "events2" EVENTS_2: Events;
    "events3" EVENTS_3: Events;
    "events4" EVENTS_4: Events;
    "events5" EVENTS_5: Events;
    "events6" EVENTS_6: Events;
    "events7" EVENTS_7: Events;
    "unanswered" UNANSWERED: RingBuf<Unanswered, { 1 << 16 }>;
    "permit_requests" PERMIT_REQUESTS: RingBuf<Tuple, { 1 << 15 }>;
    "suspicions" SUSPICIONS: RingBuf<Suspicion, { 1 << 16 }>;
    "wakeups" WAKEUPS: RingBuf<u64, { 1 << 12 }>;
}

/// Keyed access that hands out plain references.
///
/// Other CPUs may use the same value meanwhile. The values are plain integers, and their users allow for that.
pub trait BpfMap: Sized {
    type Key;
    type Value: 'static;

    #[inline(always)]
    fn raw(&self) -> *mut c_void {
        from_ref(self).cast_mut().cast()
    }

    #[inline(always)]
    fn find(&self, key: &Self::Key) -> Option<&'static mut Self::Value> {
        // SAFETY: the types are the map's, and the kernel keeps a value's memory valid while the program runs.
        unsafe { helpers::bpf_map_lookup_elem(self.raw(), from_ref(key).cast()).cast::<Self::Value>().as_mut() }
    }

    #[inline(always)]
    fn write(&self, key: &Self::Key, value: &Self::Value, flags: u32) -> i64 {
        // SAFETY: the types are the map's.
        unsafe { helpers::bpf_map_update_elem(self.raw(), from_ref(key).cast(), from_ref(value).cast(), flags.into()) }
    }

    #[inline(always)]
    fn put(&self, key: &Self::Key, value: &Self::Value) {
        self.write(key, value, 0);
    }

    /// Returns whether the key was absent and there was room.
    #[inline(always)]
    fn put_new(&self, key: &Self::Key, value: &Self::Value) -> bool {
        self.write(key, value, BPF_NOEXIST) as i32 == 0
    }

    /// Returns whether the key was there.
    #[inline(always)]
    fn delete(&self, key: &Self::Key) -> bool {
        // SAFETY: the key's type is the map's.
        unsafe { helpers::bpf_map_delete_elem(self.raw(), from_ref(key).cast()) as i32 == 0 }
    }
}

impl<K, V: 'static, const N: usize> BpfMap for Sparse<K, V, N> {
    type Key = K;
    type Value = V;
}

impl<K, V: 'static, const N: usize> BpfMap for Lru<K, V, N> {
    type Key = K;
    type Value = V;
}

impl<V: 'static, const N: usize> BpfMap for Array<V, N> {
    type Key = u32;
    type Value = V;
}

impl<V: 'static> BpfMap for PerCpuArray<V, 1> {
    type Key = u32;
    type Value = V;
}

impl<V: 'static, const N: usize> BpfMap for LpmTrie<[u32; 7], V, N> {
    type Key = RangeKey;
    type Value = V;
}

impl<V: 'static, const N: usize> BpfMap for LpmTrie<[u32; 5], V, N> {
    type Key = PortBlock;
    type Value = V;
}

/// Looks `key` up in the map in the first slot.
#[inline(always)]
pub fn find<M: BpfMap, const N: usize>(slots: &Slots<M, N>, key: &M::Key) -> Option<&'static mut M::Value> {
    slots.get(0)?.find(key)
}

/// Once the agent has resized a map that the programs write, the second slot has the old one until that is empty.
const PREVIOUS: u32 = 1;

/// Finds the entry in the present map, or in the one that it is replacing.
#[inline(always)]
pub fn find_in_either<M: BpfMap>(slots: &Slots<M, 2>, key: &M::Key) -> Option<&'static mut M::Value> {
    find(slots, key).or_else(|| slots.get(PREVIOUS)?.find(key))
}

/// Returns whether the key was in neither map, and there was room.
#[inline(always)]
pub fn put_new_in_first<M: BpfMap>(slots: &Slots<M, 2>, key: &M::Key, value: &M::Value) -> bool {
    slots.get(PREVIOUS).is_none_or(|map| map.find(key).is_none())
        && slots.get(0).is_some_and(|map| map.put_new(key, value))
}

#[inline(always)]
pub fn delete_from_both<M: BpfMap>(slots: &Slots<M, 2>, key: &M::Key) -> bool {
    let delete = |slot| slots.get(slot).is_some_and(|map| map.delete(key));
    delete(PREVIOUS) | delete(0)
}

/// A tag that is read after its value has been copied, to show that the kernel did not reuse the memory meanwhile.
#[inline(always)]
pub fn tag_after_copy(tag: &u32) -> u32 {
    kernel::barrier();
    // SAFETY: a reference is valid to read.
    unsafe { read_volatile(tag) }
}

#[inline(always)]
pub fn routing() -> Routing {
    ROUTING.get(0).copied().unwrap_or_default()
}

#[inline(always)]
pub fn now() -> Ticks {
    CONFIG.get(0).map_or(0, now_by)
}

#[inline(always)]
pub fn now_by(config: &Config) -> Ticks {
    kernel::clock().wrapping_add(config.clock_offset)
}

/// The maps, as policy reads them.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Maps(pub &'static Config);

impl Maps {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        CONFIG.get(0).map(Self)
    }
}

impl Tables for Maps {
    #[inline(always)]
    fn config(&self) -> &Config {
        self.0
    }

    #[inline(always)]
    fn routing(&self) -> RoutingFlags {
        routing().flags
    }

    #[inline(always)]
    fn is_draining(&self) -> bool {
        control_word(control::DRAINING) != 0
    }

    #[inline(always)]
    fn has_socket_lease(&self) -> bool {
        time::is_pending(control_word(control::SOCKET_WAY_UNTIL), now_by(self.0), control::LONGEST_LEASE)
    }

    #[inline(always)]
    fn is_handing_over(&self) -> bool {
        time::is_pending(control_word(control::HANDOVER_UNTIL), now_by(self.0), control::LONGEST_LEASE)
    }

    #[inline(always)]
    fn address(&self, addr: &Addr) -> Option<AddressFlags> {
        find(&ADDRESSES, addr).copied()
    }

    #[inline(always)]
    fn is_listed(&self, list: u64, addr: &Addr) -> bool {
        in_ranges(list, addr)
    }

    #[inline(always)]
    fn node_address(&self, node: NodeId, v6: bool) -> Addr {
        find(&NODES, &node).filter(|node| is_ready_for_dsr(node)).map_or(Addr::ZERO, |node| node.of(v6))
    }

    #[inline(always)]
    fn port_range(&self, key: &FrontendKey) -> PortRange {
        bytemuck::cast(port_range_as_word(key))
    }

    #[inline(always)]
    fn read_frontend(&self, key: &FrontendKey, into: &mut Frontend) -> bool {
        read_frontend(key, into)
    }
}

/// All nodes learn of a cluster's first DSR Service at once, and one that is still listing the Nodes would turn this
/// node's packets away. Each greets the others when it is ready.
#[inline(never)]
fn is_ready_for_dsr(node: &AddrPair) -> bool {
    let now = now();
    let has_greeted = |addr| GREETINGS.find(addr).is_some_and(|at| time::since(*at, now) < control::LONGEST_LEASE);
    let is_starting = time::is_pending(control_word(control::DSR_STARTING_UNTIL), now, control::LONGEST_LEASE);
    control_word(control::DSR_RULES) != 0 && (!is_starting || has_greeted(&node.v4) || has_greeted(&node.v6))
}

#[inline(always)]
pub fn control_word(index: u32) -> u32 {
    CONTROL.get(index).copied().unwrap_or(0)
}

/// How netfilter knows this backend. The agent gives each its id before any frontend leads to it.
#[inline(never)]
pub fn backend_id(backend: &AddrPort) -> Option<BackendId> {
    find(&BACKEND_IDS, backend).copied()
}

#[inline(never)]
pub fn in_ranges(list: u64, addr: &Addr) -> bool {
    RANGES.find(&RangeKey::host(list, addr)).is_some()
}

/// A function can return only a number.
#[inline(never)]
fn port_range_as_word(key: &FrontendKey) -> u32 {
    bytemuck::cast(PORT_RANGES.find(&PortBlock::of(key)).map_or(PortRange::EMPTY, |range| *range))
}

#[inline(always)]
pub fn is_own_address(addr: &Addr) -> bool {
    find(&ADDRESSES, addr).is_some()
}

#[inline(never)]
pub fn read_frontend(key: &FrontendKey, into: &mut Frontend) -> bool {
    for _ in 0..2 {
        let Some(found) = find(&FRONTENDS, key) else { break };
        *into = *found;
        if tag_after_copy(&found.tag) == key.tag() {
            return true;
        }
    }
    false
}
