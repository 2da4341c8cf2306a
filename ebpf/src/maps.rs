//! Every map. The agent sets the real sizes; `docs/architecture.md` says what each holds.
//!
//! A map whose size can change sits in a slot of an outer map, so that the agent can swap it for all programs at once.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    helpers::generated as helpers,
    macros::btf_map,
};
use core::{ffi::c_void, ptr::from_ref};
use shunt_common::{
    Addr,
    flow::{Flow, FragmentKey, FragmentPorts, Hints, TimedFlow, Tuple},
    node::{AddrPair, AddressFlags, Config, Device, Inherited, control},
    report::{Counters, Event},
    routing::{Routing, RoutingFlags, Selectors},
    service::{
        Affinity, AffinityKey, Backend, Frontend, FrontendKey, MemberKey, NodeId, Page, PortId, PortInfo, RangeKey,
        SlotKey, Translation, Translations,
    },
};

pub type Sparse<K, V, const SIZE: usize = 1> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub type Lru<K, V, const SIZE: usize = 1> = LruHashMap<K, V, SIZE>;
type Slots<M, const COUNT: usize = 1> = ArrayOfMaps<M, COUNT>;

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
    "ranges" RANGES: LpmTrie<[u32; 7], u32, { 1 << 24 }>;

    "config" CONFIG: Array<Config, 1>;
    "control" CONTROL: Array<u32, { control::LEN }>;
    "addresses" ADDRESSES: Slots<Sparse<Addr, AddressFlags>>;
    "devices" DEVICES: Slots<Sparse<u32, Device>>;
    "nodes" NODES: Slots<Sparse<NodeId, AddrPair>>;
    "inherited" INHERITED: Slots<Sparse<Tuple, Inherited>>;
    "routing" ROUTING: Array<Routing, 1>;
    "ipsec" IPSEC: LpmTrie<[u32; 7], Selectors, { 1 << 20 }>;

    "flows" FLOWS: Slots<Sparse<Tuple, TimedFlow>, 2>;
    "new_flows" NEW_FLOWS: Slots<Lru<Tuple, Flow>, 2>;
    "hints" HINTS: Array<Hints, 1>;
    "fragments" FRAGMENTS: Lru<FragmentKey, FragmentPorts, 2048>;
    "affinity" AFFINITY: Slots<Lru<AffinityKey, Affinity>>;
    "connected" CONNECTED: SkStorage<Translation>;
    "udp_sockets" UDP_SOCKETS: Sparse<u64, Translation, { 1 << 15 }>;
    "datagrams" DATAGRAMS: SkStorage<Translations>;

    "counters" COUNTERS: PerCpuArray<Counters, 1>;
    "events" EVENTS: RingBuf<Event, { 1 << 17 }>;
    "wakeups" WAKEUPS: RingBuf<u64, { 1 << 12 }>;
}

/// Keyed access that hands out plain references.
///
/// Other CPUs may use the same value meanwhile. The values are plain integers, and their users allow for that.
pub trait Table: Sized {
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

impl<K, V: 'static, const N: usize> Table for Sparse<K, V, N> {
    type Key = K;
    type Value = V;
}

impl<K, V: 'static, const N: usize> Table for Lru<K, V, N> {
    type Key = K;
    type Value = V;
}

impl<V: 'static, const N: usize> Table for Array<V, N> {
    type Key = u32;
    type Value = V;
}

impl<V: 'static> Table for PerCpuArray<V, 1> {
    type Key = u32;
    type Value = V;
}

impl<V: 'static, const N: usize> Table for LpmTrie<[u32; 7], V, N> {
    type Key = RangeKey;
    type Value = V;
}

/// Looks `key` up in the map in the first slot.
#[inline(always)]
pub fn find<M: Table, const N: usize>(slots: &Slots<M, N>, key: &M::Key) -> Option<&'static mut M::Value> {
    slots.get(0)?.find(key)
}

#[inline(always)]
pub fn config() -> Option<&'static Config> {
    CONFIG.get(0)
}

#[inline(always)]
pub fn routing() -> Routing {
    ROUTING.get(0).copied().unwrap_or_default()
}

#[inline(always)]
pub fn routing_has(flags: RoutingFlags) -> bool {
    routing().flags.contains(flags)
}

#[inline(always)]
pub fn is_draining() -> bool {
    CONTROL.get(control::DRAINING).is_some_and(|draining| *draining != 0)
}

#[inline(never)]
pub fn in_ranges(list: u64, addr: &Addr) -> bool {
    RANGES.find(&RangeKey::host(list, addr)).is_some()
}

#[inline(always)]
pub fn is_node_address(addr: &Addr) -> bool {
    find(&ADDRESSES, addr).is_some()
}
