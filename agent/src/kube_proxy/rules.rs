//! kube-proxy's rules in the kernel, which stay when it stops.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::node::{
    firewall::{Backend, Chain, Ruleset, Verdict},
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

/// Whether a NAT rule of this family, `ip` or `ip6`, will be left once kube-proxy's are gone.
pub fn nat_outlasts_them(ruleset: &Ruleset, family: &str) -> bool {
    let mut chains = foreign_chains(ruleset).filter(|chain| [family, "inet"].contains(&chain.table.family));
    chains.any(|chain| chain.rules.iter().any(|rule| rule.verdict == Verdict::Nat))
}

fn foreign_chains(ruleset: &Ruleset) -> impl Iterator<Item = &Chain> {
    ruleset.chains.iter().filter(|chain| !chain.is_kubernetes())
}
