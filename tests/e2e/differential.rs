//! The same seeded random Services under the real kube-proxy and under shunt, seen from each kind of client.
//!
//! What may differ is decided in [`intended`], and listed in docs/compatibility.md.

use std::{collections::BTreeSet, io::ErrorKind, thread, time::Duration};

use fastrand::Rng;
use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(shunt_agrees_with_nftables).on(Wiring::OVERLAY).bare(),
        scenario!(shunt_agrees_with_iptables).once().bare(),
    ]
}

/// With at most three backends, so many tries miss one about once in thirty million times.
const TRIES: usize = 45;

/// Each backend that answered, with the source that it saw, or how the connection failed.
type Sightings = BTreeSet<(Outcome, Option<Origin>)>;

struct Case<'a> {
    service: &'a Service<'a>,
    dial: Dial<'a>,
    protocol: &'static str,
    /// Whether shunt's socket hooks serve this client and frontend.
    by_socket: bool,
}

impl Case<'_> {
    fn has_source_ranges(&self) -> bool {
        let is_load_balancer = self.dial.to == self.service.load_balancer(Family::of(self.dial.to.ip()));
        is_load_balancer && self.service.draft().objects()[1]["spec"]["loadBalancerSourceRanges"].is_array()
    }
}

fn random_service<'a>(lab: &'a Lab, rng: &mut Rng) -> Service<'a> {
    let mut hosts = [&lab.a1, &lab.vm, &lab.a2, &lab.b2, &lab.a3, &lab.n1, &lab.n2];
    rng.shuffle(&mut hosts);
    let (count, hinted) = (rng.choice([0, 1, 2, 2, 3, 3, 3, 3]).unwrap(), rng.u8(..4) == 0);
    let endpoints: Vec<_> = hosts[..count]
        .iter()
        .map(|host| {
            let endpoint =
                if hinted { host.endpoint().for_zone(&format!("zone-{}", rng.u8(1..3))) } else { host.endpoint() };
            match rng.u8(..6) {
                0 => endpoint.unready(),
                1 => endpoint.terminating(),
                _ => endpoint,
            }
        })
        .collect();
    let mut draft = lab.service(&[]).endpoints(endpoints).only(rng.choice(FAMILIES).unwrap()).load_balancer(&lab.n1);
    if rng.u8(..5) < 2 {
        draft = draft.external_local();
    }
    if rng.u8(..4) == 0 {
        draft = draft.internal_local();
    }
    if rng.u8(..4) == 0 {
        let ranges = [["198.51.100.0/24", "2001:db8:100::/64"], POD_CIDRS, ["203.0.113.0/24", "203.0.113.1/32"]];
        draft = draft.source_ranges(&rng.choice(ranges).unwrap());
    }
    lab.route(&[draft.cluster_ips()], lab.n1.addresses);
    draft.submit()
}

fn cases<'a>(lab: &'a Lab, service: &'a Service<'a>) -> Vec<Case<'a>> {
    let family = service.draft().families()[0];
    let far_port = service.node_port(&lab.n2, family);
    let frontends = [
        service.cluster_ip(family),
        service.load_balancer(family),
        service.external_ip(family),
        service.node_port(&lab.n1, family),
        far_port,
    ];
    let clients = [(&lab.client, true), (&*lab.n1, true), (&lab.vm, false), (&lab.outside, false)];
    let case = |(client, hooked): (&'a Host, bool), to, protocol| Case {
        service,
        dial: client.dial(to),
        protocol,
        by_socket: hooked && to != far_port && protocol == "TCP",
    };
    let pairs = clients.into_iter().flat_map(|client| frontends.map(|to| (client, to)));
    pairs.flat_map(|(client, to)| ["TCP", "UDP"].map(|protocol| case(client, to, protocol))).collect()
}

fn observe(lab: &Lab, dial: Dial, protocol: &str) -> Sightings {
    let sighting = |reply: Reply| (Outcome::Answered(reply.backend.clone()), Some(lab.origin(dial, &reply)));
    let attempt = |dial: Dial| match protocol {
        "TCP" => dial.try_tcp().map(|stream| stream.reply),
        _ => dial.udp().try_ask(),
    };
    // A refusal by ICMP may take effect only on the second SYN, after a second.
    let first = attempt(dial.patience(Duration::from_millis(1500)));
    let attempts = [first].into_iter().chain((1..TRIES).map(|_| attempt(dial)));
    let mut seen = Sightings::new();
    for attempt in attempts {
        match attempt {
            Ok(reply) => seen.insert(sighting(reply)),
            failed => return seen.into_iter().chain([(Outcome::of(failed), None)]).collect(),
        };
    }
    seen
}

fn observe_all(lab: &Lab, spec: &ProxySpec, cases: &[Case]) -> Vec<Sightings> {
    let proxies = [&lab.n1, &lab.n2].map(|node| lab.start(node, spec));
    lab.settle_for(&proxies);
    // A drop takes a while to be sure of, so several clients wait at once.
    thread::scope(|scope| {
        let work = |chunk: &[Case]| chunk.iter().map(|case| observe(lab, case.dial, case.protocol)).collect::<Vec<_>>();
        let workers: Vec<_> = cases.chunks(20).map(|chunk| scope.spawn(move || work(chunk))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// Whether shunt means to differ from kube-proxy in this way.
fn intended(mode: &str, case: &Case, theirs: &(Outcome, Option<Origin>), ours: &(Outcome, Option<Origin>)) -> bool {
    match (theirs, ours) {
        // A connect hook cannot drop, so it refuses.
        ((Outcome::Dropped, _), (Outcome::Refused, _)) => case.by_socket,
        // As in nftables mode, source ranges are checked before an empty Service rejects.
        ((Outcome::Refused, _), (Outcome::Dropped, _)) => mode == "iptables" && case.has_source_ranges(),
        // shunt rejects the node's own datagram on its way out, which fails the `sendto`. kube-proxy may do so later.
        ((Outcome::Dropped, _), (Outcome::Failed(ErrorKind::PermissionDenied), _)) => {
            case.protocol == "UDP" && case.dial.host.node_name.as_ref() == Some(&case.dial.host.name)
        }
        _ => false,
    }
}

fn compare(lab: &Lab, mode: &'static str, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let services: Vec<_> = (0..setting("LAB_SERVICES", 20)).map(|_| random_service(lab, &mut rng)).collect();
    let cases: Vec<_> = services.iter().flat_map(|service| cases(lab, service)).collect();
    let theirs = observe_all(lab, &ProxySpec::kube_proxy(mode), &cases);
    // The kernel would go on translating a flow whose ports come up again.
    lab.forget_connections();
    let ours = observe_all(lab, &ProxySpec::shunt(), &cases);

    let answered = theirs.iter().filter(|seen| seen.iter().any(|(outcome, _)| outcome.is_answered())).count();
    assert!(answered > cases.len() / 4, "only {answered} of {} cases were answered under kube-proxy", cases.len());
    let mut differences = Vec::new();
    for (case, (theirs, ours)) in cases.iter().zip(theirs.iter().zip(&ours)) {
        if theirs.len() != ours.len() || !theirs.iter().zip(ours).all(|(a, b)| a == b || intended(mode, case, a, b)) {
            let objects = case.service.draft().objects();
            differences.push(format!(
                "{} from {}\n  kube-proxy: {theirs:?}\n  shunt:      {ours:?}\n  {}\n  {}",
                case.protocol, case.dial, objects[1]["spec"], objects[0]["endpoints"]
            ));
        }
    }
    let count = differences.len();
    differences.truncate(setting("LAB_DIFFERENCES", 10) as usize);
    assert!(
        count == 0,
        "seed {seed}: {count} of {} cases differ, among them:\n{}",
        cases.len(),
        differences.join("\n")
    );
}

fn shunt_agrees_with_nftables(lab: &Lab) {
    compare(lab, "nftables", setting("LAB_SEED", 1));
}

fn shunt_agrees_with_iptables(lab: &Lab) {
    compare(lab, "iptables", setting("LAB_SEED", 2));
}
