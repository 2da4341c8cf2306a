//! Refuses what an API server would refuse, where serving it would do other than its author meant.
//!
//! A dump from a newer cluster has fields and values that this version does not know, and must load. It is told from
//! a person's work by `metadata.uid` or `metadata.resourceVersion`, which only an API server writes.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};

use super::{
    kind::Kind,
    reader::{Fault, read},
    tree::Tree,
};
use crate::{
    Family, Protocol, TrafficPolicy,
    decode::{
        choice::ServiceType,
        unknown::unknown_words,
        wire::{Metadata, Object, Port, PortNumber, Spec},
    },
};

const LONGEST_NAME: usize = 253;
/// Enough to tell what is new.
const MOST_SKIPPED: usize = 16;

/// Reads and checks an object. The unknown fields of a dump are added to `skipped`.
pub fn checked(kind: Kind, tree: &Tree<'_>, skipped: &RefCell<BTreeSet<String>>) -> Result<Object, Fault> {
    let object: Object = read(tree, &|_, _| Ok(()))?;
    let Metadata { uid, resource_version, .. } = &object.metadata;
    let is_dump = [uid, resource_version].into_iter().flatten().any(|text| !text.is_empty());

    let on_unknown = |field: &str, known: &[&'static str]| match nearest(field, known) {
        Some((distance, meant)) if !is_dump || (distance <= 1 && field.strip_suffix('s') != Some(meant)) => {
            Err(format!("unknown field; did you mean `{meant}`?"))
        }
        None if !is_dump => Err(format!("unknown field; expected one of {}", known.join(", "))),
        _ => {
            if skipped.borrow().len() < MOST_SKIPPED {
                skipped.borrow_mut().insert(field[..field.floor_char_boundary(100)].to_owned());
            }
            Ok(())
        }
    };
    // The lean types have only the fields that a proxy reads. These have all that there are.
    match kind {
        Kind::Service => drop(read::<core::Service>(tree, &on_unknown)?),
        Kind::Slice => drop(read::<discovery::EndpointSlice>(tree, &on_unknown)?),
        Kind::Endpoints => drop(read::<core::Endpoints>(tree, &on_unknown)?),
        Kind::Node => drop(read::<core::Node>(tree, &on_unknown)?),
    }
    if !is_dump && let Some(word) = unknown_words(&object).into_iter().next() {
        return Err(Fault::new(tree, &word.field, word.complaint));
    }
    check_names(kind, tree, &object.metadata)?;
    if let (Kind::Service, Some(spec)) = (kind, &object.spec) {
        check_service(tree, spec, !object.ingress().is_empty())?;
        check_cluster_ips(tree, spec)?;
    }
    check_target_ports(tree, "ports", &object.ports)?;
    for (index, subset) in object.subsets.iter().flatten().enumerate() {
        check_target_ports(tree, &format!("subsets[{index}].ports"), &subset.ports)?;
    }
    Ok(object)
}

/// The known field that is within two slips of this one, case aside, and the number of slips.
///
/// In a dump only one slip counts, and no added `s`: the API has had `forNodes` after `forZones`, and `clusterIPs`
/// after `clusterIP`.
fn nearest(field: &str, known: &[&'static str]) -> Option<(usize, &'static str)> {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let field = plain(field);
    let comparable = known.iter().filter(|name| name.len().abs_diff(field.len()) <= 2);
    comparable.map(|&name| (strsim::osa_distance(&field, &plain(name)), name)).filter(|&(slips, _)| slips <= 2).min()
}

fn check_names(kind: Kind, tree: &Tree<'_>, metadata: &Metadata) -> Result<(), Fault> {
    if metadata.name.is_empty() {
        return Err(Fault::new(tree, "", format!("this {} has no `metadata.name`", kind.name())));
    }
    for (field, name) in [("metadata.name", &*metadata.name), ("metadata.namespace", metadata.namespace())] {
        if name.len() > LONGEST_NAME {
            return Err(Fault::new(tree, field, format!("it is longer than the limit of {LONGEST_NAME} characters")));
        }
        if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter)) {
            return Err(Fault::new(
                tree,
                field,
                format!("{name:?} is no valid name: use letters, digits, `-` and `.`"),
            ));
        }
    }
    Ok(())
}

fn check_service(tree: &Tree<'_>, spec: &Spec, has_ingress: bool) -> Result<(), Fault> {
    let refuse = |field: &str, message| Err(Fault::new(tree, &format!("spec.{field}"), message));
    let is_set = |port: Option<PortNumber>| port.is_some_and(|port| port.0 != 0);
    // The rules of a type that this version does not know are not known either.
    let Some(r#type) = spec.r#type.or(ServiceType::ClusterIp) else { return Ok(()) };
    for (index, port) in spec.ports.iter().flatten().enumerate() {
        if !is_set(port.port) {
            return refuse(&format!("ports[{index}].port"), "a port number from 1 to 65535 is required");
        }
        if is_set(port.node_port) && r#type == ServiceType::ClusterIp {
            return refuse(&format!("ports[{index}].nodePort"), "it needs `type: NodePort` or `type: LoadBalancer`");
        }
    }
    let is_balancer = r#type == ServiceType::LoadBalancer;
    if spec.load_balancer_source_ranges.iter().flatten().next().is_some() && !is_balancer && !has_ingress {
        return refuse("loadBalancerSourceRanges", "it needs `type: LoadBalancer`, and guards no other address");
    }
    let is_local = spec.external_traffic_policy.or(TrafficPolicy::Cluster) != Some(TrafficPolicy::Cluster);
    if is_set(spec.health_check_node_port) && !(is_balancer && is_local) {
        return refuse("healthCheckNodePort", "it needs `type: LoadBalancer` and `externalTrafficPolicy: Local`");
    }
    Ok(())
}

/// Only the first of each family would be served.
fn check_cluster_ips(tree: &Tree<'_>, spec: &Spec) -> Result<(), Fault> {
    let mut firsts = BTreeMap::new();
    for ip in spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten()).filter_map(|address| address.ip()) {
        let first = *firsts.entry(Family::of(ip)).or_insert(ip);
        if first != ip {
            let message = format!("a Service has one ClusterIP in each family, and this has {first} and {ip}");
            return Err(Fault::new(tree, "spec.clusterIPs", message));
        }
    }
    Ok(())
}

/// A Service's port finds its target by name, so it would send traffic to both of two that are named alike.
fn check_target_ports(tree: &Tree<'_>, field: &str, ports: &Option<Vec<Port>>) -> Result<(), Fault> {
    let mut seen = BTreeSet::new();
    for (index, port) in ports.iter().flatten().enumerate() {
        let Some(protocol) = port.protocol.or(Protocol::Tcp) else { continue };
        if !seen.insert((port.name.as_deref().unwrap_or_default(), protocol)) {
            let message = "an earlier port has the same name; give each the name of its port in the Service";
            return Err(Fault::new(tree, &format!("{field}[{index}]"), message));
        }
    }
    Ok(())
}
