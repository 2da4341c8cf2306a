//! What the node has that does not work with shunt as it did with kube-proxy, each with its remedy.
//!
//! The agent logs these and posts them as Events; `status` and `doctor` list them.

use std::{collections::BTreeMap, fs};

use netlink_packet_route::link::InfoKind;
use serde::{Deserialize, Serialize};

use crate::{datapath::options::Routing, node::Facts, text::some_of};

/// What only the agent knows. Before it is installed, the defaults stand in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Context {
    pub routing: Routing,
    /// kube-proxy is meant to keep running.
    pub has_kube_proxy: bool,
    /// Why each of these devices has no programs.
    pub attach_errors: BTreeMap<String, String>,
    /// Why `--xdp` does nothing on each of these devices.
    pub xdp_errors: BTreeMap<String, String>,
    /// Why the nftables rules for DSR are needed, yet missing.
    pub nftables_error: Option<String>,
    /// Why a `FORWARD` chain with the policy DROP lacks shunt's rules.
    pub forwarding_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazard {
    /// The check of `doctor` that it belongs to.
    pub check: &'static str,
    /// The reason of its Event.
    pub reason: &'static str,
    /// Some traffic is certain to fail. Otherwise that depends on how the node is used.
    pub is_failure: bool,
    pub message: String,
    pub remedy: &'static str,
}

fn warning(check: &'static str, reason: &'static str, message: String, remedy: &'static str) -> Hazard {
    Hazard { check, reason, is_failure: false, message, remedy }
}

pub fn find(facts: &Facts, context: &Context) -> Vec<Hazard> {
    let mut hazards = devices(facts, context);
    hazards.extend(filters_ahead(facts));
    hazards.extend(firewall(facts, context));
    if !context.has_kube_proxy {
        hazards.extend(users_of_kube_proxy(facts));
    }
    if context.routing == Routing::Direct {
        hazards.push(warning(
            "routing",
            "DirectRouting",
            "--routing direct sends outside clients straight into this node's pods. NetworkPolicy, the node's firewall \
             and pods' bandwidth limits do not apply to them"
                .into(),
            "use --routing auto if you rely on any of those",
        ));
    }
    hazards
}

fn devices(facts: &Facts, context: &Context) -> Vec<Hazard> {
    let unattached = context.attach_errors.iter().map(|(device, error)| {
        let message = format!("cannot attach to {device}, so packets that arrive there are not served: {error}");
        let remedy =
            "before Linux 6.6, give it a `clsact` qdisc in place of an `ingress` one; or name it in --exclude-devices";
        Hazard { is_failure: true, ..warning("devices", "AttachFailed", message, remedy) }
    });
    let ipvlans = facts.links.values().filter(|link| link.kind == Some(InfoKind::IpVlan) && !link.leads_to_other_netns);
    let strict = ipvlans.filter(|link| has_strict_rp_filter(&link.name)).map(|link| {
        let message =
            format!("rp_filter is strict on the ipvlan {}, so it drops outside clients of its pods", link.name);
        warning("sysctls", "StrictReversePath", message, "set that device's rp_filter to 2")
    });
    let without_xdp = context.xdp_errors.iter().map(|(device, reason)| {
        let message = format!("shunt cannot use XDP on {device}: {reason}");
        warning(
            "devices",
            "NoXDP",
            message,
            "nothing needs fixing: the TC programs serve this device, as they do without --xdp",
        )
    });
    unattached.chain(strict).chain(without_xdp).collect()
}

fn has_strict_rp_filter(device: &str) -> bool {
    let read = |name| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/rp_filter")).unwrap_or_default();
    read("all").max(read(device)).trim() == "1"
}

fn filters_ahead(facts: &Facts) -> Vec<Hazard> {
    let describe = |(name, hooks)| {
        let hooks = some_of(hooks, 3);
        let message =
            format!("{name} runs before shunt on {hooks}: a packet that it accepts or redirects is not translated");
        let remedy = "give that filter a priority of 3 or more; the agent can move itself ahead only of BPF \
         programs and u32 filters";
        warning("tc-filters", "FilterAhead", message, remedy)
    };
    facts.foreign_programs(true).into_iter().map(describe).collect()
}

fn firewall(facts: &Facts, context: &Context) -> Vec<Hazard> {
    let mut hazards = Vec::new();
    if let Some(error) = &facts.firewall.error {
        let message = format!("shunt cannot tell whether the firewall lets Service traffic through: {error}");
        hazards.push(warning(
            "firewall",
            "FirewallUnreadable",
            message,
            "check that shunt has the capability NET_ADMIN",
        ));
    }
    if let Some(error) = &context.nftables_error {
        let message =
            format!("the kernel refuses the nftables rules that DSR needs, so DSR Services get SNAT: {error}");
        hazards.push(warning("firewall", "NftablesFailed", message, "use a kernel with CONFIG_NF_CONNTRACK_ZONES"));
    }
    if let Some(error) = &context.forwarding_error {
        let message = format!("iptables' FORWARD has the policy DROP, and shunt cannot add its rules there: {error}");
        let remedy = "accept Service traffic there: `-m conntrack --ctstate DNAT,ESTABLISHED,RELATED -j ACCEPT`";
        hazards.push(Hazard { is_failure: true, ..warning("firewall", "ForwardingClosed", message, remedy) });
    }
    hazards
}

fn users_of_kube_proxy(facts: &Facts) -> impl Iterator<Item = Hazard> {
    let masquerade = facts.firewall.needs_kube_proxy.as_ref().map(|chain| {
        warning(
            "kube-proxy-rules",
            "NeedsKubeMarkMasq",
            format!("{chain} jumps to KUBE-MARK-MASQ, which masquerades nothing once kube-proxy's rules are gone"),
            "have the program that wrote this rule use a masquerade rule of its own; for portmap, remove \
             externalSetMarkChain",
        )
    });
    let calico = facts.firewall.calico_may_follow_kube_proxy.then(|| {
        warning(
            "kube-proxy-rules",
            "CalicoDetectsKubeProxy",
            "Calico runs in nftables mode. If it chose that mode by detecting kube-proxy's nftables rules, it \
             will switch to iptables once they are gone"
                .into(),
            "set nftablesMode: Enabled in its FelixConfiguration, or linuxDataplane: Nftables in its Installation; this \
             warning ends when kube-proxy's rules are gone",
        )
    });
    masquerade.into_iter().chain(calico)
}
