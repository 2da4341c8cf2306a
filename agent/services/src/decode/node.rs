//! A Node's addresses, ranges, zone and eligibility.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    address::{parse_cidr, parse_ip},
    wire::Object,
};
use crate::{Family, Peer, record::NodeRecord};

const ZONE: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

pub fn node(object: Object) -> NodeRecord {
    let (metadata, spec) = (object.metadata, object.spec.unwrap_or_default());
    let reported = object.status.and_then(|status| status.addresses).unwrap_or_default();
    let of_type = |wanted| reported.iter().filter(move |one| one.r#type == wanted);
    let (all, mut seen) = (of_type("InternalIP").chain(of_type("ExternalIP")), BTreeSet::new());
    let addresses: Vec<IpAddr> = all.filter_map(|one| parse_ip(&one.address)).filter(|&ip| seen.insert(ip)).collect();
    let primary = addresses.first().copied();
    let secondary = addresses.iter().copied().find(|&ip| Some(Family::of(ip)) != primary.map(Family::of));

    let mut pod_cidrs: Vec<_> = spec.pod_cidrs.iter().flatten().map(|range| range.0).collect();
    if pod_cidrs.is_empty() {
        pod_cidrs.extend(spec.pod_cidr.as_deref().and_then(parse_cidr));
    }
    let condemned = spec.taints.iter().flatten().any(|taint| taint.key.as_deref() == Some(AUTOSCALER_TAINT));
    NodeRecord {
        peer: Peer { ips: primary.into_iter().chain(secondary).collect(), addresses, pod_cidrs },
        zone: metadata.label(ZONE).filter(|zone| !zone.is_empty()).map(str::to_owned),
        eligible: metadata.deletion_timestamp.is_none() && !condemned,
    }
}
