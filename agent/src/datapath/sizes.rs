//! How much each map may hold.

use std::{fs, path::Path};

use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use super::options::SizeOverrides;

/// What the agent needs beside its tables, at its peak: while the kernel verifies its programs.
const AGENT_BYTES: u64 = 64 << 20;
/// Two entries and two tickets, with their buckets.
const FLOW_BYTES: u64 = 768;
const AFFINITY_BYTES: u64 = 168;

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
        let wanted = Self::for_machine(kibibytes.unwrap_or(0), cores.unsigned_abs(), overrides);
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let limit = memory_limit(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo")).unwrap_or(u64::MAX);
        let sizes @ Self { tcp_flows, udp_flows, affinity, table_memory, .. } = wanted.within(limit);
        if sizes != wanted {
            tracing::info!(
                "the memory limit of {} MiB leaves room for {tcp_flows} TCP and {udp_flows} UDP flows in shunt's own \
                 conntrack, {affinity} clients with session affinity, and {table_memory} MiB of lookup tables",
                limit >> 20
            );
        }
        sizes
    }

    /// The kernel charges the maps to the agent's cgroup, and traffic alone can fill some. Those get half of what the
    /// agent leaves, and the Services the other half.
    fn within(self, limit: u64) -> Self {
        let half = (limit.saturating_sub(AGENT_BYTES) / 2).max(limit / 16);
        let affinity = u64::from(self.affinity).min(half / 4 / AFFINITY_BYTES);
        let flows = (half - affinity * AFFINITY_BYTES) / FLOW_BYTES;
        let tcp_flows = u64::from(self.tcp_flows).min(flows - u64::from(self.udp_flows).min(flows / 2));
        let udp_flows = u64::from(self.udp_flows).min(flows - tcp_flows);
        let is_cut = tcp_flows + udp_flows < u64::from(self.tcp_flows) + u64::from(self.udp_flows);
        Self {
            table_memory: u64::from(self.table_memory).min((half >> 21).max(1)) as u32,
            tcp_flows: tcp_flows as u32,
            udp_flows: udp_flows as u32,
            new_flows: if is_cut { self.new_flows.min(tcp_flows.max(udp_flows) as u32 / 2) } else { self.new_flows },
            affinity: affinity as u32,
            ..self
        }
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
            affinity: overrides.max_affinity.unwrap_or((by_memory / 8).max(131_072)),
        }
    }
}

/// The lowest limit, in bytes, of the process's memory cgroup and of those above it that some mount shows.
fn memory_limit(cgroups: &str, mountinfo: &str) -> Option<u64> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let own = |is_v2: bool| {
        let mut lines = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines.find(|(names, _)| if is_v2 { names.is_empty() } else { has_memory(names) }).map(|(_, path)| path)
    };
    let lowest = |line: &str| {
        let (mount, source) = line.split_once(" - ")?;
        let [_, _, _, root, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let (own, file) = match source.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => (own(true)?, "memory.max"),
            ["cgroup", _, options] if has_memory(options) => (own(false)?, "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |cgroup| fs::read_to_string(Path::new(point).join(cgroup).join(file)).ok()?.trim().parse().ok();
        Path::new(own).strip_prefix(root).ok()?.ancestors().filter_map(read).min()
    };
    mountinfo.lines().filter_map(lowest).min()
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
    fn a_memory_limit_caps_what_traffic_can_fill() {
        let wanted = Sizes::for_machine(8 << 20, 48, &SizeOverrides::default());
        assert_eq!((wanted.affinity, wanted.within(u64::MAX), wanted.within(8 << 30)), (131_072, wanted, wanted));
        let Sizes { tcp_flows, udp_flows, new_flows, affinity, .. } = wanted.within(128 << 20);
        assert_eq!([tcp_flows, udp_flows, new_flows, affinity], [16_384, 16_384, 8192, 49_932]);
        let lopsided = Sizes { udp_flows: 100, ..wanted }.within(128 << 20);
        assert_eq!([lopsided.tcp_flows, lopsided.udp_flows], [32_668, 100]);
    }

    #[test]
    fn the_limit_is_the_lowest_above_the_agent_in_either_version_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        let point = mount.path().display();
        fs::create_dir_all(mount.path().join("pod/agent")).unwrap();
        for (file, limit) in
            [("pod/memory.max", "300"), ("pod/agent/memory.max", "max"), ("memory.limit_in_bytes", "7")]
        {
            fs::write(mount.path().join(file), format!("{limit}\n")).unwrap();
        }
        let v2 = format!("30 1 0:26 / {point} rw shared:4 - cgroup2 cgroup2 rw\n");
        assert_eq!(memory_limit("0::/pod/agent\n", &v2), Some(300));
        assert_eq!(memory_limit("0::/other\n", &v2), None);
        let v1 = format!("31 1 0:27 /pod/agent {point} ro - cgroup cgroup rw,memory\n");
        assert_eq!(memory_limit("5:cpu:/\n4:memory:/pod/agent\n0::/\n", &v1), Some(7));
    }

    #[test]
    fn each_protocol_gets_as_many_flows_as_kube_proxy_would_allow() {
        let sizes = Sizes::for_machine(8 << 20, 48, &SizeOverrides::default());
        assert_eq!([sizes.tcp_flows, sizes.udp_flows], [48 * 32_768; 2]);
    }
}
