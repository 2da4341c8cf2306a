//! The open connections that would break if kube-proxy's rules were removed now.

use std::{fs, io};

use anyhow::{Context, Result};

const IPVS_TABLE: &str = "/proc/net/ip_vs_conn";

/// IPVS forgets a connection with its virtual server. conntrack goes on translating one with no rule, as long as
/// shunt's table keeps the kernel's NAT switched on.
pub fn at_risk() -> Result<usize> {
    let table = match fs::read_to_string(IPVS_TABLE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        table => table.with_context(|| format!("cannot read {IPVS_TABLE}"))?,
    };
    // The columns are the protocol, three addresses each with its port, and the state. UDP's only state is `UDP`.
    Ok(table.lines().filter(|line| line.split_whitespace().nth(7) == Some("ESTABLISHED")).count())
}
