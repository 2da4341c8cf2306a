//! Edits iptables-nft's FORWARD chain, with only such expressions as iptables can list and save.

use std::io;

use netlink_packet_core::{NLA_F_NESTED, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Edit, Match};
use crate::{
    netlink::{Netlink, Raw, attribute, encode_attributes},
    node::firewall::{Chain, Table, nftables as nft},
};

const GENERATION: u16 = 1;
const LIST_ELEMENT: u16 = 1;
const EXTENSION_REVISION: u16 = 2;
const IMMEDIATE_REGISTER: u16 = 1;

pub fn apply(table: &Table, plan: &impl Fn(&Chain) -> Option<Edit>) -> io::Result<()> {
    let is_overtaken = |error: &io::Error| error.raw_os_error() == Some(libc::ERESTART);
    let mut results = (0..20).map(|_| attempt(table, plan));
    results.find(|result| !result.as_ref().is_err_and(is_overtaken)).unwrap_or(Err(io::ErrorKind::Interrupted.into()))
}

/// The kernel refuses the batch if any rule has changed since the reading: a handle may be another rule's by then.
fn attempt(table: &Table, plan: &impl Fn(&Chain) -> Option<Edit>) -> io::Result<()> {
    let netlink = Netlink::open(NETLINK_NETFILTER)?;
    let answer = netlink.get(nft::message(libc::NFT_MSG_GETGEN, libc::NFPROTO_UNSPEC, &[]))?;
    let generation = answer.as_ref().and_then(|answer| attribute(answer.payload.get(nft::HEADER_LEN..)?, GENERATION));
    let is_it = |chain: &Chain| chain.table == *table && chain.is_iptables_forward();
    let Some(chain) = nft::chains(is_it)?.into_iter().find(is_it) else { return Ok(()) };
    let Some(Edit { stale, appended }) = plan(&chain) else { return Ok(()) };

    let mut batch = vec![(delimiter(libc::NFNL_MSG_BATCH_BEGIN, generation), 0)];
    for handle in stale {
        batch.push((nft::rule_message(libc::NFT_MSG_DELRULE, &chain, &[(nft::RULE_HANDLE, &handle.to_be_bytes())]), 0));
    }
    for matches in appended {
        let rule = [(nft::RULE_EXPRESSIONS | NLA_F_NESTED, &expressions(&matches)[..])];
        batch.push((nft::rule_message(libc::NFT_MSG_NEWRULE, &chain, &rule), NLM_F_CREATE | NLM_F_APPEND));
    }
    if let Some((_, flags)) = batch.last_mut() {
        *flags |= NLM_F_ACK;
    }
    batch.push((delimiter(libc::NFNL_MSG_BATCH_END, None), 0));
    netlink.transact(batch)
}

fn delimiter(kind: i32, generation: Option<&[u8]>) -> Raw {
    let mut payload = vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    payload.extend(encode_attributes(generation.map(|generation| (GENERATION, generation))));
    Raw { kind: kind as u16, payload }
}

fn expressions(matches: &[Match]) -> Vec<u8> {
    let plain = |kind, value: &[u8]| encode_attributes([(kind, value)]);
    let text = |kind, text: &str| plain(kind, format!("{text}\0").as_bytes());
    let number = |kind, number: i32| plain(kind, &number.to_be_bytes());
    let nested = |kind, parts: &[Vec<u8>]| plain(kind | NLA_F_NESTED, &parts.concat());
    let expression = |name, data: &[Vec<u8>]| {
        nested(LIST_ELEMENT, &[text(nft::EXPRESSION_NAME, name), nested(nft::EXPRESSION_DATA, data)])
    };
    let test = |Match { name, revision, data }: &Match| {
        let revision = number(EXTENSION_REVISION, (*revision).into());
        expression("match", &[text(nft::EXTENSION_NAME, name), revision, plain(nft::EXTENSION_INFO, data)])
    };
    let verdict = nested(nft::DATA_VERDICT, &[number(nft::VERDICT_CODE, libc::NF_ACCEPT)]);
    let accept = [number(IMMEDIATE_REGISTER, libc::NFT_REG_VERDICT), nested(nft::IMMEDIATE_DATA, &[verdict])];
    matches.iter().map(test).chain([expression("counter", &[]), expression("immediate", &accept)]).flatten().collect()
}
