//! Keeps this node's Lease, which tells the others where it can announce addresses.
//!
//! The Lease is written when that changes, and is never renewed: whether a node is alive is found out on the wire.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    follow::{self, Query},
    objects::{MEMBER, Member},
};
use crate::{datapath::hash::stable_hash, kubernetes::plain};

/// Its value tells one release's Leases from another's.
pub const LABEL: &str = "shunt.dev/pool";
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Membership {
    pub leases: Query,
    pub release: String,
    pub node: String,
}

/// What the Lease should say and does not, with the uid of the Node, whose deletion removes it.
pub type Outdated = Option<(Member, String)>;

impl Membership {
    fn name(&self) -> String {
        let node = self.node[..self.node.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        format!("shunt-{node}-{:08x}", stable_hash(&[&self.release, &self.node]) as u32)
    }

    pub async fn keep(self, mut outdated: watch::Receiver<Outdated>, trouble: watch::Sender<Option<String>>) {
        let mut pauses = follow::backoff();
        while let Ok(Some((member, uid))) = outdated.wait_for(Option::is_some).await.map(|found| found.clone()) {
            let failure = self.write(&member, &uid).await.err();
            trouble.send_replace(failure.as_ref().map(|error| format!("cannot write this node's Lease: {error:#}")));
            trouble.borrow().iter().for_each(|trouble| tracing::warn!("{trouble}"));
            // The watch needs a moment to show the write.
            sleep(pauses.next().unwrap_or(PATIENCE)).await;
            if outdated.borrow().is_none() {
                trouble.send_replace(None);
                pauses = follow::backoff();
            }
        }
    }

    async fn write(&self, member: &Member, uid: &str) -> Result<()> {
        let (api, name, params) = (self.leases.api()?, self.name(), PatchParams::apply("shunt").force());
        let lease = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": name,
                "labels": { LABEL: self.release },
                "annotations": { MEMBER: serde_json::to_string(member)? },
                "ownerReferences": [{ "apiVersion": "v1", "kind": "Node", "name": self.node, "uid": uid }],
            },
            "spec": { "holderIdentity": self.node },
        }));
        timeout(PATIENCE, api.patch(&name, &params, &lease)).await.context("no answer")?.map(drop).map_err(plain)
    }

    pub async fn reaches_api_server(self) -> bool {
        let Ok(api) = self.leases.api() else { return false };
        matches!(timeout(PATIENCE, api.get_opt(&self.name())).await, Ok(Ok(_)))
    }
}
