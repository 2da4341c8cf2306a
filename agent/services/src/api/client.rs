//! Requests to whichever API server works.
//!
//! Each request has an HTTP/1.1 connection of its own. Requests are few and long, so sharing would save little, and
//! this way a large list cannot delay a watch, and no request is sent down a connection that died while idle.

use std::{
    fs, io,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use http::{HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use tokio::time::timeout;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use super::{
    config::{self, with_causes},
    connect::connect,
    failure::{Failure, Status},
};
use crate::{ApiSource, Error, Options};

/// For TCP and TLS together. A frozen server's kernel still completes the first.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
const READ_BUFFER: usize = 64 << 10;
const USER_AGENT: &str = concat!("shunt-services/", env!("CARGO_PKG_VERSION"));

pub struct Client {
    pub options: Arc<Options>,
    servers: Vec<Server>,
    /// Shared by all feeds, so that one's discovery of a dead server spares the others.
    current: AtomicUsize,
    token: Option<TokenFile>,
}

struct Server {
    config: Config,
    client: Mutex<kube::Client>,
}

impl Client {
    pub async fn new(source: &ApiSource, options: Arc<Options>) -> Result<Self, Error> {
        let (mut servers, mut token) = (Vec::new(), None);
        for mut config in config::load(source).await? {
            if let Some(path) = config.auth_info.token_file.take() {
                config.auth_info.token = None;
                token = Some(TokenFile::open(path)?);
            }
            let client = build(&config, &options)
                .map_err(|error| Error::Config(format!("{}: {}", config.cluster_url, with_causes(&error))))?;
            servers.push(Server { config, client: Mutex::new(client) });
        }
        Ok(Self { options, servers, current: AtomicUsize::new(0), token })
    }

    pub fn server_count(&self) -> usize {
        self.servers.len()
    }

    /// The server to try next.
    pub fn current(&self) -> usize {
        self.current.load(Ordering::Relaxed)
    }

    pub fn address(&self, server: usize) -> &Uri {
        &self.servers[server].config.cluster_url
    }

    /// Moves on from a server that failed, unless another request has already.
    pub fn fail_over(&self, from: usize) {
        _ = self.current.compare_exchange(from, (from + 1) % self.servers.len(), Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Sends a GET, or with a body a POST, and waits up to `patience` for the answer to begin.
    pub async fn send(
        &self,
        server: usize,
        path: &str,
        body: Option<Vec<u8>>,
        patience: Duration,
    ) -> Result<Body, Failure> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut request = Request::builder()
            .method(&method)
            .uri(path)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, USER_AGENT);
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, token.current());
        }
        let request =
            request.body(body.map_or_else(Body::empty, Body::from)).map_err(|error| Failure::other(&error))?;

        let server = &self.servers[server];
        let client = server.client.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let began = Instant::now();
        let response = match timeout(patience, client.send(request)).await {
            Ok(response) => response.map_err(|error| Failure::other(&error)),
            Err(_) => Err(Failure::Other(format!("no answer within {patience:?}"))),
        };
        let code = response.as_ref().ok().map(|response| response.status().as_u16());
        if let Some(report) = &self.options.on_request {
            report(method.as_str(), code, began.elapsed());
        }
        if code == Some(401) {
            server.reload_credentials(&self.options);
        }
        let response = response?;
        if response.status().is_success() {
            return Ok(response.into_body());
        }
        Err(Failure::Status(status_of(response, patience).await))
    }
}

impl Server {
    /// A client certificate on disk may have been renewed.
    fn reload_credentials(&self, options: &Options) {
        if let Ok(client) = build(&self.config, options) {
            *self.client.lock().unwrap_or_else(PoisonError::into_inner) = client;
        }
    }
}

fn build(config: &Config, options: &Options) -> Result<kube::Client, kube::Error> {
    let prepare = options.prepare_socket.clone();
    let tcp = service_fn(move |uri| {
        let connecting = connect(uri, prepare.clone());
        async { connecting.await.map(TokioIo::new) }
    });
    let mut tls = config.clone();
    if tls.cluster_url.scheme_str() == Some("http") {
        // No certificate will be checked, so a system without any must do.
        tls.root_cert = Some(Vec::new());
        tls.accept_invalid_certs = true;
    }
    let tls = tls.rustls_https_connector_with_connector(tcp)?;
    let connector = service_fn(move |uri: Uri| {
        let handshake = timeout(HANDSHAKE_TIMEOUT, tls.clone().oneshot(uri));
        Box::pin(async { handshake.await.map_err(io::Error::from)? })
    });
    let http = legacy::Builder::new(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .http1_max_buf_size(READ_BUFFER)
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, &config.default_namespace))
}

async fn status_of(response: Response<Body>, patience: Duration) -> Status {
    let (head, body) = response.into_parts();
    let plain = |message| Status { message, ..Status::default() };
    let mut status = match timeout(patience, Limited::new(body, READ_BUFFER).collect()).await {
        Ok(Ok(body)) => {
            let body = body.to_bytes();
            let text = || String::from_utf8_lossy(&body).trim().chars().take(200).collect();
            serde_json::from_slice(&body).unwrap_or_else(|_| plain(text()))
        }
        _ => plain("no explanation".to_owned()),
    };
    status.code = head.status.as_u16();
    // As in client-go, only the form in seconds counts.
    if let Some(seconds) = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
        status.details.get_or_insert_default().retry_after_seconds = seconds;
    }
    status
}

/// Read for every request, since the kubelet replaces it. kube's own reader lags by a minute, and refuses a token
/// that ends in a newline.
struct TokenFile {
    path: String,
    last_good: Mutex<HeaderValue>,
}

impl TokenFile {
    fn open(path: String) -> Result<Self, Error> {
        let header = Self::read(&path).map_err(|error| Error::Config(format!("token file {path}: {error}")))?;
        Ok(Self { path, last_good: Mutex::new(header) })
    }

    fn read(path: &str) -> io::Result<HeaderValue> {
        let token = fs::read_to_string(path)?;
        if token.trim().is_empty() {
            return Err(io::Error::other("it is empty"));
        }
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(io::Error::other)?;
        header.set_sensitive(true);
        Ok(header)
    }

    fn current(&self) -> HeaderValue {
        let mut last_good = self.last_good.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(header) = Self::read(&self.path) {
            *last_good = header;
        }
        last_good.clone()
    }
}
