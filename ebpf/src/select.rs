//! Finds the frontend for a destination and a backend for a new flow, for both paths.

use bytemuck::Zeroable;
use shunt_common::{
    Addr, AddrPort, Port,
    failover::{self, AVOIDANCE, Conviction, Rank, Target, Tie},
    flow::Tuple,
    hash,
    health::client_id,
    policy::frontend as policy,
    report::Reason,
    service::{
        Affinity, AffinityKey, Algorithm, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, MemberKey,
        PAGE_LEN, Pool, SlotKey,
    },
    time,
    wire::Proto,
};

use crate::{
    kernel::{self, AGAIN, STOP},
    maps::{
        self, AFFINITY, AVOIDED, BACKENDS, BpfMap, EJECTED, FRONTENDS, HEALTH, MEMBERS, Maps, PAGES, SPARES,
        tag_after_copy,
    },
};

/// A draw is repeated this often if it finds an unfit backend, or a slot that the agent has just retired.
/// Least-connections compares as many.
const REDRAWS: u32 = 8;
/// After those, up to this many slots are taken in order.
const MOST_SCANNED: u32 = 1024;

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
    member_key: MemberKey,
    search: Search,
}

/// The state of [`Choice::pick`].
#[repr(C)]
struct Search {
    /// The slot that was drawn last.
    candidate: Backend,
    /// Empty until the frontend's own pool has turned out to have no fit backend.
    spares: Pool,
    /// How many draws the present pool has had.
    draws: u32,
    /// Where slots are taken in order, the first.
    start: u32,
    /// The load of [`Choice::backend`], once it would have this flow too.
    load: u32,
    /// Of [`Choice::backend`].
    rank: Rank,
    /// Affinity has given a candidate, which is yet to be considered.
    is_recalled: bool,
    /// The `affinity` map will not keep this client, so only a hash can keep it with one backend.
    is_unremembered: bool,
}

impl Choice {
    #[inline(always)]
    pub fn blank() -> Self {
        // SAFETY: it holds only integers, and enumerations that start at zero.
        unsafe { core::mem::zeroed() }
    }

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

    /// Among the flags of every member that exists. Only slots have a weight in this bit.
    const PRESENT: BackendFlags = BackendFlags::from_bits_retain(1 << 14);

    #[inline(always)]
    pub fn admits_client(&self) -> bool {
        Maps::get().is_some_and(|maps| policy::admits(&maps, &self.frontend, &self.client))
    }

    /// The id of `backend`.
    #[inline(always)]
    pub fn member_key(&mut self) -> &MemberKey {
        self.member_key = MemberKey { id: self.frontend.id, address: self.backend.address() };
        &self.member_key
    }

    /// Whether a flow that has `backend` should leave it.
    #[inline(always)]
    pub fn is_ejected(&self) -> bool {
        failover::must_leave(&self.frontend, conviction(&self.backend, self.key.proto))
    }

    /// Chooses `backend`.
    ///
    /// Each map key below is a copy on the stack: Linux 6.1 takes none from memory that a global function was passed.
    #[inline(always)]
    pub fn pick(&mut self) -> Result<(), Reason> {
        let search = &mut self.search;
        (search.spares.count, search.draws, search.rank, search.is_unremembered) = (0, 0, Rank::Nothing, false);
        self.search.is_recalled = self.frontend.affinity != 0 && self.recall();
        kernel::repeat(2 * (2 + REDRAWS + MOST_SCANNED), self, consider);
        if self.search.rank == Rank::Nothing {
            return Err(policy::lack_of_backends(&self.frontend, self.inside).unwrap_or(Reason::MAPS_INCONSISTENT));
        }
        self.remember();
        Ok(())
    }

    #[inline(always)]
    fn pool(&self) -> Pool {
        if self.search.spares.count != 0 { self.search.spares } else { policy::pool(&self.frontend, self.inside) }
    }

    #[inline(always)]
    fn tie(&self) -> Tie {
        if self.search.is_unremembered {
            Tie::Session
        } else {
            Tie::of_draw(&self.frontend, self.client_port != Port(0))
        }
    }

    /// Any number; its remainder is the place in the set or in its table. Every node draws alike where it is a hash.
    #[inline(always)]
    fn position(&self, nth: u32) -> u32 {
        match self.tie() {
            Tie::None if nth == 0 && self.frontend.algorithm == Algorithm::ROUND_ROBIN => {
                maps::find(&FRONTENDS, &{ self.key }).map_or(0, |frontend| {
                    frontend.round_robin = frontend.round_robin.wrapping_add(1);
                    frontend.round_robin
                })
            }
            Tie::None => kernel::random(),
            tie => hash::endpoint(&self.client, if tie == Tie::Hash { self.client_port } else { Port(0) }, nth.into()),
        }
    }

    /// Reads a slot into `candidate`.
    #[inline(never)]
    fn draw(&mut self) -> bool {
        let nth = self.search.draws;
        self.search.draws = nth + 1;
        let position = self.position(nth);
        if nth == 0 {
            self.search.start = position >> 1;
        }
        let pool = self.pool();
        let compares_all = self.frontend.algorithm == Algorithm::LEAST_CONNECTIONS && pool.count <= REDRAWS && nth != 0;
        let index = match position.checked_rem(pool.table_len) {
            _ if nth > REDRAWS || compares_all => self.search.start.wrapping_add(nth).checked_rem(pool.count),
            None => position.checked_rem(pool.count),
            Some(place) => read_table(pool.set, place),
        };
        let Some(found) = index.and_then(|index| maps::find(&BACKENDS, &SlotKey { set: pool.set, index })) else {
            return false;
        };
        self.search.candidate = *found;
        tag_after_copy(&found.tag) == pool.set
    }

    /// Goes on among the backends that topology hints keep for others. Returns whether there are any.
    #[inline(never)]
    fn turn_to_spares(&mut self) -> bool {
        let is_allowed = self.search.spares.count == 0
            && policy::membership(&self.frontend, self.inside) == BackendFlags::IN_CLUSTER_SET;
        let Some(spares) = maps::find(&SPARES, &{ self.frontend.id }).filter(|_| is_allowed) else { return false };
        (self.search.spares, self.search.draws) = (spares.pool, 0);
        self.search.is_unremembered = self.frontend.affinity != 0;
        tag_after_copy(&spares.tag) == self.frontend.id as u32
    }

    /// Makes the client's last backend the `candidate`, while that is recent and still one that it could be given.
    #[inline(never)]
    fn recall(&mut self) -> bool {
        let key = AffinityKey { id: self.frontend.id, client: self.client };
        let Some(table) = AFFINITY.get(0) else { return false };
        let Some(last) = table.find(&key) else {
            // Another CPU may be quicker.
            let place = Affinity { used_at: maps::now(), ..Affinity::zeroed() };
            self.search.is_unremembered = !table.put_new(&key, &place) && table.find(&key).is_none();
            return false;
        };
        if time::since(last.used_at, maps::now()) >= self.frontend.affinity {
            return false;
        }
        let flags = self.read_member(&AddrPort::new(last.addr, last.port));
        self.search.candidate = self.backend;
        flags.contains(policy::membership(&self.frontend, self.inside))
    }

    /// Takes the candidate if it is the best so far. Returns whether the search is over.
    #[inline(never)]
    fn weigh(&mut self, tie: Tie) -> bool {
        let (mut rank, mut load) = (Rank::Fit, 1);
        if self.frontend.has(FrontendFlags::FAILOVER) {
            rank = failover::rank(tie, conviction(&self.search.candidate, self.key.proto), || self.avoids_candidate());
        }
        let mut compares = self.frontend.algorithm == Algorithm::LEAST_CONNECTIONS && tie == Tie::None;
        if compares && let Some(health) = HEALTH.find(&self.candidate_key()) {
            load += health.load();
            // A dead backend has the fewest connections. So one in doubt gets only those that chance gives it.
            if rank == Rank::Fit && self.key.proto == Proto::TCP && health.is_in_doubt(maps::now()) {
                if self.search.draws == 1 { compares = false } else { rank = Rank::Doubted }
            }
        }
        let Self { backend, search, .. } = self;
        let per_weight = |load: u32, other: &Backend| u64::from(load) * u64::from(other.flags.weight());
        if rank < search.rank
            || rank == Rank::Fit && per_weight(load, backend) < per_weight(search.load, &search.candidate)
        {
            (*backend, search.load, search.rank) = (search.candidate, load, rank);
        }
        self.search.rank <= Rank::Doubted && (!compares || self.search.draws > REDRAWS.min(self.pool().count))
    }

    #[inline(always)]
    fn candidate_key(&self) -> MemberKey {
        MemberKey { id: self.frontend.id, address: self.search.candidate.address() }
    }

    #[inline(never)]
    fn avoids_candidate(&self) -> bool {
        let failure = AVOIDED.find(&failover::avoidance_key(client_id(&self.client), &self.candidate_key()));
        failure.is_some_and(|at| time::since(*at, maps::now()) < AVOIDANCE)
    }

    /// A session stays with its own zone's backend while a spare one stands in.
    #[inline(never)]
    fn remember(&self) {
        if self.frontend.affinity != 0
            && (self.search.spares.count == 0 || self.search.rank != Rank::Fit)
            && let Some(last) = maps::find(&AFFINITY, &AffinityKey { id: self.frontend.id, client: self.client })
        {
            *last = Affinity { addr: self.backend.addr, port: self.backend.port, _pad: 0, used_at: maps::now() };
        }
    }
}

/// Finds one candidate, and weighs it.
extern "C" fn consider(_round: u32, choice: &mut &mut Choice) -> u64 {
    let tie = if core::mem::take(&mut choice.search.is_recalled) {
        Tie::Session
    } else if policy::lack_of_backends(&choice.frontend, choice.inside).is_some() {
        return STOP;
    } else if choice.search.draws > REDRAWS + choice.pool().count.min(MOST_SCANNED) {
        return if choice.turn_to_spares() { AGAIN } else { STOP };
    } else if choice.draw() {
        choice.tie()
    } else {
        return if maps::read_frontend(&{ choice.key }, &mut choice.frontend) { AGAIN } else { STOP };
    };
    if choice.weigh(tie) { STOP } else { AGAIN }
}

#[inline(never)]
fn conviction(backend: &Backend, proto: Proto) -> Conviction {
    let of_target = |target: &Target| EJECTED.find(target).map_or(Conviction::None, |one| one.conviction(maps::now()));
    failover::conviction(&backend.address(), proto, of_target)
}

#[inline(always)]
fn read_table(set: u32, place: u32) -> Option<u32> {
    let page = maps::find(&PAGES, &SlotKey { set, index: place / PAGE_LEN as u32 })?;
    let slot = *page.slots.get(place as usize % PAGE_LEN)?;
    (tag_after_copy(&page.tag) == set).then_some(slot.into())
}
