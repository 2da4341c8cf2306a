//! Finds the frontend for a destination and a backend for a new flow, for both paths.

use shunt_common::{
    Addr, AddrPort, Port,
    flow::Tuple,
    hash,
    policy::frontend as policy,
    report::Reason,
    service::{
        Affinity, AffinityKey, Algorithm, Backend, BackendFlags, Frontend, FrontendKey, MemberKey, PAGE_LEN, SlotKey,
    },
    time,
};

use crate::{
    kernel,
    maps::{self, AFFINITY, BACKENDS, FRONTENDS, MEMBERS, Maps, PAGES, Table, tag_after_copy},
};

/// The agent retires a slot as soon as no frontend names it. A reader that misses has been overtaken, and looks again.
const ATTEMPTS: u32 = 3;

/// One choice of a backend, filled in from the top down.
#[repr(C)]
pub struct Choice {
    pub key: FrontendKey,
    pub frontend: Frontend,
    /// For a socket, the cookie of its network namespace.
    pub client: Addr,
    pub client_port: Port,
    /// The client is a pod or this node.
    pub inside: bool,
    pub backend: Backend,
}

impl Choice {
    /// Starts a choice for a packet's flow.
    #[inline(always)]
    pub fn begin(&mut self, tuple: &Tuple) {
        self.key = FrontendKey::new(tuple.dst, tuple.dst_port, tuple.proto);
        (self.client, self.client_port) = (tuple.src, tuple.src_port);
        self.frontend.id = 0;
    }

    /// Finds the frontend for `key`, which becomes the NodePort's key if it is one.
    #[inline(always)]
    pub fn find_frontend(&mut self) -> bool {
        Maps::get().is_some_and(|maps| policy::find(&maps, &mut self.key, &mut self.frontend))
    }

    /// Finds the NodePort with `key`'s port, whatever its address.
    #[inline(always)]
    pub fn find_node_port(&mut self) -> bool {
        Maps::get().is_some_and(|maps| policy::find_node_port(&maps, &mut self.key, &mut self.frontend))
    }

    /// Reads the frontend's endpoint at `address` into `backend`. Returns its flags, empty if there is none.
    #[inline(never)]
    pub fn read_member(&mut self, address: &AddrPort) -> BackendFlags {
        let key = MemberKey { id: self.frontend.id, address: *address };
        let Some(found) = maps::find(&MEMBERS, &key) else { return BackendFlags::empty() };
        self.backend = *found;
        let intact = tag_after_copy(&found.tag) == key.id as u32 && self.backend.addr == key.address.addr;
        if intact { self.backend.flags | Self::PRESENT } else { BackendFlags::empty() }
    }

    /// Among the flags of every member that exists.
    pub const PRESENT: BackendFlags = BackendFlags::from_bits_retain(1 << 15);

    #[inline(always)]
    pub fn admits_client(&self) -> bool {
        Maps::get().is_some_and(|maps| policy::admits(&maps, &self.frontend, &self.client))
    }

    /// Chooses `backend`.
    #[inline(never)]
    pub fn pick(&mut self) -> Result<(), Reason> {
        if self.frontend.affinity != 0 && self.recall() {
            return Ok(());
        }
        for _ in 0..ATTEMPTS {
            if let Some(reason) = policy::lack_of_backends(&self.frontend, self.inside) {
                return Err(reason);
            }
            if self.read_slot(self.position()) {
                self.remember();
                return Ok(());
            }
            if !maps::read_frontend(&self.key, &mut self.frontend) {
                break;
            }
        }
        Err(Reason::MAPS_INCONSISTENT)
    }

    /// Any number; its remainder is the place in the set or in its table.
    #[inline(never)]
    fn position(&self) -> u32 {
        let by_address = self.frontend.affinity != 0 || self.frontend.algorithm == Algorithm::SOURCE_HASH;
        match self.frontend.algorithm {
            Algorithm::MAGLEV | Algorithm::SOURCE_HASH if by_address => hash::endpoint(&self.client, Port(0), 0),
            // A socket has no port yet when it connects.
            Algorithm::MAGLEV if self.client_port != Port(0) => hash::endpoint(&self.client, self.client_port, 0),
            Algorithm::ROUND_ROBIN => maps::find(&FRONTENDS, &self.key).map_or(0, |frontend| {
                frontend.round_robin = frontend.round_robin.wrapping_add(1);
                frontend.round_robin
            }),
            _ => kernel::random(),
        }
    }

    #[inline(never)]
    fn read_slot(&mut self, position: u32) -> bool {
        let pool = policy::pool(&self.frontend, self.inside);
        let index = match position.checked_rem(pool.table_len) {
            None => position.checked_rem(pool.count),
            Some(place) => read_table(pool.set, place),
        };
        let Some(found) = index.and_then(|index| maps::find(&BACKENDS, &SlotKey { set: pool.set, index })) else {
            return false;
        };
        self.backend = *found;
        tag_after_copy(&found.tag) == pool.set
    }

    /// Takes the client's last backend, while that is recent and still one that it could be given.
    #[inline(always)]
    fn recall(&mut self) -> bool {
        let key = AffinityKey { id: self.frontend.id, client: self.client };
        let Some(last) = maps::find(&AFFINITY, &key) else { return false };
        let now = maps::now();
        if time::since(last.used_at, now) >= self.frontend.affinity {
            return false;
        }
        last.used_at = now;
        let flags = self.read_member(&AddrPort::new(last.addr, last.port));
        flags.contains(policy::membership(&self.frontend, self.inside))
    }

    #[inline(never)]
    fn remember(&self) {
        if self.frontend.affinity != 0
            && let Some(affinity) = AFFINITY.get(0)
        {
            let last = Affinity { addr: self.backend.addr, port: self.backend.port, _pad: 0, used_at: maps::now() };
            affinity.put(&AffinityKey { id: self.frontend.id, client: self.client }, &last);
        }
    }
}

#[inline(always)]
fn read_table(set: u32, place: u32) -> Option<u32> {
    let page = maps::find(&PAGES, &SlotKey { set, index: place / PAGE_LEN as u32 })?;
    let slot = *page.slots.get(place as usize % PAGE_LEN)?;
    (tag_after_copy(&page.tag) == set).then_some(slot.into())
}
