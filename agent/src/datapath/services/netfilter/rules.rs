//! The chains of shunt's nftables table. They depend on the node's settings, and on no Service.

use std::ops::{Add, RangeInclusive};

use ipnet::{IpNet, Ipv4Net};
use shunt_common::{
    netfilter::{DSR_MARK, DSR_ZONE, Directive, MASQUERADE_MARK, TUNNEL_ENTRY_PORT},
    node::AGENT_SOCKET_PRIORITY,
    wire::Proto,
};
use shunt_services::Family;

use super::{
    expression::*,
    fallback::MOST_EVEN_SLOTS,
    sets::{FAMILIES, Role, Set},
};

pub const LOOPBACK: IpNet = IpNet::V4(Ipv4Net::new_assert(std::net::Ipv4Addr::new(127, 0, 0, 0), 8));
const PROTOCOLS: [Proto; 3] = [Proto::TCP, Proto::UDP, Proto::SCTP];
const FRONTENDS: [Role; 3] = [Role::ClusterIps, Role::ExternalIps, Role::NodePorts];
const SERVED: [Role; 2] = [Role::Served, Role::ServedNodePorts];
/// VXLAN has 4789 or 8472, and Geneve 6081.
const ABOVE_TUNNEL_PORTS: RangeInclusive<u16> = 8473..=u16::MAX;
const STATUS_ANSWERED: u32 = 1 << 1;
const STATUS_DNAT: u32 = 1 << 5;
const STATE_INVALID: u32 = 1;
const STATES_ESTABLISHED_OR_RELATED: u32 = 0b110;

pub struct Chain {
    pub name: &'static str,
    /// A base chain's type, hook and priority.
    pub hook: Option<(&'static str, i32, i32)>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// kube-proxy's local-traffic detector.
    pub pod_ranges: Vec<IpNet>,
    pub pod_devices: Option<String>,
    pub devices: Vec<String>,
    pub exclude_devices: Vec<String>,
    pub serves_outside: bool,
    /// Netfilter does not translate a reply that it takes for invalid, and the reset that this draws ends the connection.
    /// A SYN-ACK is let through: it is invalid wherever its SYN has gone round the node's stack, as to an ipvlan pod.
    pub drops_invalid: bool,
    /// The loopback addresses that serve NodePorts.
    pub loopback: Vec<IpNet>,
    pub dsr_port: u16,
    pub has_port_ranges: bool,
}

impl Settings {
    fn sets(&self, roles: &[Role]) -> Vec<Set> {
        let mut sets = Vec::from_iter(roles.iter().flat_map(|role| role.sets(self.has_port_ranges)));
        sets.sort_by_key(|set| set.is_ranged());
        sets
    }
}

fn chain(name: &'static str, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name, hook: None, rules: rules.into_iter().collect() }
}

pub fn base(name: &'static str, hook: (&'static str, i32, i32), rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { hook: Some(hook), ..chain(name, rules) }
}

fn is_directed() -> Rule {
    PRIORITY.has(Directive::OURS_MASK, Directive::OURS)
}

fn is(directive: Directive) -> Rule {
    PRIORITY.is(&directive.0.to_ne_bytes())
}

fn give(directive: Directive) -> Rule {
    constant(&directive.0.to_ne_bytes()) + set_priority()
}

fn obey_masquerade() -> Rule {
    PRIORITY.has_any(Directive::MASQUERADE) + set_mark(MASQUERADE_MARK, true)
}

/// The fields by which a frontend is found in this set.
fn frontend(set: Set) -> Vec<Field> {
    let has_address = !matches!(set.role(), Role::NodePorts | Role::ServedNodePorts | Role::NodePortSlots);
    has_address.then_some(addresses(set.family()).destination).into_iter().chain([PROTOCOL, PORT]).collect()
}

/// The packet is for a frontend in this set.
fn is_for(set: Set) -> Rule {
    family(set.family()) + key(&frontend(set)) + is_in(set, true)
}

/// Anyone may set a priority, so it counts only on a packet for a frontend. With DSR, a NodePort's address is another
/// node's.
fn if_served(settings: &Settings, test: Rule, action: Rule) -> impl Iterator<Item = Rule> + use<> {
    settings.sets(&SERVED).into_iter().map(move |set| test.clone() + is_for(set) + action.clone())
}

/// Takes the frontend's own directive, if the packet is for one in this set.
fn fall_back(set: Set, masquerades: bool) -> Rule {
    let of = set.family();
    let at_node = addresses(of).destination.load() + is_in(Role::NodeAddresses.of(of), true);
    family(of)
        + if set.role() == Role::NodePorts { at_node } else { Rule::default() }
        + take_directive(set, masquerades)
}

fn take_directive(set: Set, masquerades: bool) -> Rule {
    let mark = if masquerades { set_mark(MASQUERADE_MARK, true) } else { Rule::default() };
    key(&frontend(set)) + look_up(set) + set_priority() + mark + goto("choose")
}

fn fall_back_on(settings: &Settings, roles: &[Role], masquerades: bool) -> Vec<Rule> {
    settings.sets(roles).into_iter().map(|set| fall_back(set, masquerades)).collect()
}

/// The chains that every node has. The NAT chains come before kube-proxy's and the CNI's.
pub fn chains(settings: &Settings, is_draining: bool) -> Vec<Chain> {
    let (dnat, snat) = (libc::NF_IP_PRI_NAT_DST - 10, libc::NF_IP_PRI_NAT_SRC - 10);
    vec![
        base("prerouting", ("nat", libc::NF_INET_PRE_ROUTING, dnat), prerouting(settings)),
        base("output", ("nat", libc::NF_INET_LOCAL_OUT, dnat), output(settings)),
        base("postrouting", ("nat", libc::NF_INET_POST_ROUTING, snat), postrouting()),
        base("input", ("filter", libc::NF_INET_LOCAL_IN, -10), [guard_loopback()]),
        base(
            "forward",
            ("filter", libc::NF_INET_FORWARD, -10),
            settings.drops_invalid.then(|| STATE.has_any(STATE_INVALID) + tcp_syn(false) + discard()),
        ),
        draining(is_draining),
        chain("directed", if_served(settings, Rule::default(), goto("translate"))),
        chain("from_pod", from_pod(settings)),
        chain("mid_stream", fall_back_on(settings, &FRONTENDS[1..], true)),
        chain("choose", choose(settings)),
        chain("slot", slot(settings)),
        chain("translate", translate(settings)),
        chain("hide_source", hide_source()),
    ]
}

pub fn draining(is_draining: bool) -> Chain {
    chain("draining", is_draining.then(accept))
}

fn prerouting(settings: &Settings) -> Vec<Rule> {
    let mut rules = vec![
        is(Directive::PASS) + accept(),
        is_directed() + jump("directed"),
        is(Directive::DROP) + discard(),
        jump("draining"),
    ];
    rules.extend(settings.exclude_devices.iter().map(|name| arrives_by(name, true) + accept()));
    rules.extend(
        settings.devices.iter().map(|name| arrives_by(name, false)).reduce(Rule::add).map(|rule| rule + accept()),
    );

    let in_range = |range: &IpNet| {
        let of = Family::of(range.addr());
        family(of) + addresses(of).source.is_within(*range, true)
    };
    let pods =
        settings.pod_ranges.iter().map(in_range).chain(settings.pod_devices.iter().map(|name| arrives_by(name, true)));
    rules.extend(pods.map(|is_pod| is_pod + goto("from_pod")));
    for set in settings.sets(&[Role::ClusterIps]) {
        let detects = settings.pod_devices.is_some()
            || settings.pod_ranges.iter().any(|range| Family::of(range.addr()) == set.family());
        // With no detector, anyone may be a pod.
        rules.extend((settings.serves_outside || !detects).then(|| fall_back(set, detects)));
    }
    // The programs skip these segments. Some backend must see one, to tell the client that its connection is gone.
    rules.extend(settings.serves_outside.then(|| tcp_syn(false) + goto("mid_stream")));
    rules
}

fn output(settings: &Settings) -> Vec<Rule> {
    let mut rules = vec![is_directed() + jump("directed"), jump("draining")];
    rules.extend(fall_back_on(settings, &FRONTENDS[..1], true));
    rules.push(PRIORITY.is(&AGENT_SOCKET_PRIORITY.to_ne_bytes()) + accept());
    rules.extend(fall_back_on(settings, &FRONTENDS[1..], true));
    let to_loopback = |range: &IpNet| family(Family::V4) + addresses(Family::V4).destination.is_within(*range, true);
    rules.extend(
        settings.loopback.iter().map(|range| to_loopback(range) + take_directive(Role::NodePorts.of(Family::V4), true)),
    );
    rules
}

fn postrouting() -> Vec<Rule> {
    // A tunnel's outer packet would inherit the mark.
    let marked = MARK.has_any(MASQUERADE_MARK) + set_mark(MASQUERADE_MARK, false) + goto("hide_source");
    let hairpin = |of| {
        let Addresses { source, destination, .. } = addresses(of);
        let to_itself = key(&[source, destination]) + is_in(Role::Hairpins.of(of), true);
        STATUS.has_any(STATUS_DNAT) + family(of) + to_itself + goto("hide_source")
    };
    [marked].into_iter().chain(FAMILIES.map(hairpin)).collect()
}

/// CNIs keep conntrack off UDP to their tunnel's port, so a flow that drew that port would get no reply. The kernel gives
/// a client with a privileged port another such, which NFS servers ask for.
fn hide_source() -> [Rule; 2] {
    let is_unprivileged = SOURCE_PORT.is_at_least(&1024_u16.to_be_bytes());
    [protocol(Proto::UDP) + is_unprivileged + masquerade_within(ABOVE_TUNNEL_PORTS), masquerade()]
}

/// NodePorts on localhost need `route_localnet`, which would open the node's loopback ports to its neighbours.
fn guard_loopback() -> Rule {
    let Addresses { source, destination, .. } = addresses(Family::V4);
    let from_outside = family(Family::V4) + destination.is_within(LOOPBACK, true) + source.is_within(LOOPBACK, false);
    from_outside + STATE.has(STATES_ESTABLISHED_OR_RELATED, 0) + STATUS.has(STATUS_DNAT, 0) + discard()
}

fn from_pod(settings: &Settings) -> impl Iterator<Item = Rule> {
    let unguarded = |set: Set| {
        let directive = key(&frontend(set)) + look_up(set.as_role(Role::ExternalIps)) + set_priority();
        let without_guard = PRIORITY.load() + keep(!Directive::GUARDED) + set_priority();
        is_for(set) + directive + without_guard + goto("choose")
    };
    settings.sets(&[Role::OpenToPods]).into_iter().map(unguarded).chain(fall_back_on(settings, &FRONTENDS, false))
}

/// For a directive that comes from the frontend's element.
fn choose(settings: &Settings) -> Vec<Rule> {
    let guard = |of| {
        let is_not_in = |set| key(&[frontend(set), vec![addresses(of).source]].concat()) + is_in(set, false);
        let sets = settings.sets(&[Role::Admitted]).into_iter().filter(|set| set.family() == of);
        sets.map(is_not_in).fold(PRIORITY.has_any(Directive::GUARDED) + family(of), Rule::add) + discard()
    };
    let draw =
        |count| PRIORITY.has(Directive::NUMBER_MASK, count) + random_below(count) + set_priority() + goto("slot");
    let draws = (2..=MOST_EVEN_SLOTS).chain([Directive::MOST_SLOTS]).map(draw);
    FAMILIES.map(guard).into_iter().chain([obey_masquerade()]).chain(draws).chain([goto("translate")]).collect()
}

fn slot(settings: &Settings) -> Vec<Rule> {
    let rule = |set: Set| {
        let slot = key(&[frontend(set), vec![PRIORITY]].concat());
        family(set.family()) + slot + look_up(set) + set_priority() + goto("translate")
    };
    let rules = || settings.sets(&[Role::Slots, Role::NodePortSlots]).into_iter().map(rule);
    // The agent may have removed the slot since the draw. The first one is always there.
    rules().chain([give(Directive(0))]).chain(rules()).chain([discard()]).collect()
}

fn translate(settings: &Settings) -> Vec<Rule> {
    let backend = |set| PRIORITY.load() + keep(Directive::NUMBER_MASK) + look_up(set);
    let to_backend = |of, proto| family(of) + protocol(proto) + backend(Role::Backends.of(of)) + dnat(of);
    let to_same_port = |of| family(of) + backend(Role::BackendAddresses.of(of)) + dnat_to_address(of);
    let is_rejected = || PRIORITY.has(Directive::NUMBER_MASK, Directive::REJECT.0 & Directive::NUMBER_MASK);
    let mut rules = vec![obey_masquerade()];
    rules.extend(PROTOCOLS.into_iter().flat_map(|proto| FAMILIES.map(|of| to_backend(of, proto))));
    rules.extend(FAMILIES.into_iter().filter(|_| settings.has_port_ranges).map(to_same_port));
    rules.extend([
        is_rejected() + protocol(Proto::TCP) + reject_with_reset(),
        is_rejected() + reject_with_icmp(),
        discard(),
    ]);
    rules
}

/// A DSR packet with [`Directive::ASK`] crosses the stack as if netfilter carried its flow, so that the firewall judges
/// it. If it gets through, its NAT is undone, and the egress program takes it.
pub fn dsr_chains(settings: &Settings) -> Vec<Chain> {
    let dsr_port = settings.dsr_port;
    let asks = || PRIORITY.has(Directive::OURS_MASK | Directive::ASK, Directive::OURS | Directive::ASK);
    let is_to = |port: u16| protocol(Proto::UDP) + PORT.is(&port.to_be_bytes());
    let early = |kind, priority| (kind, libc::NF_INET_PRE_ROUTING, priority);
    let enter_tunnel = is(Directive::TUNNEL) + is_to(TUNNEL_ENTRY_PORT.number()) + dnat_to_port(dsr_port);
    // As in `directed`, a priority alone counts for nothing.
    let marks = [asks() + STATUS.has_any(STATUS_DNAT), is(Directive::TUNNEL) + is_to(dsr_port)];
    let marks = marks.map(|test| test + set_mark(DSR_MARK, true));
    let zones = if_served(settings, asks() + tcp_syn(true), set_zone(DSR_ZONE));
    // A `FORWARD` policy lets through what bears either mark. Both together ask for nothing else.
    let both = MASQUERADE_MARK | DSR_MARK;
    let is_local = PRIORITY.has(Directive::OURS_MASK | Directive::LOCAL_DSR, Directive::OURS | Directive::LOCAL_DSR);
    let entering = if_served(settings, is_local, set_mark(both, true)).chain([enter_tunnel]);
    // Datagrams go by the kernel's entry once shunt no longer carries their flow, so that entry must be a working one.
    let leaving = [
        MARK.has(DSR_MARK, 0) + accept(),
        MARK.has(both, both) + set_mark(both, false) + accept(),
        protocol(Proto::TCP) + accept(),
        is_to(dsr_port) + accept(),
        goto("hide_source"),
    ];
    let last = ("filter", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC + 100);

    let mut marked = vec![is_to(dsr_port) + set_mark(DSR_MARK, false) + give(Directive::TUNNEL) + accept()];
    // An answer shows that netfilter carries this flow.
    let mut restore = vec![set_mark(DSR_MARK, false), STATUS.has_any(STATUS_ANSWERED) + give(Directive(0)) + accept()];
    for of in FAMILIES {
        let Addresses { source, original_source, original_destination, .. } = addresses(of);
        let to_own_address = |set| key(&[original_destination, PROTOCOL, ORIGINAL_PORT]) + look_up(set);
        let own_addresses = settings.sets(&[Role::DsrIps]).into_iter().filter(|set| set.family() == of);
        let to_node_port = key(&[PROTOCOL, ORIGINAL_PORT]) + is_in(Role::ServedNodePorts.of(of), true);
        for admitted in own_addresses
            .map(to_own_address)
            .chain([to_node_port + original_destination.load() + look_up(Role::DsrNodeAddresses.of(of))])
        {
            let hand_back = admitted + set_priority() + goto("dsr_restore");
            marked.extend(PROTOCOLS.map(|proto| family(of) + protocol(proto) + hand_back.clone()));
        }
        restore.push(family(of) + copy(original_source, source, Checksum::of_addresses(of)));
    }
    restore.extend(PROTOCOLS.map(|proto| {
        let sums = Checksum::of_ports(proto);
        protocol(proto) + copy(ORIGINAL_SOURCE_PORT, SOURCE_PORT, sums) + copy(ORIGINAL_PORT, PORT, sums)
    }));
    vec![
        base("dsr_zone", early("filter", libc::NF_IP_PRI_CONNTRACK - 50), zones),
        base("dsr_enter", early("nat", libc::NF_IP_PRI_NAT_DST - 11), entering),
        base("dsr_source", ("nat", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC - 11), leaving),
        base("dsr_mark", early("filter", libc::NF_IP_PRI_NAT_DST + 1), marks),
        base("dsr_leave", last, [MARK.has_any(DSR_MARK) + goto("dsr_marked")]),
        chain("dsr_marked", marked),
        chain("dsr_restore", restore),
    ]
}
