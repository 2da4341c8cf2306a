//! What else runs on a node: VPNs, IPsec, firewalls and policy agents.

use shunt_lab::*;

mod bans;
mod firewall;
mod forward_policy;
mod hazards;
mod ipsec;
mod marks;
mod own_table;
mod policy_agent;
mod tracking;

pub fn scenarios() -> Vec<Scenario> {
    let own = [
        firewall::scenarios(),
        forward_policy::scenarios(),
        hazards::scenarios(),
        ipsec::scenarios(),
        marks::scenarios(),
        own_table::scenarios(),
        policy_agent::scenarios(),
    ];
    own.into_iter().flatten().map(Scenario::shunt_only).chain(bans::scenarios()).chain(tracking::scenarios()).collect()
}
