//! The TCP connections whose backend the connect hook chose. No table has them: each socket keeps its own record.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use netlink_packet_core::{Emitable, NLA_F_NESTED, NetlinkDeserializable, NetlinkHeader};
use netlink_packet_sock_diag::{
    SOCK_DIAG_BY_FAMILY, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use shunt_common::{
    AddrPort,
    health::{Connection, WatchFlags},
    service::Translation,
    wire::Proto,
};

use super::namespaces;
use crate::{
    datapath::kernel::maps::Maps,
    netlink::{Netlink, Raw, attribute, encode_attributes},
};

// From `linux/inet_diag.h` and `linux/sock_diag.h`.
const INET_DIAG_REQ_SK_BPF_STORAGES: u16 = 2;
const SK_DIAG_BPF_STORAGE_REQ_MAP_FD: u16 = 1;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_SK_BPF_STORAGES: u16 = 20;
const SK_DIAG_BPF_STORAGE: u16 = 1;
const SK_DIAG_BPF_STORAGE_MAP_VALUE: u16 = 3;
/// The size of `struct inet_diag_msg`.
const HEADER: usize = 72;
/// Of `tcpi_last_data_sent` and `tcpi_last_data_recv`, in `struct tcp_info`.
const LAST_DATA_AT: [usize; 2] = [44, 52];

pub struct Socket {
    pub local: SocketAddr,
    /// If netfilter translates, both are the frontend.
    pub translation: Translation,
    pub backend: AddrPort,
    pub is_pods: bool,
    /// As in `net/tcp_states.h`.
    pub state: u8,
    pub idle_millis: u32,
}

impl Socket {
    pub fn took_socket_way(&self) -> bool {
        self.translation.frontend != self.translation.backend
    }
}

pub fn read(maps: &Maps) -> Result<Vec<Socket>> {
    let map = MapData::from_pin(maps.folder().join("connections"))?;
    let wanted = encode_attributes([(SK_DIAG_BPF_STORAGE_REQ_MAP_FD, &map.fd().as_fd().as_raw_fd().to_ne_bytes()[..])]);
    let wanted = encode_attributes([(INET_DIAG_REQ_SK_BPF_STORAGES | NLA_F_NESTED, &*wanted)]);
    let mut sockets = Vec::new();
    let read_here = || -> io::Result<()> {
        let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
        [(libc::AF_INET, SocketId::new_v4()), (libc::AF_INET6, SocketId::new_v6())].into_iter().try_for_each(
            |(family, socket_id)| {
                let states = StateFlags::all() - StateFlags::LISTEN - StateFlags::TIME_WAIT - StateFlags::CLOSE;
                let body = InetRequest {
                    family: family as u8,
                    protocol: Proto::TCP.0,
                    extensions: ExtensionFlags::INFO,
                    states,
                    socket_id,
                };
                let mut payload = vec![0; body.buffer_len()];
                body.emit(&mut payload);
                payload.extend(&wanted);
                netlink.visit(Raw { kind: SOCK_DIAG_BY_FAMILY, payload }, |found: Raw| {
                    sockets.extend(parse(&found.payload))
                })
            },
        )
    };
    namespaces::visit(read_here).context("cannot list the sockets, which needs the kernel module tcp_diag")?;
    Ok(sockets)
}

/// `None` for a socket that called no Service.
fn parse(bytes: &[u8]) -> Option<Socket> {
    let (fixed, attributes) = bytes.split_at_checked(HEADER)?;
    let path = [INET_DIAG_SK_BPF_STORAGES, SK_DIAG_BPF_STORAGE, SK_DIAG_BPF_STORAGE_MAP_VALUE];
    let Connection { translation, backend, watch, .. } =
        bytemuck::try_pod_read_unaligned(path.into_iter().try_fold(attributes, attribute)?).ok()?;
    let mut header = NetlinkHeader::default();
    header.message_type = SOCK_DIAG_BY_FAMILY;
    let SockDiagMessage::InetResponse(socket) = SockDiagMessage::deserialize(&header, fixed).ok()? else { return None };
    let (info, id) = (attribute(attributes, INET_DIAG_INFO)?, socket.header.socket_id);
    let times = LAST_DATA_AT.into_iter().filter_map(|at| Some(u32::from_ne_bytes(*info.get(at..)?.first_chunk()?)));
    Some(Socket {
        local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        translation,
        backend: backend.address,
        is_pods: !watch.flags.contains(WatchFlags::FROM_NODE),
        state: socket.header.state,
        idle_millis: times.min().unwrap_or(0),
    })
}
