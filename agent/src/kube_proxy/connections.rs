//! The open connections that would break if kube-proxy's rules were removed now.

use std::{fs, io};

use anyhow::{Context, Result};

use super::rules;
use crate::{datapath::kernel_flows, node::firewall::Ruleset};

const IPVS_TABLE: &str = "/proc/net/ip_vs_conn";

/// IPVS forgets a connection with its virtual server. conntrack goes on translating one with no rule, but only while
/// some other NAT rule, such as the CNI's masquerade rule, keeps the kernel's NAT switched on.
pub fn at_risk(ruleset: &Ruleset) -> Result<usize> {
    let in_ipvs = match fs::read_to_string(IPVS_TABLE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        table => established_in_ipvs(&table.with_context(|| format!("cannot read {IPVS_TABLE}"))?),
    };
    let [keeps_v4, keeps_v6] = ["ip", "ip6"].map(|family| rules::nat_outlasts_them(ruleset, family));
    let translated = kernel_flows::established_tcp()?;
    Ok(in_ipvs + translated.iter().filter(|flow| if flow.dst.is_v4() { !keeps_v4 } else { !keeps_v6 }).count())
}

/// The columns are the protocol, three addresses each with its port, and the state. UDP's only state is `UDP`.
fn established_in_ipvs(table: &str) -> usize {
    table.lines().filter(|line| line.split_whitespace().nth(7) == Some("ESTABLISHED")).count()
}
