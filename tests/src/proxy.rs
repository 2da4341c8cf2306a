//! The proxies: shunt, and the real kube-proxy to compare it with.

use std::{
    env, fs,
    net::{Ipv4Addr, SocketAddr},
    path::{self, Path, PathBuf},
    process::{Command, ExitStatus},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use serde_json::{Value, json};

use crate::{ApiServer, Daemon, Host, Node, PATIENCE, POD_CIDRS, Ran, Store, wait::wait_within, wait_until};

/// The agent under test: `$SHUNT_BIN`, or else this workspace's debug build.
pub fn shunt_binary() -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target");
    let target = env::var_os("CARGO_TARGET_DIR").map_or(workspace, PathBuf::from);
    let binary = env::var_os("SHUNT_BIN").map_or(target.join("debug/shunt"), PathBuf::from);
    assert!(binary.is_file(), "no agent at {}: run `cargo xtask build`, or set SHUNT_BIN", binary.display());
    path::absolute(binary).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Shunt,
    /// In this mode: `nftables` or `iptables`.
    KubeProxy(&'static str),
}

/// Which proxy to run, and how. Both kinds read the same KubeProxyConfiguration.
#[derive(Clone, Debug, PartialEq)]
pub struct ProxySpec {
    pub program: Program,
    /// Flags of `shunt run`. kube-proxy is not given them.
    pub flags: Vec<String>,
    /// Top-level fields that replace those of the lab's configuration.
    pub config: Value,
    /// Environment variables of the running proxy.
    pub environment: Vec<(&'static str, String)>,
    /// Another binary than the usual one.
    pub binary: Option<PathBuf>,
}

impl ProxySpec {
    pub fn shunt() -> Self {
        Self { program: Program::Shunt, flags: Vec::new(), config: json!({}), environment: Vec::new(), binary: None }
    }

    /// A release of shunt, such as `0.1.0`, from the folder `$SHUNT_RELEASES`.
    pub fn released(version: &str) -> Self {
        let folder = env::var_os("SHUNT_RELEASES").expect("SHUNT_RELEASES=$(cargo xtask released) is not set");
        Self { binary: Some(Path::new(&folder).join(version).join("shunt")), ..Self::shunt() }
    }

    pub fn kube_proxy(mode: &'static str) -> Self {
        Self { program: Program::KubeProxy(mode), ..Self::shunt() }
    }

    /// Adds flags, separated by spaces.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(String::from));
        self
    }

    pub fn config(self, config: Value) -> Self {
        Self { config, ..self }
    }

    pub fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.environment.push((name, value.to_string()));
        self
    }

    fn flag(&self, name: &str) -> Option<&str> {
        let at = self.flags.iter().position(|flag| flag == name).filter(|_| self.program == Program::Shunt)?;
        self.flags.get(at + 1).map(String::as_str)
    }

    pub(crate) fn proxy_name(&self) -> Option<&str> {
        self.flag("--service-proxy-name")
    }

    fn configuration(&self, kubeconfig: Option<&Path>) -> Value {
        let mode = if let Program::KubeProxy(mode) = self.program { mode } else { "iptables" };
        let mut config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": mode,
            "clientConnection": {"kubeconfig": kubeconfig},
            "clusterCIDR": POD_CIDRS.join(","),
            "nodePortAddresses": ["0.0.0.0/0", "::/0"],
            "oomScoreAdj": 0,
            "conntrack": {"tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        for (field, value) in self.config.as_object().expect("the configuration is an object") {
            config[field] = value.clone();
        }
        config[mode]["minSyncPeriod"] = "1ms".into();
        // The size of the conntrack table is a setting of the whole machine.
        config["conntrack"]["maxPerCore"] = 0.into();
        config
    }
}

/// One proxy on one node. When dropped it is killed, and what it installed is removed.
pub struct Proxy {
    host: Host,
    /// shunt's flags that say where the node's cgroup, bpffs and run directory are.
    places: [(&'static str, PathBuf); 3],
    dir: PathBuf,
    kubeconfig: Option<PathBuf>,
    manifests: PathBuf,
    spec: Mutex<ProxySpec>,
    daemon: Mutex<Option<Arc<Daemon>>>,
    installed: AtomicBool,
    was_removed: AtomicBool,
}

impl Proxy {
    /// A proxy that has not been started.
    pub(crate) fn new(node: &Node, store: &Store, spec: &ProxySpec) -> Self {
        Self {
            host: Host::clone(node),
            places: [
                ("--cgroup-root", node.cgroup_root()),
                ("--bpf-root", node.bpf_root()),
                ("--run-dir", node.run_dir()),
            ],
            dir: node.dir(),
            kubeconfig: store.api.as_ref().map(|api| api.kubeconfig(ApiServer::PROXY_TOKEN)),
            manifests: store.manifests(),
            spec: Mutex::new(spec.clone()),
            daemon: Mutex::default(),
            installed: false.into(),
            was_removed: false.into(),
        }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn spec(&self) -> ProxySpec {
        self.spec.lock().unwrap().clone()
    }

    fn title(&self) -> String {
        let spec = self.spec();
        let program = if spec.program == Program::Shunt { "shunt" } else { "kube-proxy" };
        [Some(&*self.host.name), Some(program), spec.proxy_name()].into_iter().flatten().collect::<Vec<_>>().join("-")
    }

    /// The proxy's binary with these words, on its node. shunt is also told the node's places.
    pub fn command(&self, words: &str) -> Command {
        let spec = self.spec();
        let is_shunt = spec.program == Program::Shunt;
        let mut command = self
            .host
            .command(spec.binary.unwrap_or_else(|| if is_shunt { shunt_binary() } else { "kube-proxy".into() }));
        command.args(words.split_whitespace());
        for (flag, path) in self.places.iter().filter(|_| is_shunt) {
            command.arg(flag).arg(path);
        }
        command
    }

    /// Runs a subcommand, such as `services -o json`, to its end.
    #[track_caller]
    pub fn cli(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words))
    }

    /// The whole command line that `spawn` runs.
    pub fn run_command(&self) -> Command {
        let spec = self.spec();
        let file = self.dir.join(format!("config-{:x}.json", fastrand::u64(..)));
        let from_files = self.kubeconfig.is_none() || spec.flag("--manifests").is_some();
        fs::write(&file, spec.configuration(self.kubeconfig.as_deref().filter(|_| !from_files)).to_string()).unwrap();
        let mut command = self.command(if spec.program == Program::Shunt { "run" } else { "" });
        command.arg("--config").arg(file).envs(spec.environment.iter().cloned());
        if spec.flag("--hostname-override").is_none() {
            command.args(["--hostname-override", &self.host.name]);
        }
        if spec.program == Program::Shunt {
            command.args(&spec.flags);
            // The lab has no bandwidth plugin to wait for, unless a story brings one.
            let lacks_the_flag = spec.binary.as_ref().is_some_and(|binary| binary.ends_with("0.1.0/shunt"));
            if env::var_os("LAB_VM").is_some() && spec.flag("--pod-device-wait").is_none() && !lacks_the_flag {
                command.args(["--pod-device-wait", "0s"]);
            }
            if from_files && spec.flag("--manifests").is_none() {
                command.arg("--manifests").arg(&self.manifests);
            }
        } else {
            command.arg("--v=2");
        }
        command
    }

    /// Starts the process, in place of any that runs, and does not wait.
    pub fn spawn(&self) {
        self.kill();
        self.installed.store(true, Ordering::Relaxed);
        let daemon = Daemon::start(&self.title(), &mut self.run_command());
        *self.daemon.lock().unwrap() = Some(daemon.into());
    }

    /// Waits until the proxy says that it has programmed the node.
    #[track_caller]
    pub fn wait_ready(&self) {
        let (daemon, is_shunt) = (self.daemon(), self.spec().program == Program::Shunt);
        wait_within(5 * PATIENCE, &format!("{} to be ready", self.title()), || {
            daemon.assert_running();
            let ready = match is_shunt {
                true => self.host.http_status(self.status_address(), "/healthz") == Some(200),
                // kube-proxy's /healthz says 200 before its first sync, and its ports may be shunt's.
                false => ["IPv4", "IPv6"].iter().all(|family| {
                    let log = daemon.log();
                    let count = |message| log.matches(&format!(r#""{message}" ipFamily="{family}""#)).count();
                    // It logs a failed sync as complete too.
                    count("SyncProxyRules complete") > count("Sync failed")
                }),
            };
            ready.then_some(()).ok_or("not yet")
        });
    }

    /// Kills the process if it runs, starts a new one, and waits until that is ready.
    #[track_caller]
    pub fn restart(&self) {
        self.spawn();
        self.wait_ready();
    }

    #[track_caller]
    pub fn restart_as(&self, spec: &ProxySpec) {
        self.spawn_as(spec);
        self.wait_ready();
    }

    pub fn spawn_as(&self, spec: &ProxySpec) {
        *self.spec.lock().unwrap() = spec.clone();
        self.spawn();
    }

    /// The process that was last started.
    #[track_caller]
    pub fn daemon(&self) -> Arc<Daemon> {
        self.daemon.lock().unwrap().clone().expect("the proxy was never started")
    }

    pub fn is_running(&self) -> bool {
        self.daemon.lock().unwrap().as_ref().is_some_and(|daemon| daemon.exit_status().is_none())
    }

    /// Waits until the process has said this.
    #[track_caller]
    pub fn says(&self, text: &str) {
        let what = format!("{} to say {text:?}", self.title());
        wait_until(&what, || self.log().contains(text));
    }

    pub fn log(&self) -> String {
        self.daemon().log()
    }

    /// kill -9. What the proxy installed stays.
    pub fn kill(&self) {
        self.daemon.lock().unwrap().iter().for_each(|daemon| daemon.kill());
    }

    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.daemon().terminate()
    }

    /// Kills the process, and runs the proxy's own clean-up.
    #[track_caller]
    pub fn remove(&self) {
        self.kill();
        if !self.installed.swap(false, Ordering::Relaxed) {
            return;
        }
        self.was_removed.store(true, Ordering::Relaxed);
        let spec = self.spec();
        let ran = self.cli(&match (spec.program, spec.proxy_name()) {
            (Program::Shunt, Some(name)) => format!("cleanup --service-proxy-name {name}"),
            (Program::Shunt, None) => "cleanup".into(),
            (Program::KubeProxy(_), _) => "--cleanup".into(),
        });
        // kube-proxy also tries to clean up IPVS, and fails on a kernel that has none.
        if spec.program == Program::Shunt && !thread::panicking() {
            ran.success();
        }
    }

    /// It has forgotten flows that their backends may still know.
    pub(crate) fn was_removed(&self) -> bool {
        self.was_removed.load(Ordering::Relaxed)
    }

    /// Where this proxy serves `/metrics`, and shunt its own `/healthz`.
    pub fn status_address(&self) -> SocketAddr {
        let spec = self.spec();
        let usual = (Ipv4Addr::LOCALHOST, if spec.program == Program::Shunt { 10266 } else { 10249 }).into();
        spec.flag("--status-bind-address").map_or(usual, |address| address.parse().unwrap())
    }

    /// The sum of the samples whose name and labels start with `prefix`.
    #[track_caller]
    pub fn metric(&self, prefix: &str) -> f64 {
        self.metric_if_up(prefix).expect("the metrics page")
    }

    pub fn metric_if_up(&self, prefix: &str) -> Option<f64> {
        let page = self.host.get(self.status_address(), "/metrics").ok()?.body;
        let samples = page.lines().filter(|line| line.starts_with(prefix));
        Some(samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.remove();
    }
}
