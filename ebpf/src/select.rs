//! Finds the frontend for a destination and a backend for a new flow, for both paths.

use core::ptr::read_volatile;

use shunt_common::{
    Addr, Peer, Port, hash,
    node::AddressFlags,
    report::Reason,
    service::{
        Affinity, AffinityKey, Algorithm, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, FrontendKind,
        MemberKey, PAGE_LEN, SlotKey,
    },
    time,
};

use crate::{
    kernel,
    maps::{self, ADDRESSES, AFFINITY, BACKENDS, FRONTENDS, MEMBERS, PAGES, Table},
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
    /// Finds the frontend for `key`, which becomes the NodePort's key if it is one.
    #[inline(always)]
    pub fn find_frontend(&mut self) -> bool {
        if self.read_frontend() {
            // NodeLocal DNSCache takes over a ClusterIP by giving it to the node.
            let is_cluster_ip = self.frontend.kind == FrontendKind::CLUSTER_IP;
            return !(self.key.addr.is_unspecified() || is_cluster_ip && maps::is_node_address(&self.key.addr));
        }
        maps::config().is_some_and(|config| config.node_ports.contains(self.key.port))
            && serves_node_ports(&self.key.addr)
            && self.find_node_port()
    }

    /// Finds the NodePort with `key`'s port, whatever its address.
    #[inline(always)]
    pub fn find_node_port(&mut self) -> bool {
        self.key.addr = self.key.addr.unspecified();
        self.read_frontend()
    }

    #[inline(never)]
    fn read_frontend(&mut self) -> bool {
        for _ in 0..2 {
            let Some(found) = maps::find(&FRONTENDS, &self.key) else { break };
            self.frontend = *found;
            if tag_after_copy(&found.tag) == self.key.tag() {
                return true;
            }
        }
        false
    }

    /// Reads the frontend's endpoint at `peer` into `backend`. Returns its flags, empty if there is none.
    #[inline(never)]
    pub fn read_member(&mut self, peer: &Peer) -> BackendFlags {
        let key = MemberKey { id: self.frontend.id, peer: *peer };
        let Some(found) = maps::find(&MEMBERS, &key) else { return BackendFlags::empty() };
        self.backend = *found;
        let intact = tag_after_copy(&found.tag) == key.id as u32 && self.backend.addr == key.peer.addr;
        if intact { self.backend.flags | Self::PRESENT } else { BackendFlags::empty() }
    }

    /// Among the flags of every member that exists.
    pub const PRESENT: BackendFlags = BackendFlags::from_bits_retain(1 << 15);

    #[inline(always)]
    pub fn admits_client(&self) -> bool {
        !self.frontend.flags.contains(FrontendFlags::SOURCE_RANGES) || maps::in_ranges(self.frontend.id, &self.client)
    }

    /// Chooses `backend`.
    #[inline(never)]
    pub fn pick(&mut self) -> Result<(), Reason> {
        if self.frontend.affinity != 0 && self.recall() {
            return Ok(());
        }
        for _ in 0..ATTEMPTS {
            if self.frontend.flags.contains(FrontendFlags::REJECT) {
                return Err(Reason::NO_ENDPOINTS);
            }
            if (if self.inside { self.frontend.inside.count } else { self.frontend.outside.count }) == 0 {
                return Err(Reason::NO_LOCAL_ENDPOINTS);
            }
            if self.read_slot(self.position()) {
                self.remember();
                return Ok(());
            }
            if !self.read_frontend() {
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
                frontend.turn = frontend.turn.wrapping_add(1);
                frontend.turn
            }),
            _ => kernel::random(),
        }
    }

    #[inline(never)]
    fn read_slot(&mut self, position: u32) -> bool {
        let pool = if self.inside { self.frontend.inside } else { self.frontend.outside };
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
        let now = kernel::now();
        if time::since(last.used_at, now) >= self.frontend.affinity {
            return false;
        }
        last.used_at = now;
        let flags = self.read_member(&Peer::new(last.addr, last.port));
        let is_local = self.frontend.flags.contains(FrontendFlags::LOCAL_POLICY)
            && (!self.inside || self.frontend.kind == FrontendKind::CLUSTER_IP);
        flags.contains(if is_local { BackendFlags::IN_LOCAL_SET } else { BackendFlags::IN_CLUSTER_SET })
    }

    #[inline(never)]
    fn remember(&self) {
        if self.frontend.affinity != 0
            && let Some(affinity) = AFFINITY.get(0)
        {
            let last = Affinity { addr: self.backend.addr, port: self.backend.port, _pad: 0, used_at: kernel::now() };
            affinity.put(&AffinityKey { id: self.frontend.id, client: self.client }, &last);
        }
    }
}

#[inline(always)]
fn serves_node_ports(addr: &Addr) -> bool {
    let has = |addr: &Addr, wanted| maps::find(&ADDRESSES, addr).is_some_and(|flags| flags.contains(wanted));
    has(addr, AddressFlags::NODE_PORTS)
        || addr.is_v4() && addr.is_loopback() && has(&Addr::LOCALHOST, AddressFlags::LOOPBACK_RANGE)
}

#[inline(always)]
fn read_table(set: u32, place: u32) -> Option<u32> {
    let page = maps::find(&PAGES, &SlotKey { set, index: place / PAGE_LEN as u32 })?;
    let slot = *page.slots.get(place as usize % PAGE_LEN)?;
    (tag_after_copy(&page.tag) == set).then_some(slot.into())
}

#[inline(always)]
fn tag_after_copy(tag: &u32) -> u32 {
    kernel::barrier();
    // SAFETY: a reference is valid to read.
    unsafe { read_volatile(tag) }
}
