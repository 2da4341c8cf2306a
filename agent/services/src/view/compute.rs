//! From records to a [`Service`], and to what its owner should be told.

use std::{collections::HashSet, sync::Arc};

use ipnet::IpNet;

use super::{
    NodeView,
    claims::{all_wanted, wanted},
    select,
};
use crate::{
    Family, FrontendKind, HealthCheck, Service, ServiceName, ServicePort,
    record::{MOST_WARNINGS, ServiceRecord, SliceRecord},
};

impl NodeView {
    pub(super) fn compute(&self, name: &ServiceName, record: &ServiceRecord, slices: &[Arc<SliceRecord>]) -> Service {
        let mut ports = Vec::<ServicePort>::with_capacity(record.ports.len() * record.families().count());
        for port in record.ports.iter() {
            for family in record.families() {
                // The API server refuses two ports with one number, but a file can hold them.
                let earlier = ports.iter().filter(|earlier| earlier.protocol == port.protocol);
                let taken = earlier.flat_map(|earlier| &earlier.frontends).map(|frontend| frontend.address);
                let frontends = wanted(record, port, family)
                    .filter(|&frontend| self.claims.holder(frontend, port.protocol) == Some(name))
                    .filter(|frontend| taken.clone().all(|taken| taken != frontend.address))
                    .collect();
                ports.push(ServicePort {
                    name: port.name.clone(),
                    protocol: port.protocol,
                    family,
                    frontends,
                    source_ranges: self.source_ranges(record, family),
                    endpoints: select::endpoints(slices, port, family, self.node.zone.as_deref()),
                });
            }
        }
        let settings = &record.settings;
        Service {
            name: name.clone(),
            internal_policy: settings.internal_policy,
            external_policy: settings.external_policy,
            affinity: settings.affinity,
            health_check: settings.health_port.map(|port| HealthCheck { port, local_endpoints: ready_here(&ports) }),
            annotations: settings.annotations.iter().cloned().collect(),
            ports,
        }
    }

    fn source_ranges(&self, record: &ServiceRecord, family: Family) -> Vec<IpNet> {
        let all = record.settings.source_ranges.iter().copied();
        let mut ranges: Vec<IpNet> = all.filter(|range| Family::of(range.addr()) == family).collect();
        if ranges.iter().any(|range| range.prefix_len() == 0) {
            return Vec::new();
        }
        // A node that holds a load-balancer address on an interface uses it as the source of its own requests to it.
        if ranges.iter().any(|range| self.node.ips.iter().any(|ip| range.contains(ip))) {
            let balanced = record.addresses.iter().filter(|(kind, _)| *kind == FrontendKind::LoadBalancer);
            ranges.extend(balanced.filter(|&&(_, ip)| Family::of(ip) == family).map(|&(_, ip)| IpNet::from(ip)));
        }
        ranges.sort_unstable();
        ranges.dedup();
        ranges
    }

    /// What is wrong with a Service, as an Event's reason and message. Every node words them alike.
    pub(crate) fn problems(&self, name: &ServiceName) -> Vec<(&'static str, String)> {
        let Some((entry, record)) = self.services.get(name).and_then(|entry| Some((entry, entry.served()?))) else {
            return Vec::new();
        };
        let conflicts = all_wanted(record).filter_map(|(frontend, protocol)| {
            let holder = self.claims.holder(frontend, protocol).filter(|&holder| holder != name)?;
            let address = match frontend.kind {
                FrontendKind::NodePort => format!("node port {}", frontend.address.port()),
                _ => frontend.address.to_string(),
            };
            let message = format!("{address}/{} goes to Service {holder}, which claims it too", protocol.name());
            Some(("AddressConflict", message))
        });
        let annotation = self.options.weight_annotation.as_deref().unwrap_or_default();
        let weights = entry.slices.iter().filter(|slice| slice.weight.is_none()).map(|slice| {
            let message = format!("{annotation} on EndpointSlice {} is no number from 0 to 65535; using 1", slice.key);
            ("InvalidWeight", message)
        });
        let found = conflicts.take(MOST_WARNINGS).chain(weights.take(MOST_WARNINGS));
        found.chain(record.settings.warnings.iter().cloned()).collect()
    }
}

/// A dual-stack pod has an address in each family, and counts once.
fn ready_here(ports: &[ServicePort]) -> usize {
    let count = |family| {
        let endpoints = ports.iter().filter(|port| port.family == family).flat_map(|port| &port.endpoints);
        endpoints.filter(|one| one.local && one.ready).map(|one| one.address.ip()).collect::<HashSet<_>>().len()
    };
    count(Family::V4).max(count(Family::V6))
}
