//! Answers as the lab's backends do, so that the lab's clients can call it.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    thread,
};

/// The length of `NAME CLIENT`, padded with spaces.
pub const GREETING: usize = 64;

pub fn start(name: &'static str, port: u16) -> io::Result<()> {
    let address = (Ipv4Addr::UNSPECIFIED, port);
    let (datagrams, streams) = (UdpSocket::bind(address)?, TcpListener::bind(address)?);
    let greeting = move |client: SocketAddr| format!("{:GREETING$}", format!("{name} {client}")).into_bytes();
    thread::spawn(move || {
        for stream in streams.incoming().flatten() {
            thread::spawn(move || {
                stream.set_nodelay(true)?;
                (&stream).write_all(&greeting(stream.peer_addr()?))?;
                io::copy(&mut &stream, &mut &stream)
            });
        }
    });
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, client)) = datagrams.recv_from(&mut buffer) {
            buffer[..GREETING].copy_from_slice(&greeting(client));
            let _ = datagrams.send_to(&buffer[..length.max(GREETING)], client);
        }
    });
    Ok(())
}
