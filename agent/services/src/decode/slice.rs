//! Which EndpointSlices count, and what is kept of their endpoints.

use std::{net::IpAddr, sync::Arc};

use super::{
    Decoder, HEADLESS, SERVICE_NAME,
    address::parse_ip,
    choice::{AddressType, Choice},
    wire::{Endpoint, Metadata, Object},
};
use crate::{
    Family, ServiceName,
    record::{EndpointRecord, POD_END, Port, SliceRecord, Standing},
};

impl Decoder {
    pub(super) fn slice(&mut self, key: Arc<str>, object: Object) -> Option<SliceRecord> {
        let (metadata, endpoints) = (object.metadata, object.endpoints.unwrap_or_default());
        let service = metadata.label(SERVICE_NAME).filter(|name| !name.is_empty())?;
        if metadata.label(HEADLESS).is_some() {
            return None;
        }
        let family = match object.address_type {
            Choice::Known(AddressType::V4) => Family::V4,
            Choice::Known(AddressType::V6) => Family::V6,
            Choice::Known(AddressType::Fqdn) | Choice::Unknown(_) => return None,
            Choice::Unset => {
                endpoints.iter().find_map(|one| parse_ip(first_address(one)?)).map_or(Family::V4, Family::of)
            }
        };
        let (service, ports) = (ServiceName::new(metadata.namespace(), service), self.ports(object.ports));
        Some(self.slice_of(key, service, family, self.weight(&metadata), ports, endpoints))
    }

    pub(super) fn slice_of(
        &mut self,
        key: Arc<str>,
        service: ServiceName,
        family: Family,
        weight: Option<u16>,
        ports: Arc<[Port]>,
        endpoints: Vec<Endpoint>,
    ) -> SliceRecord {
        let mut endpoints: Vec<_> = endpoints.into_iter().filter_map(|one| self.endpoint(&key, family, one)).collect();
        endpoints.sort_by_key(|(endpoint, _)| endpoint.address);
        SliceRecord {
            key,
            service,
            family,
            weight,
            ports,
            pods: join_pods(endpoints.iter().map(|(_, pod)| pod.as_str())),
            endpoints: exactly(endpoints.into_iter().map(|(endpoint, _)| endpoint)),
        }
    }

    pub(super) fn weight(&self, metadata: &Metadata) -> Option<u16> {
        match self.options.weight_annotation.as_deref().and_then(|key| metadata.annotation(key)) {
            Some(text) => text.trim().parse().ok(),
            None => Some(1),
        }
    }

    /// The endpoint and its pod's name.
    fn endpoint(&mut self, slice: &str, family: Family, endpoint: Endpoint) -> Option<(EndpointRecord, String)> {
        let text = first_address(&endpoint)?;
        let address = match (parse_ip(text), family) {
            (Some(IpAddr::V4(ip)), Family::V4) => ip.to_ipv6_mapped(),
            (Some(IpAddr::V6(ip)), Family::V6) => ip,
            _ => {
                tracing::warn!(slice, address = text, "skipping an endpoint: not an IP address of the slice's type");
                return None;
            }
        };
        let (conditions, hints) = (endpoint.conditions.unwrap_or_default(), endpoint.hints.unwrap_or_default());
        let here = &self.options.node_name;
        let for_nodes = hints.for_nodes.filter(|hints| !hints.is_empty());
        let standing = Standing {
            local: endpoint.node_name.as_ref() == Some(here),
            node: endpoint.node_name.map(|name| self.names.share(name)),
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            hinted_here: for_nodes.map(|hints| hints.iter().any(|hint| hint.name == *here)),
            for_zones: hints.for_zones.into_iter().flatten().map(|hint| self.names.share(hint.name)).collect(),
        };
        let pod = endpoint.target_ref.filter(|target| target.kind.as_deref().is_none_or(|kind| kind == "Pod"));
        let pod = pod.and_then(|pod| pod.name).filter(|name| !name.contains(POD_END));
        Some((EndpointRecord { address, standing: self.standings.share(standing) }, pod.unwrap_or_default()))
    }
}

fn first_address(endpoint: &Endpoint) -> Option<&str> {
    endpoint.addresses.as_ref()?.first().map(String::as_str)
}

fn join_pods<'a>(pods: impl Iterator<Item = &'a str> + Clone) -> Box<str> {
    if pods.clone().all(str::is_empty) {
        return Box::default();
    }
    let mut joined = String::with_capacity(pods.clone().map(|pod| pod.len() + POD_END.len_utf8()).sum());
    for pod in pods {
        joined.push_str(pod);
        joined.push(POD_END);
    }
    joined.into()
}

/// `collect` would reuse the larger source buffer and shrink it, which leaves the heap full of small holes.
fn exactly<T>(items: impl ExactSizeIterator<Item = T>) -> Box<[T]> {
    let mut exact = Vec::with_capacity(items.len());
    exact.extend(items);
    exact.into()
}
