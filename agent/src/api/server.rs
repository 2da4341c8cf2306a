//! The gRPC server and its socket.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
        net,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use shunt_services::{Delta, SharedView};
use tokio::{
    net::{UnixListener, UnixSocket, UnixStream},
    task::JoinHandle,
};
use tonic::{Request, Response, Status};

use super::{
    hub::Hub,
    proto::{
        WatchRequest, WatchResponse,
        node_view_server::{NodeView, NodeViewServer},
    },
};

/// Serves the API until it is dropped.
pub struct Server {
    hub: Arc<Hub>,
    socket: PathBuf,
    task: JoinHandle<()>,
}

impl Server {
    /// Listens on `socket`, which only this user may use. Call it inside the runtime.
    pub fn start(socket: &Path, view: SharedView) -> Result<Self> {
        let listener = listen(socket).with_context(|| format!("cannot serve the API on {}", socket.display()))?;
        let hub = Arc::new(Hub::new(view));
        let service = NodeViewServer::new(Api(hub.clone()));
        let connections =
            stream::unfold(listener, async |listener| Some((Ok::<_, io::Error>(accept(&listener).await), listener)));
        let task = tokio::spawn(async move {
            if let Err(error) = tonic::transport::Server::builder().serve_with_incoming(service, connections).await {
                tracing::error!(%error, "the API server has stopped");
            }
        });
        Ok(Self { hub, socket: socket.to_owned(), task })
    }

    /// Tells clients of a delta, without waiting for any. Until the first, the view is incomplete and none is served.
    pub fn publish(&self, delta: &Delta) {
        self.hub.publish(delta);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.socket);
        self.task.abort();
        self.hub.close();
    }
}

fn listen(path: &Path) -> Result<UnixListener> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "it exists and is no socket");
        match net::UnixStream::connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => return Err(error.into()),
            Ok(_) => anyhow::bail!("another process serves it"),
        }
    }
    // Nobody can connect before `listen`, so the umask's permissions are never in force.
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(socket.listen(128)?)
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => return connection,
            Err(error) => tracing::warn!(%error, "cannot accept an API client"),
        }
        // Out of file descriptors, the next call would fail at once too.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

struct Api(Arc<Hub>);

#[tonic::async_trait]
impl NodeView for Api {
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let request = request.into_inner();
        if request.services.iter().any(|one| one.namespace.is_empty() || one.name.is_empty()) {
            return Err(Status::invalid_argument("each of `services` needs a namespace and a name"));
        }
        if request.no_wait && !self.0.is_complete() {
            return Err(Status::unavailable("the view is not complete yet"));
        }
        let subscription = self.0.clone().subscribe(request.services.iter().map(Into::into).collect());
        let changes = stream::unfold(subscription, async |mut subscription| {
            Some((Ok(WatchResponse { change: Some(subscription.next().await?) }), subscription))
        });
        let farewell = stream::once(async { Err(Status::unavailable("the server is stopping")) });
        Ok(Response::new(changes.chain(farewell).boxed()))
    }
}
