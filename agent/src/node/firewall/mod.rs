//! The node's netfilter rules, and the little of them that decides how shunt works.

mod legacy;
mod nftables;
mod ruleset;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use ipnet::IpNet;
pub use ruleset::{Backend, Chain, Hook, Rule, Ruleset, Target, Verdict};

/// How the names of shunt's own nftables tables start.
pub const OWN_TABLE_PREFIX: &str = "shunt-";
const MASQUERADE_CHAIN: &str = "KUBE-MARK-MASQ";

impl Ruleset {
    pub fn read() -> Result<Self> {
        let mut chains = nftables::chains().context("cannot read nftables")?;
        chains.extend(legacy::chains().context("cannot read iptables-legacy")?);
        Ok(Self { chains })
    }
}

/// Each name is that of the first chain with such a rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Why the rules could not be read.
    pub error: Option<String>,
    /// It admits flows by `ct status dnat`, as firewalld does.
    pub admits_dnat: Option<String>,
    /// An output rule sets a mark, after which the node routes its own packet anew.
    pub marks_output: bool,
    pub closed_forwarding: Vec<ClosedChain>,
    pub assigns_helpers: Option<String>,
    /// It has kube-proxy's rules masquerade its packets.
    pub needs_kube_proxy: Option<String>,
    pub has_calico_table: bool,
    /// The table and name of each of shunt's chains that has rules.
    pub own_chains: BTreeSet<(String, String)>,
}

/// A forward chain that drops what it has not accepted, and that does not accept by `ct status dnat`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClosedChain {
    pub name: String,
    /// `ip`, `ip6` or `inet`.
    pub family: &'static str,
    /// The destinations that it accepts from anyone.
    pub open_to: Vec<IpNet>,
}

impl Summary {
    /// Rules that cannot be read must not keep the node from being served.
    pub fn read() -> Self {
        Ruleset::read().map_or_else(
            |error| Self { error: Some(format!("{error:#}")), ..Self::default() },
            |rules| Self::of(&rules),
        )
    }

    pub fn of(ruleset: &Ruleset) -> Self {
        let is_own = |chain: &&Chain| chain.table.name.starts_with(OWN_TABLE_PREFIX);
        let foreign = || ruleset.chains.iter().filter(|chain| !chain.is_kubernetes() && !is_own(chain));
        let first_with = |test: fn(&Rule) -> bool| foreign().find(|chain| chain.rules.iter().any(test));
        let at = |hook| foreign().filter(move |chain| chain.hook == Some(hook));
        let own = ruleset.chains.iter().filter(is_own).filter(|chain| !chain.rules.is_empty());
        Self {
            error: None,
            admits_dnat: first_with(admits_dnat).map(Chain::to_string),
            marks_output: rules_of(&ruleset.reachable(at(Hook::Reroute))).any(|rule| rule.sets_mark),
            closed_forwarding: at(Hook::Forward).filter_map(|chain| closed(ruleset, chain)).collect(),
            assigns_helpers: first_with(|rule| rule.sets_helper).map(Chain::to_string),
            needs_kube_proxy: foreign()
                .find(|chain| chain.jumps().any(|name| name == MASQUERADE_CHAIN))
                .map(Chain::to_string),
            has_calico_table: foreign().any(|chain| chain.table.name == "calico"),
            own_chains: own.map(|chain| (chain.table.name.clone(), chain.name.clone())).collect(),
        }
    }
}

fn rules_of<'a>(chains: &[&'a Chain]) -> impl Iterator<Item = &'a Rule> {
    chains.iter().flat_map(|chain| &chain.rules)
}

fn admits_dnat(rule: &Rule) -> bool {
    rule.tests_dnat && rule.verdict == Verdict::Accept
}

fn closed(ruleset: &Ruleset, chain: &Chain) -> Option<ClosedChain> {
    let is_final = |rule: &&Rule| {
        rule.tests_only_destination()
            && rule.destination.is_none()
            && matches!(rule.verdict, Verdict::Accept | Verdict::Drop)
    };
    let drops_the_rest =
        chain.rules.iter().find(is_final).map_or(chain.drops_by_default, |rule| rule.verdict == Verdict::Drop);
    let reachable = drops_the_rest.then(|| ruleset.reachable([chain]))?;
    let accepting =
        rules_of(&reachable).filter(|rule| rule.verdict == Verdict::Accept && rule.tests_only_destination());
    let open_to = accepting.flat_map(|rule| rule.destination.iter().flatten().copied()).collect();
    let closed = ClosedChain { name: chain.to_string(), family: chain.table.family, open_to };
    (!rules_of(&reachable).any(admits_dnat)).then_some(closed)
}
