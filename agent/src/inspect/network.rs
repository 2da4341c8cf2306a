//! The node's devices and routes, and where the programs are attached among them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Route,
    route::{RouteAttribute, RouteMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::{flow::Side, node::LOOPBACK_IFINDEX};

use crate::{
    datapath::{
        State,
        kernel::attach::tc::{Mechanism, Tc},
    },
    netlink::Netlink,
    node::{links, links::Links},
};

pub struct Network {
    pub links: Links,
    netlink: Netlink,
    tc: Tc,
}

impl Network {
    pub fn read(state: &State) -> Result<Self> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        Ok(Self { links: links::read(&netlink).context("cannot list devices")?, netlink, tc: Tc::new(state)? })
    }

    pub fn name(&self, ifindex: u32) -> String {
        self.links.get(&ifindex).map_or_else(|| format!("#{ifindex}"), |link| link.name.clone())
    }

    /// The present devices that the agent has attached to, whether or not the programs are still there.
    pub fn claimed(&self) -> Result<Vec<u32>> {
        Ok(self.tc.devices()?.into_iter().filter(|ifindex| self.links.contains_key(ifindex)).collect())
    }

    /// How the device has its programs, if it has all of them. Loopback needs only the one at egress.
    pub fn attachment(&self, ifindex: u32) -> Option<Mechanism> {
        let has_ingress = ifindex == LOOPBACK_IFINDEX || self.tc.mechanism(ifindex, Side::INGRESS).is_some();
        self.tc.mechanism(ifindex, Side::EGRESS).filter(|_| has_ingress)
    }

    /// The device by which the node reaches this address.
    pub fn device_towards(&self, ip: IpAddr) -> Option<u32> {
        let mut request = RouteMessage::default();
        (request.header.address_family, request.header.destination_prefix_length) =
            if ip.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        request.attributes.push(RouteAttribute::Destination(ip.into()));
        let Route::NewRoute(route) = self.netlink.get(Route::GetRoute(request)).ok()?? else { return None };
        route
            .attributes
            .iter()
            .find_map(|found| if let RouteAttribute::Oif(index) = found { Some(*index) } else { None })
    }
}
