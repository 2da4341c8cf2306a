//! kube-proxy's flags that mean nothing to shunt. They are accepted, so that its command lines keep working.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

const WITH_VALUE: &[&str] = &[
    "boot-id-file",
    "config-sync-period",
    "iptables-masquerade-bit",
    "iptables-min-sync-period",
    "ipvs-exclude-cidrs",
    "ipvs-min-sync-period",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-dir",
    "log-file",
    "log-file-max-size",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "machine-id-file",
    "proxy-port-range",
    "show-hidden-metrics-for-version",
    "stderrthreshold",
    "udp-timeout",
    "vmodule",
];

const SWITCHES: &[&str] = &[
    "alsologtostderr",
    "ipvs-strict-arp",
    "log-json-split-stream",
    "log-text-split-stream",
    "logtostderr",
    "profiling",
];

/// Those that were given.
#[derive(Clone, Debug, Default)]
pub struct UnusedFlags(pub Vec<String>);

impl Args for UnusedFlags {
    fn augment_args(command: Command) -> Command {
        let hidden = |name: &&'static str| Arg::new(*name).long(*name).action(ArgAction::Append).hide(true);
        command
            .args(WITH_VALUE.iter().map(hidden))
            .args(SWITCHES.iter().map(hidden).map(super::switch::GoSwitch::go_switch))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UnusedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = WITH_VALUE.iter().chain(SWITCHES).filter(|name| matches.contains_id(name));
        Ok(Self(given.map(|name| format!("--{name}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
