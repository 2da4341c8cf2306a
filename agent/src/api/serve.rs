//! `shunt serve`: the API alone, with no datapath.

use std::{io, path::PathBuf};

use anyhow::Result;
use clap::Args;
use shunt_services::Watcher;
use tokio::signal::unix::{SignalKind, signal};

use super::{Server, socket_path};
use crate::{config::SourceArgs, datapath::Places};

const EXAMPLES: &str = "\
Examples:
  shunt serve --kubeconfig ~/.kube/config --hostname-override node-1 --socket /tmp/shunt.sock
  shunt serve --manifests ./services --socket ./api.sock";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct ServeArgs {
    /// The Unix socket to listen on [default: the agent's, in the run directory]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
}

impl ServeArgs {
    /// Serves until SIGTERM or SIGINT.
    pub fn run(self, places: &Places) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(self.serve(places));
        // A name lookup in progress cannot be cancelled, and must not delay the exit.
        runtime.shutdown_background();
        outcome
    }

    async fn serve(self, places: &Places) -> Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let socket = self.socket.unwrap_or_else(|| socket_path(places, self.source.service_proxy_name.as_deref()));
        let mut options = self.source.view_options()?;
        // The agent's sockets bypass its datapath. This process is an ordinary client of whichever proxy runs here.
        options.prepare_socket = None;
        let mut watcher = Watcher::start(self.source.source(), options).await?;
        let server = Server::start(&socket, watcher.view()).map_err(suggest_another_socket)?;
        let mut announced = false;
        loop {
            let delta = tokio::select! {
                delta = watcher.next() => delta?,
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
            };
            server.publish(&delta);
            if !std::mem::replace(&mut announced, true) {
                tracing::info!(socket = %socket.display(), services = delta.services.len(), "serving the node's view");
            }
        }
    }
}

fn suggest_another_socket(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => anyhow::anyhow!("{error:#}; choose another place with --socket"),
        _ => error,
    }
}
