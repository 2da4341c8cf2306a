//! Every endpoint of the frontend's port: how the client reaches it, or why it does not.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::Result;
use serde::Serialize;
use shunt_common::{
    AddrPort,
    service::{AffinityKey, BackendFlags},
    time,
};
use shunt_services::{Selection, ServicePort, TrafficPolicy};

use super::{
    case::Case,
    hook::{Interception, Place, Source},
};
use crate::{
    datapath::{kernel::maps, services::plan},
    inspect::{
        backend::{Record, Records},
        delegated::Uncounted,
        names::Named,
        output::some_of,
        programmed,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exclusion {
    NotReady,
    Terminating,
    HintedForOtherNode,
    HintedForOtherZone,
    OnOtherNode,
    ZeroWeight,
    /// The agent's view has it as a backend.
    NotInMaps,
    /// The maps do not say why, and the agent cannot be asked.
    NotSelected,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    #[serde(flatten)]
    pub named: Named,
    /// The maps have it among this client's backends.
    pub eligible: bool,
    pub excluded: Option<Exclusion>,
    pub path: Option<&'static str>,
    pub source: Option<Source>,
    pub weight: Option<u16>,
    pub terminating: Option<bool>,
    /// Session affinity ties this client to it.
    pub sticky: bool,
    #[serde(flatten)]
    pub record: Record,
}

impl Endpoint {
    fn excluded(address: SocketAddr, why: Exclusion) -> Self {
        let named = Named { address, pod: None, node: None };
        Self {
            named,
            eligible: false,
            excluded: Some(why),
            path: None,
            source: None,
            weight: None,
            terminating: None,
            sticky: false,
            record: Record::default(),
        }
    }
}

/// The eligible ones come first.
pub fn list(case: &Case, hook: &Interception, port: Option<&ServicePort>, is_served: bool) -> Result<Vec<Endpoint>> {
    let is_local = hook.has_local_policy(case);
    let mut endpoints = match port {
        Some(port) => from_view(port, if is_local { TrafficPolicy::Local } else { TrafficPolicy::Cluster }),
        None => from_maps(case, is_local)?,
    };
    let sticky = if hook.place == Place::Ingress { last_choice(case)? } else { None };
    for backend in programmed::backends(&case.agent.maps, hook.pool(case))? {
        let address = backend.address().into();
        let endpoint = endpoints.entry(address).or_insert_with(|| Endpoint::excluded(address, Exclusion::NotSelected));
        let way = is_served.then(|| hook.way_to(case, &backend)).transpose()?.flatten();
        (endpoint.eligible, endpoint.excluded, endpoint.sticky) = (true, None, sticky == Some(backend.address()));
        (endpoint.path, endpoint.source) = way.map(|(path, source)| (path.label(), source)).unzip();
    }
    let mut endpoints: Vec<_> = endpoints.into_values().collect();
    let uncounted = Uncounted::read(&case.agent.maps)?;
    let records = Records::read(&case.agent.maps, &uncounted)?;
    for endpoint in &mut endpoints {
        endpoint.record = records.find(&case.agent.maps, case.frontend.id, endpoint.named.address.into())?;
    }
    endpoints.sort_by_key(|endpoint| !endpoint.eligible);
    Ok(endpoints)
}

/// For a port with no backend. `slice_ports` is what its Service's EndpointSlices offer, if they have endpoints.
pub fn why_none_serves(port: &ServicePort, slice_ports: Option<&Vec<String>>) -> String {
    let wanted = format!("{}/{}", port.name, plan::proto(port.protocol).label());
    let name = |port: &String| format!("{:?}", port.replace('/', " ").trim());
    match slice_ports {
        _ if !port.endpoints.is_empty() => "its pods are not ready".into(),
        None => "its selector matches no running pod, or it has no selector and no EndpointSlice".into(),
        Some(ports) if ports.contains(&wanted) => "its pods have no address of this family".into(),
        Some(ports) => format!(
            "it has pods, but no EndpointSlice has the port {} (they have {}); check the port's name, and that the pods \
             have a container port with the name of its targetPort",
            name(&wanted),
            if ports.is_empty() { "none".into() } else { some_of(ports.iter().map(name), 8) }
        ),
    }
}

/// The backends that the planner writes for a policy: a weight of zero takes one out, unless that would leave none.
pub fn wanted_backends(port: &ServicePort, policy: TrafficPolicy) -> impl Iterator<Item = SocketAddr> {
    let has_weights = port.backends(policy).any(|backend| backend.weight > 0);
    port.backends(policy).filter(move |backend| backend.weight > 0 || !has_weights).map(|backend| backend.address)
}

fn from_view(port: &ServicePort, policy: TrafficPolicy) -> BTreeMap<SocketAddr, Endpoint> {
    let describe = |one: &shunt_services::Endpoint| {
        let why = match one.selection(policy) {
            Selection::Selected if one.weight == 0 => Exclusion::ZeroWeight,
            Selection::Selected => Exclusion::NotInMaps,
            Selection::NotReady => Exclusion::NotReady,
            Selection::Terminating => Exclusion::Terminating,
            Selection::HintedForOtherNode => Exclusion::HintedForOtherNode,
            Selection::HintedForOtherZone => Exclusion::HintedForOtherZone,
            Selection::OnOtherNode => Exclusion::OnOtherNode,
            _ => Exclusion::NotSelected,
        };
        let named = Named { address: one.address, pod: one.pod.clone(), node: one.node.clone() };
        let (weight, terminating) = (Some(one.weight), Some(one.terminating));
        (one.address, Endpoint { named, weight, terminating, ..Endpoint::excluded(one.address, why) })
    };
    port.endpoints.iter().map(describe).collect()
}

fn from_maps(case: &Case, is_local: bool) -> Result<BTreeMap<SocketAddr, Endpoint>> {
    let mut endpoints = BTreeMap::new();
    case.agent.maps.services.members.scan(|key, member| {
        let why = if is_local && !member.flags.contains(BackendFlags::LOCAL) {
            Exclusion::OnOtherNode
        } else if !member.flags.contains(BackendFlags::SERVING) {
            Exclusion::NotReady
        } else {
            Exclusion::NotSelected
        };
        if key.id == case.frontend.id {
            endpoints.insert(key.address.into(), Endpoint::excluded(key.address.into(), why));
        }
    })?;
    Ok(endpoints)
}

/// For the ingress program. A socket's affinity goes by its network namespace, which an address does not tell.
fn last_choice(case: &Case) -> Result<Option<AddrPort>> {
    let Some(ip) = case.client.address else { return Ok(None) };
    let last = case.agent.maps.flows.affinity.get(&AffinityKey { id: case.frontend.id, client: ip.into() })?;
    let recent = last.filter(|last| time::since(last.used_at, maps::now()) < case.frontend.affinity);
    Ok(recent.map(|last| AddrPort::new(last.addr, last.port)))
}
