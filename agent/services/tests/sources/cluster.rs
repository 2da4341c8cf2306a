//! A watcher and the scripted server that it talks to.

use std::{fs, time::Duration};

use serde_json::{Value, json};
use shunt_services::{ApiSource, Options, Source, Watcher};

use crate::{
    changes,
    mock::{Mock, Request},
    service,
};

pub const SERVICES: &str = "GET /api/v1/services?";
pub const SLICES: &str = "GET /apis/discovery.k8s.io/v1/endpointslices?";
pub const OWN_NODE: &str = "GET /api/v1/nodes?fieldSelector=metadata.name%3Dhere&";
pub const MOMENT: Duration = Duration::from_millis(100);

pub fn node(name: &str) -> Value {
    let status = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]});
    json!({"metadata": {"name": name, "resourceVersion": "5"}, "status": status})
}

/// A watcher with a kubeconfig and a token file of its own, and the server that it talks to.
pub struct Cluster {
    pub api: Mock,
    pub watcher: Watcher,
    pub folder: tempfile::TempDir,
}

impl Cluster {
    pub async fn start(spare_servers: &[String], options: Options) -> Self {
        let api = Mock::start().await;
        let servers = [&[api.url()], spare_servers].concat();
        Self::start_with(api, servers, json!({}), options).await
    }

    /// `cluster` is the kubeconfig's.
    pub async fn start_with(api: Mock, servers: Vec<String>, cluster: Value, options: Options) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"tokenFile": "token"}}],
        });
        fs::write(folder.path().join("config"), kubeconfig.to_string()).unwrap();
        fs::write(folder.path().join("token"), "first").unwrap();
        let source = ApiSource::new(Some(folder.path().join("config")), servers);
        Self { watcher: Watcher::start(Source::Api(source), options).await.unwrap(), api, folder }
    }

    /// Lists Services `a` and `b` at version 10, and returns their watch.
    pub async fn sync(&mut self) -> Request {
        self.api.request(OWN_NODE).await.list(10, &[node("here")]).await;
        self.api.request(SLICES).await.list(10, &[]).await;
        self.services("resourceVersion=0 ").await.list(10, &[service("a", 80), service("b", 80)]).await;
        assert_eq!(changes(&mut self.watcher).await, ["a:80", "b:80"]);
        self.watch_from(10).await
    }

    pub async fn services(&mut self, query: &str) -> Request {
        self.api.request(&format!("{SERVICES}{query}")).await
    }

    pub async fn watch_from(&mut self, version: u32) -> Request {
        self.services(&watch_query(version)).await.begin(200).await
    }

    pub async fn relist_since(&mut self, version: u32) -> Request {
        self.services(&format!("resourceVersion={version}&resourceVersionMatch=NotOlderThan ")).await
    }
}

pub fn watch_query(version: u32) -> String {
    format!("watch=true&allowWatchBookmarks=true&resourceVersion={version}&")
}

pub async fn synced() -> (Cluster, Request) {
    let mut cluster = Cluster::start(&[], Options::new("here")).await;
    let watch = cluster.sync().await;
    (cluster, watch)
}
