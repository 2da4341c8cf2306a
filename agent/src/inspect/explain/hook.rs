//! Which hook takes a client's new flow, and by which path it reaches each backend.
//!
//! This restates the decisions of `ebpf/src/socket/mod.rs` and `ebpf/src/packet/admit.rs`. An end-to-end test holds it
//! to what the programs report of real traffic.

use anyhow::Result;
use serde::Serialize;
use shunt_common::{
    Addr,
    flow::Path,
    node::{ConfigFlags, DeviceFlags, control},
    routing::RoutingFlags,
    service::{Backend, BackendFlags, FrontendFlags, FrontendKind, Pool},
    wire::Proto,
};

use super::{Case, client::Kind};
use crate::datapath::{attach::cgroup, bpf::Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    Socket,
    /// As the packet arrives from a pod or from another machine.
    Ingress,
    /// As it is about to leave the node.
    Egress,
}

#[derive(Serialize)]
pub struct Hook {
    pub place: Place,
    pub device: Option<String>,
    /// Why no socket hook takes a local client, or which of its sockets it leaves out.
    pub remark: Option<&'static str>,
    /// The client gets the backends of pods and the node.
    #[serde(skip)]
    is_inside: bool,
}

/// Whose address a backend sees as the flow's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Client,
    Node,
    Frontend,
}

/// The hook, or why there is none.
pub fn choose(case: &Case, hides_sockets: bool) -> Result<Result<Hook, String>> {
    let (client, flags) = (case.client, case.config.flags);
    if case.agent.maps.read_control(control::DRAINING)? != 0 {
        return Ok(Err("the node is draining, so new flows go to kube-proxy (`shunt drain --undo` ends that)".into()));
    }
    if case.to.address.ip().is_loopback() && client.kind != Kind::Node {
        return Ok(Err("only the node itself reaches a NodePort on its loopback address".into()));
    }
    let is_local = matches!(client.kind, Kind::Pod | Kind::Node);
    let remark = if is_local && !hides_sockets { why_not_at_the_socket(case) } else { None };
    if is_local && !hides_sockets && remark.is_none() {
        let skips_connected = case.to.proto == Proto::UDP && !translates_connected_udp(case);
        let remark = skips_connected.then_some("a connected UDP socket takes the packet path: see --packet-path");
        return Ok(Ok(Hook { place: Place::Socket, device: None, remark, is_inside: true }));
    }
    if !is_local && !flags.contains(ConfigFlags::SERVE_OUTSIDE) {
        return Ok(Err("--external-path kernel leaves other machines' traffic to kube-proxy".into()));
    }
    let name = |ifindex| case.network.name(ifindex);
    if client.kind != Kind::Node {
        if client.ifindex.is_none_or(|ifindex| has_programs(case, ifindex)) {
            let device = client.ifindex.map(name);
            return Ok(Ok(Hook { place: Place::Ingress, device, remark, is_inside: client.is_detected }));
        }
        // The way out catches what the way in did not, unless the packet ends on this node.
        let is_caught = case.frontend.kind == FrontendKind::CLUSTER_IP || client.is_detected;
        if !is_caught || is_node_address(case, case.to.address.ip().into())? {
            return Ok(Err(format!("shunt has no programs on {}", client.ifindex.map(name).unwrap_or_default())));
        }
    }
    Ok(match case.network.device_towards(case.to.address.ip()) {
        None => Err("the node has no route to the address, so no packet meets a hook".into()),
        Some(ifindex) if !has_programs(case, ifindex) => {
            Err(format!("the packet leaves by {}, where shunt has no programs", name(ifindex)))
        }
        Some(ifindex) => Ok(Hook { place: Place::Egress, device: Some(name(ifindex)), remark, is_inside: true }),
    })
}

fn why_not_at_the_socket(case: &Case) -> Option<&'static str> {
    let is_node = case.client.kind == Kind::Node;
    let balances = if is_node { ConfigFlags::BALANCE_HOST_SOCKETS } else { ConfigFlags::BALANCE_POD_SOCKETS };
    let reasons = [
        (!case.config.flags.contains(balances), "--socket-lb leaves this client's sockets alone"),
        (
            cgroup::attached(&case.agent.state.links_dir()) < Program::SOCKET_HOOKS.len(),
            "the socket hooks are detached",
        ),
        (case.to.proto == Proto::SCTP, "SCTP has no socket hook"),
        (case.has(FrontendFlags::SOURCE_RANGES), "source ranges need the source address, which a socket lacks"),
        (
            case.to.proto == Proto::UDP && case.frontend.affinity != 0 && !translates_connected_udp(case),
            "UDP affinity must hold for connected sockets too, which take the packet path",
        ),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

fn routing_has(case: &Case, flags: RoutingFlags) -> bool {
    case.agent.maps.read_routing().is_ok_and(|routing| routing.flags.contains(flags))
}

fn translates_connected_udp(case: &Case) -> bool {
    case.config.flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP)
        || case.client.kind == Kind::Node && routing_has(case, RoutingFlags::HOST_UDP_AT_SOCKET)
}

/// On the device itself, or on the ports of a bridge.
fn has_programs(case: &Case, ifindex: u32) -> bool {
    let mut ports =
        case.network.links.iter().filter(|(_, link)| link.controller == Some(ifindex)).map(|(&port, _)| port);
    let is_attached = |ifindex| case.network.attachment(ifindex).is_some();
    is_attached(ifindex) || ports.any(is_attached)
}

fn is_watched(case: &Case, ifindex: u32) -> bool {
    let device = case.agent.maps.devices.devices.get(&ifindex).ok().flatten();
    device.is_some_and(|device| device.flags.contains(DeviceFlags::WATCHED))
}

fn is_node_address(case: &Case, addr: Addr) -> Result<bool> {
    Ok(case.agent.maps.devices.addresses.get(&addr)?.is_some())
}

impl Hook {
    pub fn is_socket(&self) -> bool {
        self.place == Place::Socket
    }

    pub fn pool(&self, case: &Case) -> Pool {
        if self.is_inside { case.frontend.inside } else { case.frontend.outside }
    }

    /// The external policy is for clients outside the cluster only.
    pub fn has_local_policy(&self, case: &Case) -> bool {
        case.has(FrontendFlags::LOCAL_POLICY) && (!self.is_inside || case.frontend.kind == FrontendKind::CLUSTER_IP)
    }

    /// `None` if the programs would find no route.
    pub fn way_to(&self, case: &Case, backend: &Backend) -> Result<Option<(Path, Source)>> {
        if self.is_socket() {
            return Ok(Some((Path::SOCKET, Source::Client)));
        }
        let is_host = is_node_address(case, backend.addr)?;
        let is_local = is_host || backend.flags.contains(BackendFlags::LOCAL);
        let is_routed = || case.network.device_towards(backend.addr.into()).is_some_and(|out| is_watched(case, out));
        if self.place == Place::Egress {
            let source =
                if !is_host && is_routed() { Some(Source::Node) } else { is_local.then_some(Source::Frontend) };
            return Ok(source.map(|source| (Path::NODE, source)));
        }
        let is_pod = case.client.kind == Kind::Pod;
        let uses_dsr = case.has(FrontendFlags::DSR) && case.client.kind == Kind::Outside;
        let node = case.agent.maps.nodes.get(&backend.node)?.unwrap_or_default().of(case.to.address.is_ipv6());
        Ok(Some(if case.client.address == Some(backend.addr.into()) && (is_pod || is_local) {
            (Path::HAIRPIN, Source::Frontend)
        } else if uses_dsr && is_local {
            (Path::DSR_BACKEND, Source::Client)
        } else if uses_dsr && node != Addr::ZERO {
            (Path::DSR_ENTRY, Source::Client)
        } else if is_host || !needs_masquerade(case) {
            (Path::STACK, Source::Client)
        } else if !is_local && !is_pod && is_routed() && !needs_stack(case, backend) {
            (Path::SNAT, Source::Node)
        } else {
            (Path::STACK, Source::Node)
        }))
    }
}

fn needs_stack(case: &Case, backend: &Backend) -> bool {
    let link = |ifindex: Option<u32>| case.network.links.get(&ifindex?);
    let (entry, exit) = (link(case.client.ifindex), link(case.network.device_towards(backend.addr.into())));
    let may_need_fragments = case.to.proto != Proto::TCP && case.to.address.is_ipv4();
    routing_has(case, RoutingFlags::STACK)
        || entry.is_some_and(|entry| entry.is_overlay())
        || may_need_fragments && entry.zip(exit).is_some_and(|(entry, exit)| entry.mtu != exit.mtu)
}

fn needs_masquerade(case: &Case) -> bool {
    if case.frontend.kind != FrontendKind::CLUSTER_IP {
        return !case.has(FrontendFlags::LOCAL_POLICY);
    }
    let detects = if case.to.address.is_ipv4() { ConfigFlags::DETECTS_V4_PODS } else { ConfigFlags::DETECTS_V6_PODS };
    let flags = case.config.flags;
    flags.contains(ConfigFlags::MASQUERADE_ALL) || flags.contains(detects) && !case.client.is_detected
}
