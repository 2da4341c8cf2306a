//! How much each map may hold.

use std::fs;

use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use super::SizeOverrides;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    pub frontends: u32,
    pub backends: u32,
    pub source_ranges: u32,
    /// For lookup tables, in MiB.
    #[serde(default = "Sizes::unlimited")]
    pub table_memory: u32,
    pub tcp_flows: u32,
    pub udp_flows: u32,
    pub new_flows: u32,
    pub affinity: u32,
}

impl Sizes {
    /// Layout 1 had no such limit.
    fn unlimited() -> u32 {
        1 << 20
    }

    pub fn for_this_node(overrides: &SizeOverrides) -> Self {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let kibibytes = meminfo.strip_prefix("MemTotal:").and_then(|rest| rest.split_whitespace().next()?.parse().ok());
        // Not the agent's own share of them: kube-proxy counts all of the node's cores too.
        let cores = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
        Self::for_machine(kibibytes.unwrap_or(0), cores.unsigned_abs(), overrides)
    }

    pub fn for_machine(kibibytes: u64, cores: u64, overrides: &SizeOverrides) -> Self {
        // The Service maps cost only what they hold, so their limits merely stop a runaway: about 3% of memory.
        let backends = (kibibytes / 8).clamp(1 << 16, 1 << 23) as u32;
        let by_memory = 1 << (kibibytes / 128).clamp(1 << 16, 1 << 22).ilog2();
        // No fewer than kube-proxy gives the kernel's conntrack.
        let flows = (cores.saturating_mul(32_768).clamp(131_072, 1 << 26) as u32).max(by_memory);
        Self {
            frontends: overrides.max_frontends.unwrap_or(backends / 2),
            backends: overrides.max_backends.unwrap_or(backends),
            source_ranges: overrides.max_source_ranges.unwrap_or(backends / 2),
            table_memory: overrides.max_table_memory.unwrap_or(((kibibytes / 64) >> 10).clamp(32, 1024) as u32),
            tcp_flows: overrides.max_tcp_flows.unwrap_or(flows),
            udp_flows: overrides.max_udp_flows.unwrap_or(flows),
            new_flows: overrides.max_new_flows.unwrap_or(flows / 2),
            affinity: overrides.max_affinity.unwrap_or(by_memory / 8),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_memory_within_bounds() {
        let sizes = |gibibytes: u64| Sizes::for_machine(gibibytes << 20, 2, &SizeOverrides::default());
        assert_eq!(
            [0, 1, 24, 64, 4096].map(|memory| sizes(memory).tcp_flows),
            [1 << 17, 1 << 17, 1 << 17, 1 << 19, 1 << 22]
        );
        assert_eq!([0, 1, 24].map(|memory| sizes(memory).backends), [1 << 16, 1 << 17, 3 << 20]);
    }

    #[test]
    fn each_protocol_gets_as_many_flows_as_kube_proxy_would_allow() {
        let sizes = Sizes::for_machine(8 << 20, 48, &SizeOverrides::default());
        assert_eq!([sizes.tcp_flows, sizes.udp_flows], [48 * 32_768; 2]);
    }
}
