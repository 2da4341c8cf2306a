//! Pods, as the API server reports them.

use std::ops::Deref;

use shunt_lab::Value;

use crate::{Client, Cluster, eventually};

/// The label of shunt's own pods.
pub const AGENTS: &str = "app.kubernetes.io/name=shunt";

/// A ready pod. One that runs the workload is a [`Client`].
#[derive(Clone, Debug)]
pub struct Pod {
    client: Client,
    pub node: String,
    object: Value,
}

impl Deref for Pod {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Pod {
    fn if_ready(object: &Value) -> Result<Self, String> {
        let (metadata, status) = (&object["metadata"], &object["status"]);
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let is_ready = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        let name = text(&metadata["name"]);
        match text(&status["podIP"]).parse() {
            Ok(ip) if is_ready && metadata["deletionTimestamp"].is_null() => Ok(Self {
                client: Client { name, ip },
                node: text(&object["spec"]["nodeName"]),
                object: object.clone(),
            }),
            _ => Err(format!("{name} is not ready, or is being deleted: {}", status["containerStatuses"])),
        }
    }

    /// How often the kubelet has started the first container again.
    pub fn restarts(&self) -> u64 {
        self.object["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap()
    }
}

impl Cluster {
    /// Waits until each node has one pod with this label and it is ready. They are in the order of the nodes.
    #[track_caller]
    pub fn pods(&self, label: &str) -> Vec<Pod> {
        eventually(&format!("a ready pod with {label} on each node"), || {
            let list = self.admin.get(&format!("pods --all-namespaces --selector {label}"));
            let mut pods =
                list["items"].as_array().unwrap().iter().map(Pod::if_ready).collect::<Result<Vec<_>, _>>()?;
            pods.sort_by(|a, b| a.node.cmp(&b.node));
            let nodes: Vec<_> = pods.iter().map(|pod| pod.node.clone()).collect();
            if nodes.iter().eq(self.nodes.iter().map(|node| &node.name)) { Ok(pods) } else { Err(format!("{nodes:?}")) }
        })
    }

    /// shunt's own pods.
    #[track_caller]
    pub fn agents(&self) -> Vec<Pod> {
        self.pods(AGENTS)
    }

    #[track_caller]
    pub fn clients(&self) -> Vec<Pod> {
        self.pods("app=client")
    }

    #[track_caller]
    pub fn backends(&self) -> Vec<Pod> {
        self.pods("app=web")
    }
}

pub fn names(pods: &[Pod]) -> Vec<&str> {
    pods.iter().map(|pod| &*pod.name).collect()
}
