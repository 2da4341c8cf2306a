//! A network namespace: a node, a pod, the router or the outside client.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    net::IpAddr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    thread,
};

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::{
    Addresses, Family, Ran,
    socket_maker::{self, SocketMaker},
};

/// A handle to a namespace, which is deleted with the last handle.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub addresses: Addresses,
    /// The Node that this pod runs on, or this node's own name.
    pub node_name: Option<String>,
    /// The other end of this host's `eth0`: on the node for a pod, otherwise on the router.
    pub peer_device: String,
    /// Lives as long as any handle does.
    pub(crate) server: Option<Arc<dyn Send + Sync>>,
    namespace: Arc<Namespace>,
}

struct Namespace {
    name: String,
    file: File,
    cgroup: Option<PathBuf>,
    /// Only a host with a cgroup needs one.
    sockets: Option<SocketMaker>,
}

impl Host {
    /// A namespace with only `lo`. Its sockets and processes are in `cgroup`, if one is given.
    pub fn new(name: &str, addresses: Addresses, cgroup: Option<&Path>) -> Self {
        Ran::of(Command::new("ip").args(["netns", "add", name])).success();
        Self::adopt(name, addresses, cgroup)
    }

    pub(crate) fn adopt(name: &str, addresses: Addresses, cgroup: Option<&Path>) -> Self {
        let file = File::open(Path::new("/run/netns").join(name)).unwrap();
        let sockets = cgroup.map(|cgroup| SocketMaker::start(&file, cgroup).unwrap());
        let namespace = Arc::new(Namespace { name: name.into(), file, cgroup: cgroup.map(Into::into), sockets });
        let peer_device = format!("to-{name}");
        let host = Self { name: name.into(), addresses, node_name: None, peer_device, server: None, namespace };
        // Addresses work at once, and no ICMP error that a test waits for is held back.
        host.sysctl(&[
            "ipv6/conf/all/accept_dad=0",
            "ipv6/conf/default/accept_dad=0",
            "ipv4/icmp_ratemask=0",
            "ipv6/icmp/ratemask=\n",
            "ipv4/conf/all/rp_filter=0",
            "ipv4/conf/default/rp_filter=0",
        ]);
        host.run("ip link set lo up");
        host
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        self.addresses.of(family)
    }

    /// A socket that belongs to this host's namespace and cgroup.
    #[track_caller]
    pub fn socket(&self, domain: Domain, kind: Type, protocol: i32) -> Socket {
        let made = match &self.namespace.sockets {
            Some(maker) => maker.make(domain, kind, protocol),
            None => socket_maker::make_in(&self.namespace.file, domain, kind, protocol),
        };
        made.unwrap_or_else(|error| panic!("{}: cannot make a socket: {error}", self.name))
    }

    /// A command that will run in this host's namespace and cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        if let Some(cgroup) = &self.namespace.cgroup {
            let members = File::options().write(true).open(cgroup.join("cgroup.procs")).unwrap();
            // SAFETY: the hook makes one write(2), which is safe between fork and exec.
            unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
        }
        command
    }

    /// Runs shell commands in this host's namespace, and returns what they print. All must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).success()
    }

    pub fn try_run(&self, script: &str) -> Ran {
        self.enter(|| Ran::of(Command::new("sh").args(["-ec", script])))
    }

    /// Runs `script` now, and `undo` when the result is dropped.
    #[track_caller]
    pub fn temporarily(&self, script: &str, undo: &str) -> Undo {
        self.run(script);
        Undo { host: self.clone(), script: undo.into() }
    }

    /// Adds an nftables base chain, until the result is dropped. `hook` is like `filter hook input priority 0`.
    #[track_caller]
    pub fn firewall(&self, hook: &str, rules: &[&str]) -> Undo {
        let table = format!("inet lab{}", fastrand::u32(..));
        let add = format!(
            "nft -f - <<'END'\ntable {table} {{\nchain rules {{\ntype {hook};\n{}\n}}\n}}\nEND",
            rules.join("\n")
        );
        self.temporarily(&add, &format!("nft delete table {table}"))
    }

    /// Sets a sysctl below /proc/sys/net, until the result is dropped.
    #[track_caller]
    pub fn temporary_sysctl(&self, key: &str, value: &str) -> Undo {
        let old = self.run(&format!("cat /proc/sys/net/{key}"));
        let write = |value: &str| format!("echo '{}' > /proc/sys/net/{key}", value.trim());
        self.temporarily(&write(value), &write(&old))
    }

    /// Writes `key=value` settings below /proc/sys/net, which belong to this namespace alone.
    pub fn sysctl(&self, settings: &[&str]) {
        self.enter(|| {
            for setting in settings {
                let (key, value) = setting.split_once('=').expect("key=value");
                let written: io::Result<()> = fs::write(Path::new("/proc/sys/net").join(key), value);
                written.unwrap_or_else(|error| panic!("{}: cannot set {setting}: {error}", self.name));
            }
        });
    }

    /// Calls `work` on a thread in this host's network namespace (but not in its cgroup).
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.namespace.file, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // A namespace lingers while a socket does, but its device names and addresses must be free at once.
        let script = format!("ip -n {0} link del eth0; ip netns del {0}", self.name);
        Ran::of(Command::new("sh").args(["-c", &script]));
    }
}

/// Takes back a change to a host when dropped.
#[must_use = "the change is undone when this is dropped"]
pub struct Undo {
    host: Host,
    script: String,
}

impl Drop for Undo {
    fn drop(&mut self) {
        let ran = self.host.try_run(&self.script);
        if !thread::panicking() {
            ran.success();
        }
    }
}
