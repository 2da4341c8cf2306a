//! Turns an Endpoints object into slices, as a cluster's mirroring controller does.

use std::{net::IpAddr, sync::Arc};

use super::{
    Decoder,
    wire::{Conditions, Endpoint, Object, SubsetAddress},
};
use crate::{
    Family, ServiceName,
    record::{Feed, Record, Update},
};

impl Decoder {
    /// One slice for each subset and family.
    pub fn mirror(&mut self, object: Object) -> Update {
        let service = ServiceName::new(object.metadata.namespace(), &object.metadata.name);
        let weight = self.weight(&object.metadata);
        // No real slice has a `~`, and it sorts last. So where a dump has an endpoint in both kinds of object, the
        // slice's copy stays, with its hints.
        let key = format!("{}/~{}", service.namespace(), service.name());
        let mut slices = Vec::new();
        for (index, subset) in object.subsets.into_iter().flatten().enumerate() {
            let ports = self.ports(subset.ports);
            let ready = subset.addresses.into_iter().flatten().map(|address| endpoint(address, true));
            let unready = subset.not_ready_addresses.into_iter().flatten().map(|address| endpoint(address, false));
            let (v4, v6): (Vec<_>, Vec<_>) = ready.chain(unready).flatten().partition(|(ip, _)| ip.is_ipv4());
            for (family, name, endpoints) in [(Family::V4, "IPv4", v4), (Family::V6, "IPv6", v6)] {
                if endpoints.is_empty() {
                    continue;
                }
                let key = format!("{key}/{index}/{name}").into();
                let endpoints = endpoints.into_iter().map(|(_, endpoint)| endpoint).collect();
                slices.push(Arc::new(self.slice_of(key, service.clone(), family, weight, ports.clone(), endpoints)));
            }
        }
        Update { feed: Feed::Slices, key: key.into(), record: Some(Record::Endpoints(slices.into())), triggered: None }
    }
}

fn endpoint(SubsetAddress { ip, node_name, target_ref }: SubsetAddress, is_ready: bool) -> Option<(IpAddr, Endpoint)> {
    let ip = ip.ip()?;
    let conditions = Some(Conditions { ready: Some(is_ready), serving: Some(is_ready), terminating: None });
    Some((ip, Endpoint { addresses: Some(vec![ip.to_string()]), conditions, node_name, target_ref, hints: None }))
}
