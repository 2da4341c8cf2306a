//! Who holds an address that several Services claim.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use crate::{
    Family, Frontend, FrontendKind, Protocol, ServiceName,
    record::{Port, ServiceRecord},
};

/// The field order is the rule: of the claims to one address, protocol and port, the least wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    place: Place,
    kind: FrontendKind,
    created: i64,
    service: ServiceName,
}

type Place = (IpAddr, u16, Protocol);

fn place(frontend: Frontend, protocol: Protocol) -> Place {
    (frontend.address.ip(), frontend.address.port(), protocol)
}

pub struct Claims {
    all: BTreeSet<Claim>,
    /// Fills the name of a search's lower bound.
    nobody: ServiceName,
}

impl Default for Claims {
    fn default() -> Self {
        Self { all: BTreeSet::new(), nobody: ServiceName::new("", "") }
    }
}

impl Claims {
    pub fn holder(&self, frontend: Frontend, protocol: Protocol) -> Option<&ServiceName> {
        self.holder_of(place(frontend, protocol))
    }

    fn holder_of(&self, place: Place) -> Option<&ServiceName> {
        let least = Claim { place, kind: FrontendKind::ClusterIp, created: i64::MIN, service: self.nobody.clone() };
        self.all.range(least..).next().filter(|claim| claim.place == place).map(|claim| &claim.service)
    }

    /// Replaces a Service's claims, and returns the other Services that won or lost an address by it.
    pub fn replace(
        &mut self,
        name: &ServiceName,
        old: Option<&ServiceRecord>,
        new: Option<&ServiceRecord>,
    ) -> Vec<ServiceName> {
        let (old, new) = (claims_of(name, old), claims_of(name, new));
        let places = old.iter().chain(&new).map(|claim| claim.place);
        let before: Vec<_> = places.map(|place| (place, self.holder_of(place).cloned())).collect();
        for claim in &old {
            self.all.remove(claim);
        }
        self.all.extend(new);

        let mut affected = Vec::new();
        for (place, before) in before {
            let after = self.holder_of(place).cloned();
            if before != after {
                affected.extend(before.into_iter().chain(after).filter(|other| other != name));
            }
        }
        affected
    }
}

fn claims_of(name: &ServiceName, record: Option<&ServiceRecord>) -> Vec<Claim> {
    let Some(record) = record else { return Vec::new() };
    let claim = |(frontend, protocol): (Frontend, Protocol)| Claim {
        place: place(frontend, protocol),
        kind: frontend.kind,
        created: record.created,
        service: name.clone(),
    };
    all_wanted(record).map(claim).collect()
}

/// Every frontend that a Service asks for.
pub fn all_wanted(record: &ServiceRecord) -> impl Iterator<Item = (Frontend, Protocol)> {
    record.ports.iter().flat_map(move |port| {
        record.families().flat_map(move |family| wanted(record, port, family)).map(|one| (one, port.protocol))
    })
}

/// The frontends that a Service asks for with one port and family. Another proxy's Service asks for its ClusterIP
/// alone, so that none of ours takes it.
pub fn wanted(record: &ServiceRecord, port: &Port, family: Family) -> impl Iterator<Item = Frontend> {
    let any = match family {
        Family::V4 => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        Family::V6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
    };
    let addressed = record.addresses.iter().filter(move |&&(_, ip)| Family::of(ip) == family);
    let node_port = port.node_port.filter(|_| record.served).map(|number| (FrontendKind::NodePort, any, number));
    addressed
        .map(|&(kind, ip)| (kind, ip, port.number))
        .chain(node_port)
        .map(|(kind, ip, number)| Frontend { kind, address: SocketAddr::new(ip, number) })
}
