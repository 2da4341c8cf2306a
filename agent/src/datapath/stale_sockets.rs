//! Aborts UDP sockets that were translated at `connect` and whose backend no longer serves.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
};

use anyhow::Result;
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NetlinkSerializable, Nla, NlasIterator};
use netlink_packet_sock_diag::{
    SOCK_DESTROY, SOCK_DIAG_BY_FAMILY, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::sched::{CloneFlags, setns};
use shunt_common::{Peer, service::Translation, wire::Proto};

use super::{Maps, netlink::Netlink};

const INET_DIAG_REQ_SK_BPF_STORAGES: u16 = 2;
const SK_DIAG_BPF_STORAGE_REQ_MAP_FD: u16 = 1;
const INET_DIAG_SK_BPF_STORAGES: u16 = 20;
const SK_DIAG_BPF_STORAGE: u16 = 1;
const SK_DIAG_BPF_STORAGE_MAP_VALUE: u16 = 3;

/// Returns the frontend of each socket that it aborted.
pub fn abort(maps: &Maps) -> Result<Vec<Peer>> {
    let storage = maps.open_other("connected")?;
    let visit_all = || {
        let mut aborted = Vec::new();
        for namespace in namespaces() {
            // A pod may end at any moment.
            if setns(namespace, CloneFlags::CLONE_NEWNET).is_ok() {
                abort_here(maps, storage.as_fd(), &mut aborted)?;
            }
        }
        Ok(aborted)
    };
    // A thread of its own, which ends in some pod's namespace.
    std::thread::scope(|scope| scope.spawn(visit_all).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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

fn abort_here(maps: &Maps, storage: BorrowedFd, aborted: &mut Vec<Peer>) -> io::Result<()> {
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    for (family, socket_id) in [(libc::AF_INET, SocketId::new_v4()), (libc::AF_INET6, SocketId::new_v6())] {
        let mut translated = Vec::new();
        let dump = Request::new(SOCK_DIAG_BY_FAMILY, family as u8, socket_id, Some(storage));
        netlink.visit(dump, |found: SockDiagMessage| {
            if let SockDiagMessage::InetResponse(socket) = found {
                translated.extend(translation(&socket).map(|translation| (socket.header.socket_id, translation)));
            }
        })?;
        for (socket_id, Translation { frontend, backend }) in translated {
            let is_fine = match maps.find_frontend(frontend, Proto::UDP)? {
                Some((_, found)) => maps.is_serving(found.id, backend)?,
                None => false,
            };
            if !is_fine {
                match netlink.change(Request::new(SOCK_DESTROY, family as u8, socket_id, None), 0) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    result => result.map(|()| aborted.push(frontend))?,
                }
            }
        }
    }
    Ok(())
}

fn translation(socket: &InetResponse) -> Option<Translation> {
    let attribute =
        socket.nlas.iter().find(|attribute| attribute.kind() & !NLA_F_NESTED == INET_DIAG_SK_BPF_STORAGES)?;
    let mut storages = vec![0; attribute.value_len()];
    attribute.emit_value(&mut storages);
    let child = |parent: &[u8], kind| {
        NlasIterator::new(parent).flatten().find(|child| child.kind() == kind).map(|child| child.value().to_vec())
    };
    let value = child(&child(&storages, SK_DIAG_BPF_STORAGE)?, SK_DIAG_BPF_STORAGE_MAP_VALUE)?;
    bytemuck::try_pod_read_unaligned(&value).ok()
}

/// The crate's request, which has no way to name another command or to ask for BPF storage.
struct Request {
    command: u16,
    bytes: Vec<u8>,
}

impl Request {
    fn new(command: u16, family: u8, socket_id: SocketId, storage: Option<BorrowedFd>) -> Self {
        fn emit(part: &impl Emitable) -> Vec<u8> {
            let mut bytes = vec![0; part.buffer_len()];
            part.emit(&mut bytes);
            bytes
        }
        let (extensions, states) = (ExtensionFlags::empty(), StateFlags::ESTABLISHED);
        let mut bytes = emit(&InetRequest { family, protocol: Proto::UDP.0, extensions, states, socket_id });
        if let Some(storage) = storage {
            let map = emit(&DefaultNla::new(SK_DIAG_BPF_STORAGE_REQ_MAP_FD, storage.as_raw_fd().to_ne_bytes().into()));
            bytes.extend(emit(&DefaultNla::new(INET_DIAG_REQ_SK_BPF_STORAGES | NLA_F_NESTED, map)));
        }
        Self { command, bytes }
    }
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        self.command
    }

    fn buffer_len(&self) -> usize {
        self.bytes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.bytes);
    }
}
