//! The kernel settings that kube-proxy would have made: sysctls and the OOM score.

use std::{
    collections::BTreeMap,
    fs, io,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use super::{file::File, parse, switch::GoSwitch};
use crate::{
    datapath::{Mode, NodePortAddresses, Options},
    kube_proxy,
};

/// In the run directory: what `restore` needs.
const JOURNAL: &str = "sysctls.json";
/// Lets a packet for 127.0.0.1 go to a backend. shunt's table has the rule that keeps other hosts from using it.
const ROUTE_LOCALNET: &str = "net/ipv4/conf/all/route_localnet";

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Host settings (replace mode)")]
pub struct HostArgs {
    /// Raise the kernel's conntrack limit to this many flows for each core; 0 leaves it [default: 32768]
    #[arg(long, value_name = "N", value_parser = parse::count)]
    conntrack_max_per_core: Option<u32>,
    /// Raise the kernel's conntrack limit to at least this many flows [default: 131072]
    #[arg(long, value_name = "N", value_parser = parse::count)]
    conntrack_min: Option<u32>,
    /// The kernel's timeout for established TCP flows; 0 leaves it [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    conntrack_tcp_timeout_established: Option<Duration>,
    /// The kernel's timeout for TCP flows in CLOSE_WAIT; 0 leaves it [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    conntrack_tcp_timeout_close_wait: Option<Duration>,
    /// Have the kernel accept TCP segments outside the window
    #[arg(long, go_switch())]
    conntrack_tcp_be_liberal: Option<bool>,
    /// The kernel's timeout for unanswered UDP flows; 0 leaves it
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    conntrack_udp_timeout: Option<Duration>,
    /// The kernel's timeout for answered UDP flows; 0 leaves it
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    conntrack_udp_timeout_stream: Option<Duration>,
    /// The agent's oom_score_adj [default: -999 with --config or under the name kube-proxy]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse::oom_score)]
    oom_score_adj: Option<i32>,
    /// Where the host's /proc/sys is mounted, for a container whose own is read-only
    #[arg(long, value_name = "DIR", default_value = "/proc/sys")]
    pub(super) sysctl_root: PathBuf,
}

impl HostArgs {
    pub(super) fn fill_from(&mut self, file: &mut File) -> Result<()> {
        file.fill(&mut self.conntrack_max_per_core, "conntrack.maxPerCore", parse::count)?;
        file.fill(&mut self.conntrack_min, "conntrack.min", parse::count)?;
        file.fill(&mut self.conntrack_tcp_timeout_established, "conntrack.tcpEstablishedTimeout", parse::duration)?;
        file.fill(&mut self.conntrack_tcp_timeout_close_wait, "conntrack.tcpCloseWaitTimeout", parse::duration)?;
        file.fill(&mut self.conntrack_tcp_be_liberal, "conntrack.tcpBeLiberal", parse::boolean)?;
        file.fill(&mut self.conntrack_udp_timeout, "conntrack.udpTimeout", parse::duration)?;
        file.fill(&mut self.conntrack_udp_timeout_stream, "conntrack.udpStreamTimeout", parse::duration)?;
        file.fill(&mut self.oom_score_adj, "oomScoreAdj", parse::oom_score)
    }

    pub(super) fn resolve(self, options: &Options, is_kube_proxy: bool) -> Host {
        let mut host = Host {
            sysctl_root: self.sysctl_root.clone(),
            routes_localnet: serves_localhost(&options.node_port_addresses),
            oom_score_is_default: self.oom_score_adj.is_none(),
            ..Host::default()
        };
        if options.mode == Mode::Replace {
            host.conntrack = self.conntrack(true);
            host.asked_for = self.conntrack(is_kube_proxy);
            host.oom_score_adj = self.oom_score_adj.or(is_kube_proxy.then_some(-999));
        }
        host
    }

    fn conntrack(&self, with_defaults: bool) -> Conntrack {
        let seconds = |given: Option<Duration>, default| {
            given.map_or(if with_defaults { default } else { 0 }, |timeout| timeout.as_secs())
        };
        let limit_wanted = with_defaults || self.conntrack_min.is_some();
        Conntrack {
            max_per_core: self.conntrack_max_per_core.unwrap_or(if limit_wanted { 32_768 } else { 0 }),
            min: self.conntrack_min.unwrap_or(131_072),
            tcp_established_seconds: seconds(self.conntrack_tcp_timeout_established, 24 * 3600),
            tcp_close_wait_seconds: seconds(self.conntrack_tcp_timeout_close_wait, 3600),
            tcp_be_liberal: self.conntrack_tcp_be_liberal.unwrap_or(false),
            udp_seconds: seconds(self.conntrack_udp_timeout, 0),
            udp_stream_seconds: seconds(self.conntrack_udp_timeout_stream, 0),
        }
    }
}

fn serves_localhost(NodePortAddresses { primary, ranges, localhost }: &NodePortAddresses) -> bool {
    let mut ranges = ranges.iter().filter(|range| range.addr().is_ipv4()).peekable();
    let has_loopback = |range: &IpNet| range.addr().is_loopback() || range.contains(&IpAddr::from(Ipv4Addr::LOCALHOST));
    *localhost && (!primary && ranges.peek().is_none() || ranges.any(has_loopback))
}

/// Zero and false leave the kernel's setting as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_seconds: u64,
    pub tcp_close_wait_seconds: u64,
    pub tcp_be_liberal: bool,
    pub udp_seconds: u64,
    pub udp_stream_seconds: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub sysctl_root: PathBuf,
    pub conntrack: Conntrack,
    /// The part of `conntrack` that is worth a warning if it cannot be set.
    pub asked_for: Conntrack,
    pub routes_localnet: bool,
    pub oom_score_adj: Option<i32>,
    /// Nobody asked for this score, so it is no fault that a container without CAP_SYS_RESOURCE keeps the kubelet's.
    pub oom_score_is_default: bool,
}

struct Sysctl {
    name: &'static str,
    value: u64,
    /// A higher value that is already there stays.
    is_floor: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Change {
    original: u64,
    written: u64,
}

type Journal = BTreeMap<PathBuf, Change>;

impl Conntrack {
    fn sysctls(&self, cores: u64) -> impl Iterator<Item = Sysctl> {
        let limit = match self.max_per_core {
            0 => 0,
            per_core => (u64::from(per_core) * cores).max(self.min.into()).min(i32::MAX as u64),
        };
        [
            ("nf_conntrack_max", limit, true),
            ("nf_conntrack_buckets", limit / 4, true),
            ("nf_conntrack_tcp_timeout_established", self.tcp_established_seconds, false),
            ("nf_conntrack_tcp_timeout_close_wait", self.tcp_close_wait_seconds, false),
            ("nf_conntrack_tcp_be_liberal", self.tcp_be_liberal.into(), false),
            ("nf_conntrack_udp_timeout", self.udp_seconds, false),
            ("nf_conntrack_udp_timeout_stream", self.udp_stream_seconds, false),
        ]
        .into_iter()
        .map(|(name, value, is_floor)| Sysctl { name, value, is_floor })
        .filter(|sysctl| sysctl.value != 0)
    }
}

impl Host {
    /// Makes the settings, and notes in `run_dir` how to undo them. shunt works without them, so it only warns.
    ///
    /// Call it only once shunt's nftables table is there.
    pub fn apply(&self, run_dir: &Path) {
        self.apply_without_table(run_dir);
        if !self.routes_localnet {
            restore_localnet(run_dir).unwrap_or_else(|error| warn!("{error:#}"));
        } else if let Err(error) = self.set(ROUTE_LOCALNET, 1, false, run_dir) {
            warn!("cannot set route_localnet, so NodePorts on 127.0.0.1 serve only plain TCP sockets: {error:#}");
        }
    }

    pub fn apply_without_table(&self, run_dir: &Path) {
        if let Some(score) = self.oom_score_adj
            && let Err(error) = fs::write("/proc/self/oom_score_adj", score.to_string())
        {
            match self.oom_score_is_default {
                true => debug!("keeping the inherited oom_score_adj, as {score} cannot be set: {error}"),
                false => warn!("cannot set oom_score_adj to {score}: {error}"),
            }
        }
        for Sysctl { name, value, is_floor } in self.conntrack.sysctls(host_cores()) {
            if let Err(error) = self.set(&format!("net/netfilter/{name}"), value, is_floor, run_dir) {
                match self.asked_for.sysctls(host_cores()).any(|asked| asked.name == name) {
                    true => warn!("cannot set net.netfilter.{name} to {value}: {error:#}"),
                    false => debug!("keeping net.netfilter.{name}, as {value} cannot be set: {error:#}"),
                }
            }
        }
    }

    fn set(&self, name: &str, value: u64, is_floor: bool, run_dir: &Path) -> Result<()> {
        let path = self.sysctl_root.join(name);
        let current = read_number(&path)?;
        if current == value || (is_floor && current > value) {
            return Ok(());
        }
        let mut journal = read_journal(run_dir)?;
        let ours = journal.get(&path).filter(|earlier| earlier.written == current);
        let original = ours.map_or(current, |earlier| earlier.original);
        // The journal goes first, so that a crash cannot lose the original.
        journal.insert(path.clone(), Change { original, written: value });
        write_journal(run_dir, &journal)?;
        fs::write(&path, value.to_string())?;
        // The kernel rounds the number of buckets up.
        journal.insert(path.clone(), Change { original, written: read_number(&path)? });
        write_journal(run_dir, &journal)?;
        info!("set {} to {value}, from {current}", name.replace('/', "."));
        Ok(())
    }
}

/// Puts back the sysctls that `Host::apply` changed, except those that someone has changed since.
///
/// Under kube-proxy the conntrack sysctls stay. It makes its settings only when it starts, and found these in place.
pub fn restore(run_dir: &Path) -> Result<()> {
    restore_localnet(run_dir)?;
    restore_unless(run_dir, |_| true, kube_proxy::is_present)
}

/// Only kube-proxy's iptables mode needs `route_localnet`, and has a rule that makes it safe.
pub fn restore_localnet(run_dir: &Path) -> Result<()> {
    let has_iptables = || kube_proxy::rules::read().is_ok_and(|all| all.iter().any(|one| one.starts_with("iptables")));
    restore_unless(run_dir, |path| path.ends_with(ROUTE_LOCALNET), has_iptables)
}

fn restore_unless(run_dir: &Path, is_meant: fn(&Path) -> bool, is_needed: impl FnOnce() -> bool) -> Result<()> {
    let (meant, rest): (Journal, Journal) = read_journal(run_dir)?.into_iter().partition(|(path, _)| is_meant(path));
    let is_ours = |(path, change): &(&PathBuf, &Change)| read_number(path).is_ok_and(|now| now == change.written);
    let ours: Vec<_> = meant.iter().filter(is_ours).collect();
    if !ours.is_empty() && is_needed() {
        let names = ours.iter().filter_map(|(path, _)| path.file_name()?.to_str());
        info!("keeping sysctls that kube-proxy on this node relies on: {}", Vec::from_iter(names).join(", "));
    } else {
        for (path, change) in ours {
            let restored = fs::write(path, change.original.to_string());
            restored.with_context(|| format!("cannot put {} back to {}", path.display(), change.original))?;
        }
    }
    match (meant.is_empty(), rest.is_empty()) {
        (true, _) => Ok(()),
        (false, true) => Ok(fs::remove_file(run_dir.join(JOURNAL))?),
        (false, false) => write_journal(run_dir, &rest),
    }
}

/// All of the machine's, whatever share of them this container has.
fn host_cores() -> u64 {
    // SAFETY: sysconf only reads a setting.
    u64::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

fn read_number(path: &Path) -> Result<u64> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim().parse()?)
}

fn read_journal(run_dir: &Path) -> Result<Journal> {
    let path = run_dir.join(JOURNAL);
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Journal::new()),
        read => read
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .with_context(|| format!("cannot read {}", path.display())),
    }
}

fn write_journal(run_dir: &Path, journal: &Journal) -> Result<()> {
    let (path, draft) = (run_dir.join(JOURNAL), run_dir.join(JOURNAL).with_extension("new"));
    let write = || -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(run_dir)?;
        fs::write(&draft, serde_json::to_vec(journal)?)?;
        fs::rename(&draft, &path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A folder that stands for /proc/sys and for the run directory.
    struct Kernel(tempfile::TempDir);

    impl Kernel {
        fn with(sysctls: &[(&str, u64)]) -> Self {
            let kernel = Self(tempfile::tempdir().unwrap());
            fs::create_dir_all(kernel.0.path().join("net/netfilter")).unwrap();
            sysctls.iter().for_each(|(name, value)| kernel.set(name, *value));
            kernel
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(format!("net/netfilter/nf_conntrack_{name}"))
        }

        fn set(&self, name: &str, value: u64) {
            fs::write(self.path(name), format!("{value}\n")).unwrap();
        }

        fn get(&self, name: &str) -> u64 {
            read_number(&self.path(name)).unwrap()
        }

        fn apply(&self, conntrack: Conntrack) {
            Host { sysctl_root: self.0.path().into(), conntrack, ..Host::default() }.apply(self.0.path());
        }

        fn restore(&self) {
            restore_unless(self.0.path(), |_| true, || false).unwrap();
        }
    }

    #[test]
    fn the_limit_follows_the_cores_above_its_minimum() {
        let conntrack = Conntrack { max_per_core: 32_768, min: 131_072, ..Conntrack::default() };
        let limit = |cores| conntrack.sysctls(cores).next().unwrap().value;
        assert_eq!((limit(2), limit(16)), (131_072, 524_288));
        assert_eq!(Conntrack { max_per_core: 0, ..conntrack }.sysctls(16).count(), 0);
    }

    #[test]
    fn the_limit_is_only_raised() {
        let kernel = Kernel::with(&[("max", 1_000_000), ("buckets", 1024)]);
        kernel.apply(Conntrack { max_per_core: 1, min: 131_072, ..Conntrack::default() });
        assert_eq!((kernel.get("max"), kernel.get("buckets")), (1_000_000, 32_768));
    }

    #[test]
    fn restore_goes_back_to_before_the_first_agent() {
        let kernel = Kernel::with(&[("tcp_timeout_close_wait", 60)]);
        for seconds in [3600, 1800] {
            // The sysctl for established flows is missing, which must not stop the other.
            kernel.apply(Conntrack {
                tcp_established_seconds: 5,
                tcp_close_wait_seconds: seconds,
                ..Conntrack::default()
            });
            assert_eq!(kernel.get("tcp_timeout_close_wait"), seconds);
        }
        kernel.restore();
        assert_eq!(kernel.get("tcp_timeout_close_wait"), 60);
        assert!(!kernel.0.path().join(JOURNAL).exists());
        kernel.restore();
    }

    #[test]
    fn the_limit_is_lowered_again_only_without_kube_proxy() {
        for (has_kube_proxy, expected) in [(true, 131_072), (false, 65_536)] {
            let kernel = Kernel::with(&[("max", 65_536)]);
            kernel.apply(Conntrack { max_per_core: 1, min: 131_072, ..Conntrack::default() });
            restore_unless(kernel.0.path(), |_| true, || has_kube_proxy).unwrap();
            assert_eq!(kernel.get("max"), expected);
        }
    }

    #[test]
    fn route_localnet_is_put_back_apart_from_the_conntrack_sysctls() {
        let kernel = Kernel::with(&[("udp_timeout", 30)]);
        let (root, conntrack) = (kernel.0.path(), Conntrack { udp_seconds: 45, ..Conntrack::default() });
        let localnet = root.join(ROUTE_LOCALNET);
        fs::create_dir_all(localnet.parent().unwrap()).unwrap();
        fs::write(&localnet, "0").unwrap();
        let host = Host { sysctl_root: root.into(), conntrack, routes_localnet: true, ..Host::default() };
        let values = || (read_number(&localnet).unwrap(), kernel.get("udp_timeout"));
        host.apply_without_table(root);
        assert_eq!(values(), (0, 45));
        host.apply(root);
        assert_eq!(values(), (1, 45));
        restore_unless(root, |path| path.ends_with(ROUTE_LOCALNET), || false).unwrap();
        assert_eq!(values(), (0, 45));
        kernel.restore();
        assert_eq!(values(), (0, 30));
    }

    #[test]
    fn restore_keeps_a_later_change_by_someone_else() {
        let kernel = Kernel::with(&[("udp_timeout", 30)]);
        kernel.apply(Conntrack { udp_seconds: 45, ..Conntrack::default() });
        kernel.set("udp_timeout", 90);
        kernel.restore();
        assert_eq!(kernel.get("udp_timeout"), 90);
    }
}
