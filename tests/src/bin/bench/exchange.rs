//! Times small exchanges. One thread is both client and server, so a sample holds the kernel's work and no wake-up.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use shunt_lab::{
    Host, V4,
    socket2::{Domain, SockAddr, Socket, Type},
};

use crate::sink::ANSWER;

pub const PORT: u16 = 9000;
const MESSAGE: usize = 64;
/// Each takes some 10 ms, so the two samples of a pair meet the same noise.
pub const CONNECTIONS_IN_SAMPLE: usize = 200;
const DATAGRAMS_IN_SAMPLE: usize = 800;
const TRANSFERS_IN_SAMPLE: usize = 50;
const TRANSFER: usize = 32 << 10;

#[derive(Clone, Copy)]
pub enum Exchange {
    /// Handshake, request, reply and reset.
    NewConnection,
    /// Request and reply on a connected socket.
    Udp,
    /// 32 KiB each way on an open connection.
    Bulk,
}

pub struct Server {
    pub address: SocketAddr,
    pub listener: Socket,
    datagrams: UdpSocket,
}

impl Server {
    pub fn new(pod: &Host) -> Self {
        let address = SocketAddr::new(pod.ip(V4), PORT);
        let [listener, datagrams] = [Type::STREAM, Type::DGRAM].map(|kind| {
            let socket = patient_socket(pod, kind).unwrap();
            socket.bind(&address.into()).unwrap();
            socket
        });
        listener.listen(128).unwrap();
        Self { address, listener, datagrams: datagrams.into() }
    }
}

pub fn patient_socket(host: &Host, kind: Type) -> io::Result<Socket> {
    let socket = host.socket(Domain::IPV4, kind, 0);
    socket.set_read_timeout(Some(ANSWER))?;
    socket.set_write_timeout(Some(ANSWER))?;
    Ok(socket)
}

/// A client, the address that it calls, and the server that this leads to.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub client: &'a Host,
    pub to: SocketAddr,
    pub server: &'a Server,
}

impl<'a> Route<'a> {
    pub fn direct(client: &'a Host, server: &'a Server) -> Self {
        Self { client, to: server.address, server }
    }

    /// The time of one sample.
    pub fn time(self, exchange: Exchange) -> f64 {
        let took = match exchange {
            Exchange::NewConnection => self.connections(),
            Exchange::Udp => self.datagrams(),
            Exchange::Bulk => self.transfers(),
        };
        took.unwrap_or_else(|error| panic!("{} to {}: {error}", self.client.name, self.to)).as_secs_f64()
    }

    fn connections(self) -> io::Result<Duration> {
        // A pod's socket comes from another process, which takes longer than the exchange.
        let prepare = |_| {
            let socket = patient_socket(self.client, Type::STREAM)?;
            socket.set_linger(Some(Duration::ZERO)).map(|()| socket)
        };
        let sockets = (0..CONNECTIONS_IN_SAMPLE).map(prepare).collect::<io::Result<Vec<_>>>()?;
        let (to, mut message) = (SockAddr::from(self.to), [0; MESSAGE]);
        let began = Instant::now();
        for mut client in sockets {
            client.connect(&to)?;
            let (mut accepted, _) = self.server.listener.accept()?;
            client.write_all(&message)?;
            accepted.read_exact(&mut message)?;
            accepted.write_all(&message)?;
            client.read_exact(&mut message)?;
            // The client closes first, with a reset, so that no port is left in TIME_WAIT.
            drop(client);
        }
        Ok(began.elapsed())
    }

    fn transfers(self) -> io::Result<Duration> {
        let mut client = patient_socket(self.client, Type::STREAM)?;
        client.set_linger(Some(Duration::ZERO))?;
        client.connect(&self.to.into())?;
        let (mut accepted, mut data) = (self.server.listener.accept()?.0, vec![0; TRANSFER]);
        [&client, &accepted].iter().try_for_each(|socket| socket.set_tcp_nodelay(true))?;
        let began = Instant::now();
        for _ in 0..TRANSFERS_IN_SAMPLE {
            client.write_all(&data)?;
            accepted.read_exact(&mut data)?;
            accepted.write_all(&data)?;
            client.read_exact(&mut data)?;
        }
        Ok(began.elapsed())
    }

    fn datagrams(self) -> io::Result<Duration> {
        let (client, server) = (UdpSocket::from(patient_socket(self.client, Type::DGRAM)?), &self.server.datagrams);
        client.connect(self.to)?;
        let mut message = [0; MESSAGE];
        let began = Instant::now();
        for _ in 0..DATAGRAMS_IN_SAMPLE {
            client.send(&message)?;
            let (_, sender) = server.recv_from(&mut message)?;
            server.send_to(&message, sender)?;
            client.recv(&mut message)?;
        }
        Ok(began.elapsed())
    }
}

/// Does the work on a thread that stays on one CPU.
pub fn on_one_cpu<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        let (this_thread, mut one) = (Pid::from_raw(0), CpuSet::new());
        let allowed = sched_getaffinity(this_thread).unwrap();
        one.set((0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true)).unwrap()).unwrap();
        sched_setaffinity(this_thread, &one).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(pinned).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
