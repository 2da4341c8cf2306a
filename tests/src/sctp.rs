//! SCTP through raw sockets, which work on kernels that have no SCTP stack.

use std::{
    io::ErrorKind,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use crc::{CRC_32_ISCSI, Crc};
use socket2::{Domain, Type};

use crate::{Family, Host};

pub const INIT: u8 = 1;
pub const INIT_ACK: u8 = 2;
pub const COOKIE_ECHO: u8 = 10;
pub const COOKIE_ACK: u8 = 11;

/// The tag that both ends choose for themselves.
const TAG: u32 = 0x1ab;

/// One end of an association.
pub struct Peer {
    socket: UdpSocket,
    family: Family,
    port: u16,
    _deaf_stack: crate::Undo,
}

impl Peer {
    pub fn new(host: &Host, family: Family, port: u16) -> Self {
        let socket = host.socket(family.pick(Domain::IPV4, Domain::IPV6), Type::RAW, libc::IPPROTO_SCTP);
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        // Where the kernel does have an SCTP stack, it would abort associations that it does not know.
        let _deaf_stack = host.firewall("filter hook output priority raw", &["meta l4proto sctp @th,96,8 6 drop"]);
        Self { socket: socket.into(), family, port, _deaf_stack }
    }

    /// Sends a packet with one chunk of this type.
    pub fn send(&self, to: SocketAddr, chunk: u8) {
        let packet = packet(self.port, to.port(), chunk);
        self.socket.send_to(&packet, (to.ip(), 0)).unwrap();
    }

    /// Waits for a chunk of this type, checks every byte of its packet, and returns the sender.
    #[track_caller]
    pub fn expect(&self, chunk: u8) -> SocketAddr {
        let mut buffer = [0; 256];
        loop {
            let (length, sender) = match self.socket.recv_from(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("no SCTP chunk of type {chunk} came"),
                other => other.unwrap(),
            };
            let got = &buffer[self.family.pick(20, 0)..length];
            let [source, target] = [0, 2].map(|at| u16::from_be_bytes([got[at], got[at + 1]]));
            if target == self.port {
                assert_eq!(got, packet(source, target, chunk), "the packet, with its CRC32c");
                return SocketAddr::new(sender.ip(), source);
            }
        }
    }

    /// Goes through the four-way handshake with `server`, and returns this end's address as the server saw it.
    #[track_caller]
    pub fn associate(&self, frontend: SocketAddr, server: &Peer) -> SocketAddr {
        let seen = [(INIT, INIT_ACK), (COOKIE_ECHO, COOKIE_ACK)].map(|(question, answer)| {
            self.send(frontend, question);
            let client = server.expect(question);
            server.send(client, answer);
            assert_eq!(self.expect(answer), frontend, "the source of the answer");
            client
        });
        assert_eq!(seen[0], seen[1], "the client's address changed during the handshake");
        seen[0]
    }
}

fn packet(source: u16, target: u16, chunk: u8) -> Vec<u8> {
    let words = [
        u32::from(source) << 16 | u32::from(target),
        if chunk == INIT { 0 } else { TAG },
        0,
        u32::from(chunk) << 24 | 20,
        // An INIT's tag, window, stream counts and first sequence number; in other chunks, opaque.
        TAG,
        0xffff,
        0x0001_0001,
        1,
    ];
    let mut bytes = words.map(u32::to_be_bytes).as_flattened().to_vec();
    let checksum = Crc::<u32>::new(&CRC_32_ISCSI).checksum(&bytes);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    bytes
}
