//! kube-proxy's rules in the kernel, which stay when it stops.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::node::{
    firewall::{Backend, Chain, Ruleset},
    links::has_ipvs_device,
};

/// The places that hold kube-proxy's rules: `nftables`, `iptables-nft`, `iptables-legacy` or `IPVS`.
pub type Places = BTreeSet<&'static str>;

pub fn read() -> Result<Places> {
    Ok(places(&Ruleset::read()?))
}

pub fn places(ruleset: &Ruleset) -> Places {
    // kubelet has KUBE- chains too, but not this one.
    let chains =
        ruleset.chains.iter().filter(|chain| chain.table.name == "kube-proxy" || chain.name == "KUBE-SERVICES");
    let place = |chain: &Chain| match chain.table.backend {
        Backend::Legacy => "iptables-legacy",
        Backend::Nftables if chain.table.name == "kube-proxy" => "nftables",
        Backend::Nftables => "iptables-nft",
    };
    chains.map(place).chain(has_ipvs_device().then_some("IPVS")).collect()
}
