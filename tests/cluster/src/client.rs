//! A pod or a node as a client: the test steers the workload there.

use std::{
    collections::BTreeSet,
    fmt::Display,
    io::{self, BufReader},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    time::Duration,
};

use shunt_lab::{Probe, Reply};

use crate::{
    protocol::{self, CONTROL_PORT, Request, Response},
    wait::PATIENCE,
};

#[derive(Clone, Debug)]
pub struct Client {
    pub name: String,
    pub ip: Ipv4Addr,
}

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Tcp,
    Udp,
    ConnectedUdp,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::ConnectedUdp];
}

impl Client {
    /// A port of this pod or node.
    pub fn at(&self, port: u16) -> SocketAddr {
        (self.ip, port).into()
    }

    pub fn request(&self, request: &Request) -> io::Result<String> {
        Session::open(self)?.request(request)
    }

    /// One exchange over a new socket. `to` is `HOST:PORT`, where the host may be a name.
    pub fn ask(&self, transport: Transport, to: impl Display) -> io::Result<Reply> {
        Session::open(self)?.ask(transport, to.to_string())
    }

    /// Asserts that new flows of every transport reach all these backends, and no other.
    #[track_caller]
    pub fn reaches(&self, to: impl Display, backends: &[&str]) {
        for transport in Transport::ALL {
            self.try_reach(transport, &to, backends).unwrap();
        }
    }

    /// Asks until every wanted backend has answered, and a while longer to catch one that should not.
    pub fn try_reach(&self, transport: Transport, to: impl Display, backends: &[&str]) -> io::Result<()> {
        let (mut session, mut unseen) = (Session::open(self)?, BTreeSet::from_iter(backends.iter().copied()));
        let wrong = |what| Err(io::Error::other(format!("{transport:?} from {} to {to} {what}", self.name)));
        for tries in 1..=50 * backends.len() {
            let backend = session.ask(transport, to.to_string())?.backend;
            if !backends.contains(&&*backend) {
                return wrong(format!("reached {backend}, not one of {backends:?}"));
            }
            unseen.remove(&*backend);
            if unseen.is_empty() && tries >= 8 * backends.len() {
                return Ok(());
            }
        }
        wrong(format!("never reached {unseen:?}"))
    }

    /// A probe that uses a new socket each time.
    #[track_caller]
    pub fn probe(&self, transport: Transport, to: impl Display) -> Probe<'static> {
        let (mut session, to) = (Session::open(self).unwrap(), to.to_string());
        Box::new(move || session.ask(transport, to.clone()).map(drop))
    }

    /// A TCP connection that must succeed.
    #[track_caller]
    pub fn connect(&self, to: impl Display) -> Connection {
        let mut session = Session::open(self).unwrap();
        Connection { reply: session.ask(Transport::Tcp, to.to_string()).unwrap(), session }
    }
}

/// A TCP connection that the workload holds until this is dropped.
pub struct Connection {
    pub reply: Reply,
    session: Session,
}

impl Connection {
    /// Sends at least this many bytes, which must all come back.
    pub fn echo(&mut self, size: usize) -> io::Result<()> {
        self.session.request(&Request::Echo { size }).map(drop)
    }

    /// A probe that keeps using this connection.
    pub fn probe(mut self) -> Probe<'static> {
        Box::new(move || self.echo(32))
    }
}

struct Session {
    name: String,
    control: BufReader<TcpStream>,
}

impl Session {
    fn open(client: &Client) -> io::Result<Self> {
        let control = TcpStream::connect_timeout(&client.at(CONTROL_PORT), Duration::from_secs(20));
        let control = control.map_err(|error| io::Error::other(format!("cannot reach {}: {error}", client.name)))?;
        control.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { name: client.name.clone(), control: BufReader::new(control) })
    }

    fn request(&mut self, request: &Request) -> io::Result<String> {
        let response =
            protocol::send(self.control.get_ref(), request).and_then(|()| protocol::receive(&mut self.control));
        let response: Response = response.unwrap_or_else(|error| Err(format!("the session broke: {error}")));
        response.map_err(|error| io::Error::other(format!("{}: {request:?}: {error}", self.name)))
    }

    fn ask(&mut self, transport: Transport, to: String) -> io::Result<Reply> {
        let greeting = self.request(&match transport {
            Transport::Tcp => Request::Connect { to },
            Transport::Udp => Request::Datagram { to, connected: false },
            Transport::ConnectedUdp => Request::Datagram { to, connected: true },
        })?;
        let reply = greeting
            .trim_end()
            .split_once(' ')
            .and_then(|(backend, client)| Some(Reply { backend: backend.into(), client: client.parse().ok()? }));
        reply.ok_or_else(|| io::Error::other(format!("not a greeting: {greeting:?}")))
    }
}
