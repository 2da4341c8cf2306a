//! The layers under a request: TCP, a proxy, TLS, HTTP and credentials.

use std::{fs, io, pin::Pin, time::Duration};

use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Config,
    client::{Body, ConfigExt, middleware::AuthLayer},
};
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::connect::connect;
use crate::SocketHook;

/// For TCP and TLS together. A frozen server's kernel still completes the first.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
const READ_BUFFER: usize = 64 << 10;

/// Gives a stream to the server, ready for TLS. One type for every way there, so that the layers above exist once.
type Route = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub fn build(config: &Config, proxy: Option<&Intercept>, prepare: Option<SocketHook>) -> kube::Result<kube::Client> {
    let tls = with_tls(config.clone(), &config.cluster_url, route(config, proxy, prepare)?)?;
    let connector = service_fn(move |uri: Uri| {
        // Boxed, because the compiler cannot prove `Send` for this type inside an async block.
        let connecting: Pin<Box<dyn Future<Output = _> + Send>> = Box::pin(tls.clone().oneshot(uri));
        let handshake = timeout(HANDSHAKE_TIMEOUT, connecting);
        Box::pin(async { handshake.await.map_err(io::Error::from)? })
    });
    let http = legacy::Builder::new(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .http1_max_buf_size(READ_BUFFER)
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(credentials(config)?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, &config.default_namespace))
}

fn route(config: &Config, proxy: Option<&Intercept>, prepare: Option<SocketHook>) -> kube::Result<Route> {
    let tcp = service_fn(move |uri| {
        let connecting = connect(uri, prepare.clone());
        async { connecting.await.map(TokioIo::new) }
    });
    let Some(proxy) = proxy else {
        return Ok(Route::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        return Ok(Route::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    }
    // As in client-go, an https proxy is checked against the cluster's authority.
    let mut config = config.clone();
    config.tls_server_name = None;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), with_tls(config, proxy.uri(), tcp)?);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(Route::new(tunnel.map_err(BoxError::from)))
}

/// Adds TLS if `peer` is an https address.
fn with_tls<C>(mut config: Config, peer: &Uri, connector: C) -> kube::Result<HttpsConnector<C>> {
    if peer.scheme_str() == Some("http") {
        // No certificate will be checked, so a system without any must do.
        config.root_cert = Some(Vec::new());
        config.accept_invalid_certs = true;
    }
    config.rustls_https_connector_with_connector(connector)
}

/// kube reads a token file, and reads it again each minute.
fn credentials(config: &Config) -> kube::Result<Option<AuthLayer>> {
    let mut config = config.clone();
    if let Some(path) = &config.auth_info.token_file {
        // As in client-go, the file beats a token beside it. Unlike client-go, kube cannot use a file that ends in a
        // newline. That token is passed as text, which stays until the server refuses it.
        let padded = fs::read_to_string(path).ok().filter(|token| token.trim() != token);
        config.auth_info.token = padded.map(|token| token.trim().into());
    }
    config.auth_layer()
}
