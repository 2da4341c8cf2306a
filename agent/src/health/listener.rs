//! One HTTP port, which waits for its address while someone else has it.

use std::{
    collections::VecDeque,
    convert::Infallible,
    fmt, future, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use hyper::{Request, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::sleep,
};
use tracing::{info, warn};

use super::pages::Page;

const RETRY: Duration = Duration::from_millis(250);
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const LARGEST_REQUEST: usize = 16 << 10;
/// Beyond this the oldest connection goes, so that idle clients can neither fill memory nor keep a probe out.
pub const MAX_CONNECTIONS: usize = 256;

/// Answers a request for a path.
pub type Handler = Arc<dyn Fn(&str) -> Page + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Address {
    at: SocketAddr,
    is_shared: bool,
}

impl Address {
    pub fn exclusive(at: SocketAddr) -> Self {
        Self { at, is_shared: false }
    }

    /// The agent and its stand-in both listen there while one relieves the other. kube-proxy still finds it taken.
    pub fn shared(at: SocketAddr) -> Self {
        Self { at, is_shared: true }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.at.fmt(f)
    }
}

/// Dropping it closes the port and its connections.
pub struct Listener {
    _accepting: Task,
}

struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Listener {
    /// Listens at once, or as soon as the address is free.
    pub fn open(purpose: &'static str, address: Address, handler: Handler) -> Self {
        let first_try = bind(address);
        Self::spawn(async move {
            let socket = match first_try {
                Ok(socket) => socket,
                Err(error) => {
                    warn!("cannot serve {purpose} on {address} yet, and will keep trying: {error}");
                    let socket = bind_when_free(address).await;
                    info!("now serving {purpose} on {address}");
                    socket
                }
            };
            accept(socket, handler).await;
        })
    }

    pub fn open_or_fail(address: Address, handler: Handler) -> io::Result<Self> {
        Ok(Self::spawn(accept(bind(address)?, handler)))
    }

    fn spawn(accepting: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { _accepting: Task(tokio::spawn(accepting)) }
    }
}

/// As in Go, the unspecified address of either family means both families, if the kernel has both.
fn bind(Address { at, is_shared }: Address) -> io::Result<TcpListener> {
    if !at.ip().is_unspecified() {
        return bind_exactly(at, is_shared);
    }
    match bind_exactly((Ipv6Addr::UNSPECIFIED, at.port()).into(), is_shared) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind_exactly((Ipv4Addr::UNSPECIFIED, at.port()).into(), is_shared)
        }
        bound => bound,
    }
}

fn bind_exactly(address: SocketAddr, is_shared: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(is_shared)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    if is_shared {
        favour_the_newcomer(&socket)?;
    }
    TcpListener::from_std(socket.into())
}

/// While two listen, the second gets every new connection. The first then has none to reset when it closes.
fn favour_the_newcomer(socket: &Socket) -> nix::Result<()> {
    // The program returns a listener's index. The kernel ignores one that is out of range.
    let mut program = [libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 1 }];
    setsockopt(socket, AttachReusePortCbpf, &libc::sock_fprog { len: 1, filter: program.as_mut_ptr() })
}

async fn bind_when_free(address: Address) -> TcpListener {
    loop {
        match bind(address) {
            Ok(socket) => return socket,
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn accept(socket: TcpListener, handler: Handler) {
    let mut connections = VecDeque::<Task>::new();
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            // Probably out of file descriptors.
            connections.pop_front();
            sleep(RETRY).await;
            continue;
        };
        connections.retain(|connection| !connection.0.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(Task(tokio::spawn(converse(stream, handler.clone()))));
    }
}

async fn converse(stream: TcpStream, handler: Handler) {
    let answer = service_fn(|request: Request<_>| future::ready(Ok::<_, Infallible>(handler(request.uri().path()))));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(LARGEST_REQUEST);
    http.title_case_headers(true).half_close(true);
    // A client that hangs up or speaks nonsense is not the node's problem.
    let _ = http.serve_connection(TokioIo::new(stream), answer).await;
}
