//! Edits iptables-nft's FORWARD chain, with only such expressions as iptables can list and save.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Edit;
use crate::{
    datapath::services::netfilter::expression::{accept, counter, extension},
    netlink::{Netlink, attribute},
    nfnetlink::{self, HEADER_LEN, nested, value},
    node::firewall::{Chain, TableName, nftables as nft},
};

const GENERATION: u16 = 1;
const RULE_POSITION: u16 = 6;

pub fn apply(table: &TableName, plan: &impl Fn(&Chain) -> Option<Edit>) -> io::Result<()> {
    let is_overtaken = |error: &io::Error| error.raw_os_error() == Some(libc::ERESTART);
    let mut results = (0..20).map(|_| attempt(table, plan));
    results.find(|result| !result.as_ref().is_err_and(is_overtaken)).unwrap_or(Err(io::ErrorKind::Interrupted.into()))
}

/// The kernel refuses the batch if any rule has changed since the reading: a handle may be another rule's by then.
fn attempt(table: &TableName, plan: &impl Fn(&Chain) -> Option<Edit>) -> io::Result<()> {
    let netlink = Netlink::open(NETLINK_NETFILTER)?;
    let answer = netlink.get(nfnetlink::message(libc::NFT_MSG_GETGEN, libc::NFPROTO_UNSPEC, &[]))?;
    let generation = answer.as_ref().and_then(|answer| attribute(answer.payload.get(HEADER_LEN..)?, GENERATION));
    let is_it = |chain: &Chain| chain.table == *table && chain.is_iptables_forward();
    let Some(chain) = nft::chains(is_it)?.into_iter().find(is_it) else { return Ok(()) };
    let Some(Edit { stale, appended, end }) = plan(&chain) else { return Ok(()) };

    let mut batch = vec![nfnetlink::begin(generation)];
    for handle in stale {
        let rule = [value(nft::RULE_HANDLE, &handle.to_be_bytes())];
        batch.push((nft::rule_message(libc::NFT_MSG_DELRULE, &chain, &rule), 0));
    }
    let (place, flags) = end.map_or((Vec::new(), NLM_F_APPEND), |end| (value(RULE_POSITION, &end.to_be_bytes()), 0));
    for matches in appended {
        let [comment, test] = matches.map(|one| extension(one.name, one.revision, &one.data));
        let rule = [nested(nft::RULE_EXPRESSIONS, &[(comment + test + counter() + accept()).0]), place.clone()];
        batch.push((nft::rule_message(libc::NFT_MSG_NEWRULE, &chain, &rule), NLM_F_CREATE | flags));
    }
    netlink.transact(batch.into_iter().chain([nfnetlink::end()]))
}
