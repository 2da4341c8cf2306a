//! Failover, least connections, and what they show.

use shunt_lab::*;

mod least_connections;
mod rules;
mod seeing;

pub fn scenarios() -> Vec<Scenario> {
    let topics = [rules::scenarios(), least_connections::scenarios(), seeing::scenarios()];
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
