//! The backend: it says who it is and whom it sees, then echoes.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::Arc,
    thread,
};

use socket2::{Domain, Socket, Type};

use crate::{FAMILIES, Family, Host};

pub const BACKEND_PORT: u16 = 8080;

/// The length of `NAME CLIENT`, padded with spaces. It opens a TCP stream, and overwrites the start of a datagram.
pub(crate) const GREETING: usize = 64;

/// A TCP and UDP server, which stops listening when dropped.
pub struct Echo {
    listeners: Vec<Socket>,
}

impl Host {
    /// Makes this host a backend on [`BACKEND_PORT`].
    pub fn serving(mut self) -> Self {
        self.server = Some(Arc::new(self.serve(BACKEND_PORT)));
        self
    }

    /// Where this host answers as a backend.
    pub fn address(&self, family: Family) -> SocketAddr {
        SocketAddr::new(self.ip(family), BACKEND_PORT)
    }

    /// Answers on another port of this host's addresses.
    pub fn serve(&self, port: u16) -> Echo {
        self.serve_as(&self.name, port)
    }

    /// The same under another name.
    pub fn serve_as(&self, name: &str, port: u16) -> Echo {
        self.serve_at(name, &FAMILIES.map(|family| SocketAddr::new(self.ip(family), port)))
    }

    pub fn serve_at(&self, name: &str, addresses: &[SocketAddr]) -> Echo {
        let mut listeners = Vec::new();
        for &address in addresses {
            let [streams, datagrams] = [Type::STREAM, Type::DGRAM].map(|kind| {
                let socket = self.socket(Domain::for_address(address), kind, 0);
                socket.set_reuse_address(true).unwrap();
                socket.bind(&address.into()).unwrap_or_else(|error| panic!("cannot bind {address}: {error}"));
                listeners.push(socket.try_clone().unwrap());
                socket
            });
            streams.listen(4096).unwrap();
            let [tcp_name, udp_name] = [name, name].map(String::from);
            thread::spawn(move || accept(&tcp_name, streams.into()));
            thread::spawn(move || answer(&udp_name, datagrams.into()));
        }
        Echo { listeners }
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        for listener in &self.listeners {
            // This wakes the thread that waits on the socket, even where it reports an error.
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

fn greeting(name: &str, client: SocketAddr) -> Vec<u8> {
    format!("{:GREETING$}", format!("{name} {client}")).into_bytes()
}

fn accept(name: &str, listener: TcpListener) {
    loop {
        match listener.accept() {
            Ok((stream, client)) => {
                let greeting = greeting(name, client);
                thread::spawn(move || echo(stream, &greeting));
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::yield_now(),
        }
    }
}

fn echo(mut stream: TcpStream, greeting: &[u8]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.write_all(greeting)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}

fn answer(name: &str, socket: UdpSocket) {
    let mut buffer = vec![0; 1 << 16];
    // Once the socket is shut down, `recv_from` fails for want of a sender.
    while let Ok((length, client)) = socket.recv_from(&mut buffer) {
        buffer[..GREETING].copy_from_slice(&greeting(name, client));
        let _ = socket.send_to(&buffer[..length.max(GREETING)], client);
    }
}
