//! Decides from the node's facts whether packets may skip its network stack, and mirrors its IPsec policies.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use netlink_packet_route::link::LinkFlags;
use shunt_common::{
    Addr, Port,
    routing::{self, RoutingFlags, Selector, Selectors},
    service::RangeKey,
};

use super::Routing;
use crate::node::{
    Facts,
    ipsec::{Policies, Policy},
};

/// Why every packet crosses the stack, if it does.
pub fn reason_for_stack(facts: &Facts, choice: Routing) -> Option<&'static str> {
    let reasons = [
        (choice == Routing::Stack, "--routing stack asks for it"),
        (facts.ipsec.exist, "the node has IPsec policies"),
        (facts.rules.mark_mask != 0, "the node has routing rules that test packet marks"),
        (facts.rules.test_sockets, "the node has routing rules for its own sockets (uidrange, oif or iif lo)"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

pub fn describe(reason_for_stack: Option<&str>, choice: Routing) -> String {
    match reason_for_stack {
        Some(reason) => format!("every packet crosses the node's network stack, because {reason}"),
        None if choice == Routing::Direct => {
            "packets from outside skip the node's network stack, even on their way to its own pods".into()
        }
        None => "packets from outside to other nodes' backends skip the node's network stack, where their route allows"
            .into(),
    }
}

/// The routing settings for the programs, except the flags that depend on shunt's nftables rules.
pub fn decide(facts: &Facts, choice: Routing) -> routing::Routing {
    let mark_mask = facts.rules.mark_mask;
    // A packet that enters the stack again passes the prerouting hook, and no output hook.
    let marks_own_packets = facts.firewall.marks_output && (mark_mask != 0 || facts.ipsec.exist);
    let mut flags = RoutingFlags::empty();
    flags.set(RoutingFlags::STACK, reason_for_stack(facts, choice).is_some());
    flags.set(RoutingFlags::DIRECT, choice == Routing::Direct);
    flags.set(RoutingFlags::IPSEC, facts.ipsec.exist);
    flags.set(RoutingFlags::HOST_UDP_AT_SOCKET, marks_own_packets || facts.rules.test_sockets);
    let exits = facts.links.values().filter(|link| link.flags.contains(LinkFlags::Up));
    let exits = exits.filter(|link| !link.leads_to_other_netns && mark_mask != 0);
    routing::Routing { flags, mark_mask, marked_mtu: exits.map(|link| link.mtu).min().unwrap_or(0) }
}

/// For each destination range of a policy, all the policies that cover it.
pub fn selectors(policies: &Policies) -> BTreeMap<RangeKey, Selectors> {
    let destinations: BTreeSet<IpNet> = policies.outgoing.iter().map(|policy| policy.dst).collect();
    let entry = |range: IpNet| {
        let mut covering = policies.outgoing.iter().filter(|policy| policy.dst.contains(&range));
        let mut selectors = Selectors::default();
        let [first @ .., last] = &mut selectors.0;
        first.iter_mut().zip(&mut covering).for_each(|(place, policy)| *place = selector(policy));
        // Those that do not fit share the last place. It errs towards dropping, never towards sending in clear.
        *last = covering.filter(|policy| policy.protects).map(selector).reduce(hull).unwrap_or_default();
        (RangeKey::new(0, &range.network().into(), range.prefix_len()), selectors)
    };
    destinations.into_iter().map(entry).collect()
}

fn selector(policy: &Policy) -> Selector {
    let ports = |src: Port, dst: Port| u32::from(src.0) | u32::from(dst.0) << 16;
    Selector {
        src: policy.src.network().into(),
        src_mask: policy.src.netmask().into(),
        ports: ports(policy.src_port.0, policy.dst_port.0),
        ports_mask: ports(policy.src_port.1, policy.dst_port.1),
        mark: policy.mark.0,
        mark_mask: policy.mark.1,
        proto: policy.proto,
        protects: policy.protects.into(),
        _pad: [0; 6],
    }
}

/// A selector that matches all that either does: it tests only the bits on which they agree.
fn hull(a: Selector, b: Selector) -> Selector {
    let src_mask = Addr {
        head: a.src_mask.head & b.src_mask.head & !(a.src.head ^ b.src.head),
        tail: a.src_mask.tail & b.src_mask.tail & !(a.src.tail ^ b.src.tail),
    };
    Selector {
        src_mask,
        ports_mask: a.ports_mask & b.ports_mask & !(a.ports ^ b.ports),
        mark_mask: a.mark_mask & b.mark_mask & !(a.mark ^ b.mark),
        proto: if a.proto == b.proto { a.proto } else { Default::default() },
        ..a
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use shunt_common::{
        flow::{Side, Tuple},
        wire::Proto,
    };

    use super::*;

    fn policy(src: &str, dst: &str, protects: bool) -> Policy {
        let any = (Port(0), Port(0));
        let (src, dst) = (src.parse().unwrap(), dst.parse().unwrap());
        Policy { src, dst, src_port: any, dst_port: any, mark: (0, 0), proto: Proto(0), protects }
    }

    fn is_protected(outgoing: &[Policy], src: &str, dst: &str) -> bool {
        let [src, dst] = [src, dst].map(|text| text.parse::<SocketAddr>().unwrap());
        let map = selectors(&Policies { exist: true, outgoing: outgoing.to_vec() });
        let covers = |key: &RangeKey| IpNet::new(key.prefix().0.into(), key.prefix().1).unwrap().contains(&dst.ip());
        let longest = map.iter().filter(|(key, _)| covers(key)).max_by_key(|(key, _)| key.prefix().1);
        longest
            .is_some_and(|(_, found)| found.protect(&Tuple::new(src.into(), dst.into(), Proto::UDP, Side::EGRESS), 0))
    }

    #[test]
    fn the_first_policy_that_matches_decides_whatever_its_prefix() {
        let ike = Policy {
            dst_port: (Port::new(500), Port(!0)),
            proto: Proto::UDP,
            ..policy("0.0.0.0/0", "10.0.0.0/8", false)
        };
        let policies = [ike, policy("192.0.2.0/24", "10.1.0.0/16", true), policy("0.0.0.0/0", "10.1.1.0/24", false)];
        assert!(is_protected(&policies, "192.0.2.1:1", "10.1.1.1:53"));
        assert!(!is_protected(&policies, "192.0.2.1:1", "10.1.1.1:500"));
        assert!(!is_protected(&policies, "192.0.3.1:1", "10.1.1.1:53"));
        assert!(!is_protected(&policies, "192.0.2.1:1", "10.2.0.1:53"));
    }

    #[test]
    fn policies_beyond_the_limit_still_protect() {
        let policies: Vec<_> = (0..20).map(|n| policy(&format!("fd00:{n}::/32"), "fd01::/16", true)).collect();
        assert!((0..20).all(|n| is_protected(&policies, &format!("[fd00:{n}::1]:1"), "[fd01::1]:1")));
        assert!(!is_protected(&policies, "[2001:db8::1]:1", "[fd01::1]:1"));
    }
}
