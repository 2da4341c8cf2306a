use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc, time::Duration};

use futures::FutureExt;
use shunt_services::{Options, ServiceName, Source, Watcher};
use tempfile::TempDir;
use tokio::time::timeout;
use tonic::{Code, Streaming};

use super::{
    Server, Snapshot, connect, fetch,
    hub::Hub,
    proto::{self, WatchRequest, WatchResponse, watch_response::Change},
};

const PATIENCE: Duration = Duration::from_secs(30);

/// Sets every field of the API, and every enum to each of its values.
const EVERYTHING: &str = "
kind: Node
metadata: {name: here, labels: {topology.kubernetes.io/zone: a}}
spec: {podCIDRs: [10.244.1.0/24]}
status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}
---
kind: Service
metadata: {name: all, annotations: {shunt.dev/algorithm: maglev}}
spec:
  type: LoadBalancer
  clusterIPs: [10.96.0.1, 'fd00::1']
  externalIPs: [198.51.100.1]
  externalTrafficPolicy: Local
  healthCheckNodePort: 31000
  sessionAffinity: ClientIP
  loadBalancerSourceRanges: [192.0.2.0/24]
  ports: [{port: 80, nodePort: 30080}, {name: u, port: 53, protocol: UDP}, {name: s, port: 9, protocol: SCTP}]
status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
---
kind: EndpointSlice
metadata: {name: v4, labels: {kubernetes.io/service-name: all}, annotations: {shunt.dev/weight: '7'}}
ports: [{port: 8080}]
endpoints:
- {addresses: [10.0.0.1], nodeName: here, targetRef: {kind: Pod, name: one}, hints: {forZones: [{name: a}]}}
- {addresses: [10.0.0.2], hints: {forZones: [{name: b}]}}
- {addresses: [10.0.0.3], conditions: {ready: false, serving: false}}
- {addresses: [10.0.0.4], conditions: {ready: false, terminating: true}}
---
kind: EndpointSlice
metadata: {name: v6, labels: {kubernetes.io/service-name: all}}
ports: [{port: 8080}]
endpoints:
- {addresses: ['fd00:1::1'], hints: {forNodes: [{name: here}]}}
- {addresses: ['fd00:1::2'], hints: {forNodes: [{name: there}]}}
---
";

fn service(number: usize, port: usize) -> String {
    let spec = format!("{{clusterIP: 10.97.{}.{}, ports: [{{port: {port}}}]}}", number / 256, number % 256);
    format!("kind: Service\nmetadata: {{name: s{number}}}\nspec: {spec}\n---\n")
}

/// A watcher on a manifest file, and a server for its view.
struct Agent {
    folder: TempDir,
    watcher: Watcher,
    server: Server,
}

impl Agent {
    /// Nothing is published yet.
    async fn listing(manifests: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("manifests");
        fs::write(&file, manifests).unwrap();
        let mut options = Options::new("here");
        options.annotation_prefix = Some("shunt.dev/".to_owned());
        options.weight_annotation = Some("shunt.dev/weight".to_owned());
        let watcher = Watcher::start(Source::Manifests(file), options).await.unwrap();
        let server = Server::start(&folder.path().join("run/api.sock"), watcher.view()).unwrap();
        Self { folder, watcher, server }
    }

    async fn start(manifests: &str) -> Self {
        let mut agent = Self::listing(manifests).await;
        agent.publish().await;
        agent
    }

    async fn publish(&mut self) -> shunt_services::Delta {
        let delta = timeout(PATIENCE, self.watcher.next()).await.unwrap().unwrap();
        self.server.publish(&delta);
        delta
    }

    async fn change_to(&mut self, manifests: &str) -> shunt_services::Delta {
        fs::write(self.folder.path().join("next"), manifests).unwrap();
        fs::rename(self.folder.path().join("next"), self.folder.path().join("manifests")).unwrap();
        self.publish().await
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("run/api.sock")
    }

    async fn watch(&self, only: &[&str]) -> Streaming<WatchResponse> {
        let services = only.iter().map(|name| (&ServiceName::new("default", name)).into()).collect();
        let mut client = connect(&self.socket()).await.unwrap();
        client.watch(WatchRequest { services, no_wait: false }).await.unwrap().into_inner()
    }

    fn snapshot(&self) -> Snapshot {
        let shared = self.watcher.view();
        let view = shared.read();
        let services = view.service_names().filter_map(|name| view.service(name)).collect();
        Snapshot { node: view.node().clone(), services, slice_ports: Default::default() }
    }
}

async fn round(stream: &mut Streaming<WatchResponse>) -> Vec<Change> {
    let mut changes = Vec::new();
    loop {
        match timeout(PATIENCE, stream.message()).await.unwrap().unwrap().unwrap().change.unwrap() {
            Change::Synced(_) => return changes,
            change => changes.push(change),
        }
    }
}

fn describe(changes: Vec<Change>) -> Vec<String> {
    let describe = |change| match change {
        Change::Node(node) => format!("node {}", node.name),
        Change::Service(service) => format!("{}:{}", service.name.unwrap().name, service.ports[0].frontends[0].port),
        Change::Removed(name) => format!("{} removed", name.name),
        Change::TooLarge(name) => format!("{} too large", name.name),
        Change::Synced(_) => "synced".to_owned(),
    };
    changes.into_iter().map(describe).collect()
}

#[tokio::test]
async fn a_fetched_view_equals_the_agents() {
    let agent = Agent::start(&(EVERYTHING.to_owned() + &service(1, 80))).await;
    let mut expected = agent.snapshot();
    assert_eq!(expected.services.len(), 2);
    expected.slice_ports.insert(ServiceName::new("default", "all"), vec!["/TCP".into()]);
    assert_eq!(fetch(&agent.socket(), None).await.unwrap(), expected);

    expected.services.truncate(1);
    assert_eq!(fetch(&agent.socket(), Some(&ServiceName::new("default", "all"))).await.unwrap(), expected);
    assert_eq!(fetch(&agent.socket(), Some(&ServiceName::new("default", "none"))).await.unwrap().services, []);
}

#[tokio::test]
async fn a_snapshot_is_followed_by_what_changed() {
    let mut agent = Agent::start(&[service(1, 80), service(2, 80), service(3, 80)].concat()).await;
    let (mut all, mut some) = (agent.watch(&[]).await, agent.watch(&["s1", "s4"]).await);
    assert_eq!(describe(round(&mut all).await), ["node here", "s1:80", "s2:80", "s3:80"]);
    assert_eq!(describe(round(&mut some).await), ["node here", "s1:80"]);

    agent.change_to(&[service(1, 80), service(2, 81), service(4, 80)].concat()).await;
    assert_eq!(describe(round(&mut all).await), ["s2:81", "s3 removed", "s4:80"]);
    assert_eq!(describe(round(&mut some).await), ["s4:80"]);

    drop(agent);
    assert_eq!(all.message().await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_service_over_the_limit_is_only_named_until_it_shrinks() {
    let listed = |count, each: fn(usize) -> String| Vec::from_iter((1..=count).map(each)).join(", ");
    let with_ports = |count| {
        let ports = listed(count, |port| format!("{{name: p{port}, port: {port}}}"));
        let endpoints = listed(1000, |n| format!("{{addresses: [10.0.{}.{}]}}", n / 256, n % 256));
        format!(
            "{}kind: Service\nmetadata: {{name: big}}\nspec: {{clusterIP: 10.96.0.1, ports: [{ports}]}}\n---\n\
             kind: EndpointSlice\nmetadata: {{name: big, labels: {{kubernetes.io/service-name: big}}}}\n\
             ports: [{ports}]\nendpoints: [{endpoints}]",
            service(1, 80)
        )
    };
    let mut agent = Agent::start(&with_ports(501)).await;
    let mut stream = agent.watch(&[]).await;
    assert_eq!(describe(round(&mut stream).await), ["node here", "big too large", "s1:80"]);
    assert_eq!(fetch(&agent.socket(), None).await.unwrap().services.len(), 1);

    agent.change_to(&with_ports(2)).await;
    assert_eq!(describe(round(&mut stream).await), ["big:1"]);
    agent.change_to(&with_ports(501)).await;
    assert_eq!(describe(round(&mut stream).await), ["big removed", "big too large"]);
}

#[tokio::test]
async fn nothing_is_streamed_before_the_view_is_complete() {
    let mut agent = Agent::listing(&service(1, 80)).await;
    let mut stream = agent.watch(&[]).await;
    let refusal = fetch(&agent.socket(), None).await.unwrap_err();
    assert_eq!(refusal.to_string(), "the agent has no view to give: the view is not complete yet");

    agent.publish().await;
    assert_eq!(describe(round(&mut stream).await), ["node here", "s1:80"]);
}

#[tokio::test]
async fn a_client_that_stops_reading_delays_nobody_and_skips_to_the_end() {
    const SERVICES: usize = 400;
    // Together far more than HTTP/2's windows and buffers hold.
    let padding = "x".repeat(20_000);
    let cluster = |port| {
        let annotated = format!("metadata: {{annotations: {{shunt.dev/padding: {padding}}}, ");
        (0..SERVICES).map(|number| service(number, port).replace("metadata: {", &annotated)).collect::<String>()
    };
    let mut agent = Agent::start(&cluster(80)).await;
    let (mut slow, mut quick) = (agent.watch(&[]).await, agent.watch(&["s0"]).await);
    round(&mut quick).await;
    for port in 81..=83 {
        agent.change_to(&cluster(port)).await;
        assert_eq!(describe(round(&mut quick).await), [format!("s0:{port}")]);
    }

    let mut ports = BTreeMap::new();
    for change in round(&mut slow).await.into_iter().chain(round(&mut slow).await) {
        if let Change::Service(proto::Service { name, ports: served, .. }) = change {
            ports.insert(name.unwrap().name, served[0].frontends[0].port);
        }
    }
    assert_eq!(ports.into_values().collect::<Vec<_>>(), [83; SERVICES], "two rounds cover all four states");
}

#[tokio::test]
async fn churn_does_not_grow_a_stuck_clients_backlog() {
    let generation = |number: usize| (0..10).map(|index| service(10 * number + index, 80)).collect::<String>();
    let mut agent = Agent::listing(&generation(0)).await;
    let hub = Arc::new(Hub::new(agent.watcher.view()));
    hub.publish(&agent.publish().await);
    let mut stuck = hub.clone().subscribe([].into());
    while !matches!(stuck.next().await, Some(Change::Synced(_))) {}

    for number in 1..=3 {
        hub.publish(&agent.change_to(&generation(number)).await);
        assert_eq!(stuck.names_held(), 30, "ten known, ten to remove and ten to add");
    }
    let owed = describe(std::iter::from_fn(|| stuck.next().now_or_never()?).collect());
    let removed = (0..10).map(|number| format!("s{number} removed"));
    let mut expected: Vec<_> = removed.chain((30..40).map(|number| format!("s{number}:80"))).collect();
    expected.sort();
    assert_eq!(owed, [expected, vec!["synced".to_owned()]].concat());
}

#[tokio::test]
async fn the_socket_is_private_and_has_one_owner() {
    let agent = Agent::start("").await;
    let start =
        |path: &PathBuf| Server::start(path, agent.watcher.view()).map_err(|error| error.root_cause().to_string());
    assert_eq!(fs::metadata(agent.socket()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(start(&agent.socket()).err().unwrap(), "another process serves it");
    assert_eq!(start(&agent.folder.path().join("manifests")).err().unwrap(), "it exists and is no socket");

    let left_by_a_crash = agent.folder.path().join("stale.sock");
    drop(std::os::unix::net::UnixListener::bind(&left_by_a_crash).unwrap());
    let server = start(&left_by_a_crash).unwrap();
    connect(&left_by_a_crash).await.unwrap();
    drop(server);
    assert!(!left_by_a_crash.exists());
}
