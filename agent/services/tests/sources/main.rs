//! A `Watcher` on files that change, and on a scripted server that fails in ways that a real one cannot be asked to.
//! A `Feeder` on typed objects.

mod api;
mod cluster;
mod feeder;
mod files;
mod mock;
mod outages;

use std::time::Duration;

use shunt_services::{Delta, Error, ServiceName, Watcher};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

async fn outcome(watcher: &mut Watcher) -> Result<Delta, Error> {
    tokio::time::timeout(PATIENCE, watcher.next()).await.expect("no delta came")
}

/// The next delta's Services, as `name:port`, or `name:gone`.
async fn changes(watcher: &mut Watcher) -> Vec<String> {
    let delta = outcome(watcher).await.unwrap();
    let describe = |name: &ServiceName| match watcher.view().read().service(name) {
        Some(service) => format!("{}:{}", name.name(), service.ports[0].frontends[0].address.port()),
        None => format!("{}:gone", name.name()),
    };
    delta.services.iter().map(describe).collect()
}

async fn assert_quiet(watcher: &mut Watcher, time: Duration) {
    if let Ok(delta) = tokio::time::timeout(time, watcher.next()).await {
        panic!("unexpected {delta:?}");
    }
}

/// Named by one letter.
fn service(name: &str, port: u16) -> serde_json::Value {
    serde_json::json!({
        "kind": "Service",
        "metadata": {"name": name, "uid": format!("uid-{name}"), "resourceVersion": port.to_string()},
        "spec": {"clusterIP": format!("10.96.0.{}", name.as_bytes()[0]), "ports": [{"port": port}]},
    })
}
