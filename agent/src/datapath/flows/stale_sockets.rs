//! Aborts UDP sockets that were translated at `connect` and whose backend no longer serves.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use anyhow::Result;
use netlink_packet_core::{Emitable, NetlinkSerializable};
use netlink_packet_sock_diag::{
    SOCK_DESTROY, SOCK_DIAG_BY_FAMILY, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::sched::{CloneFlags, setns};
use shunt_common::{AddrPort, service::Translation, wire::Proto};

use crate::{
    datapath::kernel::{bpf::Map, maps::Maps},
    netlink::Netlink,
};

/// By the socket's cookie.
type Stale = HashMap<u64, Translation>;

/// Returns the frontend of each socket that it aborted.
pub fn abort(maps: &Maps) -> Result<Vec<AddrPort>> {
    let sockets: Map<u64, Translation> = Map::open(&maps.folder().join("udp_sockets"))?;
    let (mut stale, tables) = (Stale::new(), maps.tables()?);
    for (cookie, translation) in sockets.entries()? {
        let frontend = tables.find_frontend(translation.frontend, Proto::UDP);
        if !frontend.map_or(Ok(false), |(_, frontend)| maps.is_serving(frontend.id, translation.backend))? {
            stale.insert(cookie, translation);
        }
    }
    if stale.is_empty() {
        return Ok(Vec::new());
    }
    let visit_all = || {
        let mut aborted = Vec::new();
        for namespace in namespaces() {
            // A pod may end at any moment.
            if setns(namespace, CloneFlags::CLONE_NEWNET).is_ok() {
                abort_here(&stale, &mut aborted)?;
            }
        }
        io::Result::Ok(aborted)
    };
    // A thread of its own, which ends in some pod's namespace.
    let aborted = std::thread::scope(|scope| scope.spawn(visit_all).join());
    let aborted = aborted.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    // An aborted socket may have connected again already.
    for (cookie, translation) in &stale {
        if sockets.get(cookie)?.as_ref() == Some(translation) {
            sockets.delete(cookie)?;
        }
    }
    Ok(aborted)
}

/// Every network namespace that a container runtime has mounted or a visible process is in.
fn namespaces() -> impl Iterator<Item = File> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mounted = ["/run/netns", "/var/run/netns", "/run/docker/netns"].into_iter().flat_map(entries);
    let paths: Vec<PathBuf> = mounted.chain(entries("/proc").map(|process| process.join("ns/net"))).collect();
    let mut seen = HashSet::new();
    paths
        .into_iter()
        .filter_map(|path| File::open(path).ok())
        .filter(move |file| file.metadata().is_ok_and(|file| seen.insert(file.ino())))
}

fn abort_here(stale: &Stale, aborted: &mut Vec<AddrPort>) -> io::Result<()> {
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    for (family, any) in [(libc::AF_INET as u8, SocketId::new_v4()), (libc::AF_INET6 as u8, SocketId::new_v6())] {
        let mut connected = Vec::new();
        netlink.visit(Request::new(SOCK_DIAG_BY_FAMILY, family, any), |found: SockDiagMessage| {
            if let SockDiagMessage::InetResponse(socket) = found {
                connected.push(socket.header.socket_id);
            }
        })?;
        for socket in connected {
            let peer = AddrPort::from(SocketAddr::new(socket.destination_address, socket.destination_port));
            let Some(found) = stale.get(&u64::from_ne_bytes(socket.cookie)).filter(|found| found.backend == peer)
            else {
                continue;
            };
            match netlink.change(Request::new(SOCK_DESTROY, family, socket), 0) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                result => result.map(|()| aborted.push(found.frontend))?,
            }
        }
    }
    Ok(())
}

/// The crate's request, which has no way to name another command.
struct Request {
    command: u16,
    body: InetRequest,
}

impl Request {
    fn new(command: u16, family: u8, socket_id: SocketId) -> Self {
        let (extensions, states) = (ExtensionFlags::empty(), StateFlags::ESTABLISHED);
        Self { command, body: InetRequest { family, protocol: Proto::UDP.0, extensions, states, socket_id } }
    }
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        self.command
    }

    fn buffer_len(&self) -> usize {
        self.body.buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        self.body.emit(buffer);
    }
}
