//! A flow through the node, whose every packet is compared with what its receiver should get.

use std::net::SocketAddr;

use shunt::datapath::DEFAULT_DSR_PORT;
use shunt_services::Protocol;

use super::*;

/// The next sequence numbers after the handshake. The client's soon wraps.
pub const CLIENT_SEQ: u32 = u32::MAX - 99;
pub const BACKEND_SEQ: u32 = 5_000_001;

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub way: Way,
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    /// The client, as the backend sees it.
    pub source: SocketAddr,
    pub backend: SocketAddr,
}

/// A flow's first packet.
pub fn opening(protocol: Protocol) -> Transport {
    match protocol {
        Protocol::Tcp => Transport::tcp(SYN, CLIENT_SEQ - 1, 0),
        Protocol::Udp => Transport::UDP,
        Protocol::Sctp => Transport::Sctp { tag: 0 },
    }
}

/// Any later packet. The numbers are TCP's.
pub fn ongoing(protocol: Protocol, flags: u8, seq: u32, ack: u32) -> Transport {
    match protocol {
        Protocol::Tcp => Transport::tcp(flags, seq, ack),
        Protocol::Udp => Transport::UDP,
        Protocol::Sctp => Transport::Sctp { tag: 0x7a67_7a67 },
    }
}

impl Connection {
    pub fn request(&self) -> Packet {
        Packet::new(self.client, self.frontend, ongoing(self.protocol, ACK, CLIENT_SEQ, BACKEND_SEQ))
    }

    pub fn reply(&self) -> Packet {
        Packet::new(self.backend, self.source, ongoing(self.protocol, ACK, BACKEND_SEQ, CLIENT_SEQ))
    }

    pub fn client_segment(&self, flags: u8, seq: u32) -> Packet {
        Packet { transport: Transport::tcp(flags, seq, BACKEND_SEQ), ..self.request() }
    }

    pub fn backend_segment(&self, flags: u8, seq: u32) -> Packet {
        Packet { transport: Transport::tcp(flags, seq, CLIENT_SEQ), ..self.reply() }
    }

    /// The backend has had everything up to `ack`.
    pub fn backend_ack(&self, ack: u32) -> Packet {
        Packet { transport: Transport::tcp(ACK, BACKEND_SEQ, ack), ..self.reply() }
    }

    /// The leg that a request or a reply takes, and what should come out of it.
    pub fn translation(&self, packet: &Packet) -> (Leg, Packet) {
        let is_request = (packet.src, packet.dst) == (self.client, self.frontend);
        let (leg, src, dst) = if is_request {
            (self.way.there, self.source, self.backend)
        } else {
            (self.way.back, self.frontend, self.client)
        };
        (leg, packet.between(src, dst).after_hops(leg.hops))
    }
}

impl Node {
    /// Serves the way's Service, and establishes a flow to it.
    #[track_caller]
    pub fn connect(&mut self, way: Way, protocol: Protocol) -> Connection {
        self.serve(&self.service_for(way, protocol));
        self.connect_from(40_000, way, protocol)
    }

    #[track_caller]
    pub fn connect_from(&mut self, port: u16, way: Way, protocol: Protocol) -> Connection {
        let connection = self.open(port, way, protocol);
        self.establish(&connection);
        connection
    }

    pub fn first_packet(&self, port: u16, way: Way, protocol: Protocol) -> Packet {
        Packet::new(self.at(way.client, port), self.at(way.frontend.0, way.frontend.1), opening(protocol))
    }

    /// Sends only the first packet.
    #[track_caller]
    pub fn open(&mut self, port: u16, way: Way, protocol: Protocol) -> Connection {
        self.open_with(&self.first_packet(port, way, protocol), way, protocol)
    }

    #[track_caller]
    pub fn open_with(&mut self, first: &Packet, way: Way, protocol: Protocol) -> Connection {
        if let Some(released) = way.released {
            self.inherit(first, way, released, protocol);
        }
        let outcome = self.cross(way.there.hooks, &first.bytes());
        let source = way.disguise.map_or(first.src, |host| self.at(host, outcome.read().src.port()));
        let backend = self.at(way.backend, BACKEND_PORT);
        let connection = Connection { way, protocol, client: first.src, frontend: first.dst, source, backend };
        outcome.assert_is(way.there.verdict, &connection.translation(first).1.bytes());
        connection
    }

    #[track_caller]
    pub fn establish(&mut self, connection: &Connection) {
        let transport = ongoing(connection.protocol, SYN | ACK, BACKEND_SEQ - 1, CLIENT_SEQ);
        self.carry(connection, &Packet { transport, ..connection.reply() });
        self.carry(connection, &connection.request());
    }

    /// Sends a request or a reply, and checks every byte of what comes out.
    #[track_caller]
    pub fn carry(&mut self, connection: &Connection, packet: &Packet) -> Outcome {
        let (leg, expected) = connection.translation(packet);
        let outcome = self.cross(leg.hooks, &packet.bytes());
        outcome.assert_is(leg.verdict, &expected.bytes());
        outcome
    }

    /// The client closes first.
    #[track_caller]
    pub fn close(&mut self, connection: &Connection) {
        self.carry(connection, &connection.client_segment(FIN | ACK, CLIENT_SEQ));
        let transport = Transport::tcp(FIN | ACK, BACKEND_SEQ, CLIENT_SEQ + 1);
        self.carry(connection, &Packet { transport, ..connection.reply() });
    }

    #[track_caller]
    pub fn assert_carries(&mut self, connection: &Connection) {
        self.carry(connection, &connection.request());
        self.carry(connection, &connection.reply());
    }

    /// `inner` as one node sends it to another for `backend`, written out without shunt's own code.
    pub fn encapsulated(&self, inner: &[u8], from: SocketAddr, to: Host, backend: Host) -> Packet {
        let (start, address) = match backend.ip(self.family) {
            std::net::IpAddr::V4(ip) => ([3, 0x40, 0x08, 0x00, 0, 0, 0, 0, 0xff, 0x53, 0x81, 2], ip.octets().to_vec()),
            std::net::IpAddr::V6(ip) => ([6, 0x40, 0x86, 0xdd, 0, 0, 0, 0, 0xff, 0x53, 0x81, 5], ip.octets().to_vec()),
        };
        let payload = [&start[..], &[1, 0], &BACKEND_PORT.to_be_bytes(), &address, inner].concat();
        Packet { payload, ..Packet::new(from, self.at(to, DEFAULT_DSR_PORT), Transport::Udp { has_checksum: false }) }
    }

    /// `inner` as the other node sends it here, for the local pod.
    pub fn encapsulated_for_here(&self, inner: &[u8]) -> Packet {
        self.encapsulated(inner, self.at(OTHER_NODE, 50_000), NODE, LOCAL_POD)
    }
}
