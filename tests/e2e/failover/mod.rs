//! Failover, least connections, and what they show.

use std::{thread, time::Duration};

use shunt_lab::*;

mod harm;
mod help;
mod least_connections;
mod seeing;

pub fn scenarios() -> Vec<Scenario> {
    let topics = [harm::scenarios(), help::scenarios(), least_connections::scenarios(), seeing::scenarios()];
    topics.into_iter().flatten().map(Scenario::shunt_only).collect()
}

const RESET: &str = "reject with tcp reset";

/// Makes a backend treat new connections as `how` says.
fn break_backend(pod: &Host, how: &str) -> Undo {
    pod.firewall("filter hook input priority 0", &[&format!("tcp dport {BACKEND_PORT} tcp flags syn {how}")])
}

/// What n1 has seen of a backend, by its TCP port in this family.
#[track_caller]
fn record(lab: &Lab, web: &Service, pod: &Host, family: Family) -> Value {
    let listing = lab.proxy(&lab.n1).cli(&format!("services default/{} --protocol tcp -o json", web.name)).json();
    let mut backends =
        listing["frontends"].as_array().unwrap().iter().flat_map(|one| one["backends"].as_array().unwrap());
    backends.find(|one| one["address"] == pod.address(family).to_string()).expect("the backend").clone()
}

/// How many of these connections fail.
fn failures(dial: Dial, connections: usize) -> usize {
    (0..connections).filter(|_| dial.try_tcp().is_err()).count()
}

/// Long enough for a SYN to be repeated once.
const ONE_TIMEOUT: Duration = Duration::from_millis(1200);

fn web<'a>(lab: &'a Lab, backends: &[&dyn Backend]) -> Draft<'a> {
    lab.service(backends).load_balancer(&lab.n1)
}

fn ejections(lab: &Lab) -> f64 {
    lab.proxy(&lab.n1).metric("shunt_ejections_total")
}

fn probes(lab: &Lab) -> f64 {
    lab.proxy(&lab.n1).metric("shunt_probes_total")
}

/// Waits until no earlier story's suspect is being probed, and returns the count of probes.
fn probes_once_quiet(lab: &Lab) -> f64 {
    wait_for("the probes to stop", || {
        let before = probes(lab);
        thread::sleep(Duration::from_millis(1500));
        if probes(lab) == before { Ok(before) } else { Err("more probes") }
    })
}

/// Makes the node, its pods and its agent deaf and mute.
fn cut_off(node: &Node) -> Undo {
    let drop = |side: &str| format!("chain {side} {{ type filter hook {side} device eth0 priority 0; policy drop; }}");
    let table = format!("table netdev cut {{ {}; {}; }}", drop("ingress"), drop("egress"));
    node.temporarily(&format!("nft '{table}'"), "nft delete table netdev cut")
}

/// Has the client keep trying until the backend is ejected.
#[track_caller]
fn until_ejected(lab: &Lab, web: &Service, pod: &Host, dial: Dial) {
    wait_until(&format!("{dial} to get {} ejected", pod.name), || {
        (0..4).for_each(|_| drop(dial.outcome()));
        record(lab, web, pod, Family::of(dial.to.ip()))["ejected"] == true
    });
}

/// Calls `work` on this many threads at once.
fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|nth| scope.spawn(move || work(nth))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
