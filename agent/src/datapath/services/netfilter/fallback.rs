//! What netfilter does with a frontend's packet that no program has seen.
//!
//! No program runs before the node's own packets meet netfilter, and before Linux 6.6 a new pod's device has none. So
//! each frontend's element says which backend such a packet gets, or among how many slots to draw.

use std::io;

use ipnet::IpNet;
use shunt_common::{
    Addr, AddrPort,
    netfilter::{BackendId, Directive},
    policy::frontend as policy,
    report::Reason,
    service::{BackendFlags, Frontend, FrontendFlags, FrontendKey, FrontendKind, Pool, RangeKey, SlotKey},
    wire::Proto,
};

use super::sets::Element;
use crate::datapath::{kernel::maps::Maps, services::ejections::Ejections};

/// Each count of slots up to this has a rule. A longer list is stretched or cut to [`Directive::MOST_SLOTS`].
pub const MOST_EVEN_SLOTS: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    kind: FrontendKind,
    directive: Directive,
    slots: Box<[BackendId]>,
    admitted: Box<[Addr]>,
    is_open_to_pods: bool,
    /// It would be another, but for an ejection.
    pub avoids_some: bool,
}

impl Fallback {
    pub fn is_guarded(&self) -> bool {
        self.directive.has(Directive::GUARDED)
    }

    /// The frontend's own element comes last, after those that it leads to.
    pub fn elements(&self, key: &FrontendKey) -> impl Iterator<Item = Element> {
        let slots = (0..).zip(&self.slots).map(|(index, id)| Element::slot(key, index, *id));
        let admitted = self.admitted.iter().map(|client| Element::admitted(key, client));
        // A DSR flow outlives a change of its Service's mode, and goes on asking.
        let dsr = (self.kind != FrontendKind::CLUSTER_IP && !key.addr.is_unspecified()).then(|| Element::dsr_ip(key));
        slots
            .chain(admitted)
            .chain(self.is_open_to_pods.then(|| Element::open_to_pods(key)))
            .chain(dsr)
            .chain([Element::served(key), Element::frontend(key, self.kind, self.directive)])
    }
}

/// What decides a fallback, besides its frontend.
#[derive(Default)]
pub struct Chooser {
    /// The programs choose for nearly all TCP: there is a connect hook, and no pod's device has to wait for them.
    pub is_tcp_rare: bool,
    pub masquerades_all: bool,
    /// Makes nodes differ in the backends that they pick from a long list.
    pub salt: u32,
    pub own_addresses: Vec<Addr>,
    pub pod_ranges: Vec<IpNet>,
    pub ejections: Ejections,
}

impl Chooser {
    /// `is_written` tells which backend a sticky frontend has now.
    pub fn fallback(
        &self,
        maps: &Maps,
        (key, frontend): (&FrontendKey, &Frontend),
        is_written: impl Fn(&Element) -> bool,
    ) -> io::Result<Fallback> {
        let (is_guarded, pool) = (frontend.has(FrontendFlags::SOURCE_RANGES), policy::pool(frontend, true));
        let masquerades = match frontend.kind {
            FrontendKind::CLUSTER_IP => self.masquerades_all,
            _ => !frontend.has(FrontendFlags::LOCAL_POLICY),
        };
        let flagged =
            |plain: Directive| plain.with(Directive::MASQUERADE, masquerades).with(Directive::GUARDED, is_guarded);
        // Where TCP is rare here, it is not worth an element for each backend.
        let draws =
            !frontend.is_sticky() && (key.proto != Proto::TCP || is_guarded || key.is_range() || !self.is_tcp_rare);
        let start = self.salt ^ frontend.id as u32;
        let is_fit = |backend: &AddrPort| !self.ejections.excludes(frontend, key.proto, backend);
        let most = if draws || !self.ejections.is_empty() { Directive::MOST_SLOTS } else { 1 };
        let mut backends = read_backends(maps, pool, start, most)?;
        let avoids_some = !backends.iter().all(is_fit);
        if !backends.iter().any(is_fit)
            && policy::membership(frontend, true) == BackendFlags::IN_CLUSTER_SET
            && let Some(spares) = maps.services.spares.get(&frontend.id)?
        {
            backends.extend(read_backends(maps, spares.pool, start, most)?.into_iter().filter(is_fit));
        }
        if backends.iter().any(is_fit) {
            backends.retain(is_fit);
        }
        backends.truncate(if draws { backends.len() } else { 1 });
        let mut ids = read_ids(maps, backends)?;
        if frontend.is_sticky() {
            let all = read_backends(maps, Pool { table_len: 0, ..pool }, 0, pool.count)?;
            let all = read_ids(maps, all.into_iter().filter(is_fit))?;
            let has_it =
                |id: &BackendId| is_written(&Element::frontend(key, frontend.kind, flagged(Directive::of(*id))));
            ids = all.into_iter().find(has_it).map_or(ids, |kept| vec![kept]);
        } else if ids.len() > MOST_EVEN_SLOTS as usize {
            ids = ids.iter().copied().cycle().take(Directive::MOST_SLOTS as usize).collect();
        }
        let directive = match ids[..] {
            _ if policy::lack_of_backends(frontend, true) == Some(Reason::NO_ENDPOINTS) => Directive::REJECT,
            [] => Directive::DROP,
            [only] => Directive::of(only),
            _ => Directive::of(ids.len() as u32),
        };
        let mut admitted = Vec::new();
        for client in self.own_addresses.iter().filter(|client| is_guarded && client.is_v4() == key.addr.is_v4()) {
            admitted.extend(maps.services.ranges.get(&RangeKey::host(frontend.id, client))?.map(|_| *client));
        }
        let mut is_open_to_pods = is_guarded;
        for range in self.pod_ranges.iter().filter(|range| is_guarded && range.addr().is_ipv4() == key.addr.is_v4()) {
            let whole = RangeKey::new(frontend.id, &range.network().into(), range.prefix_len());
            is_open_to_pods &= maps.services.ranges.get(&whole)?.is_some();
        }
        is_open_to_pods &= self.pod_ranges.iter().any(|range| range.addr().is_ipv4() == key.addr.is_v4());
        let slots = if draws { ids.into() } else { Box::default() };
        let (kind, directive) = (frontend.kind, flagged(directive));
        Ok(Fallback { kind, directive, slots, admitted: admitted.into(), is_open_to_pods, avoids_some })
    }
}

fn read_ids(maps: &Maps, backends: impl IntoIterator<Item = AddrPort>) -> io::Result<Vec<BackendId>> {
    backends.into_iter().filter_map(|backend| maps.backend_ids.get(&backend).transpose()).collect()
}

/// Up to `most` of the pool's backends, in the proportion of their weights.
fn read_backends(maps: &Maps, pool: Pool, start: u32, most: u32) -> io::Result<Vec<AddrPort>> {
    // A lookup table spreads each backend evenly, so its first page can stand for it.
    let page = (pool.table_len > 0).then(|| maps.services.pages.get(&SlotKey { set: pool.set, index: 0 }));
    let page = page.transpose()?.flatten();
    let places = page.as_ref().map_or(pool.count, |page| pool.table_len.min(page.slots.len() as u32));
    let mut backends = Vec::new();
    for nth in 0..places.min(most) {
        let place = if places > most { (start % places + nth) % places } else { nth };
        let index = page.as_ref().map_or(place, |page| page.slots[place as usize].into());
        backends.extend(maps.services.backends.get(&SlotKey { set: pool.set, index })?.map(|one| one.address()));
    }
    Ok(backends)
}
