//! Lists Services, EndpointSlices and the Node as the agent would.

use std::{
    fs,
    path::{self, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use shunt_services::{Options, Source, Watcher};
use tokio::{sync::mpsc, time};
use tracing::subscriber::NoSubscriber;

use super::{
    args::ClusterArgs,
    finding::{Finding, Findings},
    node::Node,
};
use crate::{config::SourceArgs, datapath::State, inspect::output::plural};

/// In the run directory.
const FILE: &str = "source.json";
const LIST_WAIT: Duration = Duration::from_secs(60);

/// Where the agent looks for Services. It holds paths and addresses, and no credential.
#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    node: String,
    kubeconfig: Option<PathBuf>,
    servers: Vec<String>,
    manifests: Option<PathBuf>,
}

/// Lets `doctor` try the agent's own way to the cluster. The agent works without it.
pub fn remember_source(state: &State, source: &Source, options: &Options) {
    let mut remembered = Remembered { node: options.node_name.clone(), ..Remembered::default() };
    match source {
        Source::Api(api) => {
            remembered.kubeconfig = api.kubeconfig.as_ref().and_then(|path| path::absolute(path).ok());
            remembered.servers.clone_from(&api.servers);
        }
        Source::Manifests(path) => remembered.manifests = path::absolute(path).ok(),
        _ => return,
    }
    let _ = serde_json::to_vec(&remembered).map(|json| fs::write(state.run_dir.join(FILE), json));
}

/// The flags, or else what the agent ran with.
fn source(node: &Node) -> Option<SourceArgs> {
    let ClusterArgs { kubeconfig, master, hostname_override, node_wait } = &node.args.cluster;
    let mut args = SourceArgs {
        kubeconfig: kubeconfig.clone(),
        master: master.clone(),
        hostname_override: hostname_override.clone(),
        node_wait: Some(*node_wait),
        service_proxy_name: node.state.proxy_name(),
        ..SourceArgs::default()
    };
    let file = fs::read(node.state.run_dir.join(FILE)).ok();
    let remembered: Option<Remembered> = file.and_then(|json| serde_json::from_slice(&json).ok());
    args.hostname_override = args.hostname_override.or_else(|| Some(remembered.as_ref()?.node.clone()));
    if args.kubeconfig.is_none() && args.master.is_empty() {
        let Remembered { kubeconfig, servers, manifests, .. } = remembered?;
        (args.kubeconfig, args.master, args.manifests) = (kubeconfig, servers, manifests);
    }
    Some(args)
}

pub fn access(node: &Node) -> Findings {
    let Some(args) = source(node) else {
        return Ok(vec![Finding::skipped("give --kubeconfig or --master to try the API server")]);
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The watcher's log would repeat the finding.
    let listed = tracing::subscriber::with_default(NoSubscriber::new(), || runtime.block_on(list(&args)));
    runtime.shutdown_background();
    let (from, remedy) = match &args.manifests {
        Some(path) => (path.display().to_string(), "correct the files; the agent keeps their last good state"),
        None => (
            "the API server".into(),
            "check --master (never a ClusterIP), --hostname-override and that the credentials have the role \
             system:node-proxier; a pod's credentials work only in that pod",
        ),
    };
    Ok(vec![match listed {
        Ok(services) => Finding::ok(format!("read the Node and {} from {from}", plural(services, "Service"))),
        Err(error) => Finding::failure(format!("cannot read from {from}: {error:#}"), remedy),
    }])
}

/// Returns the number of Services.
async fn list(args: &SourceArgs) -> Result<usize> {
    let mut options = args.view_options()?;
    // The watcher would retry a refusal for ever.
    let (refusals, mut refused) = mpsc::unbounded_channel();
    options.on_request = Some(Arc::new(move |_, code, _| {
        if let Some(code @ (401 | 403)) = code {
            let _ = refusals.send(code);
        }
    }));
    let mut watcher = Watcher::start(args.source(), options).await?;
    tokio::select! {
        delta = watcher.next() => Ok(delta?.services.len()),
        Some(code) = refused.recv() => match code {
            401 => bail!("it does not accept the credentials (401)"),
            _ => bail!("the credentials may not list Services, EndpointSlices and Nodes (403)"),
        },
        () = time::sleep(LIST_WAIT) => bail!("the lists were not complete after {LIST_WAIT:?}"),
    }
}
