//! A probe is the SYN of an ordinary socket, so it takes the node's routes, tunnels and IPsec policies.
//!
//! The socket holds back the handshake's last ACK, and closes with a reset. The backend's application never sees it.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

use super::trials::{Probe, ProbeResult};

pub struct Pending {
    pub probe: Probe,
    socket: io::Result<Socket>,
}

impl Pending {
    pub fn send(probe: Probe) -> Self {
        Self { probe, socket: connect(probe.to.into()) }
    }

    /// Writable once there is an answer.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().ok().map(AsFd::as_fd)
    }

    pub fn answer(&self, now: Instant) -> Option<ProbeResult> {
        let socket = match &self.socket {
            Ok(socket) => socket,
            Err(error) => return Some(meaning(error)),
        };
        match socket.take_error() {
            Ok(Some(error)) | Err(error) => Some(meaning(&error)),
            Ok(None) if socket.peer_addr().is_ok() => Some(ProbeResult::Accepted),
            Ok(None) => (now >= self.probe.deadline).then_some(ProbeResult::Silence),
        }
    }
}

fn connect(to: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_quickack(false)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

fn meaning(error: &io::Error) -> ProbeResult {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => ProbeResult::Refused,
        Some(libc::ECONNRESET) => ProbeResult::Accepted,
        // A router's word, in place of the backend's. The last two are a blackhole route, and IPv6's "prohibited".
        Some(libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN | libc::EINVAL | libc::EACCES) => {
            ProbeResult::Silence
        }
        _ => ProbeResult::Unknown,
    }
}
