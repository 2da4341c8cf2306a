//! etcd, the API server, the controller manager and the scheduler, all on the router.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use shunt_lab::{Daemon, Ran, Value, json, lab_dir};

use crate::{
    eventually,
    network::{ROUTER, SERVICE_CIDR, SERVICE_CIDR_V6},
    wait::PATIENCE,
};

/// Where a node has the API server's certificate.
const AUTHORITY: &str = "/etc/kubernetes/ca.crt";

pub struct ControlPlane {
    certificate: String,
    daemons: Vec<Daemon>,
}

/// The top of the checkout.
pub(crate) fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

fn file(name: &str) -> PathBuf {
    lab_dir().join(name)
}

impl ControlPlane {
    /// Each node's bearer token is its name.
    pub(crate) fn start<'a>(nodes: impl Iterator<Item = &'a str>) -> Self {
        let names = [ROUTER.to_string(), "10.96.0.1".into(), "kubernetes.default.svc".into()];
        let identity = rcgen::generate_simple_self_signed(names).unwrap();
        let mut plane = Self { certificate: identity.cert.pem(), daemons: Vec::new() };
        let tokens: String = nodes.map(|node| format!("{node},system:node:{node},{node},system:nodes\n")).collect();
        fs::write(file("tokens"), tokens + "admin,admin,admin,system:masters\n").unwrap();
        fs::write(file("server.crt"), &plane.certificate).unwrap();
        fs::write(file("server.key"), identity.signing_key.serialize_pem()).unwrap();
        fs::write(file("kubeconfig"), kubeconfig("admin", &file("server.crt"))).unwrap();
        symlink(shunt_lab::shunt_binary(), file("kubectl-shunt")).unwrap();

        plane.spawn("etcd", "--data-dir=etcd");
        plane.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ROUTER} --allow-privileged
                 --tls-cert-file=server.crt --tls-private-key-file=server.key
                 --token-auth-file=tokens --authorization-mode=Node,RBAC
                 --service-account-issuer=https://lab --service-account-key-file=server.crt
                 --service-account-signing-key-file=server.key
                 --service-cluster-ip-range={SERVICE_CIDR},{SERVICE_CIDR_V6}
                 --kubelet-preferred-address-types=InternalIP --enable-priority-and-fairness=false"
            ),
        );
        plane.until("the API server", "kubectl get --raw /readyz");
        let client = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        plane.spawn("kube-scheduler", client);
        // A slow guest must not be taken for a dead one.
        let controllers = "--root-ca-file=server.crt --node-monitor-grace-period=1h";
        plane.spawn("kube-controller-manager", &format!("{client} {controllers}"));
        plane
    }

    fn spawn(&mut self, program: &str, flags: &str) {
        let mut command = Command::new(program);
        self.daemons.push(Daemon::start(program, command.args(flags.split_whitespace()).current_dir(lab_dir())));
    }

    /// The files with which a node's kubelet signs in.
    pub(crate) fn credentials(&self, node: &str) -> [(&str, String); 2] {
        [(AUTHORITY, self.certificate.clone()), ("/etc/kubernetes/kubelet.conf", kubeconfig(node, AUTHORITY.as_ref()))]
    }

    /// An administrator's kubeconfig for a program on a node. Like a pod's, it leads to the `kubernetes` Service.
    pub fn in_cluster_kubeconfig(&self) -> String {
        kubeconfig("admin", AUTHORITY.as_ref()).replace(&format!("{ROUTER}:6443"), "10.96.0.1:443")
    }

    /// Runs shell commands as the administrator, from the top of the checkout. The first failure ends them.
    pub fn try_run(&self, script: &str) -> Ran {
        self.daemons.iter().for_each(Daemon::assert_running);
        let mut shell = Command::new("timeout");
        shell.arg((2 * PATIENCE).as_secs().to_string()).args(["bash", "-eo", "pipefail", "-c", script]);
        // kubectl finds its plugin there.
        shell.env("PATH", format!("{}:{}", lab_dir().display(), env::var("PATH").unwrap_or_default()));
        Ran::of(shell.current_dir(checkout()).env("KUBECONFIG", file("kubeconfig")).env("HOME", lab_dir()))
    }

    /// Returns what the commands print. All must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).success()
    }

    /// Repeats the commands until they succeed.
    #[track_caller]
    pub fn until(&self, what: &str, script: &str) -> String {
        eventually(what, || match self.try_run(script) {
            ran if ran.code == Some(0) => Ok(ran.stdout),
            ran => Err(ran),
        })
    }

    /// `kubectl get`, with these arguments.
    #[track_caller]
    pub fn get(&self, arguments: &str) -> Value {
        self.try_run(&format!("kubectl get {arguments} -o json")).json()
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.run(&format!("kubectl apply -f - <<'END'\n{object}\nEND"));
    }

    /// Waits for a DaemonSet or a Deployment, named as kubectl takes it.
    #[track_caller]
    pub fn rolled_out(&self, workload: &str) {
        self.run(&format!("kubectl rollout status {workload} --timeout={}s", PATIENCE.as_secs()));
    }
}

fn kubeconfig(token: &str, authority: &Path) -> String {
    let cluster = json!({"server": format!("https://{ROUTER}:6443"), "certificate-authority": authority});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    });
    config.to_string()
}
