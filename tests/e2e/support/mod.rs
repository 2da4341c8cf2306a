//! What several topics share.

use std::{env, net::SocketAddr};

use shunt_lab::*;

pub mod foreign;
pub mod kube_proxy;
pub mod pins;
pub mod tun;

/// One client for each way through the datapath, in each family. The Service must be a load balancer.
pub fn every_path<'a>(lab: &'a Lab, service: &Service) -> Vec<Dial<'a>> {
    let of = |family| {
        [
            lab.client.dial(service.cluster_ip(family)),
            lab.n1.dial(service.cluster_ip(family)),
            lab.vm.dial(service.cluster_ip(family)),
            lab.outside.dial(service.node_port(&lab.n1, family)),
            lab.outside.dial(service.load_balancer(family)),
        ]
    };
    FAMILIES.into_iter().flat_map(of).collect()
}

/// The clients that only the packet path sees. The Service must have a node port.
pub fn packet_paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Dial<'a>> {
    let of = |family| [lab.vm.dial(service.cluster_ip(family)), lab.outside.dial(service.node_port(&lab.n1, family))];
    FAMILIES.into_iter().flat_map(of).collect()
}

/// Long-lived TCP connections and UDP flows, several on each path so that they meet every backend.
pub struct Flows {
    pub streams: Vec<Stream>,
    pub datagrams: Vec<UdpFlow>,
}

impl Flows {
    #[track_caller]
    pub fn open(paths: &[Dial]) -> Self {
        let several = || paths.iter().flat_map(|&path| [path; 3]);
        let datagrams = paths.iter().flat_map(|path| [path.udp(), path.connected_udp()]).collect();
        Self { streams: several().map(Dial::tcp).collect(), datagrams }
    }

    /// Probes that fail if a flow breaks or changes its backend.
    #[track_caller]
    pub fn probes(&self) -> Vec<Probe<'_>> {
        self.streams.iter().map(Stream::probe).chain(self.datagrams.iter().map(UdpFlow::probe)).collect()
    }
}

pub fn new_connections<'a>(paths: &[Dial<'a>]) -> Vec<Probe<'a>> {
    paths.iter().map(|path| path.probe()).collect()
}

/// Asserts that old flows last and new connections succeed on all these paths, throughout `disturbance`.
#[track_caller]
pub fn undisturbed(paths: &[Dial], disturbance: impl FnOnce()) {
    let flows = Flows::open(paths);
    without_a_failure(flows.probes().into_iter().chain(new_connections(paths)).collect(), disturbance);
}

/// Asserts that the backend sees this client as an address of `node`, with TCP and UDP.
#[track_caller]
pub fn assert_masqueraded(dial: Dial, node: &Node) {
    for seen in [dial.tcp().reply, dial.udp().ask()] {
        assert!(node.owns(seen.client.ip()), "{dial} was seen as {}, not as {}", seen.client, node.name);
    }
}

/// Asserts that the backend sees this client's own address, with TCP and UDP.
#[track_caller]
pub fn assert_source_kept(dial: Dial) {
    for seen in [dial.tcp().reply, dial.udp().ask()] {
        assert_eq!(seen.client.ip(), dial.host.ip(Family::of(dial.to.ip())), "the source of {dial}");
    }
}

/// Asserts that no backend answers. The socket path refuses what the packet path drops.
#[track_caller]
pub fn assert_unanswered(dial: Dial) {
    let outcome = dial.outcome();
    assert!(matches!(outcome, Outcome::Dropped | Outcome::Refused), "{dial}: {outcome:?}");
}

/// One of the outside client's sixteen addresses, with any port.
pub fn outside_address(lab: &Lab, family: Family, index: u32) -> SocketAddr {
    SocketAddr::new(lab.outside.addresses.plus(index).of(family), 0)
}

/// A source port that no other story has used, and that no kernel picks by itself.
pub fn fresh_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(20_000);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

/// A number from the environment, or the usual one.
pub fn setting(name: &str, usual: u64) -> u64 {
    env::var(name).map_or(usual, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Makes a host believe that its links towards `target` carry only 1,300 bytes, until the result is dropped.
pub fn narrow_hop(host: &Host, target: &Host) -> Vec<Undo> {
    let narrow = |family| {
        let ip = target.ip(family);
        let route = &host.try_run(&format!("ip -j route get {ip}")).json()[0];
        let via = route["gateway"].as_str().map(|gateway| format!("via {gateway} onlink")).unwrap_or_default();
        let route = format!("{ip} dev {} {via} table 100", route["dev"].as_str().unwrap());
        let rule = format!("ip {} rule", family.pick("-4", "-6"));
        host.temporarily(
            &format!("ip route add {route} mtu lock 1300; {rule} add to {ip} table 100"),
            &format!("{rule} del to {ip} table 100; ip route del {route}"),
        )
    };
    FAMILIES.map(narrow).into()
}

/// Whether a pod's fragments keep their size on their way off its node. A bridge with netfilter cuts IPv6 datagrams
/// anew at its own MTU, so they cannot cross a narrower hop, with or without a proxy.
pub fn keeps_fragment_sizes(lab: &Lab, family: Family) -> bool {
    family == V4 || lab.wiring.network == Network::Routed
}

/// Asserts that this path carries a large transfer, both kinds of UDP socket, and a fragmented datagram.
#[track_caller]
pub fn assert_carries(dial: Dial, backend: &Host) {
    dial.becomes(&*backend.name);
    dial.tcp().echo(1 << 18);
    for flow in [dial.udp(), dial.connected_udp()] {
        assert_eq!(flow.ask().backend, backend.name, "UDP from {dial}");
    }
    if dial.to.is_ipv4() {
        // Linux never lets a socket learn a path MTU to its node's own address: see docs/compatibility.md.
        let flow = dial.connected_udp();
        let size = if dial.to.ip() == dial.host.ip(V4) { 1300 } else { 3000 };
        flow.gets_through(size, &backend.name);
    }
}

/// Asserts that n1 serves `backend` to `pods`, to itself, and to an outside client by SNAT and by DSR.
#[track_caller]
pub fn assert_served(lab: &Lab, pods: &[&Host], backend: &Host, families: &[Family]) {
    let snat = lab.service(&[backend]).node_port().create();
    let dsr = lab.service(&[backend]).node_port().annotate("forwarding", "dsr").create();
    for &family in families {
        pods.iter().for_each(|pod| assert_carries(pod.dial(snat.cluster_ip(family)), backend));
        for to in [snat.cluster_ip(family), snat.node_port(&lab.n1, family)] {
            assert_carries(lab.n1.dial(to), backend);
        }
        assert_carries(lab.outside.dial(snat.node_port(&lab.n1, family)), backend);
        let direct = lab.outside.dial(dsr.node_port(&lab.n1, family));
        direct.becomes(&*backend.name);
        direct.tcp().echo(1 << 18);
        assert_source_kept(direct);
    }
    lab.forget_path_mtus();
}

/// The agent's `status`, whatever its exit status.
#[track_caller]
pub fn status(agent: &Proxy) -> Value {
    let ran = agent.cli("status -o json");
    serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("not JSON ({error}): {ran:?}"))
}

/// Waits until the agent has taken in that packets must cross the stack, or need not.
#[track_caller]
pub fn routes_by(agent: &Proxy, routing: &str) {
    wait_eq("the routing in `status`", routing, || status(agent)["routing"].clone());
}

/// Waits until the agent has its programs on these devices.
#[track_caller]
pub fn attaches_to(agent: &Proxy, devices: &[&str]) {
    wait_until(&format!("programs on {devices:?}"), || {
        let all = status(agent)["devices"].as_array().cloned().unwrap_or_default();
        devices.iter().all(|name| all.iter().any(|one| one["name"] == *name && one["attachment"].is_string()))
    });
}

/// Waits for an Event about a Service with this reason, and returns its message.
#[track_caller]
pub fn event(lab: &Lab, service: &Service, reason: &str) -> String {
    let path = format!("/api/v1/events?fieldSelector=involvedObject.name={},reason={reason}", service.name);
    wait_for(&format!("the Event {reason}"), || {
        lab.api().get(&path)["items"][0]["message"].as_str().map(Into::into).ok_or("none")
    })
}

/// A second link between the router and n1, whose addresses go on `device`. The default route stays on eth0.
pub fn second_link(lab: &Lab, stack: &str, device: &str) -> (Addresses, Undo) {
    let (near, far) = (Addresses::new("172.16.1.2", "fd00:16:1::2"), Addresses::new("172.16.1.1", "fd00:16:1::1"));
    let link = lab.router.temporarily(
        &format!(
            "ip link add second up type veth peer name eth1 netns n1; ethtool -K second tx off
             ip addr add {}/24 dev second; ip addr add {}/64 dev second nodad",
            far.v4, far.v6
        ),
        "ip link del second",
    );
    lab.n1.run(&format!("ethtool -K eth1 tx off; ip link set eth1 up; {stack}"));
    lab.n1.sysctl(&[&format!("ipv4/conf/{device}/rp_filter=2")]);
    lab.n1.run(&format!(
        "ip addr add {}/24 dev {device}; ip addr add {}/64 dev {device} nodad
         ip route add default via {} metric 2000; ip route add default via {} metric 2000",
        near.v4, near.v6, far.v4, far.v6
    ));
    (near, link)
}
