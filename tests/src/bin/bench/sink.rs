//! One listener on n3 that stands for millions of backends, and tells which of them a connection reached.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use shunt_lab::{
    socket2::{Domain, Socket, Type},
    *,
};

const NETWORK: &str = "10.128.0.0/10";
const FIRST: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 1);
const PORT: u16 = 7000;
/// How long a connection that should work may take. A lost SYN is sent again within it.
pub const ANSWER: Duration = Duration::from_secs(5);

/// Backends are numbered from 0. These numbers have not been used before, and are above any fleet's.
pub fn fresh_backends(count: usize) -> Range<usize> {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 21);
    let first = NEXT.fetch_add(count, Ordering::Relaxed);
    first..first + count
}

/// Begins a TCP Service whose backends are the sink's.
pub fn service(lab: &Lab) -> Draft<'_> {
    lab.service(&[]).only(V4).protocols(&["TCP"]).target_port(PORT)
}

pub fn frontend(service: &Draft) -> SocketAddr {
    SocketAddr::new(service.cluster_ips().of(V4), SERVICE_PORT)
}

/// The slice with these backends, and the Service.
pub fn objects(service: &Draft, backends: impl IntoIterator<Item = usize>) -> [Value; 2] {
    let first = Addresses { v4: FIRST, v6: FIRST.to_ipv6_mapped() };
    let endpoint = |number: usize| {
        Endpoint::new(&format!("pod-{number}"), first.plus(number as u32), Some(["n1", "n2", "n3"][number % 3]))
    };
    service.clone().endpoints(backends.into_iter().map(endpoint)).objects().try_into().expect("one slice")
}

pub struct Sink<'a> {
    client: &'a Host,
    listener: Socket,
}

impl<'a> Sink<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        lab.n3.run(&format!("ip route add local {NETWORK} dev lo"));
        lab.n1.run(&format!("ip route add {NETWORK} via {}", lab.n3.ip(V4)));
        let listener = lab.n3.socket(Domain::IPV4, Type::STREAM, 0);
        listener.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)).into()).unwrap();
        listener.listen(1024).unwrap();
        listener.set_read_timeout(Some(ANSWER)).unwrap();
        Self { client: &lab.client, listener }
    }

    /// The backend that a new connection from a pod on n1 reaches, if it reaches one in time.
    pub fn ask(&self, frontend: SocketAddr, patience: Duration) -> Option<usize> {
        let mut socket = self.client.socket(Domain::IPV4, Type::STREAM, 0);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.connect_timeout(&frontend.into(), patience).ok()?;
        socket.write_all(b"?").ok()?;
        loop {
            // A connection that was given up at the last moment is in the queue too, but says nothing.
            let (mut accepted, _) = self.listener.accept().ok()?;
            if accepted.read_exact(&mut [0]).is_ok() {
                let IpAddr::V4(backend) = accepted.local_addr().ok()?.as_socket()?.ip() else { return None };
                return Some(backend.to_bits().checked_sub(FIRST.to_bits())? as usize);
            }
        }
    }
}
