//! Replaces an `ingress` qdisc, which has no egress hook, by a `clsact` qdisc that has the same filters.
//!
//! The CNI bandwidth plugin leaves such a qdisc. Its filters are gone for a moment, so nothing is touched unless each of
//! them can be made again from what the kernel tells of it. The numbers are those of `linux/pkt_cls.h`.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use shunt_common::flow::Side;

use crate::{
    datapath::kernel::bpf::sys,
    netlink,
    netlink::{Netlink, Raw, attribute, c_text},
    node::{
        tc,
        tc::{FilterDump, Header, TCA_ACT_KIND, TCA_BPF_ID, TCA_U32_ACT, TCA_U32_SEL},
    },
};

pub const TCA_BPF_FD: u16 = 6;
/// Of a filter's general flags, only `skip_hw` and `skip_sw` may be set.
const SETTABLE_FLAGS: u32 = 3;
/// Actions whose dump is complete. That of `police`, for one, lacks its rate table.
const ACTIONS: [&str; 5] = ["gact", "mirred", "skbedit", "connmark", "ctinfo"];

/// Which options of one kind of filter need care.
struct FilterOptions {
    actions: u16,
    flags: u16,
    read_only: &'static [u16],
    /// A policer, or a link to another table.
    refused: &'static [u16],
}

fn kind(name: &str) -> Option<FilterOptions> {
    Some(match name {
        "u32" => FilterOptions { actions: TCA_U32_ACT, flags: 11, read_only: &[2, 9, 12], refused: &[3, 6] },
        "bpf" => FilterOptions { actions: 1, flags: 9, read_only: &[10, TCA_BPF_ID], refused: &[2] },
        "matchall" => FilterOptions { actions: 2, flags: 3, read_only: &[4, 5], refused: &[] },
        "flower" => FilterOptions { actions: 3, flags: 22, read_only: &[86], refused: &[] },
        _ => return None,
    })
}

pub fn replace(netlink: &Netlink, ifindex: u32) -> Result<()> {
    let dumps = tc::dump(netlink, ifindex, Side::INGRESS)?;
    let is_table = |dump: &FilterDump| dump.filter.kind == "u32" && attribute(&dump.options, TCA_U32_SEL).is_none();
    // A `bpf` filter goes before those that its priority already has.
    let filters = dumps.iter().rev().filter(|dump| dump.filter.handle != 0 && !is_table(dump));
    let requests = filters.map(|dump| request(ifindex, dump)).collect::<Result<Vec<_>>>()?;

    netlink.change(Header::qdisc(ifindex).message(libc::RTM_DELQDISC, &[]), 0)?;
    add_clsact(netlink, ifindex)?;
    let results: Vec<_> = requests.iter().map(|(request, _)| netlink.change(request.clone(), NLM_F_CREATE)).collect();
    results.into_iter().collect::<Result<(), _>>().context("a filter was lost with the `ingress` qdisc")
}

pub fn add_clsact(netlink: &Netlink, ifindex: u32) -> std::io::Result<()> {
    let request = Header::qdisc(ifindex).message(libc::RTM_NEWQDISC, &[(libc::TCA_KIND, b"clsact\0")]);
    netlink.change(request, NLM_F_CREATE | NLM_F_EXCL)
}

/// The request that makes the filter again, and the program that it names.
fn request(ifindex: u32, FilterDump { filter, chain, options }: &FilterDump) -> Result<(Raw, Option<OwnedFd>)> {
    let name = &filter.kind;
    let Some(kind) = kind(name) else { bail!("it has a {name} filter") };
    let mut kept = Vec::new();
    for (option, value) in netlink::attributes(options).filter(|(option, _)| !kind.read_only.contains(option)) {
        ensure!(!kind.refused.contains(&option), "it has a {name} filter with a policer or a hash table");
        if option == kind.actions {
            for (_, action) in netlink::attributes(value) {
                let action = attribute(action, TCA_ACT_KIND).map(c_text).unwrap_or_default();
                ensure!(ACTIONS.contains(&action.as_str()), "it has a filter with a {action} action");
            }
        }
        let flags = netlink::u32_attribute(options, option).filter(|_| option == kind.flags);
        kept.push((option, flags.map_or(value.to_vec(), |flags| (flags & SETTABLE_FLAGS).to_ne_bytes().into())));
    }
    let program = filter.program.as_ref().map(|program| sys::open_program(program.id)).transpose()?;
    kept.extend(program.iter().map(|fd| (TCA_BPF_FD, fd.as_raw_fd().to_ne_bytes().into())));

    // The new qdisc numbers u32's tables itself.
    let handle = if name == "u32" { filter.handle & 0xfff } else { filter.handle };
    let options = netlink::encode_attributes(kept.iter().map(|(option, value)| (*option, &value[..])));
    let name = format!("{name}\0");
    let attributes: [(_, &[u8]); 3] =
        [(libc::TCA_KIND, name.as_bytes()), (libc::TCA_CHAIN, &chain.to_ne_bytes()), (libc::TCA_OPTIONS, &options)];
    let header = Header::hook(ifindex, Side::INGRESS).filter(filter.priority, filter.protocol, handle);
    Ok((header.message(libc::RTM_NEWTFILTER, &attributes), program))
}
