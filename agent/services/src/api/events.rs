//! Posting warnings as Events on their Services.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::{sync::mpsc, time::sleep};

use super::{Client, Failure};
use crate::warnings::Warning;

const QUEUE: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
/// Every node finds the same faults, so each goes easy on the server.
const PACE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 3;

/// A queue for warnings, and the task that posts them.
pub fn post_events(client: Arc<Client>) -> (mpsc::Sender<Warning>, impl Future<Output = ()>) {
    let (sender, mut queue) = mpsc::channel(QUEUE);
    let task = async move {
        while let Some(warning) = queue.recv().await {
            if let Err(error) = post(&client, &warning).await {
                tracing::warn!(service = warning.service.as_str(), %error, "cannot post an Event");
            }
            sleep(PACE).await;
        }
    };
    (sender, task)
}

async fn post(client: &Client, warning: &Warning) -> Result<(), Failure> {
    let (namespace, name) = (warning.service.namespace(), warning.service.name());
    let path = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
    let event = json!({
        "apiVersion": "events.k8s.io/v1",
        "kind": "Event",
        "metadata": { "namespace": namespace, "name": format!("{name}.{:016x}", warning.id) },
        "eventTime": format!("{:.6}", Timestamp::now()),
        "type": "Warning",
        "action": "Proxy",
        "reason": clip(&warning.reason, 128),
        "note": clip(&warning.message, 1024),
        "regarding": {
            "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": warning.uid,
        },
        "reportingController": "shunt",
        "reportingInstance": clip(&client.options.node_name, 128),
    });
    let mut attempt = 1;
    loop {
        match client.send(client.current(), &path, Some(event.to_string().into_bytes()), PATIENCE).await {
            // A conflict means that another node was first.
            Ok(_) | Err(Failure::Status { code: 409, .. }) => return Ok(()),
            Err(Failure::Status { code: 429 | 500.., .. } | Failure::Other(_)) if attempt < ATTEMPTS => attempt += 1,
            Err(failure) => return Err(failure),
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// The API server refuses longer fields.
fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
