//! Pods, as the API server reports them.

use std::ops::Deref;

use shunt_lab::Value;

use crate::Client;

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
    pub(crate) fn if_ready(object: &Value) -> Result<Self, String> {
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

pub fn names(pods: &[Pod]) -> Vec<&str> {
    pods.iter().map(|pod| &*pod.name).collect()
}
