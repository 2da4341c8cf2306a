//! Lets Service traffic through an iptables FORWARD chain that drops by default, as Docker's and ufw's does.
//!
//! An accept in shunt's own table would not overrule that policy, so two rules go into the chain itself. They are those
//! of kube-proxy's KUBE-FORWARD, but at the chain's end, where the node's own rules have had their say. A comment tells
//! them from others. A rule that refuses everything is the chain's end too.
//! Each reading of the firewall shows whether they are missing, overtaken or no longer needed.

mod legacy;
mod nftables;

use anyhow::{Context, Result};
use shunt_common::netfilter::{DSR_MARK, MASQUERADE_MARK};

use crate::node::firewall::{Backend, Chain, OWN_TABLE_PREFIX, Rule, Ruleset, Summary, Verdict};

/// One of iptables' match extensions, whose data is the same in both backends.
struct Match {
    name: &'static str,
    revision: u8,
    data: Vec<u8>,
}

/// What to do to a chain, in one step.
struct Edit {
    /// The handles of the rules to delete.
    stale: Vec<u64>,
    /// The matches of each accepting rule to append.
    appended: Vec<[Match; 2]>,
    /// The handle of the rule that they must come before.
    end: Option<u64>,
}

pub fn open(scope: &str, firewall: &Summary) -> Result<()> {
    update(firewall, |chain| edit(scope, chain, chain.drops_by_default || chain.final_refusal().is_some()))
}

pub fn remove(scope: &str) -> Result<()> {
    update(&Summary::of(&Ruleset::read()?), |chain| edit(scope, chain, false))
}

/// A backend reads the chain again and plans from that, so that it never undoes what another program has just written.
fn update(firewall: &Summary, plan: impl Fn(&Chain) -> Option<Edit>) -> Result<()> {
    let apply = |chain: &Chain| {
        let result = match chain.table.backend {
            Backend::Nftables => nftables::apply(&chain.table, &plan),
            Backend::Legacy => legacy::apply(&chain.table, &plan),
        };
        result.with_context(|| format!("cannot update shunt's rules in {chain}"))
    };
    // One chain's failure must not keep the others closed.
    firewall.forward_chains.iter().filter(|chain| plan(chain).is_some()).map(apply).fold(Ok(()), Result::and)
}

fn edit(scope: &str, chain: &Chain, is_wanted: bool) -> Option<Edit> {
    let comment = format!("{OWN_TABLE_PREFIX}{scope}: Service traffic");
    let is_ours = |rule: &&Rule| rule.comment == comment;
    let stale: Vec<_> = chain.rules.iter().filter(is_ours).map(|rule| rule.handle).collect();
    let appended = if is_wanted { rules(&comment) } else { Vec::new() };
    // Calico keeps rules at the end too, and would move them back for ever.
    let is_harmless = |rule: &Rule| rule.verdict == Verdict::Accept || rule.comment.starts_with("cali:");
    let (reached, unreached) = chain.rules.split_at(chain.final_refusal().unwrap_or(chain.rules.len()));
    let is_last = reached.iter().skip_while(|rule| !is_ours(rule)).all(is_harmless)
        && !unreached.iter().any(|rule| is_ours(&rule));
    let end = unreached.first().map(|rule| rule.handle);
    (stale.len() != appended.len() || !is_last).then_some(Edit { stale, appended, end })
}

/// `-m mark ! --mark 0/0xc000`, and `-m conntrack --ctstate RELATED,ESTABLISHED`.
fn rules(comment: &str) -> Vec<[Match; 2]> {
    // Offsets and values in `struct xt_mark_mtinfo1` and `struct xt_conntrack_mtinfo3`.
    const MASK: (usize, &[u8]) = (4, &(MASQUERADE_MARK | DSR_MARK).to_ne_bytes());
    const INVERTED: (usize, &[u8]) = (8, &[1]);
    const TESTS_STATE: (usize, &[u8]) = (146, &1_u16.to_ne_bytes());
    const RELATED_OR_ESTABLISHED: (usize, &[u8]) = (150, &6_u16.to_ne_bytes());

    let extension = |name, revision, length, fields: &[(usize, &[u8])]| {
        let mut data = vec![0; length];
        for (offset, value) in fields {
            data[*offset..].iter_mut().zip(*value).for_each(|(to, from)| *to = *from);
        }
        Match { name, revision, data }
    };
    let tests = [
        extension("mark", 1, 16, &[MASK, INVERTED]),
        extension("conntrack", 3, 168, &[TESTS_STATE, RELATED_OR_ESTABLISHED]),
    ];
    tests.into_iter().map(|test| [extension("comment", 0, 256, &[(0, comment.as_bytes())]), test]).collect()
}
