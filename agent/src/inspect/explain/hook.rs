//! Which hook takes a client's new flow, and by which path it reaches each backend.
//!
//! The decisions are those of `shunt_common::policy`, which the programs make too. This module finds the packet that
//! the client would send, and the device where a program would meet it.

use anyhow::Result;
use serde::Serialize;
use shunt_common::{
    Addr, AddrPort, Port,
    flow::{Action, FlowFlags, Path, Rule, Side, Tuple},
    node::{Device, DeviceFlags},
    policy::{
        Tables, frontend,
        packet::{Exit, Request, Routes, Way},
        socket::{self, Exception, Socket},
    },
    report::Reason,
    service::{Backend, BackendFlags, Pool},
    wire::Proto,
};

use super::{case::Case, client::Kind};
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
    /// `None` at the socket.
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
    Frontend,
}

/// The hook, or why there is none.
pub fn choose(case: &Case, hides_sockets: bool) -> Result<Result<Hook, String>> {
    let client = case.client;
    if case.tables.is_draining() {
        return Ok(Err("the node is draining, so new flows go to kube-proxy (`shunt drain --undo` ends that)".into()));
    }
    if case.to.address.ip().is_loopback() && client.kind != Kind::Node {
        return Ok(Err("only the node itself reaches a NodePort on its loopback address".into()));
    }
    let has_socket = matches!(client.kind, Kind::Pod | Kind::Node) && !hides_sockets;
    let remark = if has_socket { why_not_at_the_socket(case, false) } else { None };
    if has_socket && remark.is_none() {
        let remark = why_not_at_the_socket(case, true);
        return Ok(Ok(Hook { place: Place::Socket, device: None, remark, packet: None }));
    }
    let name = |ifindex| case.network.name(ifindex);
    if client.kind != Kind::Node && client.ifindex.is_none_or(|ifindex| has_programs(case, ifindex)) {
        let packet = Packet::at(case, Side::INGRESS, client.ifindex)?;
        return Ok(if packet.request(case).is_for_this_hook(case.tables) {
            Ok(Hook { place: Place::Ingress, device: client.ifindex.map(name), remark, packet: Some(packet) })
        } else {
            Err("--external-path kernel leaves other machines' traffic to kube-proxy".into())
        });
    }
    let exit = case.network.device_towards(case.to.address.ip());
    let packet = Packet::at(case, Side::EGRESS, exit)?;
    // The way out catches what the way in did not, unless the packet ends on this node.
    let is_caught =
        packet.request(case).is_for_this_hook(case.tables) && !case.tables.is_own_address(&packet.tuple.dst);
    Ok(match exit {
        _ if client.kind != Kind::Node && !is_caught => {
            Err(format!("shunt has no programs on {}", client.ifindex.map(name).unwrap_or_default()))
        }
        None => Err("the node has no route to the address, so no packet meets a hook".into()),
        Some(ifindex) if !has_programs(case, ifindex) => {
            Err(format!("the packet leaves by {}, where shunt has no programs", name(ifindex)))
        }
        Some(ifindex) => Ok(Hook { place: Place::Egress, device: Some(name(ifindex)), remark, packet: Some(packet) }),
    })
}

/// An ordinary socket of the client's.
impl Socket for Case<'_> {
    fn proto(&self) -> Proto {
        self.to.proto
    }

    fn is_on_host(&self) -> bool {
        self.client.kind == Kind::Node
    }

    fn has_own_route(&self) -> bool {
        false
    }

    fn meets_output_hooks(&self) -> bool {
        false
    }

    fn would_show_backend(&self) -> bool {
        false
    }
}

fn why_not_at_the_socket(case: &Case, connects: bool) -> Option<&'static str> {
    let exception = socket::exception(case.tables, case, &case.frontend, connects);
    if exception != Some(Exception::Disabled)
        && cgroup::attached(&case.agent.state.links_dir()) < Program::SOCKET_HOOKS.len()
    {
        return Some("the socket hooks are detached");
    }
    Some(match exception? {
        Exception::Disabled => "--socket-lb leaves this client's sockets alone",
        Exception::Protocol => "SCTP has no socket hook",
        Exception::SourceRanges => "source ranges need the source address, which a socket lacks",
        Exception::UdpAffinity => "UDP affinity must hold for connected sockets too, which take the packet path",
        Exception::ConnectedUdp => "a connected UDP socket takes the packet path: see --packet-path",
        Exception::OwnRouting | Exception::ShowsBackend | Exception::Draining => "the socket hooks leave it alone",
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
    fn at(case: &Case, side: Side, ifindex: Option<u32>) -> Result<Self> {
        let source = case.client.address.map_or(Addr::dummy(case.to.address.is_ipv6()), Addr::from);
        let tuple = Tuple::new(AddrPort::new(source, Port(0)), case.to.address.into(), case.to.proto, side);
        let devices = case.agent.maps.devices.devices.entries()?.into_iter();
        // A bridge's flags are on its ports.
        let mut there = devices.filter(|(index, device)| [Some(*index), Some(device.routed_as)].contains(&ifindex));
        let mut device = there.next().map(|(_, device)| device).unwrap_or_default();
        device.flags.extend(there.map(|(_, port)| port.flags));
        if side == Side::INGRESS {
            device.flags.set(DeviceFlags::POD_SIDE, case.client.kind == Kind::Pod);
        }
        Ok(Self { tuple, device })
    }

    fn request<'a>(&'a self, case: &'a Case) -> Request<'a> {
        let (tuple, device, frontend) = (&self.tuple, &self.device, &case.frontend);
        Request { tuple, device, frontend, is_from_pod: case.client.is_detected, is_rerouted: false }
    }
}

/// The device that the routes lead to, if it is in the maps.
struct KnownExit<'a>(Option<&'a Device>);

impl<'a> Routes<'a> for KnownExit<'a> {
    fn exit(&mut self, _: &Rule) -> Exit<'a> {
        self.0.filter(|device| device.flags.contains(DeviceFlags::WATCHED)).map_or(Exit::Unseen, Exit::Watched)
    }

    /// A policy may go by the client's port and mark, which are unknown here.
    fn meets_ipsec(&mut self, _: &Rule) -> bool {
        false
    }
}

impl Hook {
    pub fn is_socket(&self) -> bool {
        self.place == Place::Socket
    }

    fn is_inside(&self, case: &Case) -> bool {
        self.packet.as_ref().is_none_or(|packet| packet.request(case).is_inside())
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

    /// `None` if the programs would find no route.
    pub fn way_to(&self, case: &Case, backend: &Backend) -> Result<Option<(Path, Source)>> {
        let Some(packet) = &self.packet else { return Ok(Some((Path::SOCKET, Source::Client))) };
        let exit = case.network.device_towards(backend.addr.into());
        let exit = exit.map(|ifindex| case.agent.maps.devices.devices.get(&ifindex)).transpose()?.flatten();
        // With no device of its own, the client is taken to have the same MTU.
        let mtu = if packet.device.mtu == 0 { exit.unwrap_or_default().mtu } else { packet.device.mtu };
        let device = Device { mtu, ..packet.device };
        let (request, mut routes) = (Request { device: &device, ..packet.request(case) }, KnownExit(exit.as_ref()));
        let mut way = Way::new(&packet.tuple, 0);
        way.aim_at(&case.frontend, backend);
        if self.place == Place::Ingress {
            way.plan_arrival(case.tables, &mut routes, &request, backend);
        } else if way.plan_departure(case.tables, &mut routes, &request, backend).is_err() {
            return Ok(None);
        }
        let source = match way.rule.to.src {
            _ if way.rule.has(FlowFlags::MASQUERADE) => Source::Node,
            source if way.rule.is_one_way() || source == packet.tuple.src => Source::Client,
            _ if way.rule.action == Action::ROUTE => Source::Node,
            _ => Source::Frontend,
        };
        Ok(Some((way.rule.path, source)))
    }
}
