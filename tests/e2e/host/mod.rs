//! What else runs on a node: VPNs, IPsec, firewalls and policy agents.

use shunt_lab::*;

mod firewall;
mod hazards;
mod ipsec;
mod marks;
mod policy_agent;

pub fn scenarios() -> Vec<Scenario> {
    let topics = [
        firewall::scenarios(),
        hazards::scenarios(),
        ipsec::scenarios(),
        marks::scenarios(),
        policy_agent::scenarios(),
    ];
    topics.into_iter().flatten().map(Scenario::shunt_only).collect()
}
