//! Which backends are ejected, as the programs would find it.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use shunt_common::{
    AddrPort,
    failover::{self, Conviction, Target},
    service::{BackendFlags, Frontend, FrontendFlags, MemberKey},
    wire::Proto,
};

use crate::datapath::kernel::maps::{self, Maps};

/// A copy of the `ejected` map.
#[derive(Default)]
pub struct Ejections(HashMap<Target, Conviction>);

impl Ejections {
    pub fn read(maps: &Maps) -> io::Result<Self> {
        let now = maps::now();
        let all = maps.ejected.entries()?.into_iter().map(|(target, ejection)| (target, ejection.conviction(now)));
        Ok(Self(all.filter(|(_, conviction)| *conviction != Conviction::None).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn conviction(&self, backend: &AddrPort, proto: Proto) -> Conviction {
        failover::conviction(backend, proto, |target| self.0.get(target).copied().unwrap_or(Conviction::None))
    }

    /// Whether this frontend's flows keep away from the backend, if they have another.
    pub fn excludes(&self, frontend: &Frontend, proto: Proto, backend: &AddrPort) -> bool {
        failover::must_leave(frontend, self.conviction(backend, proto))
    }

    /// The members that get no new clients. A port whose backends are all convicted goes on using them.
    pub fn members(&self, maps: &Maps) -> io::Result<HashSet<MemberKey>> {
        let (mut protocols, mut convicted, mut working) = (HashMap::new(), HashSet::new(), HashSet::new());
        if self.is_empty() {
            return Ok(convicted);
        }
        maps.services.frontends.scan(|key, frontend| {
            protocols.extend(frontend.has(FrontendFlags::FAILOVER).then_some((frontend.id, key.proto)));
        })?;
        maps.services.members.scan(|key, member| {
            match protocols.get(&key.id).filter(|_| member.flags.intersects(BackendFlags::IN_ANY_SET)) {
                Some(&proto) if self.conviction(&key.address, proto) != Conviction::None => convicted.insert(*key),
                Some(_) => working.insert(key.id),
                None => false,
            };
        })?;
        convicted.retain(|key| working.contains(&key.id));
        Ok(convicted)
    }
}
