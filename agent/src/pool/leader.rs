//! Writes the Services' status, under a Lease that one agent holds at a time, and only while there is work.
//!
//! The leader decides from a fresh list, renews the Lease before each write, and names in each write the version that it
//! decided on. So an agent with an old view, or one that has lost the Lease, writes nothing.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    allocate::Decision,
    cluster::Cluster,
    follow::{self, Query},
    objects::{CONDITION, Request},
};
use crate::kubernetes::{self, SERVICES, plain};

/// All releases in one namespace share it, in case their pools overlap.
const LEASE: &str = "shunt-pool";
/// A holder that has not renewed it for this long has died, and its last write has landed or failed.
const LEASE_DURATION: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(4);
/// Each agent waits this much longer than the one before it, so that usually only one acts.
const TURN: Duration = Duration::from_secs(1);

pub struct Leader {
    pub node: String,
    pub leases: Query,
    pub services: Query,
    pub cluster: watch::Receiver<Option<Cluster>>,
    pub trouble: watch::Sender<Option<String>>,
}

impl Leader {
    pub async fn run(mut self) {
        let mut pauses = follow::backoff();
        loop {
            let Some(rank) = self.rank_if_needed() else {
                self.trouble.send_replace(None);
                pauses = follow::backoff();
                if self.cluster.changed().await.is_err() {
                    return;
                }
                continue;
            };
            if !self.is_still_needed_after(TURN * rank as u32).await {
                continue;
            }
            let outcome = self.lead().await.map_err(|error| format!("cannot give out addresses: {error:#}"));
            self.trouble.send_replace(outcome.clone().err());
            match outcome {
                Ok(true) => drop(timeout(TURN, self.cluster.changed()).await),
                // The watch is behind, or another agent is at work.
                Ok(false) => drop(self.is_still_needed_after(pauses.next().unwrap_or(TURN)).await),
                Err(trouble) => {
                    tracing::warn!("{trouble}");
                    sleep(pauses.next().unwrap_or(TURN)).await;
                }
            }
        }
    }

    fn rank_if_needed(&mut self) -> Option<usize> {
        let cluster = self.cluster.borrow_and_update();
        let cluster = cluster.as_ref().filter(|cluster| cluster.decide().iter().any(Decision::is_change))?;
        cluster.rank_as_leader(&self.node)
    }

    async fn is_still_needed_after(&mut self, wait: Duration) -> bool {
        let deadline = Instant::now() + wait;
        while let Ok(Ok(())) = timeout_at(deadline, self.cluster.changed()).await {
            if self.rank_if_needed().is_none() {
                return false;
            }
        }
        true
    }

    /// Returns whether it wrote anything.
    async fn lead(&mut self) -> Result<bool> {
        let api = self.leases.api()?;
        let Some(mut lease) = self.acquire(&api).await? else { return Ok(false) };
        let written = self.write_all(&api, &mut lease).await;
        // After a write whose fate is unknown, the next leader must wait for the Lease to lapse.
        if written.is_ok() {
            hold(&api, lease, "").await?;
        }
        written
    }

    /// `None` if another agent has it.
    async fn acquire(&mut self, api: &Api<DynamicObject>) -> Result<Option<DynamicObject>> {
        let found = request(api.get_opt(LEASE)).await?.context("the Lease cannot be read")?;
        let lease = found.unwrap_or_else(|| DynamicObject::new(LEASE, &self.leases.kind.resource()));
        // Only this agent's own clock counts. If the holder renews meanwhile, the version is old and the write fails.
        let is_held = lease.data["spec"]["holderIdentity"].as_str().is_some_and(|holder| !holder.is_empty());
        if is_held && !self.is_still_needed_after(LEASE_DURATION).await {
            return Ok(None);
        }
        hold(api, lease, &self.node).await
    }

    async fn write_all(&mut self, leases: &Api<DynamicObject>, lease: &mut DynamicObject) -> Result<bool> {
        let (requests, _) = self.services.list::<Request>().await?;
        let Some(cluster) = self.cluster.borrow().clone() else { return Ok(false) };
        let (cluster, mut has_written) = (cluster.with_requests(requests.into_values()), false);
        let mut refusal = None;
        for Decision { request, addresses, .. } in cluster.decide().into_iter().filter(Decision::is_change) {
            *lease = hold(leases, lease.clone(), &self.node).await?.context("another agent has taken the Lease")?;
            let api = SERVICES.api(self.services.access.client()?, Some(request.name.namespace()));
            let (params, patch) = (PatchParams::default(), Patch::Strategic(status(request, &addresses)));
            match timeout(PATIENCE, api.patch_status(request.name.name(), &params, &patch))
                .await
                .context("no answer")?
            {
                Ok(_) => {
                    tracing::info!(
                        service = request.name.as_str(),
                        "its load-balancer addresses are now {addresses:?}"
                    );
                    has_written = true;
                }
                Err(error) => match kubernetes::code(&error) {
                    Some(404 | 409) => {}
                    // One Service that cannot be written, as by an admission policy, must not hold up the rest.
                    Some(400 | 403 | 422) => refusal = Some(plain(error).context(request.name.to_string())),
                    _ => return Err(plain(error)),
                },
            }
        }
        match refusal {
            Some(refusal) => hold(leases, lease.clone(), "").await.and(Err(refusal)),
            None => Ok(has_written),
        }
    }
}

/// `None` if someone else has written first.
async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
    match timeout(PATIENCE, call).await.context("no answer")? {
        Err(error) if kubernetes::code(&error) == Some(409) => Ok(None),
        answer => answer.map(Some).map_err(plain),
    }
}

/// An empty `holder` releases it.
async fn hold(api: &Api<DynamicObject>, mut lease: DynamicObject, holder: &str) -> Result<Option<DynamicObject>> {
    let (now, params) = (format!("{:.6}", Timestamp::now()), PostParams::default());
    let spec = json!({ "holderIdentity": holder, "leaseDurationSeconds": LEASE_DURATION.as_secs(), "renewTime": now });
    lease.data = json!({ "spec": spec });
    match lease.resource_version() {
        Some(_) => request(api.replace(LEASE, &params, &lease)).await,
        None => request(api.create(&params, &lease)).await,
    }
}

fn status(request: &Request, addresses: &[IpAddr]) -> serde_json::Value {
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({ "ip": ip })).collect();
    let condition = match addresses {
        [] => json!({ "type": CONDITION, "$patch": "delete" }),
        _ => json!({
            "type": CONDITION,
            "status": "True",
            "reason": "FromPool",
            "message": Vec::from_iter(addresses.iter().map(ToString::to_string)).join(","),
            "lastTransitionTime": format!("{:.0}", Timestamp::now()),
        }),
    };
    json!({
        "metadata": { "resourceVersion": request.version },
        "status": { "loadBalancer": { "ingress": ingress }, "conditions": [condition] },
    })
}
