//! `kubectl shunt report`: one archive for a bug report, with no credentials in it.

use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::Path, sync::LazyLock};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    api::{DynamicObject, ListParams, LogParams},
};
use regex_lite::Regex;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::fleet::{AT_ONCE, Agent, CONTAINER, Fleet};
use crate::{
    inspect::output,
    kubernetes::{EVENTS, NODES, plain},
};

const LOG_LINES: i64 = 5000;
const TOP: &str = "shunt-report";

/// Each file's name and text.
type Files = Vec<(String, String)>;

pub async fn write(fleet: &Fleet, path: &Path) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let file = file.with_context(|| format!("cannot make {}", path.display()))?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    let nodes = stream::iter(&fleet.agents).map(|agent| about_node(fleet, agent)).buffered(AT_ONCE);
    let mut parts = std::pin::pin!(stream::once(about_cluster(fleet)).chain(nodes));
    while let Some(files) = parts.next().await {
        for (name, text) in files {
            let (text, mut header) = (scrub(&text), tar::Header::new_gnu());
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(Timestamp::now().as_second().unsigned_abs());
            archive.append_data(&mut header, format!("{TOP}/{name}"), text.as_bytes())?;
        }
    }
    archive.into_inner()?.finish()?;
    let nodes = output::plural(fleet.agents.len(), "node");
    output::print(&format!(
        "Wrote {}, about {nodes}. It has names and addresses, and no credentials.\n",
        path.display()
    ))
}

/// What cannot be had is a file that says why.
async fn fetch(fleet: &Fleet, name: String, call: impl Future<Output = kube::Result<String>>) -> (String, String) {
    match timeout(fleet.patience, call).await.context("no answer").and_then(|answer| answer.map_err(plain)) {
        Ok(text) => (name, text),
        Err(error) => (format!("{name}.error"), format!("{error:#}\n")),
    }
}

async fn about_cluster(fleet: &Fleet) -> Files {
    let versions = async {
        let server = fleet.client.apiserver_version().await?.git_version;
        Ok(format!("{:#}", json!({ "plugin": env!("CARGO_PKG_VERSION"), "kubernetes": server })))
    };
    let events = async {
        let params = ListParams::default().fields("reportingComponent=shunt").limit(1000);
        let events = EVENTS.api(fleet.client.clone(), None).list(&params).await?;
        Ok(format!("{:#}", Value::from_iter(events.into_iter().map(|event| event.data))))
    };
    vec![fetch(fleet, "versions.json".into(), versions).await, fetch(fleet, "events.json".into(), events).await]
}

async fn about_node(fleet: &Fleet, agent: &Agent) -> Files {
    let (name, pod) = (|file: &str| format!("{}/{}/{file}", agent.node, agent.pod.name_any()), agent.pod.name_any());
    let mut files = vec![(name("pod.json"), format!("{:#}", without_secrets(&agent.pod)))];
    for command in ["status", "doctor", "services", "flows"] {
        let answer = fleet.ask_one(agent, &[command.into()]).await;
        files.push(match answer.error {
            None => (name(&format!("{command}.json")), format!("{:#}", answer.result)),
            Some(error) => (name(&format!("{command}.json.error")), error),
        });
    }
    let node = async {
        let DynamicObject { metadata, data, .. } = NODES.api(fleet.client.clone(), None).get(&agent.node).await?;
        let status = ["addresses", "conditions", "nodeInfo"].map(|key| (key, &data["status"][key]));
        let status: serde_json::Map<_, _> =
            status.into_iter().map(|(key, value)| (key.into(), value.clone())).collect();
        Ok(format!(
            "{:#}",
            json!({ "labels": metadata.labels, "podCIDRs": data["spec"]["podCIDRs"], "status": status })
        ))
    };
    files.push(fetch(fleet, name("node.json"), node).await);
    let statuses = agent.pod.data["status"]["containerStatuses"].as_array();
    let has_restarted = statuses.into_iter().flatten().any(|status| status["restartCount"] != 0);
    for (file, previous) in [("agent.log", false)].into_iter().chain(has_restarted.then_some(("previous.log", true))) {
        let params = LogParams {
            container: Some(CONTAINER.into()),
            tail_lines: Some(LOG_LINES),
            previous,
            ..LogParams::default()
        };
        files.push(fetch(fleet, name(file), fleet.pods(agent).logs(&pod, &params)).await);
    }
    files
}

/// Only what is known to be harmless: annotations and the environment can hold anything.
fn without_secrets(pod: &DynamicObject) -> Value {
    let containers = pod.data["spec"]["containers"].as_array().into_iter().flatten();
    let own = containers.filter(|container| container["name"] == CONTAINER).map(|container| {
        let variables = container["env"].as_array().into_iter().flatten().map(|variable| &variable["name"]);
        json!({
            "image": container["image"],
            "args": container["args"],
            "environmentNames": Vec::from_iter(variables),
            "resources": container["resources"],
            "securityContext": container["securityContext"],
        })
    });
    json!({ "labels": pod.labels(), "containers": Vec::from_iter(own), "status": pod.data["status"] })
}

/// Removes a URL's user and password, bearer tokens, and what a flag or a field calls a token or a password.
fn scrub(text: &str) -> String {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        let secrets = r#"(://)[^/\s"]+@|((?i:bearer) |(?i:token|password|secret)=)[^\s"\\]+|eyJ[\w-]+\.[\w-]+\.[\w-]+"#;
        Regex::new(secrets).expect("the pattern is valid")
    });
    SECRET.replace_all(text, "$1$2[removed]").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_removed() {
        let text = r#""--master=https://ann:p@ss@10.0.0.1:6443/x" Bearer abc --token=xyz eyJhb.eyJz.c2ln http://a/b@c"#;
        let expected =
            r#""--master=https://[removed]10.0.0.1:6443/x" Bearer [removed] --token=[removed] [removed] http://a/b@c"#;
        assert_eq!(scrub(text), expected);
        let container = json!({ "name": "shunt", "env": [{ "name": "HTTPS_PROXY", "value": "hunter2" }] });
        let pod = json!({ "metadata": { "annotations": { "a": "hunter2" } }, "spec": { "containers": [container] } });
        let kept = without_secrets(&serde_json::from_value(pod).unwrap()).to_string();
        assert!(kept.contains("HTTPS_PROXY") && !kept.contains("hunter2"), "{kept}");
    }
}
