//! Whether the kernel's maps hold what the agent's view asks for.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::Result;
use serde::Serialize;
use shunt_common::service::{FrontendKind, Pool};
use shunt_services::{Service, TrafficPolicy};

use super::{
    case::{Case, port_with},
    endpoints::wanted_backends,
};
use crate::{
    datapath::services::plan::{Balancing, Desired, Plan, Planner},
    inspect::{Agent, output::some_of, programmed},
};

#[derive(Serialize)]
pub struct Agreement {
    /// `None` if the agent cannot be asked.
    pub agree: Option<bool>,
    /// The differences, or why they are unknown.
    pub details: Vec<String>,
}

impl Agreement {
    pub fn unknown(error: &anyhow::Error) -> Self {
        Self { agree: None, details: vec![format!("{error:#}")] }
    }

    pub fn of(differences: impl IntoIterator<Item = String>) -> Self {
        let details: Vec<_> = differences.into_iter().collect();
        Self { agree: Some(details.is_empty()), details }
    }
}

/// `wanted` is the Service that the agent has for the frontend.
pub fn compare(case: &Case, wanted: &Result<Option<Service>>) -> Result<Agreement> {
    let service = match wanted {
        Ok(service) => service.as_ref(),
        Err(error) => return Ok(Agreement::unknown(error)),
    };
    let Some((service, port)) = service.and_then(|service| Some((service, port_with(service, &case.key)?))) else {
        return Ok(Agreement::of(["the agent's view has no such frontend".to_owned()]));
    };
    let policies = match case.frontend.kind {
        FrontendKind::CLUSTER_IP => [service.internal_policy; 2],
        _ => [TrafficPolicy::Cluster, service.external_policy],
    };
    let (mut missing, mut extra) = (BTreeSet::new(), BTreeSet::new());
    for (policy, pool) in policies.into_iter().zip([case.frontend.inside, case.frontend.outside]) {
        let (wanted, held) = (wanted_backends(port, policy).collect::<BTreeSet<_>>(), held(case, pool)?);
        missing.extend(wanted.difference(&held).copied());
        extra.extend(held.difference(&wanted).copied());
    }
    let lists =
        [("they lack", missing), ("they should not have", extra)].into_iter().filter(|(_, list)| !list.is_empty());
    let mut differences: Vec<_> = lists.map(|(what, list)| format!("{what} {}", some_of(list, 5))).collect();
    differences.extend(does_not_fit(case.agent, service));
    if differences.is_empty() && would_be_rewritten(case.agent, service)? {
        differences.push("the frontend's backends are right, but other entries of the Service are not".into());
    }
    Ok(Agreement::of(differences))
}

pub fn does_not_fit(agent: &Agent, service: &Service) -> Option<String> {
    let flag = agent.report.as_ref()?.failed_services.get(service.name.as_str())?;
    Some(format!("{} does not fit in them: raise {flag}", service.name))
}

fn held(case: &Case, pool: Pool) -> Result<BTreeSet<SocketAddr>> {
    Ok(programmed::backends(&case.agent.maps, pool)?.iter().map(|backend| backend.address().into()).collect())
}

/// Asks the agent's own planner, which misses nothing: flags, source ranges, lookup tables.
fn would_be_rewritten(agent: &Agent, service: &Service) -> Result<bool> {
    let Some(report) = &agent.report else { return Ok(false) };
    let defaults = Balancing {
        failover: report.failover,
        forwarding: report.forwarding,
        algorithm: report.algorithm,
        is_annotated: false,
    };
    let mut plan = Plan::default();
    let desired = Desired::of_service(service, defaults.annotated(&service.annotations, drop));
    Planner::adopt(report.sizes, &agent.maps.services)?.update(&mut plan, &service.name, desired);
    Ok(!plan.is_empty())
}
