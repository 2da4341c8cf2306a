//! What DSR needs to know of the other nodes, and the range lists that say who is a pod.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
};

use anyhow::Result;
use ipnet::IpNet;
use shunt_common::{node::AddrPair, service::RangeKey, wire::DsrHeader};
use shunt_services::NodeView;

use super::plan::node_id;
use crate::datapath::kernel::{bpf::Map, maps::Maps};

/// Makes one of the reserved lists hold exactly `ranges`. Returns how many entries that changed.
pub fn set_list(lists: &Map<RangeKey, u32>, list: u64, ranges: impl IntoIterator<Item = IpNet>) -> Result<usize> {
    let key = |range: IpNet| RangeKey::new(list, &range.network().into(), range.prefix_len());
    let mut missing: BTreeSet<RangeKey> = ranges.into_iter().map(key).collect();
    let mut unwanted = Vec::new();
    lists.scan(|key, _| {
        if key.list() == list && !missing.remove(key) {
            unwanted.push(*key);
        }
    })?;
    missing.iter().try_for_each(|key| lists.put(key, &1))?;
    lists.delete_all(&unwanted)?;
    Ok(missing.len() + unwanted.len())
}

/// Writes every node of the view. Returns how many entries that changed.
pub fn write(maps: &mut Maps, view: &NodeView) -> Result<usize> {
    let addresses = view.peers().flat_map(|(_, peer)| peer.addresses.iter().chain(&peer.ips));
    let pods = view.peers().flat_map(|(_, peer)| &peer.pod_cidrs);
    let nodes: HashMap<_, _> =
        view.peers().map(|(name, peer)| (node_id(name), AddrPair::first_of(peer.ips.iter().copied()))).collect();
    // Clients inside the cluster must be known before anything can be encapsulated.
    Ok(set_list(&maps.services.ranges, RangeKey::NODES, addresses.map(|&ip| ip.into()))?
        + set_list(&maps.services.ranges, RangeKey::CLUSTER_PODS, pods.copied())?
        + maps.nodes.set_all(nodes)?)
}

/// Tells other nodes that DSR is in use, so that those with another default list the nodes before a client's first
/// packet reaches them. Best effort: that packet would tell them too.
pub fn greet<'a>(view: &NodeView, names: impl Iterator<Item = &'a str>, port: u16) {
    let [v4, v6] = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()].map(|any| {
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.set_nonblocking(true).ok().map(|()| socket)
    });
    let others = names.filter(|name| *name != view.node().name).filter_map(|name| view.peer(name)?.ips.first());
    for &ip in others {
        let mut hello = bytemuck::bytes_of(&DsrHeader::hello(ip.is_ipv6())).to_vec();
        hello.resize(hello.len() + DsrHeader::address_len(ip.is_ipv6()) as usize, 0);
        let _ = if ip.is_ipv6() { &v6 } else { &v4 }.as_ref().map(|socket| socket.send_to(&hello, (ip, port)));
    }
}
