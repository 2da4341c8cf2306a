//! The open connections that a move from or to kube-proxy's IPVS mode would break. Each function returns their clients.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::{Context, Result};
use shunt_common::{service::FrontendKind, wire::Proto};

use crate::{
    datapath::{Maps, flows::sockets},
    node::links::has_ipvs_device,
};

const IPVS_TABLE: &str = "/proc/net/ip_vs_conn";

/// IPVS forgets a connection with its virtual server. conntrack goes on translating one with no rule, as long as
/// shunt's table keeps the kernel's NAT switched on.
pub fn through_ipvs() -> Result<Vec<IpAddr>> {
    let table = match fs::read_to_string(IPVS_TABLE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        table => table.with_context(|| format!("cannot read {IPVS_TABLE}"))?,
    };
    Ok(table.lines().filter_map(established_client).collect())
}

/// A socket that is connected straight to its backend leaves its port free for the Service's address. If IPVS gets a
/// connection from that address and port, and picks that backend, it rewrites the replies of both. IPVS sees the node's
/// own address only at a node port.
pub fn unknown_to_ipvs(maps: &Maps) -> Result<Vec<IpAddr>> {
    if !has_ipvs_device() {
        return Ok(Vec::new());
    }
    let (sockets, tables) = (sockets::read(maps)?, maps.tables()?);
    let is_node_port =
        |to| tables.find_frontend(to, Proto::TCP).is_some_and(|(_, found)| found.kind == FrontendKind::NODE_PORT);
    let at_risk = sockets.iter().filter(|socket| socket.is_pods || is_node_port(socket.translation.frontend));
    Ok(at_risk.map(|socket| socket.local.ip()).collect())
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
