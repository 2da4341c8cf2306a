//! Which hook takes a client's new flow, and by which path it reaches each backend.
//!
//! The decisions are those of `shunt_common::policy`, which the programs make too. This module finds the packet that
//! the client would send, and the device where a program would meet it.

use anyhow::Result;
use serde::Serialize;
use shunt_common::{
    Addr, AddrPort, Port,
    flow::{Path, Side, Tuple},
    node::{ConfigFlags, Device, DeviceFlags},
    policy::{
        Tables, frontend,
        packet::{Exit, Request},
        socket::{self, Exception, Socket},
    },
    report::Reason,
    service::{Backend, BackendFlags, FrontendFlags, FrontendKind, Pool},
    wire::Proto,
};

use super::{case::Case, client::ClientKind};
use crate::datapath::kernel::{attach::cgroup, bpf::Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    Socket,
    /// As the packet arrives from a pod or from another machine.
    Ingress,
    /// No program meets the packet first, so shunt's nftables table chooses by itself.
    Netfilter,
}

#[derive(Serialize)]
pub struct Interception {
    pub place: Place,
    pub device: Option<String>,
    /// Why no socket hook takes a local client, or which of its sockets it leaves out.
    pub remark: Option<&'static str>,
    /// Netfilter chooses, and has only one backend to choose from.
    #[serde(skip)]
    pub has_fixed_backend: bool,
    #[serde(skip)]
    translates_socket: bool,
    /// `None` if the flow is translated at the socket, or is the node's own.
    #[serde(skip)]
    packet: Option<Packet>,
}

/// The client's first packet, where a program meets it.
struct Packet {
    tuple: Tuple,
    device: Device,
}

/// Whose address a backend sees as the flow's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Client,
    Node,
}

/// The hook, or why there is none.
pub fn choose(case: &Case, hides_sockets: bool) -> Result<Result<Interception, String>> {
    let client = case.client;
    if case.tables.is_draining() {
        return Ok(Err("the node is draining, so new flows go to kube-proxy (`shunt drain --undo` ends that)".into()));
    }
    if case.to.address.ip().is_loopback() && client.kind != ClientKind::Node {
        return Ok(Err("only the node itself reaches a NodePort on its loopback address".into()));
    }
    let has_socket = matches!(client.kind, ClientKind::Pod | ClientKind::Node) && !hides_sockets;
    let remark = if has_socket { why_not_at_the_socket(case) } else { None };
    let is_at_socket = has_socket && remark.is_none();
    let is_seldom_met = case.to.proto == Proto::TCP
        && !case.has(FrontendFlags::SOURCE_RANGES)
        && case.tables.config().flags.contains(ConfigFlags::BALANCE_HOST_SOCKETS);
    let translates_socket =
        is_at_socket && (case.to.proto == Proto::UDP || !socket::needs_netfilter(case.tables, case, &case.frontend));
    let hook = |place, device, remark, packet| {
        let has_fixed_backend = place == Place::Netfilter && (is_seldom_met || case.frontend.is_sticky());
        Ok(Ok(Interception { place, device, remark, has_fixed_backend, translates_socket, packet }))
    };
    if is_at_socket && case.to.proto == Proto::UDP {
        return hook(Place::Socket, None, Some("netfilter translates for a socket that does not connect"), None);
    }
    if translates_socket {
        return hook(Place::Socket, None, None, None);
    }
    let why_not_translated = if socket::must_show_nat(case.tables) {
        "netfilter translates, since a firewall rule may test the Service's address, or the agent is down"
    } else if socket::may_collide_in_ipvs(case.tables, &case.frontend) {
        "netfilter translates, since kube-proxy's IPVS could break a direct connection"
    } else {
        "the flow is masqueraded, which a socket hook cannot do"
    };
    if client.kind == ClientKind::Node {
        return match case.network.device_towards(case.to.address.ip()) {
            Some(_) if is_at_socket => hook(Place::Socket, None, Some(why_not_translated), None),
            Some(_) => hook(Place::Netfilter, None, remark, None),
            None => Ok(Err("the node has no route to the address, so no packet meets a hook".into())),
        };
    }
    let (packet, device) = (Packet::of(case)?, client.ifindex.map(|ifindex| case.network.name(ifindex)));
    if !packet.request(case).is_served(case.tables) {
        Ok(Err("--external-path kernel leaves other machines' traffic to kube-proxy".into()))
    } else if client.ifindex.is_some_and(|ifindex| !has_programs(case, ifindex)) {
        // The table stands in only on devices that should have them, and not for outside clients' frontends.
        let is_chosen = packet.device.flags.intersects(DeviceFlags::WAITING | DeviceFlags::WATCHED);
        if is_chosen && (client.is_detected || case.frontend.kind == FrontendKind::CLUSTER_IP) {
            hook(Place::Netfilter, device, Some("that device does not have shunt's programs yet"), Some(packet))
        } else {
            Ok(Err(format!("shunt has no programs on {}", device.unwrap_or_default())))
        }
    } else if is_at_socket {
        hook(Place::Socket, None, Some(why_not_translated), Some(packet))
    } else {
        hook(Place::Ingress, device, remark, Some(packet))
    }
}

/// An ordinary socket of the client's.
impl Socket for Case<'_> {
    fn proto(&self) -> Proto {
        self.to.proto
    }

    fn is_on_host(&self) -> bool {
        self.client.kind == ClientKind::Node
    }

    fn is_bound(&self) -> bool {
        false
    }

    fn has_own_route(&self) -> bool {
        false
    }

    fn meets_output_hooks(&self) -> bool {
        false
    }

    fn is_mptcp(&self) -> bool {
        false
    }

    fn is_agents(&self) -> bool {
        false
    }
}

fn why_not_at_the_socket(case: &Case) -> Option<&'static str> {
    let exception = socket::exception(case.tables, case, (&case.key, &case.frontend));
    if exception != Some(Exception::Disabled)
        && cgroup::attached(&case.agent.state.links_dir()) < Program::SOCKET_HOOKS.len()
    {
        return Some("the socket hooks are detached");
    }
    Some(match exception? {
        Exception::Disabled => "--socket-lb leaves this client's sockets alone",
        Exception::Protocol if case.to.proto == Proto::UDP => {
            "UDP is not translated at the socket: see --connected-udp"
        }
        Exception::Protocol => "SCTP has no socket hook",
        Exception::SourceRanges => "source ranges need the source address, which a socket lacks",
        Exception::PortRange => "the port is in a range, for which the socket hook does nothing",
        Exception::UdpAffinity => "UDP affinity must hold for unconnected sockets too, which no socket hook takes",
        Exception::OwnAddress => {
            "the node holds this address too: if NodeLocal DNSCache keeps conntrack away from it, that answers instead"
        }
        Exception::OwnRouting | Exception::Draining => "the socket hooks leave it alone",
    })
}

/// On the device itself, or on the ports of a bridge.
fn has_programs(case: &Case, ifindex: u32) -> bool {
    let mut ports =
        case.network.links.iter().filter(|(_, link)| link.controller == Some(ifindex)).map(|(&port, _)| port);
    let is_attached = |ifindex| case.network.attachment(ifindex).is_some();
    is_attached(ifindex) || ports.any(is_attached)
}

impl Packet {
    /// A client that has no address gets one that is in no list, and a device of its kind.
    fn of(case: &Case) -> Result<Self> {
        let ifindex = case.client.ifindex;
        let source = case.client.address.map_or(Addr::dummy(case.to.address.is_ipv6()), Addr::from);
        let tuple = Tuple::new(AddrPort::new(source, Port(0)), case.to.address.into(), case.to.proto, Side::INGRESS);
        let devices = case.agent.maps.devices.devices.entries()?.into_iter();
        // A bridge's flags are on its ports.
        let mut there = devices.filter(|(index, device)| [Some(*index), Some(device.routed_as)].contains(&ifindex));
        let mut device = there.next().map(|(_, device)| device).unwrap_or_default();
        device.flags.extend(there.map(|(_, port)| port.flags));
        device.flags.set(DeviceFlags::POD_SIDE, case.client.kind == ClientKind::Pod);
        Ok(Self { tuple, device })
    }

    fn request<'a>(&'a self, case: &'a Case) -> Request<'a> {
        let (tuple, device, frontend) = (&self.tuple, &self.device, &case.frontend);
        Request { tuple, device, frontend, is_from_pod: case.client.is_detected, may_be_kernels: false }
    }
}

impl Interception {
    pub fn translates_socket(&self) -> bool {
        self.translates_socket
    }

    fn is_inside(&self, case: &Case) -> bool {
        self.place != Place::Ingress || case.client.is_detected
    }

    pub fn pool(&self, case: &Case) -> Pool {
        frontend::pool(&case.frontend, self.is_inside(case))
    }

    pub fn lack_of_backends(&self, case: &Case) -> Option<Reason> {
        frontend::lack_of_backends(&case.frontend, self.is_inside(case))
    }

    pub fn has_local_policy(&self, case: &Case) -> bool {
        frontend::membership(&case.frontend, self.is_inside(case)) == BackendFlags::IN_LOCAL_SET
    }

    /// `None` if the node has no route to the backend.
    pub fn way_to(&self, case: &Case, backend: &Backend) -> Result<Option<(Path, Source)>> {
        // The connect hook does not know the pod's address, so it counts a hairpin as any flow that takes the stack.
        let is_itself = case.client.kind == ClientKind::Pod && case.client.address == Some(backend.addr.into());
        if self.translates_socket() {
            let is_hairpin = is_itself && case.to.proto == Proto::TCP;
            return Ok(Some(if is_hairpin { (Path::STACK, Source::Node) } else { (Path::SOCKET, Source::Client) }));
        }
        let ifindex = case.network.device_towards(backend.addr.into());
        let Some(packet) = &self.packet else { return Ok(ifindex.map(|_| (Path::NODE, Source::Node))) };
        let exit = ifindex.map(|ifindex| case.agent.maps.devices.devices.get(&ifindex)).transpose()?.flatten();
        // With no device of its own, the client is taken to have the same MTU.
        let mtu = if packet.device.mtu == 0 { exit.unwrap_or_default().mtu } else { packet.device.mtu };
        let device = Device { mtu, ..packet.device };
        let may_be_kernels = self.place == Place::Netfilter;
        let request = Request { device: &device, may_be_kernels, ..packet.request(case) };
        let watched = exit.as_ref().filter(|device| device.flags.contains(DeviceFlags::WATCHED));
        let way = request.way(case.tables, backend, false, || watched.map_or(Exit::Unseen, Exit::Watched));
        // What ends on this node never meets the masquerade rule.
        let source =
            if way.masquerades && !case.tables.is_own_address(&backend.addr) { Source::Node } else { Source::Client };
        let path = if self.place == Place::Socket { Path::STACK } else { way.path };
        Ok((ifindex.is_some() || path == Path::DSR_ENTRY).then_some((path, source)))
    }
}
