//! The DSR tunnel: its wire format, and what a node refuses to unwrap.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use shunt_lab::{packet::set_option, socket2::Type, *};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(the_wire_format_is_the_documented_one).flags("--dsr-port 7000").once(),
        scenario!(only_a_real_backend_of_the_frontend_is_reached).once(),
        scenario!(a_outsider_cannot_use_the_tunnel).once(),
        scenario!(a_pod_cannot_use_the_tunnel_behind_its_nodes_address),
        scenario!(a_service_cannot_lead_into_the_tunnel).once(),
    ];
    all.map(|scenario| scenario.flags("--forwarding dsr").shunt_only()).into()
}

const DSR_PORT: u16 = 6091;
/// Where the option's version byte is.
const VERSION_AT: usize = 12;

/// A Geneve header with the one option that names the backend.
fn header(backend: SocketAddr) -> Vec<u8> {
    let (protocol, address) = match backend.ip() {
        IpAddr::V4(ip) => ([0x08, 0x00], ip.octets().to_vec()),
        IpAddr::V6(ip) => ([0x86, 0xdd], ip.octets().to_vec()),
    };
    let (words, has_critical_option) = (1 + address.len() as u8 / 4, 0x40);
    let geneve = [1 + words, has_critical_option, protocol[0], protocol[1], 0, 0, 0, 0];
    [&geneve[..], &[0xff, 0x53, 0x81, words], &[1, 0], &backend.port().to_be_bytes(), &address].concat()
}

fn listen(host: &Host, address: SocketAddr) -> UdpSocket {
    host.dial(address).from(address).socket(Type::DGRAM).unwrap().into()
}

fn the_wire_format_is_the_documented_one(lab: &Lab) {
    const UDP_NO_CHECK6_RX: i32 = 102;
    let dns = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    FAMILIES.into_iter().for_each(|family| assert_source_kept(lab.outside.dial(dns.load_balancer(family))));
    // With no datapath on n2, encapsulated packets reach an ordinary socket.
    lab.proxy(&lab.n2).remove();
    for family in FAMILIES {
        let tunnel = listen(&lab.n2, (lab.n2.ip(family), 7000).into());
        set_option(&tunnel, libc::SOL_UDP, UDP_NO_CHECK6_RX, &1i32.to_ne_bytes());
        let (frontend, mut encapsulated) = (dns.load_balancer(family), [0; 2000]);
        let mut outer_port = |client_port| {
            let sent = packet::udp((lab.outside.ip(family), client_port).into(), frontend, b"question");
            lab.outside.injector(frontend.ip()).send(&sent);
            let (length, sender) = tunnel.recv_from(&mut encapsulated).unwrap();
            let (outer, inner) = encapsulated[..length].split_at(length - sent.len());
            assert_eq!((sender.ip(), outer), (lab.n1.ip(family), &header(lab.a2.address(family))[..]));
            // From the addresses on: the router has lowered the hop count.
            assert_eq!(inner[family.pick(12, 8)..], sent[family.pick(12, 8)..]);
            sender.port()
        };
        let ports: Vec<_> = [5000, 5000, 5001, 5002, 5003].map(&mut outer_port).into();
        assert_eq!(ports[0], ports[1], "one flow has one outer port");
        assert!(ports.iter().any(|&port| port != ports[0]), "flows share an outer port");
    }
}

/// A Service on a2, whose node receives packets that the story has encapsulated.
struct Target<'a> {
    lab: &'a Lab,
    family: Family,
    frontend: SocketAddr,
    backend: SocketAddr,
    /// The ports that a packet might reach: the backend's first.
    listeners: [UdpSocket; 3],
}

impl<'a> Target<'a> {
    fn each_family(lab: &'a Lab, story: impl Fn(&Self)) {
        let dns = lab.service(&[&lab.a2, &lab.a3]).target_port(5353).load_balancer(&lab.n1).create();
        // n3 plays the honest sender, with no datapath of its own in the way.
        lab.proxy(&lab.n3).remove();
        for family in FAMILIES {
            let ports = [(&lab.a2, 5353), (&lab.a2, 5354), (&lab.b2, 5353)];
            let listeners = ports.map(|(pod, port)| listen(pod, (pod.ip(family), port).into()));
            let backend = listeners[0].local_addr().unwrap();
            story(&Self { lab, family, frontend: dns.load_balancer(family), backend, listeners });
        }
    }

    fn encapsulate(&self, frontend: SocketAddr, backend: SocketAddr, payload: &[u8]) -> Vec<u8> {
        let client = (self.lab.outside.ip(self.family), fresh_port()).into();
        [header(backend), packet::udp(client, frontend, payload)].concat()
    }

    fn send(&self, sender: &Host, encapsulated: &[u8]) {
        let tunnel = SocketAddr::new(self.lab.n2.ip(self.family), DSR_PORT);
        // A datapath may refuse the packet as it is sent.
        let _ = sender.dial(tunnel).udp().socket.send_to(encapsulated, tunnel);
    }

    /// Asserts that a good packet sent after this one arrives, and that nothing else does.
    #[track_caller]
    fn refuses(&self, sender: &Host, encapsulated: &[u8], what: &str) {
        self.send(sender, encapsulated);
        self.send(&self.lab.n3, &self.encapsulate(self.frontend, self.backend, b"good"));
        let mut first = [0; 4];
        self.listeners[0].set_nonblocking(false).unwrap();
        self.listeners[0].recv(&mut first).expect("the good packet");
        assert_eq!(&first, b"good", "{what} was decapsulated");
        for listener in &self.listeners {
            listener.set_nonblocking(true).unwrap();
            assert!(listener.recv(&mut first).is_err(), "{what} reached {:?}", listener.local_addr());
        }
    }
}

fn only_a_real_backend_of_the_frontend_is_reached(lab: &Lab) {
    Target::each_family(lab, |target| {
        let Target { frontend, backend, family, .. } = *target;
        let refuses =
            |frontend, backend, what| target.refuses(&lab.n3, &target.encapsulate(frontend, backend, b"evil"), what);
        let drops = lab.proxy(&lab.n2).metric("shunt_drops_total");
        refuses(frontend, (lab.b2.ip(family), 5353).into(), "a packet for another pod");
        refuses(frontend, (backend.ip(), 5354).into(), "a packet for another port");
        refuses((frontend.ip(), 81).into(), backend, "a packet for no frontend");
        refuses(backend, backend, "a packet addressed to the pod itself");

        let relayed = listen(&lab.a3, (lab.a3.ip(family), 5353).into());
        refuses(frontend, relayed.local_addr().unwrap(), "a packet for another node's backend");
        relayed.set_nonblocking(true).unwrap();
        assert!(relayed.recv(&mut [0; 4]).is_err(), "n2 relayed a packet to another node's backend");

        let mut newer = target.encapsulate(frontend, backend, b"evil");
        target.refuses(&lab.n3, &newer[..newer.len() - 16], "a packet that is cut short");
        newer[VERSION_AT] = 2;
        target.refuses(&lab.n3, &newer, "a packet of an unknown version");
        assert!(lab.proxy(&lab.n2).metric("shunt_drops_total") >= drops + 5.0, "refusals are counted");
    });
}

fn a_outsider_cannot_use_the_tunnel(lab: &Lab) {
    Target::each_family(lab, |target| {
        for outsider in [&lab.outside, &lab.router, &lab.b2] {
            let what = format!("a packet from {}", outsider.name);
            target.refuses(outsider, &target.encapsulate(target.frontend, target.backend, b"evil"), &what);
        }
    });
}

fn a_pod_cannot_use_the_tunnel_behind_its_nodes_address(lab: &Lab) {
    // The CNI masquerades these packets, so n2 sees them come from n1.
    Target::each_family(lab, |target| {
        target.refuses(&lab.client, &target.encapsulate(target.frontend, target.backend, b"evil"), "a pod's packet");
    });
}

fn a_service_cannot_lead_into_the_tunnel(lab: &Lab) {
    let door = lab.service(&[&lab.n2]).target_port(DSR_PORT).annotate("forwarding", "snat").node_port().create();
    Target::each_family(lab, |target| {
        let (port, encapsulated) =
            (door.node_port(&lab.n1, target.family), target.encapsulate(target.frontend, target.backend, b"evil"));
        lab.outside.dial(port).udp().socket.send_to(&encapsulated, port).unwrap();
        target.refuses(&lab.n3, b"", "a packet that n1 masqueraded");
    });
}
