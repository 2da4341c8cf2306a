//! Asking a running agent for its view.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use shunt_services::{Node, Service, ServiceName};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use super::proto::{WatchRequest, node_view_client::NodeViewClient, watch_response::Change};

/// For each step, so that a frozen agent cannot hang a command.
const PATIENCE: Duration = Duration::from_secs(5);

/// An agent's view at one time.
#[derive(Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub node: Node,
    /// In order of name.
    pub services: Vec<Service>,
    /// The ports that the EndpointSlices have, for each Service with a port that matches none of them.
    pub slice_ports: BTreeMap<ServiceName, Vec<String>>,
}

pub async fn connect(socket: &Path) -> Result<NodeViewClient<Channel>> {
    let channel = Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await;
    // The layers above the cause say only "transport error".
    let channel = channel.map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()));
    let channel = channel.with_context(|| format!("cannot connect to {}", socket.display()))?;
    Ok(NodeViewClient::new(channel).max_decoding_message_size(usize::MAX))
}

/// The Node with all Services, or with `only` if it exists. Fails at once if the agent is dead or still listing.
pub async fn fetch(socket: &Path, only: Option<&ServiceName>) -> Result<Snapshot> {
    let mut client = timeout(PATIENCE, connect(socket)).await.context("the agent does not answer")??;
    let request = WatchRequest { services: only.into_iter().map(Into::into).collect(), no_wait: true };
    let mut changes = answer(client.watch(request)).await?.into_inner();
    let mut snapshot = Snapshot { node: Node::default(), services: Vec::new(), slice_ports: BTreeMap::new() };
    while let Some(response) = answer(changes.message()).await? {
        match response.change {
            Some(Change::Node(node)) => snapshot.node = node.try_into()?,
            Some(Change::Service(mut message)) => {
                let (ports, service) = (message.slice_ports.take(), Service::try_from(message)?);
                snapshot.slice_ports.extend(ports.map(|slices| (service.name.clone(), slices.ports)));
                snapshot.services.push(service);
            }
            Some(Change::Synced(_)) => return Ok(snapshot),
            Some(Change::TooLarge(name)) => {
                let service = ServiceName::from(&name);
                tracing::warn!(%service, "left out: its ports times its endpoints are beyond the local API's limit");
            }
            Some(Change::Removed(_)) | None => {}
        }
    }
    bail!("the agent's answer was cut short")
}

async fn answer<T>(call: impl Future<Output = Result<T, tonic::Status>>) -> Result<T> {
    let outcome = timeout(PATIENCE, call).await.context("the agent does not answer")?;
    outcome.map_err(|status| anyhow!("the agent has no view to give: {}", status.message()))
}
