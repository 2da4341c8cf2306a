//! This node's devices that can announce addresses.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_route::link::{InfoKind, LinkFlags, LinkLayerType};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::node::DeviceFlags;

use super::objects::{Hardware, Interface};
use crate::{
    datapath::{State, kernel::maps::DeviceMaps},
    netlink::Netlink,
    node::links,
};

/// One address of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub ifindex: u32,
    pub name: String,
    pub interface: Interface,
}

/// The Ethernet devices whose frames meet the programs, with each address that has a subnet.
pub fn read(state: &State) -> Result<Vec<Uplink>> {
    let (devices, mut uplinks) = (DeviceMaps::open(&state.maps_dir())?.devices.entries()?, Vec::new());
    for (ifindex, link) in links::read(&Netlink::open(NETLINK_ROUTE)?)? {
        // A bridge has them on its ports.
        let is_watched =
            devices.iter().any(|(_, one)| one.routed_as == ifindex && one.flags.contains(DeviceFlags::WATCHED));
        let uses_arp = link.layer == LinkLayerType::Ether && !link.flags.contains(LinkFlags::Noarp);
        let Some(mac) = link.mac.filter(|_| is_watched && uses_arp) else { continue };
        let subnets =
            link.addresses.iter().filter(|one| one.can_be_source && one.net.prefix_len() < one.net.max_prefix_len());
        let interfaces = subnets.map(|one| Interface { address: one.net, mac: Hardware(mac) });
        uplinks.extend(interfaces.map(|interface| Uplink { ifindex, name: link.name.clone(), interface }));
    }
    Ok(uplinks)
}

/// As [`super::objects::Member::interface_for`] chooses.
pub fn find(uplinks: &[Uplink], ip: IpAddr) -> Option<&Uplink> {
    uplinks
        .iter()
        .filter(|one| one.interface.address.contains(&ip))
        .max_by_key(|one| one.interface.address.prefix_len())
}

/// The node's addresses, each with its device. Dummy devices and loopback hold Services' addresses for IPVS and others.
pub fn own_addresses() -> Result<Vec<(IpNet, String)>> {
    let links = links::read(&Netlink::open(NETLINK_ROUTE)?)?.into_values();
    let real = links.filter(|link| link.kind != Some(InfoKind::Dummy) && link.layer != LinkLayerType::Loopback);
    Ok(real
        .flat_map(|link| link.addresses.into_iter().map(move |one| (one.net.addr().into(), link.name.clone())))
        .collect())
}
