//! Finds the frontend for a destination and a backend for a new flow, for both paths.

use bytemuck::Zeroable;
use shunt_common::{
    Addr, AddrPort, Port,
    flow::Tuple,
    hash,
    health::{ClientId, Health, MOST_SURVEYED, Survey, client_id},
    node::control,
    policy::frontend as policy,
    report::Reason,
    service::{
        Affinity, AffinityKey, Algorithm, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, MemberKey,
        PAGE_LEN, SlotKey,
    },
    time::{self, Ticks},
};

use crate::{
    health::judge_silence,
    kernel::{self, AGAIN, STOP},
    maps::{self, AFFINITY, BACKENDS, CONTROL, FRONTENDS, HEALTH, MEMBERS, Maps, PAGES, Table, tag_after_copy},
};

/// A draw is repeated if it finds an ejected backend, or a slot that the agent has just retired.
const DRAWS: u32 = 16;
/// Least-connections compares this many backends. Any later draws take slots in order, past the lookup table.
const SAMPLE: u32 = 8;

/// What a backend is wanted for.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    NewFlow,
    /// The flow is under way, and only its hash can say where.
    Adoption,
    /// The flow's backend has not answered its SYN.
    Retry,
}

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
    pub purpose: Purpose,
    pub backend: Backend,
    member_key: MemberKey,
    search: Search,
}

/// The state of [`Choice::pick`].
#[repr(C)]
struct Search {
    /// The slot that was drawn last.
    candidate: Backend,
    survey: Survey,
    client: ClientId,
    now: Ticks,
    /// Where slots are taken in order, the first.
    start: u32,
    /// The load of [`Choice::backend`], once it would have this flow too.
    load: u32,
    found: Found,
    /// The `affinity` map has no room for this client, so only a hash can keep it with one backend.
    is_unremembered: bool,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    /// Affinity has given a candidate, which is yet to be considered.
    Recalled,
    /// An ejected backend is better than none.
    LastResort,
    Fit,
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

    /// Among the flags of every member that exists.
    pub const PRESENT: BackendFlags = BackendFlags::from_bits_retain(1 << 15);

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

    /// Chooses `backend`. For a retry, it fails unless it finds one that is fit.
    ///
    /// Each map key below is a copy on the stack: Linux 6.1 takes none from memory that a global function was passed.
    #[inline(always)]
    pub fn pick(&mut self) -> Result<(), Reason> {
        self.search.is_unremembered = false;
        self.search.found = if self.frontend.affinity != 0 && self.recall() { Found::Recalled } else { Found::Nothing };
        if self.frontend.has(FrontendFlags::FAILOVER) {
            (self.search.client, self.search.now) = (client_id(&self.client), maps::now());
        }
        // The extra round is for affinity.
        kernel::repeat(1 + DRAWS, self, consider);
        let found = self.search.found;
        if found == Found::Nothing || found == Found::LastResort && self.purpose == Purpose::Retry {
            return Err(policy::lack_of_backends(&self.frontend, self.inside).unwrap_or(Reason::MAPS_INCONSISTENT));
        }
        self.remember();
        Ok(())
    }

    /// Any number; its remainder is the place in the set or in its table. Every node draws alike where it is a hash.
    #[inline(always)]
    fn position(&self, nth: u32) -> u32 {
        let hash = |port| hash::endpoint(&self.client, port, nth.into());
        match self.frontend.algorithm {
            _ if self.search.is_unremembered => hash(Port(0)),
            Algorithm::MAGLEV | Algorithm::SOURCE_HASH if self.frontend.is_sticky() => hash(Port(0)),
            // A socket has no port yet when it connects.
            Algorithm::MAGLEV if self.client_port != Port(0) => hash(self.client_port),
            Algorithm::ROUND_ROBIN => maps::find(&FRONTENDS, &{ self.key }).map_or(0, |frontend| {
                frontend.round_robin = frontend.round_robin.wrapping_add(1);
                frontend.round_robin
            }),
            _ => kernel::random(),
        }
    }

    /// Reads a slot into `candidate`.
    #[inline(never)]
    fn draw(&mut self, nth: u32) -> bool {
        let position = self.position(nth);
        if nth == 0 {
            self.search.start = position >> 1;
        }
        let pool = policy::pool(&self.frontend, self.inside);
        let compares_all = self.frontend.algorithm == Algorithm::LEAST_CONNECTIONS && pool.count <= SAMPLE;
        let index = match position.checked_rem(pool.table_len) {
            _ if nth >= SAMPLE || compares_all => self.search.start.wrapping_add(nth).checked_rem(pool.count),
            None => position.checked_rem(pool.count),
            Some(place) => read_table(pool.set, place),
        };
        let Some(found) = index.and_then(|index| maps::find(&BACKENDS, &SlotKey { set: pool.set, index })) else {
            return false;
        };
        self.search.candidate = *found;
        tag_after_copy(&found.tag) == pool.set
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

    /// Whether the flow should not go to the candidate.
    #[inline(always)]
    fn avoids(&mut self, health: &mut Health) -> bool {
        let Search { client, now, .. } = self.search;
        if !self.frontend.has(FrontendFlags::FAILOVER) || self.purpose == Purpose::Adoption {
            return false;
        }
        if self.purpose == Purpose::Retry && !self.frontend.is_sticky() {
            // Among backends that are all slow, moving would only start the wait again.
            return health.has_failed(client) || health.is_slow(now);
        }
        health.keeps_failing(client) && {
            if health.judged_at != now {
                self.judge(health);
            }
            health.is_ejected() && (self.purpose == Purpose::Retry || !health.take_trial(client, now))
        }
    }

    /// Decides whether the candidate is ejected, for this tick.
    #[inline(always)]
    fn judge(&mut self, health: &mut Health) {
        self.search.survey = Survey::about(health);
        kernel::repeat(policy::pool(&self.frontend, self.inside).count.min(MOST_SURVEYED), self, survey);
        let verdict = self.search.survey.verdict();
        if verdict && health.verdict == 0 {
            kernel::increment_shared(&mut health.ejections);
            if let Some(ejections) = CONTROL.find(&control::EJECTIONS) {
                kernel::fetch_add(ejections, 1);
            }
        }
        (health.verdict, health.judged_at) = (verdict.into(), self.search.now);
    }

    #[inline(never)]
    fn remember(&self) {
        if self.frontend.affinity != 0
            && let Some(last) = maps::find(&AFFINITY, &AffinityKey { id: self.frontend.id, client: self.client })
        {
            *last = Affinity { addr: self.backend.addr, port: self.backend.port, _pad: 0, used_at: maps::now() };
        }
    }
}

/// Finds one candidate, and takes it if it is the best so far.
extern "C" fn consider(round: u32, choice: &mut &mut Choice) -> u64 {
    if round == 0 {
        if choice.search.found != Found::Recalled {
            return AGAIN;
        }
    } else if policy::lack_of_backends(&choice.frontend, choice.inside).is_some() {
        return STOP;
    } else if !choice.draw(round - 1) {
        return if maps::read_frontend(&{ choice.key }, &mut choice.frontend) { AGAIN } else { STOP };
    }
    let compares = choice.frontend.algorithm == Algorithm::LEAST_CONNECTIONS && round != 0;
    let key = MemberKey { id: choice.frontend.id, address: choice.search.candidate.address() };
    let needs_health = compares || choice.frontend.has(FrontendFlags::FAILOVER);
    let (mut load, mut found) = (1, Found::Fit);
    if needs_health && let Some(health) = HEALTH.find(&key) {
        judge_silence(health);
        load += health.load();
        if choice.avoids(health) {
            found = Found::LastResort;
        } else if health.is_ejected() && health.has_failed(choice.search.client) {
            // This is its trial, which must not be lost to a comparison.
            (choice.backend, choice.search.found) = (choice.search.candidate, found);
            return STOP;
        }
    }
    let Choice { backend, search, .. } = &mut **choice;
    let per_weight = |load: u32, other: &Backend| u64::from(load) * u64::from(other.flags.weight());
    if search.found != Found::Fit
        || found == Found::Fit && per_weight(load, backend) < per_weight(search.load, &search.candidate)
    {
        (*backend, search.load, search.found) = (search.candidate, load, found);
    }
    let has_compared = round >= SAMPLE.min(policy::pool(&choice.frontend, choice.inside).count);
    if choice.search.found == Found::Fit && (!compares || has_compared) { STOP } else { AGAIN }
}

extern "C" fn survey(index: u32, choice: &mut &mut Choice) -> u64 {
    let set = policy::pool(&choice.frontend, choice.inside).set;
    let (id, search) = (choice.frontend.id, &mut choice.search);
    let Some(other) = maps::find(&BACKENDS, &SlotKey { set, index }) else { return STOP };
    let key = MemberKey { id, address: other.address() };
    if key.address != search.candidate.address() {
        search.survey.count(HEALTH.find(&key).as_deref(), search.now);
    }
    AGAIN
}

#[inline(always)]
fn read_table(set: u32, place: u32) -> Option<u32> {
    let page = maps::find(&PAGES, &SlotKey { set, index: place / PAGE_LEN as u32 })?;
    let slot = *page.slots.get(place as usize % PAGE_LEN)?;
    (tag_after_copy(&page.tag) == set).then_some(slot.into())
}
