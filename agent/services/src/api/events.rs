//! Posting warnings as Events on their Services, or on the Node.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::{sync::mpsc, time::sleep};

use super::{Client, backoff::Backoff, failure::Failure};
use crate::warnings::{Subject, Warning};

const QUEUE: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
/// Every node finds the same faults, so each goes easy on the server.
const PACE: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 3;

/// A queue for warnings, and the task that posts them.
pub fn post_events(client: Arc<Client>) -> (mpsc::Sender<Warning>, impl Future<Output = ()>) {
    let (sender, mut queue) = mpsc::channel(QUEUE);
    let task = async move {
        let mut backoff = Backoff::new(client.server_count());
        while let Some(warning) = queue.recv().await {
            if let Err(error) = post(&client, &mut backoff, &warning).await {
                tracing::warn!(reason = warning.reason, %error, "cannot post an Event");
            }
            sleep(PACE).await;
        }
    };
    (sender, task)
}

async fn post(client: &Client, backoff: &mut Backoff, warning: &Warning) -> Result<(), Failure> {
    let (namespace, name, regarding) = match &warning.subject {
        Subject::Service { name: service, uid } => {
            let (namespace, name) = (service.namespace(), service.name());
            (
                namespace,
                name,
                json!({ "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid }),
            )
        }
        // `kubectl describe node` finds a Node's Events by a uid that is its name, as kubelet writes them.
        Subject::Node(name) => (
            "default",
            clip(name, 200).trim_end_matches(['.', '-']),
            json!({ "kind": "Node", "name": name, "uid": name }),
        ),
    };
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
        "regarding": regarding,
        "reportingController": "shunt",
        "reportingInstance": clip(&client.options.node_name, 128),
    });
    let mut attempt = 1;
    loop {
        let server = client.current();
        backoff.wait(server).await;
        let Err(failure) = client.send(server, &path, Some(event.to_string().into_bytes()), PATIENCE).await else {
            return Ok(());
        };
        match failure.code() {
            // A conflict means that another node was first.
            Some(409) => return Ok(()),
            None | Some(429 | 500..) => {
                // Only the feeds move on to another server, so each failure here earns a pause.
                if !backoff.failed(server, failure.retry_after()) {
                    backoff.pause();
                }
            }
            Some(_) => return Err(failure),
        }
        if attempt == ATTEMPTS {
            return Err(failure);
        }
        attempt += 1;
    }
}

/// The API server refuses longer fields.
fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
