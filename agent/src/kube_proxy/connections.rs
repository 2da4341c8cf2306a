//! The open connections that a move from or to kube-proxy's IPVS mode would break. Each function returns their clients.

use std::{
    collections::HashSet,
    fs, io,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::{AddrPort, service::FrontendKind, wire::Proto};

use crate::{
    datapath::{
        Maps,
        flows::{
            kernel_flows,
            sockets::{self, Socket},
        },
    },
    netlink::Netlink,
    node::links::{self, IPVS_DEVICE},
};

const IPVS_TABLE: &str = "/proc/net/ip_vs_conn";

/// Those that need IPVS's virtual servers or its device. conntrack goes on translating any other with no rule, as long
/// as shunt's table keeps the kernel's NAT switched on.
pub fn through_ipvs() -> Result<Vec<IpAddr>> {
    let table = match fs::read_to_string(IPVS_TABLE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        table => table.with_context(|| format!("cannot read {IPVS_TABLE}"))?,
    };
    Ok(table.lines().filter_map(established_client).chain(from_ipvs_device()?).collect())
}

/// The node calls an address on that device from that very address, unless the connect hook has given it another.
fn from_ipvs_device() -> Result<Vec<IpAddr>> {
    let links = links::read(&Netlink::open(NETLINK_ROUTE)?)?;
    let Some(device) = links.values().find(|link| link.name == IPVS_DEVICE) else { return Ok(Vec::new()) };
    let addresses: HashSet<IpAddr> = device.addresses.iter().map(|address| address.net.addr()).collect();
    let mut clients = Vec::new();
    kernel_flows::visit_translated(|flow| {
        let client = flow.original.src.into();
        if flow.original.proto == Proto::TCP && flow.is_open() && addresses.contains(&client) {
            clients.push(client);
        }
    })?;
    Ok(clients)
}

/// A socket that is connected straight to its backend leaves its port free for the Service's address. If IPVS gets a
/// connection from that address and port, and picks that backend, it rewrites the replies of both. IPVS sees the node's
/// own address only at a node port, so of the node's sockets only those are at risk whose backend is behind one.
pub fn unknown_to_ipvs(maps: &Maps) -> Result<Vec<IpAddr>> {
    let (sockets, tables) = (sockets::read(maps)?, maps.tables()?);
    let exposed = if sockets.iter().all(|socket| socket.is_pods) { HashSet::new() } else { behind_node_ports(maps)? };
    let is_node_port =
        |to| tables.find_frontend(to, Proto::TCP).is_some_and(|(_, found)| found.kind == FrontendKind::NODE_PORT);
    let is_at_risk = |socket: &&Socket| {
        let to = socket.translation.frontend;
        if socket.is_pods || is_node_port(to) {
            socket.took_socket_way()
        } else {
            exposed.contains(&socket.backend) && socket.local.ip() != IpAddr::from(to.addr)
        }
    };
    Ok(sockets.iter().filter(is_at_risk).map(|socket| socket.local.ip()).collect())
}

fn behind_node_ports(maps: &Maps) -> io::Result<HashSet<AddrPort>> {
    let (mut ports, mut backends) = (HashSet::new(), HashSet::new());
    maps.services.frontends.scan(|key, frontend| {
        ports.extend((key.proto == Proto::TCP && frontend.kind == FrontendKind::NODE_PORT).then_some(frontend.id));
    })?;
    maps.services.members.scan(|key, _| backends.extend(ports.contains(&key.id).then_some(key.address)))?;
    Ok(backends)
}

/// The columns are the protocol, three addresses each with its port, and the state. UDP's only state is `UDP`.
fn established_client(line: &str) -> Option<IpAddr> {
    let [_, client, _, _, _, _, _, "ESTABLISHED", ..] = Vec::from_iter(line.split_whitespace())[..] else {
        return None;
    };
    u32::from_str_radix(client, 16).map(|bits| Ipv4Addr::from(bits).into()).or_else(|_| client.parse()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_of_either_family_is_read() {
        let client = |line: &str| established_client(line).map(|client| client.to_string());
        assert_eq!(client("TCP 0AF40105 9804 0A600001 01BB C0000201 192B ESTABLISHED 899").unwrap(), "10.244.1.5");
        let v6 = "fd00:0000:0000:0000:0000:0000:0000:0005";
        assert_eq!(client(&format!("TCP {v6} 9804 {v6} 01BB {v6} 192B ESTABLISHED 899")).unwrap(), "fd00::5");
        assert_eq!(client("TCP 0AF40105 9804 0A600001 01BB C0000201 192B TIME_WAIT 99"), None);
    }
}
