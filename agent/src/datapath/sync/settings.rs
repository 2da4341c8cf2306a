//! Turns the options, and what is known of the cluster, into the programs' config.

use std::fs;

use ipnet::IpNet;
use shunt_common::{
    node::{ConfigFlags, PortRange},
    snat::{DEFAULT_NODE_PORTS, FIRST_PORT},
};
use shunt_services::NodeView;

use crate::{
    datapath::options::{ConnectedUdp, ExternalPath, Options, PodDetector, SocketLb},
    node::links::{has_cilium_device, has_ipvs_device},
};

const FEWEST_SNAT_PORTS: u32 = 20_000;

impl Options {
    /// Cilium takes the root cgroup for its own. Each time it starts, it detaches every socket hook there, and it goes
    /// no further while one is held by a link, as shunt's are. It also balances pods' calls to ClusterIPs itself.
    pub fn leaves_cgroup_to_cilium(&self) -> bool {
        matches!(self.socket_lb, SocketLb::Auto | SocketLb::Off) && has_cilium_device()
    }

    pub fn translates_connected_udp(&self) -> bool {
        self.socket_lb != SocketLb::Off && self.connected_udp == ConnectedUdp::Socket
    }

    pub(super) fn pod_ranges(&self, view: &NodeView) -> Vec<IpNet> {
        match &self.pod_detector {
            PodDetector::ClusterCidr(ranges) => ranges.clone(),
            PodDetector::NodeCidr => view.node().pod_cidrs.clone(),
            PodDetector::BridgeInterface(_) | PodDetector::InterfaceNamePrefix(_) => Vec::new(),
        }
    }

    /// The flags that do not depend on the Services.
    pub(super) fn flags(&self, view: &NodeView, sees_pod_hooks: bool) -> ConfigFlags {
        let by_device =
            matches!(self.pod_detector, PodDetector::BridgeInterface(_) | PodDetector::InterfaceNamePrefix(_));
        let detects = |v6: bool| by_device || self.pod_ranges(view).iter().any(|range| range.addr().is_ipv6() == v6);
        // Only the packet path can masquerade, or show a sidecar the Service's address.
        let pods_need_packets = view.mesh_detected() && !sees_pod_hooks || self.masquerade_all;
        // If IPVS remembers a pod's port, it gives the backend's replies the Service's address. A socket that is
        // connected straight to the backend would refuse them.
        let is_beside_ipvs = has_ipvs_device();
        let suits_pods = !pods_need_packets && !is_beside_ipvs;
        let balances_pods = self.socket_lb == SocketLb::All || self.socket_lb == SocketLb::Auto && suits_pods;
        let flags = [
            (ConfigFlags::BALANCE_HOST_SOCKETS, self.socket_lb != SocketLb::Off),
            (ConfigFlags::BALANCE_POD_SOCKETS, balances_pods),
            (ConfigFlags::SOCKET_WAY_IS_LEASED, self.socket_lb == SocketLb::Auto),
            (ConfigFlags::BESIDE_IPVS, is_beside_ipvs),
            (ConfigFlags::SKIP_PODS_WITH_HOOKS, sees_pod_hooks),
            (ConfigFlags::TRANSLATE_CONNECTED_UDP, self.translates_connected_udp()),
            (ConfigFlags::SERVE_OUTSIDE, self.external_path == ExternalPath::Bpf),
            (ConfigFlags::MASQUERADE_ALL, self.masquerade_all),
            (ConfigFlags::DETECTS_V4_PODS, detects(false)),
            (ConfigFlags::DETECTS_V6_PODS, detects(true)),
            (ConfigFlags::COUNT_BY_SERVICE, self.service_metrics),
        ];
        flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).collect()
    }
}

/// The ports that the kernel gives to sockets.
pub fn ephemeral_ports() -> PortRange {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    match text.split_whitespace().filter_map(|port| port.parse().ok()).collect::<Vec<u16>>()[..] {
        [first, last] => PortRange { first, last },
        _ => PortRange::EMPTY,
    }
}

/// What SNAT keeps off while it can: the NodePorts and the ephemeral ports, or as much of them as leaves it enough.
pub fn reserved_ports(node_ports: PortRange, ephemeral: PortRange) -> PortRange {
    let node_ports = node_ports.hull(DEFAULT_NODE_PORTS);
    let clamp = |range: PortRange| PortRange { first: range.first.max(FIRST_PORT), ..range };
    let leaves_enough = |range: &PortRange| 0x1_0000 - u32::from(FIRST_PORT) - range.count() >= FEWEST_SNAT_PORTS;
    [node_ports.hull(ephemeral), node_ports].map(clamp).into_iter().find(leaves_enough).unwrap_or(DEFAULT_NODE_PORTS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snat_keeps_enough_ports() {
        let range = |first, last| PortRange { first, last };
        assert_eq!(reserved_ports(PortRange::EMPTY, range(32_768, 60_999)), range(30_000, 60_999));
        assert_eq!(reserved_ports(range(20_000, 20_000), range(1024, 65_535)), range(20_000, 32_767));
        assert_eq!(reserved_ports(range(80, 65_000), range(32_768, 60_999)), DEFAULT_NODE_PORTS);
    }
}
