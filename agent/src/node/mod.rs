//! Reads what else is on the node into one value, from which the agent, `status` and `doctor` all decide.

pub mod btf;
pub mod conntrack;
pub mod firewall;
pub mod ipsec;
pub mod kernel;
pub mod links;
pub mod packet_socket;
pub mod program_name;
pub mod routes;
pub mod rules;
pub mod tc;
pub mod xdp;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::flow::Side;

use self::{firewall::Summary, links::Links};
use crate::netlink::Netlink;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub links: Links,
    pub hooks: tc::AllHooks,
    pub rules: rules::Rules,
    pub ipsec: ipsec::Policies,
    pub firewall: Summary,
}

impl Facts {
    pub fn read() -> Result<Self> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let links = links::read(&netlink).context("cannot list devices")?;
        Ok(Self {
            hooks: tc::read(&netlink, &links).context("cannot list TC filters")?,
            rules: rules::read().context("cannot list routing rules")?,
            ipsec: ipsec::read().context("cannot list IPsec policies")?,
            firewall: Summary::read(),
            links,
        })
    }

    /// The hooks on which each of others' TC programs runs before shunt's, or else after it. They are grouped by name,
    /// since a CNI puts the same program on every pod's device.
    pub fn foreign_programs(&self, ahead: bool) -> BTreeMap<String, Vec<String>> {
        let mut programs = BTreeMap::<String, Vec<String>>::new();
        for (link, hooks) in self.hooks.iter().filter_map(|(index, hooks)| Some((self.links.get(index)?, hooks))) {
            for &side in Side::ALL {
                for (name, _) in hooks.side(side).foreign().into_iter().filter(|(_, is_ahead)| *is_ahead == ahead) {
                    programs.entry(name).or_default().push(format!("{} {}", link.name, side.label()));
                }
            }
        }
        programs
    }
}
