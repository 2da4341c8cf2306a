//! Which hook takes a packet for a frontend, and which way its flow goes to the backend.

use super::tables::Tables;
use crate::{
    addr::Addr,
    flow::{Action, FLIPPED_PORT_BIT, FlowFlags, Path, Rule, Side, Tuple},
    node::{ConfigFlags, Device, DeviceFlags},
    routing::RoutingFlags,
    service::{Backend, BackendFlags, Frontend, FrontendFlags, FrontendKind, RangeKey},
    wire::Proto,
};

/// A new flow's first packet, at one hook of one device.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub tuple: &'a Tuple,
    pub device: &'a Device,
    pub frontend: &'a Frontend,
    /// What [`is_from_pod`] says.
    pub is_from_pod: bool,
    /// The flow skipped the stack until the node's routing changed, and is opened again.
    pub is_rerouted: bool,
}

/// How the node's routes lead to a backend.
#[derive(Clone, Copy)]
pub enum Exit<'a> {
    /// By this device, where replies would be seen.
    Watched(&'a Device),
    /// By a device with no programs, or not at all.
    Unseen,
    /// By a way that only the stack can take.
    Stack,
}

/// What the kernel says of a flow with this rule.
pub trait Routes<'a> {
    fn exit(&mut self, rule: &Rule) -> Exit<'a>;
    /// Whether IPsec covers the backend, or its node, whose address is in `rule.to.src`.
    fn meets_ipsec(&mut self, rule: &Rule) -> bool;
}

/// The way of a new flow.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Way {
    /// For the client's packets.
    pub rule: Rule,
    pub reply_action: Action,
    /// The flow needs another source port.
    pub moves_port: bool,
}

/// There is no route by which the backend's replies could be translated back.
#[derive(Debug)]
pub struct NoRoute;

/// kube-proxy's local-traffic detector.
#[inline(always)]
pub fn is_from_pod(tables: &impl Tables, tuple: &Tuple, device: &Device) -> bool {
    tuple.side == Side::INGRESS && device.flags.contains(DeviceFlags::DETECTED)
        || tables.is_listed(RangeKey::PODS, &tuple.src)
}

impl Request<'_> {
    #[inline(always)]
    fn is_at(&self, flags: DeviceFlags) -> bool {
        self.device.flags.intersects(flags)
    }

    #[inline(always)]
    fn is_arriving(&self) -> bool {
        self.tuple.side == Side::INGRESS
    }

    /// The client gets the backends of pods and the node.
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        !self.is_arriving() || self.is_from_pod
    }

    /// The way out catches the node's own packets, and those that came by a device with no programs.
    #[inline(always)]
    pub fn is_for_this_hook(&self, tables: &impl Tables) -> bool {
        let Tuple { src, dst, .. } = self.tuple;
        let is_wanted = if self.is_arriving() {
            (self.is_at(DeviceFlags::POD_SIDE) || tables.config().flags.contains(ConfigFlags::SERVE_OUTSIDE))
                && !dst.is_loopback()
        } else {
            self.frontend.kind == FrontendKind::CLUSTER_IP
                || self.is_from_pod
                || src.is_loopback()
                || tables.is_own_address(src)
        };
        is_wanted && src.is_unicast() && !tables.is_draining()
    }

    /// Clients inside the cluster get SNAT: their own node's NAT must see the replies come from where it sent to.
    #[inline(always)]
    pub fn suits_dsr(&self, tables: &impl Tables) -> bool {
        self.frontend.has(FrontendFlags::DSR)
            && !(self.is_from_pod
                || self.is_rerouted
                || self.is_at(DeviceFlags::POD_SIDE)
                || tables.is_listed(RangeKey::NODES, &self.tuple.src)
                || tables.is_listed(RangeKey::CLUSTER_PODS, &self.tuple.src))
    }

    #[inline(always)]
    fn needs_masquerade(&self, tables: &impl Tables) -> bool {
        if self.frontend.kind != FrontendKind::CLUSTER_IP {
            return !self.frontend.has(FrontendFlags::LOCAL_POLICY);
        }
        let detects = if self.tuple.is_v6() { ConfigFlags::DETECTS_V6_PODS } else { ConfigFlags::DETECTS_V4_PODS };
        let flags = tables.config().flags;
        flags.contains(ConfigFlags::MASQUERADE_ALL) || flags.contains(detects) && !self.is_from_pod
    }

    #[inline(always)]
    fn is_from_overlay(&self) -> bool {
        self.is_at(DeviceFlags::TUNNEL) && !self.is_at(DeviceFlags::L3)
    }

    /// As far as this node can tell, the client is no pod, and NetworkPolicy knows it only by its address.
    #[inline(always)]
    fn is_from_outside(&self) -> bool {
        self.frontend.kind != FrontendKind::CLUSTER_IP
            && !(self.is_from_pod || self.is_rerouted || self.is_at(DeviceFlags::POD_SIDE) || self.is_from_overlay())
    }

    /// IPv4 datagrams and SCTP may count on a router to cut them up, which the stack does and a redirect does not.
    #[inline(always)]
    fn can_need_fragments(&self) -> bool {
        self.tuple.proto != Proto::TCP && !self.tuple.is_v6()
    }
}

impl Way {
    /// Leaves the packet as it is.
    #[inline(always)]
    pub fn new(tuple: &Tuple, ifindex: u32) -> Self {
        let mut rule = Rule { to: *tuple, ifindex, action: Action::PASS, path: Path::REMAP, flags: FlowFlags::empty() };
        rule.to.side = if tuple.side == Side::INGRESS { Side::EGRESS } else { Side::INGRESS };
        Self { rule, reply_action: Action::PASS, moves_port: false }
    }

    /// DNAT.
    #[inline(always)]
    pub fn aim_at(&mut self, frontend: &Frontend, backend: &Backend) {
        (self.rule.to.dst, self.rule.to.dst_port) = (backend.addr, backend.port);
        self.rule.flags.set(FlowFlags::NODE_PORT, frontend.kind == FrontendKind::NODE_PORT);
    }

    #[inline(always)]
    pub fn masquerade(&mut self, source: Addr) {
        (self.rule.to.src, self.moves_port) = (source, true);
    }

    /// For a client whose packet has just arrived at the node. Follows [`Self::aim_at`].
    #[inline(always)]
    pub fn plan_arrival<'a>(
        &mut self,
        tables: &impl Tables,
        routes: &mut impl Routes<'a>,
        request: &Request,
        backend: &Backend,
    ) {
        let (tuple, is_pod_side) = (request.tuple, request.is_at(DeviceFlags::POD_SIDE));
        let is_host = tables.is_own_address(&backend.addr);
        let is_local = is_host || backend.flags.contains(BackendFlags::LOCAL);
        self.rule.path = Path::STACK;
        if !is_pod_side {
            self.reply_action = Action::RETURN;
        }
        let is_hairpin = backend.addr == tuple.src && (is_pod_side || is_local);
        // An ipvlan's parent cannot send a packet back to the pod that it came from.
        if is_hairpin && !request.is_at(DeviceFlags::IPVLAN_PARENT) {
            (self.rule.path, self.rule.action, self.reply_action) = (Path::HAIRPIN, Action::REFLECT, Action::REFLECT);
            self.rule.to.side = Side::INGRESS;
            return self.masquerade(tuple.dst);
        }
        let is_direct = is_local && !is_host && !is_hairpin && request.is_from_outside();
        if request.suits_dsr(tables) {
            if is_local {
                self.rule.path = Path::DSR_BACKEND;
                if is_direct {
                    self.go_direct(tables, routes, request, false);
                }
                return;
            }
            self.rule.to.src = tables.node_address(backend.node, tuple.is_v6());
            if self.rule.to.src != Addr::ZERO && !routes.meets_ipsec(&self.rule) {
                (self.rule.path, self.rule.action) = (Path::DSR_ENTRY, Action::ENCAPSULATE);
                return;
            }
            self.rule.to.src = tuple.src;
        }
        if is_direct && self.go_direct(tables, routes, request, request.needs_masquerade(tables)) {
            self.rule.path = Path::DIRECT;
            return;
        }
        if is_host || !(request.needs_masquerade(tables) || is_hairpin || request.is_rerouted) {
            return;
        }
        // A pod's traffic, in or out, goes through the stack so that NetworkPolicy sees it. So does an overlay's, whose
        // replies may need a route's `encap`.
        if !(is_local || is_pod_side || request.is_from_overlay())
            && let Exit::Watched(exit) = self.exit(tables, routes)
            && (!request.can_need_fragments() || exit.mtu == request.device.mtu)
            && self.masquerade_by_route(exit)
        {
            (self.rule.path, self.rule.to.side, self.reply_action) = (Path::SNAT, Side::INGRESS, Action::RETURN);
        } else {
            self.rule.flags |= FlowFlags::MASQUERADE;
            // Between the two stages the tuple must not be one that a direct connection would have.
            self.moves_port = true;
        }
    }

    /// For a client whose packet another node has encapsulated. Follows [`Self::aim_at`].
    #[inline(always)]
    pub fn plan_decapsulation<'a>(&mut self, tables: &impl Tables, routes: &mut impl Routes<'a>, request: &Request) {
        self.rule.path = Path::DSR_BACKEND;
        if !tables.is_own_address(&self.rule.to.dst) && self.go_direct(tables, routes, request, false) {
            // The request came from the entry node, which is not the way back.
            self.reply_action = Action::ROUTE;
        }
    }

    /// With `--routing direct`, takes the flow past the stack to a local pod. Returns whether it can.
    #[inline(always)]
    fn go_direct<'a>(
        &mut self,
        tables: &impl Tables,
        routes: &mut impl Routes<'a>,
        request: &Request,
        masquerades: bool,
    ) -> bool {
        const UNSUITED: DeviceFlags = DeviceFlags::STACKED.union(DeviceFlags::IPVLAN_PARENT).union(DeviceFlags::TUNNEL);
        if tables.routing().contains(RoutingFlags::DIRECT)
            && let Exit::Watched(exit) = self.exit(tables, routes)
            && !exit.flags.intersects(UNSUITED)
            && (!request.can_need_fragments() || exit.mtu == request.device.mtu)
            && (!masquerades || self.masquerade_by_route(exit))
        {
            (self.rule.action, self.rule.to.side) = (Action::ROUTE, Side::INGRESS);
            self.rule.flags |= FlowFlags::DIRECT;
        }
        self.rule.has(FlowFlags::DIRECT)
    }

    /// For a client on the node, or behind a device with no programs, whose packet is about to leave.
    #[inline(always)]
    pub fn plan_departure<'a>(
        &mut self,
        tables: &impl Tables,
        routes: &mut impl Routes<'a>,
        request: &Request,
        backend: &Backend,
    ) -> Result<(), NoRoute> {
        (self.rule.path, self.reply_action) = (Path::NODE, Action::INJECT);
        let is_host = tables.is_own_address(&backend.addr);
        if !is_host {
            self.rule.flags.set(FlowFlags::STAYS_ON_NODE, backend.flags.contains(BackendFlags::LOCAL));
            match self.exit(tables, routes) {
                Exit::Watched(exit) if self.masquerade_by_route(exit) => return Ok(()),
                Exit::Stack => {}
                _ if self.rule.has(FlowFlags::STAYS_ON_NODE) => {}
                _ => return Err(NoRoute),
            }
            self.rule.flags |= FlowFlags::MASQUERADE;
        }
        // The packet enters the stack again, from a source whose replies are routed out to the programs. The frontend
        // is such a source, unless it is the node's own address.
        let needs_other_source = !is_host && request.is_at(DeviceFlags::LOOPBACK);
        self.rule.action = if needs_other_source { Action::REENTER } else { Action::REFLECT };
        self.rule.to.side = Side::EGRESS;
        self.masquerade(if needs_other_source { Addr::dummy(request.tuple.is_v6()) } else { request.tuple.dst });
        Ok(())
    }

    /// Gives netfilter a DNAT to make, if the firewall wants one of a packet that enters the stack as if from outside.
    #[inline(always)]
    pub fn suit_firewall(&mut self, tables: &impl Tables, tuple: &Tuple, device: &Device) {
        let is_arriving = tuple.side == Side::INGRESS;
        let meets_firewall = match self.rule.action {
            Action::PASS => is_arriving && !device.flags.contains(DeviceFlags::POD_SIDE),
            Action::REFLECT => !is_arriving && !device.flags.contains(DeviceFlags::LOOPBACK),
            action => action == Action::REENTER,
        };
        if tables.routing().contains(RoutingFlags::NETFILTER_DNAT) && self.rule.path.is_to_frontend() && meets_firewall
        {
            self.rule.to.dst_port = self.rule.to.dst_port.xor(FLIPPED_PORT_BIT);
            self.rule.flags |= FlowFlags::PORT_FLIPPED;
        }
    }

    #[inline(always)]
    fn exit<'a>(&self, tables: &impl Tables, routes: &mut impl Routes<'a>) -> Exit<'a> {
        if must_cross_stack(tables, &self.rule) { Exit::Stack } else { routes.exit(&self.rule) }
    }

    /// Sends the flow straight to the device that leads to the backend, if that has an address.
    #[inline(always)]
    fn masquerade_by_route(&mut self, exit: &Device) -> bool {
        let source = exit.source.of(self.rule.to.is_v6());
        if source != Addr::ZERO {
            self.rule.action = Action::ROUTE;
            self.masquerade(source);
        }
        source != Addr::ZERO
    }
}

/// The node's marks, rules or IPsec policies could concern the flow.
#[inline(always)]
pub fn must_cross_stack(tables: &impl Tables, rule: &Rule) -> bool {
    tables.routing().contains(RoutingFlags::STACK) && !rule.has(FlowFlags::STAYS_ON_NODE.union(FlowFlags::DIRECT))
}
