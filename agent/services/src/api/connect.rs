//! TCP connections to the API server that deliver at once and notice a dead peer.

use std::{io, net::SocketAddr, os::fd::AsFd, time::Duration};

use http::Uri;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};

use crate::SocketHook;

/// For each address of a name. It allows for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

/// A peer that vanished without a word is given up after 19 seconds.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(3)).with_retries(3);

pub async fn connect(uri: Uri, prepare: Option<SocketHook>) -> io::Result<TcpStream> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let mut failure = io::Error::other(format!("{host} has no address"));
    for address in lookup_host((host, port_of(&uri))).await? {
        match connect_to(address, prepare.as_ref()).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub fn port_of(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(match uri.scheme_str() {
        Some("http") => 80,
        Some("socks5" | "socks5h") => 1080,
        _ => 443,
    })
}

async fn connect_to(address: SocketAddr, prepare: Option<&SocketHook>) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    if let Some(prepare) = prepare {
        prepare(socket.as_fd())?;
    }
    timeout(CONNECT_TIMEOUT, socket.connect(address)).await?
}
