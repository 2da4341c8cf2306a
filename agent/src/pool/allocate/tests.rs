use shunt_services::ServiceName;

use super::*;
use crate::pool::ranges::Pool;

fn ranges(text: &str) -> Ranges {
    let Ok(Some(Pool::Ranges(ranges))) = Pool::parse(text.split(',')) else { panic!("{text}") };
    ranges
}

fn ips(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(|ip| ip.parse().unwrap()).collect()
}

fn request(name: &str, port: u64, wanted: &str) -> Request {
    let (namespace, name) = name.split_once('/').unwrap();
    Request {
        name: ServiceName::new(namespace, name),
        version: String::new(),
        created: 0,
        is_for_pool: true,
        families: vec![Family::V4],
        ports: [(port, "TCP".into())].into(),
        wanted: Ok(ips(wanted)),
        held: Vec::new(),
        assigned: Vec::new(),
    }
}

/// One round, of whose writes those that `lands` allows are made. Returns whether it had any.
fn round(ranges: &Ranges, requests: &mut [Request], mut lands: impl FnMut() -> bool) -> bool {
    let decisions = from_ranges(ranges, requests, &BTreeSet::new()).into_iter().filter(Decision::is_change);
    let writes: Vec<_> = decisions.map(|decision| (decision.request.name.clone(), decision.addresses)).collect();
    for (name, addresses) in writes.iter().filter(|_| lands()) {
        let request = requests.iter_mut().find(|request| request.name == *name).unwrap();
        (request.held, request.assigned) = (addresses.clone(), addresses.clone());
    }
    !writes.is_empty()
}

fn settle(ranges: &Ranges, requests: &mut [Request]) -> String {
    assert!((0..5).any(|_| !round(ranges, requests, || true)), "it never settles: {requests:#?}");
    let held = |request: &Request| request.held.first().map_or("-".into(), ToString::to_string);
    Vec::from_iter(requests.iter().map(held)).join(" ")
}

#[test]
fn an_address_is_shared_only_on_request_in_one_namespace_with_other_ports() {
    let mut requests = [("a/1", 80), ("a/2", 81), ("a/3", 80), ("b/4", 82)]
        .map(|(name, port)| request(name, port, "10.0.0.1"))
        .to_vec();
    requests.insert(0, request("a/0", 83, ""));
    assert_eq!(settle(&ranges("10.0.0.1-10.0.0.3"), &mut requests), "10.0.0.2 10.0.0.1 10.0.0.1 - -");
}

#[test]
fn a_smaller_pool_moves_a_service_only_if_there_is_room() {
    let mut requests = ["a/1", "a/2", "a/3"].map(|name| request(name, 80, ""));
    assert_eq!(settle(&ranges("10.0.0.1-10.0.0.3"), &mut requests), "10.0.0.1 10.0.0.2 10.0.0.3");
    assert_eq!(settle(&ranges("10.0.0.3-10.0.0.4"), &mut requests), "10.0.0.4 10.0.0.2 10.0.0.3");
    let decisions = from_ranges(&ranges("10.0.0.3-10.0.0.4"), &requests, &BTreeSet::new());
    assert_eq!(decisions[1].problems[0].0, "PoolExhausted");
}

#[test]
fn other_peoples_addresses_stay_and_are_not_given_out() {
    let written = |name, held| Request { held: ips(held), ..request(name, 80, "") };
    let other_class = Request { is_for_pool: false, ..request("a/3", 80, "") };
    let mut requests = [written("a/1", "10.0.0.1"), written("a/2", "203.0.113.1"), other_class, request("a/4", 80, "")];
    assert_eq!(settle(&ranges("10.0.0.1-10.0.0.3"), &mut requests), "10.0.0.1 203.0.113.1 - 10.0.0.2");
}

#[test]
fn of_two_that_have_one_address_the_younger_moves() {
    let both =
        |name, created| Request { created, held: ips("10.0.0.1"), assigned: ips("10.0.0.1"), ..request(name, 80, "") };
    assert_eq!(settle(&ranges("10.0.0.1-10.0.0.3"), &mut [both("a/1", 2), both("a/2", 1)]), "10.0.0.2 10.0.0.1");
}

#[test]
fn with_the_nodes_addresses_a_port_goes_to_one_service() {
    let requests = [request("a/1", 80, ""), request("b/2", 80, ""), request("b/3", 81, "")];
    let decisions = from_nodes(&requests, |_| ips("10.0.0.1 fd00::1 10.0.0.2"));
    let both = ips("10.0.0.1 10.0.0.2");
    assert_eq!(Vec::from_iter(decisions.into_iter().map(|one| one.addresses)), [both.clone(), vec![], both]);
}

/// Services come, go and change, the pool changes, and leaders stop in the middle of a round.
#[test]
fn no_address_is_ever_given_twice() {
    let pools = ["10.0.0.1-10.0.0.6,fd00::1-fd00::4", "10.0.0.2-10.0.0.3,fd00::1", "10.0.0.5-10.0.0.9"].map(ranges);
    for seed in 0..300 {
        let (mut random, mut requests, mut pool) = (fastrand::Rng::with_seed(seed), Vec::<Request>::new(), &pools[0]);
        for step in 0..60 {
            let wanted = if random.u8(..3) == 0 { format!("10.0.0.{}", random.u8(1..10)) } else { String::new() };
            let at = random.usize(..requests.len().max(1));
            match random.u8(..8) {
                0 => pool = &pools[random.usize(..3)],
                1 if !requests.is_empty() => drop(requests.remove(at)),
                2 if !requests.is_empty() => requests[at].wanted = Ok(ips(&wanted)),
                3 if !requests.is_empty() => {
                    requests[at].families = [Family::V4, Family::V6][..random.usize(1..3)].into()
                }
                _ => {
                    let name = format!("n{}/s{step}", random.u8(..2));
                    requests.push(Request { created: step, ..request(&name, random.u64(80..83), &wanted) });
                }
            }
            let before = requests.clone();
            round(pool, &mut requests, || random.bool());
            for (request, old) in requests.iter().zip(&before) {
                for &ip in request.held.iter().filter(|ip| !old.held.contains(ip)) {
                    assert!(pool.contains(ip), "seed {seed}: {ip} is not in the pool");
                    for other in requests.iter().filter(|other| other.name != request.name && other.held.contains(&ip))
                    {
                        let may_share = request.name.namespace() == other.name.namespace()
                            && request.ports != other.ports
                            && request.wanted.as_ref().unwrap().contains(&ip);
                        assert!(may_share, "seed {seed}: {request:?} and {other:?}");
                    }
                }
                let is_content = |ip: &&IpAddr| {
                    let holders = before.iter().filter(|other| other.held.contains(ip)).count();
                    holders == 1 && pool.contains(**ip) && ip.is_ipv4() && old.wanted == Ok(Vec::new())
                };
                assert!(
                    old.held.iter().filter(is_content).all(|ip| request.held.contains(ip)),
                    "seed {seed}: {old:?} moved"
                );
            }
        }
        settle(pool, &mut requests);
        let is_waiting = |one: &Request| one.wanted == Ok(Vec::new()) && one.held.iter().all(IpAddr::is_ipv6);
        let is_unused = |ip| requests.iter().all(|one| !one.held.contains(&ip) && !one.asks_for(ip));
        assert!(!(requests.iter().any(is_waiting) && pool.addresses(Family::V4).any(is_unused)), "seed {seed}");
    }
}
