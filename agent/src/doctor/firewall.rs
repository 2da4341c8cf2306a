//! Whether netfilter can do the NAT that shunt asks of it.

use super::{
    finding::{Finding, Findings},
    node::Node,
};
use crate::{
    datapath::services::netfilter,
    inspect::status::Problem,
    node::firewall::{Summary, legacy},
};

pub fn table(node: &Node) -> Findings {
    let scope = &node.state.scope;
    let in_legacy = || legacy::may_have_rules().then(|| "iptables-legacy".into());
    let sees_nat = Summary::of(node.ruleset()?).sees_nat.or_else(in_legacy).map(|chain| {
        Finding::ok(format!("{chain} may test a Service's address, so --socket-lb auto leaves all NAT to netfilter"))
    });
    let table = if netfilter::is_installed(scope) {
        Finding::ok(format!("nftables has shunt's table, inet {}", netfilter::table_name(scope)))
    } else if node.state.is_serving() {
        let Problem { message, remedy } = Problem::missing_table(scope);
        Finding::failure(message, remedy)
    } else {
        Finding::ok("the kernel has nftables")
    };
    Ok([table].into_iter().chain(sees_nat).collect())
}
