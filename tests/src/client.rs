//! The clients of an [`Echo`](crate::Echo) backend.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::{Host, Probe, echo::GREETING, packet::get_option, wait_eq};

/// How long an answer that should come may take.
const ANSWER: Duration = Duration::from_secs(20);
/// How long silence lasts before it counts as a drop. Kernels shake hands at once, however busy the machine is.
const SILENCE: Duration = Duration::from_millis(600);

/// Who answered, and the client's address as that backend saw it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub backend: String,
    pub client: SocketAddr,
}

impl Reply {
    fn parse(greeting: &[u8]) -> io::Result<Self> {
        let text = String::from_utf8_lossy(greeting);
        let parsed = text.trim_end().split_once(' ').and_then(|(name, client)| Some((name, client.parse().ok()?)));
        let (backend, client) = parsed.ok_or_else(|| io::Error::other(format!("not a greeting: {text:?}")))?;
        Ok(Self { backend: backend.into(), client })
    }
}

/// What became of a connection that need not succeed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Answered(String),
    Refused,
    Dropped,
    Failed(ErrorKind),
}

impl Outcome {
    pub fn of(result: io::Result<Reply>) -> Self {
        match result.map_err(|error| error.kind()) {
            Ok(reply) => Self::Answered(reply.backend),
            Err(ErrorKind::ConnectionRefused) => Self::Refused,
            Err(ErrorKind::TimedOut | ErrorKind::WouldBlock) => Self::Dropped,
            Err(kind) => Self::Failed(kind),
        }
    }

    pub fn is_answered(&self) -> bool {
        matches!(self, Self::Answered(_))
    }
}

impl PartialEq<&str> for Outcome {
    fn eq(&self, name: &&str) -> bool {
        matches!(self, Self::Answered(backend) if backend == name)
    }
}

/// A client and the address that it calls.
#[derive(Clone, Copy)]
pub struct Dial<'a> {
    pub host: &'a Host,
    pub to: SocketAddr,
    from: Option<SocketAddr>,
    patience: Duration,
}

impl std::fmt::Display for Dial<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} to {}", self.host.name, self.to)
    }
}

impl Host {
    pub fn dial(&self, to: SocketAddr) -> Dial<'_> {
        Dial { host: self, to, from: None, patience: ANSWER }
    }

    /// Asserts that new TCP connections and new UDP flows to `to` reach all these backends and no other.
    #[track_caller]
    pub fn reaches(&self, to: SocketAddr, backends: &[&str]) {
        self.dial(to).reaches(backends);
    }
}

impl<'a> Dial<'a> {
    /// Binds the client's socket first. Port 0 means any.
    pub fn from(self, source: impl Into<SocketAddr>) -> Self {
        Self { from: Some(source.into()), ..self }
    }

    /// Limits the wait for a handshake or a datagram.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// For traffic that may well be dropped.
    pub fn impatient(self) -> Self {
        self.patience(SILENCE)
    }

    /// A socket of the right family, bound but not connected.
    pub fn socket(self, kind: Type) -> io::Result<Socket> {
        let socket = self.host.socket(Domain::for_address(self.to), kind, 0);
        socket.set_read_timeout(Some(self.patience))?;
        if let Some(source) = self.from {
            socket.set_reuse_address(true)?;
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }

    pub fn try_tcp(self) -> io::Result<Stream> {
        self.connect(self.socket(Type::STREAM)?)
    }

    /// Connects a socket that the caller has prepared, and reads the greeting.
    pub fn connect(self, socket: Socket) -> io::Result<Stream> {
        socket.connect_timeout(&self.to.into(), self.patience).map_err(|error| labelled(&self.to_string(), error))?;
        self.greet(socket)
    }

    /// Reads the greeting from a connected socket.
    pub fn greet(self, socket: Socket) -> io::Result<Stream> {
        let (mut socket, label) = (TcpStream::from(socket), self.to_string());
        socket.set_read_timeout(Some(ANSWER))?;
        socket.set_write_timeout(Some(ANSWER))?;
        socket.set_nodelay(true)?;
        let mut greeting = [0; GREETING];
        socket.read_exact(&mut greeting).map_err(|error| labelled(&label, error))?;
        Ok(Stream { reply: Reply::parse(&greeting)?, socket, label })
    }

    /// A connection that must succeed.
    #[track_caller]
    pub fn tcp(self) -> Stream {
        self.try_tcp().expect("a TCP connection")
    }

    /// The fate of one new TCP connection.
    pub fn outcome(self) -> Outcome {
        Outcome::of(self.impatient().try_tcp().map(|stream| stream.reply))
    }

    /// Asserts that a connection is refused. An ICMP error may take effect only on the second SYN.
    #[track_caller]
    pub fn is_refused(self) {
        assert_eq!(Outcome::of(self.try_tcp().map(|stream| stream.reply)), Outcome::Refused, "TCP from {self}");
    }

    /// Waits until a new TCP connection has this fate: an [`Outcome`], or a backend's name.
    #[track_caller]
    pub fn becomes<W: std::fmt::Debug>(self, want: W)
    where
        Outcome: PartialEq<W>,
    {
        wait_eq(&self.to_string(), want, || self.outcome());
    }

    /// An unconnected UDP socket, which uses `sendto`.
    pub fn udp(self) -> UdpFlow {
        UdpFlow {
            socket: self.socket(Type::DGRAM).unwrap().into(),
            to: self.to,
            connected: false,
            label: self.to_string(),
        }
    }

    #[track_caller]
    pub fn connected_udp(self) -> UdpFlow {
        let flow = self.udp();
        flow.socket.connect(self.to).unwrap_or_else(|error| panic!("{self}: {error}"));
        UdpFlow { connected: true, ..flow }
    }

    /// See [`Host::reaches`].
    #[track_caller]
    pub fn reaches(self, backends: &[&str]) {
        self.spreads("TCP", backends, || self.try_tcp().map(|stream| stream.reply));
        self.spreads("UDP", backends, || self.new_udp_flow().try_ask());
    }

    /// A socket that gets an earlier one's port continues that one's flow. Proxies end the flows of a departed backend
    /// only a moment after new flows avoid it, so this takes a port that it has not used for this destination.
    fn new_udp_flow(self) -> UdpFlow {
        static USED: Mutex<BTreeSet<(String, u16)>> = Mutex::new(BTreeSet::new());
        let any_port = self.from.unwrap_or(SocketAddr::new(
            if self.to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() },
            0,
        ));
        if any_port.port() != 0 {
            return self.udp();
        }
        let is_new = |flow: &UdpFlow| {
            USED.lock().unwrap().insert((flow.label.clone(), flow.socket.local_addr().unwrap().port()))
        };
        let bind = || {
            let flow = self.udp();
            if self.from.is_none() {
                SockRef::from(&flow.socket).bind(&any_port.into()).unwrap();
            }
            flow
        };
        std::iter::repeat_with(bind).take(1000).find(is_new).unwrap_or_else(|| panic!("{self} has no unused port"))
    }

    /// Asks until every wanted backend has answered, and a while longer to catch one that should not.
    #[track_caller]
    pub fn spreads(self, protocol: &str, backends: &[&str], mut ask: impl FnMut() -> io::Result<Reply>) {
        let mut unseen: BTreeSet<_> = backends.iter().copied().collect();
        for tries in 1..=100 * backends.len() {
            let backend = ask().expect(protocol).backend;
            assert!(backends.contains(&&*backend), "{protocol} from {self} reached {backend}, not one of {backends:?}");
            unseen.remove(&*backend);
            if unseen.is_empty() && tries >= 12 + 4 * backends.len() {
                return;
            }
        }
        panic!("{protocol} from {self} never reached {unseen:?}");
    }

    /// A probe that opens a new connection each time. A lost SYN is a failure too.
    pub fn probe(self) -> Probe<'a> {
        Box::new(move || self.try_tcp_with_no_loss().map(drop))
    }

    /// Fails if the SYN had to be sent again.
    pub fn try_tcp_with_no_loss(self) -> io::Result<Stream> {
        let began = Instant::now();
        let stream = self.try_tcp()?;
        if stream.retransmissions() > 0 {
            // A lost SYN is repeated after a second, and one that the backend turned away at once.
            let (took, reply) = (began.elapsed(), &stream.reply);
            return Err(io::Error::other(format!("{self}: the SYN had to be repeated; after {took:?} came {reply:?}")));
        }
        Ok(stream)
    }
}

fn labelled(label: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{label}: {error}"))
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

/// A TCP connection whose greeting has been read.
#[derive(Debug)]
pub struct Stream {
    pub socket: TcpStream,
    pub reply: Reply,
    label: String,
}

impl Stream {
    /// Sends random bytes, and asserts that they all come back.
    #[track_caller]
    pub fn echo(&self, size: usize) {
        self.try_echo(size).expect("an echo");
    }

    pub fn try_echo(&self, size: usize) -> io::Result<()> {
        let (sent, mut back) = (noise(size), vec![0; size]);
        let send = || (&self.socket).write_all(&sent);
        let mut receive = || (&self.socket).read_exact(&mut back);
        let exchange = match size {
            ..=4096 => send().and_then(|()| receive()),
            // More than the buffers hold must be read while it is written.
            _ => thread::scope(|scope| {
                let sender = scope.spawn(send);
                receive().and(sender.join().unwrap())
            }),
        };
        let intact = exchange.and_then(|()| if back == sent { Ok(()) } else { Err(io::Error::other("damaged data")) });
        intact.map_err(|error| labelled(&format!("{} ({:?})", self.label, self.reply), error))
    }

    /// A probe that keeps using this connection.
    pub fn probe(&self) -> Probe<'_> {
        Box::new(|| self.try_echo(32))
    }

    /// How many segments this end has had to send again.
    pub fn retransmissions(&self) -> u32 {
        const AT: usize = std::mem::offset_of!(libc::tcp_info, tcpi_total_retrans);
        let info: [u8; AT + 4] = get_option(&self.socket, libc::SOL_TCP, libc::TCP_INFO);
        u32::from_ne_bytes(*info.last_chunk().unwrap())
    }

    /// Closes both directions with FINs, and waits for the backend's.
    #[track_caller]
    pub fn close(mut self) {
        self.socket.shutdown(Shutdown::Write).unwrap();
        assert_eq!(self.socket.read(&mut [0]).expect("the backend's FIN"), 0);
    }

    /// Closes with a RST, which frees the port at once.
    pub fn abort(self) {
        SockRef::from(&self.socket).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// One UDP socket that talks to one address.
#[derive(Debug)]
pub struct UdpFlow {
    pub socket: UdpSocket,
    to: SocketAddr,
    connected: bool,
    label: String,
}

impl UdpFlow {
    /// The least size of a datagram: room for the greeting, and bytes that tell one request from another.
    pub const SMALLEST: usize = GREETING + 8;

    /// The same unconnected socket, talking to another address.
    pub fn redirected(&self, to: SocketAddr) -> Self {
        Self {
            socket: self.socket.try_clone().unwrap(),
            to,
            connected: false,
            label: format!("{}, then {to}", self.label),
        }
    }

    #[track_caller]
    pub fn ask(&self) -> Reply {
        self.try_ask().expect("a UDP reply")
    }

    pub fn try_ask(&self) -> io::Result<Reply> {
        self.exchange(Self::SMALLEST)
    }

    /// Sends `size` bytes. They must come back intact, from the address that was asked.
    pub fn exchange(&self, size: usize) -> io::Result<Reply> {
        let (sent, mut back) = (noise(size), vec![0; size + 1]);
        let failed = |error| {
            let (kind, own) = (if self.connected { "connected" } else { "unconnected" }, self.socket.local_addr());
            labelled(&format!("{size} bytes from {} ({kind}, at {own:?})", self.label), error)
        };
        if self.connected { self.socket.send(&sent) } else { self.socket.send_to(&sent, self.to) }.map_err(failed)?;
        loop {
            let (length, sender) = self.socket.recv_from(&mut back).map_err(failed)?;
            // Otherwise this is the late answer to a request that was given up.
            if back[GREETING..Self::SMALLEST] == sent[GREETING..Self::SMALLEST] {
                return match back.get(GREETING..length) == Some(&sent[GREETING..]) {
                    false => Err(failed(io::Error::other("damaged data"))),
                    true if sender != self.to => Err(failed(io::Error::other(format!("answered by {sender}")))),
                    true => Reply::parse(&back[..GREETING]),
                };
            }
        }
    }

    /// Sends a datagram, and throws away whatever has come back so far.
    pub fn send_and_forget(&self, size: usize) {
        let _ = self.socket.send_to(&vec![0; size], self.to);
        let mut ignored = [std::mem::MaybeUninit::uninit()];
        while SockRef::from(&self.socket).recv_with_flags(&mut ignored, libc::MSG_DONTWAIT).is_ok() {}
    }

    /// The fate of one datagram that may well be lost.
    pub fn outcome(&self, size: usize) -> Outcome {
        let usual = self.socket.read_timeout().unwrap();
        self.socket.set_read_timeout(Some(SILENCE)).unwrap();
        let outcome = Outcome::of(self.exchange(size));
        self.socket.set_read_timeout(usual).unwrap();
        outcome
    }

    /// Waits until this flow is answered by `backend`.
    #[track_caller]
    pub fn moves_to(&self, backend: &str) {
        self.gets_through(Self::SMALLEST, backend);
    }

    /// Sends datagrams of this size until `backend` answers one: the first may only discover the path's MTU.
    #[track_caller]
    pub fn gets_through(&self, size: usize, backend: &str) {
        wait_eq(&format!("{size} bytes of UDP from {}", self.label), backend, || self.outcome(size));
    }

    /// A probe that fails if this flow is not answered, or changes its backend.
    #[track_caller]
    pub fn probe(&self) -> Probe<'_> {
        let first = self.ask().backend;
        Box::new(move || match self.try_ask()?.backend {
            now if now == first => Ok(()),
            now => Err(io::Error::other(format!("UDP from {} moved from {first} to {now}", self.label))),
        })
    }
}
