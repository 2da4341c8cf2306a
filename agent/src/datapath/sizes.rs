//! How much each map may hold.

use std::fs;

use serde::{Deserialize, Serialize};

use super::SizeOverrides;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    pub frontends: u32,
    pub backends: u32,
    pub source_ranges: u32,
    pub tcp_flows: u32,
    pub udp_flows: u32,
    pub new_flows: u32,
    pub affinity: u32,
}

impl Sizes {
    pub fn for_this_node(overrides: &SizeOverrides) -> Self {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let kibibytes = meminfo.strip_prefix("MemTotal:").and_then(|rest| rest.split_whitespace().next()?.parse().ok());
        Self::for_memory(kibibytes.unwrap_or(0), overrides)
    }

    pub fn for_memory(kibibytes: u64, overrides: &SizeOverrides) -> Self {
        // The Service maps cost only what they hold, so their limits merely stop a runaway: about 3% of memory.
        let backends = (kibibytes / 8).clamp(1 << 16, 1 << 23) as u32;
        // A flow table's buckets come in powers of two, and are paid for at once.
        let flows = 1 << (kibibytes / 128).clamp(1 << 16, 1 << 22).ilog2();
        Self {
            frontends: overrides.max_frontends.unwrap_or(backends / 2),
            backends: overrides.max_backends.unwrap_or(backends),
            source_ranges: overrides.max_source_ranges.unwrap_or(backends / 2),
            tcp_flows: overrides.max_tcp_flows.unwrap_or(flows),
            udp_flows: overrides.max_udp_flows.unwrap_or(flows / 2),
            new_flows: overrides.max_new_flows.unwrap_or(flows / 32 * 3),
            affinity: overrides.max_affinity.unwrap_or(flows / 8),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_memory_within_bounds() {
        let sizes = |gibibytes: u64| Sizes::for_memory(gibibytes << 20, &SizeOverrides::default());
        assert_eq!(
            [0, 1, 24, 64, 4096].map(|memory| sizes(memory).tcp_flows),
            [1 << 16, 1 << 16, 1 << 17, 1 << 19, 1 << 22]
        );
        assert_eq!([0, 1, 24].map(|memory| sizes(memory).backends), [1 << 16, 1 << 17, 3 << 20]);
    }
}
