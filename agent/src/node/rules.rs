//! The routing rules (`ip rule`) that a route lookup from a TC program cannot honour.

use std::io;

use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Route,
    rule::{RuleAttribute, RuleMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::netlink::{self, Netlink};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The bits of a packet's mark that some rule tests.
    pub mark_mask: u32,
    /// Some rule tests what only a socket has: its user, or the device that it is bound to.
    pub test_sockets: bool,
}

pub fn read() -> io::Result<Rules> {
    let (netlink, mut rules) = (Netlink::open(NETLINK_ROUTE)?, Rules::default());
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = RuleMessage::default();
        request.header.family = family;
        let messages = match netlink.list(Route::GetRule(request)) {
            Err(error) if netlink::is_unsupported(&error) => continue,
            messages => messages?,
        };
        for message in messages {
            let Route::NewRule(rule) = message else { continue };
            for attribute in rule.attributes {
                match attribute {
                    RuleAttribute::FwMask(mask) => rules.mark_mask |= mask,
                    RuleAttribute::UidRange(_) | RuleAttribute::Oifname(_) => rules.test_sockets = true,
                    RuleAttribute::Iifname(name) if name == "lo" => rules.test_sockets = true,
                    _ => {}
                }
            }
        }
    }
    Ok(rules)
}
