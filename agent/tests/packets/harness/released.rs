//! The flows that 0.1.0 and 0.2.0 opened, which the programs carry but no longer open.

use bytemuck::Zeroable;
use shunt::datapath::services::plan::proto;
use shunt_common::{
    conntrack::{Entry, Queue, State, filter_slot_of, quota_of},
    flow::{Action, FlowFlags, Path, Rule, Side, Tuple},
    tcp::{Direction, Segment, TcpFlags},
};
use shunt_services::{Protocol, TrafficPolicy};

use super::{
    Hook::{In, Out},
    *,
};

/// What those releases stored for a way.
#[derive(Clone, Copy, Debug)]
pub struct Released {
    path: Path,
    flags: FlowFlags,
    /// For requests, then for replies.
    actions: [Action; 2],
    sides: [Side; 2],
}

const DNAT: Released = Released {
    path: Path::STACK,
    flags: FlowFlags::empty(),
    actions: [Action::PASS, Action::RETURN],
    sides: [Side::INGRESS, Side::EGRESS],
};

pub const RELEASED_DNAT: Way = Way {
    name: "released, from outside to a local pod",
    there: Leg::stack(&[In(UPLINK), Out(LOCAL_POD_VETH)]),
    back: Leg::stack(&[In(LOCAL_POD_VETH), Out(UPLINK)]),
    released: Some(DNAT),
    ..DIRECT
};
/// Only its first stage is stored, as when the old ingress program is still there and the new egress program already.
pub const RELEASED_MASQUERADE: Way = Way {
    name: "released, masqueraded to a local pod",
    policy: TrafficPolicy::Cluster,
    disguise: Some(NODE),
    released: Some(Released { flags: FlowFlags::MASQUERADE, ..DNAT }),
    ..RELEASED_DNAT
};
pub const RELEASED_FROM_POD: Way = Way {
    name: "released, from a pod to a remote pod",
    client: CLIENT_POD,
    frontend: (CLUSTER_IP, SERVICE_PORT),
    disguise: None,
    there: Leg::stack(&[In(CLIENT_POD_VETH), Out(UPLINK)]),
    back: Leg::stack(&[In(UPLINK), Out(CLIENT_POD_VETH)]),
    released: Some(Released { actions: [Action::PASS; 2], ..DNAT }),
    ..SNAT
};
pub const RELEASED_HAIRPIN: Way = Way {
    name: "released, from a pod to itself",
    client: LOCAL_POD,
    backend: LOCAL_POD,
    disguise: Some(CLUSTER_IP),
    there: Leg::redirected(&[In(LOCAL_POD_VETH)], 0),
    back: Leg::redirected(&[In(LOCAL_POD_VETH)], 0),
    released: Some(Released { path: Path::HAIRPIN, actions: [Action::REFLECT; 2], sides: [Side::INGRESS; 2], ..DNAT }),
    ..RELEASED_FROM_POD
};
pub const RELEASED_FROM_NODE: Way = Way {
    name: "released, from the node to a remote pod",
    client: NODE,
    disguise: Some(NODE),
    there: Leg::redirected(&[Out(UPLINK)], 0),
    back: Leg::redirected(&[In(UPLINK)], 0),
    released: Some(Released {
        path: Path::NODE,
        actions: [Action::ROUTE, Action::INJECT],
        sides: [Side::EGRESS, Side::INGRESS],
        ..DNAT
    }),
    ..RELEASED_FROM_POD
};

impl Node {
    /// Stores what the release made of a flow's first packet. The flow gets a ticket only when it closes.
    pub(super) fn inherit(&self, first: &Packet, way: Way, released: Released, protocol: Protocol) {
        let (Released { path, flags, actions, sides }, hook) = (released, way.there.hooks[0]);
        let (flows, proto, now) = (&self.maps.flows, proto(protocol), self.now());
        let source = if path == Path::HAIRPIN { (first.dst.ip(), first.src.port()).into() } else { first.src };
        let key = Tuple::new(first.src.into(), first.dst.into(), proto, sides[0]);
        let to = Tuple::new(source.into(), self.at(way.backend, BACKEND_PORT).into(), proto, sides[1]);
        let rule = Rule { to, ifindex: hook.device().0.into(), action: actions[0], path, flags };
        let (_, frontend) = self.maps.tables().unwrap().find_frontend(first.dst.into(), proto).unwrap();
        let shared = Entry { service: frontend.id, opened_at: now, ..Entry::zeroed() };
        let syn = Segment { seq: CLIENT_SEQ - 1, ack: 0, payload: 0, flags: TcpFlags::SYN };
        let original = Entry {
            rule,
            direction: Direction::starting_with(&syn, now),
            state: State::OPENING.0.into(),
            queue: Queue::LIVE.0.into(),
            ..shared
        };
        let frame = hook.frame(true, &[]);
        let reply = Entry {
            rule: Rule { to: key.reversed(), action: actions[1], flags: flags | FlowFlags::REPLY, ..rule },
            direction: Direction::unseen(now),
            macs: bytemuck::pod_read_unaligned(&[&frame[6..12], &frame[..6]].concat()),
            ..shared
        };
        let generation = flows.read_settings().unwrap().generation;
        for (key, entry) in [(key, original), (to.reversed(), reply)] {
            flows.server_filter.put(&filter_slot_of(&key, &entry.rule), &generation).unwrap();
            assert!(flows.conntrack.put_new(&key, &entry).unwrap());
        }
        let mut usage = self.usage(proto);
        usage.flows[usize::from(State::OPENING.0)] += 1;
        flows.usage.put(&quota_of(proto), &usage).unwrap();
    }
}
