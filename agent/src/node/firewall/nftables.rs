//! Reads nftables' chains and rules through netlink. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Backend, Chain, OWN_TABLE_PREFIX, Rule, Table, Verdict};
use crate::netlink::{self, Netlink, Raw, attribute, attributes, c_text, encode_attributes};

/// The family, a version and a resource id come before the attributes.
pub const HEADER_LEN: usize = 4;
const FAMILIES: [(i32, &str); 3] =
    [(libc::NFPROTO_IPV4, "ip"), (libc::NFPROTO_IPV6, "ip6"), (libc::NFPROTO_INET, "inet")];

const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_POLICY: u16 = 5;
const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const EXTENSION_NAME: u16 = 1;
pub const EXTENSION_INFO: u16 = 3;
pub const IMMEDIATE_DATA: u16 = 2;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// Only the chains that `wants_rules` picks come with their rules.
pub fn chains(wants_rules: impl Fn(&Chain) -> bool) -> io::Result<Vec<Chain>> {
    let listed = Netlink::open(NETLINK_NETFILTER)
        .and_then(|netlink| Ok((netlink.list(message(libc::NFT_MSG_GETCHAIN, libc::NFPROTO_UNSPEC, &[]))?, netlink)));
    let (answers, netlink) = match listed {
        // The kernel has no nftables.
        Err(error) if netlink::is_unsupported(&error) => return Ok(Vec::new()),
        listed => listed?,
    };
    let mut chains: Vec<_> = answers.iter().filter_map(chain).collect();
    chains.retain(|chain| !chain.table.name.starts_with(OWN_TABLE_PREFIX));
    for chain in chains.iter_mut().filter(|chain| wants_rules(chain)) {
        chain.rules = netlink.list(rule_message(libc::NFT_MSG_GETRULE, chain, &[]))?.iter().filter_map(rule).collect();
    }
    Ok(chains)
}

pub fn message(kind: i32, family: i32, attributes: &[u8]) -> Raw {
    Raw {
        kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
        payload: [&[family as u8, 0, 0, 0], attributes].concat(),
    }
}

/// About the rules of this chain.
pub fn rule_message(kind: i32, chain: &Chain, more: &[(u16, &[u8])]) -> Raw {
    let family = FAMILIES.iter().find(|(_, name)| *name == chain.table.family).map_or(0, |(number, _)| *number);
    let [table, name] = [&chain.table.name, &chain.name].map(|name| format!("{name}\0"));
    let place = [(RULE_TABLE, table.as_bytes()), (RULE_CHAIN, name.as_bytes())];
    message(kind, family, &encode_attributes(place.iter().chain(more).copied()))
}

fn chain(answer: &Raw) -> Option<Chain> {
    let (header, parts) = answer.payload.split_at_checked(HEADER_LEN)?;
    let (_, family) = FAMILIES.into_iter().find(|(number, _)| *number == i32::from(header[0]))?;
    Some(Chain {
        table: Table { backend: Backend::Nftables, family, name: c_text(attribute(parts, CHAIN_TABLE)?) },
        name: c_text(attribute(parts, CHAIN_NAME)?),
        drops_by_default: attribute(parts, CHAIN_POLICY) == Some(&libc::NF_DROP.to_be_bytes()),
        rules: Vec::new(),
    })
}

fn rule(answer: &Raw) -> Option<Rule> {
    let parts = answer.payload.get(HEADER_LEN..)?;
    let mut rule =
        Rule { handle: u64::from_be_bytes(*attribute(parts, RULE_HANDLE)?.first_chunk()?), ..Rule::default() };
    for (_, expression) in attributes(attribute(parts, RULE_EXPRESSIONS).unwrap_or_default()) {
        let data = attribute(expression, EXPRESSION_DATA).unwrap_or_default();
        let text = |kind| c_text(attribute(data, kind).unwrap_or_default());
        match c_text(attribute(expression, EXPRESSION_NAME)?).as_str() {
            "immediate" => rule.verdict = verdict(data).unwrap_or_default(),
            "match" if text(EXTENSION_NAME) == "comment" => rule.comment = text(EXTENSION_INFO),
            _ => {}
        }
    }
    Some(rule)
}

fn verdict(immediate: &[u8]) -> Option<Verdict> {
    let parts = attribute(attribute(immediate, IMMEDIATE_DATA)?, DATA_VERDICT)?;
    match attribute(parts, VERDICT_CHAIN) {
        Some(chain) => Some(Verdict::Jump(c_text(chain))),
        None => (attribute(parts, VERDICT_CODE)? == libc::NF_ACCEPT.to_be_bytes()).then_some(Verdict::Accept),
    }
}
