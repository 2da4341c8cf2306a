//! Handing a node back: `drain` and `cleanup` beside a kube-proxy that is absent, starting or ready.

use std::{
    fs,
    net::{Ipv4Addr, Shutdown, SocketAddr},
    path::PathBuf,
};

use shunt_lab::*;

use super::takeover::ipvs_device;
use crate::{
    coexistence::coexisting,
    support::{kube_proxy::served_by_kube_proxy, *},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_kube_proxy_that_has_not_synced_is_refused_or_awaited),
        scenario!(a_kube_proxy_that_starts_late_gets_every_port),
        scenario!(the_ports_come_back_however_drain_ends),
        scenario!(kube_proxys_metrics_may_be_elsewhere),
        scenario!(a_silent_metrics_port_is_no_sign_of_a_sync),
        scenario!(ipvs_gets_no_connection_while_one_is_open_that_it_could_break),
        scenario!(cleanup_leaves_the_sysctls_to_kube_proxy),
    ]
}

const HEALTH: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10256);
const METRICS: SocketAddr = SocketAddr::new(HEALTH.ip(), 10249);
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// Who answers with 200 on one of kube-proxy's ports.
fn owner(lab: &Lab, port: SocketAddr) -> Option<&'static str> {
    let answer = lab.n1.get(port, "/healthz").ok().filter(|answer| answer.status == 200)?;
    Some(if answer.headers.contains_key("server") { "shunt" } else { "kube-proxy" })
}

/// A kube-proxy that may read Nodes and nothing else, so that it calls itself healthy and never syncs.
struct Blindfold<'a> {
    api: &'a ApiServer,
    name: String,
    spec: ProxySpec,
}

impl<'a> Blindfold<'a> {
    fn new(lab: &'a Lab, mode: &'static str) -> Self {
        let (api, name) = (lab.api(), format!("blind-{:x}", fastrand::u32(..)));
        let (accounts, metadata) = ("/api/v1/namespaces/default/serviceaccounts", json!({"name": name}));
        api.call("POST", accounts, Some(&json!({"metadata": metadata})));
        let rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]}]);
        api.call("POST", &format!("{RBAC}/clusterroles"), Some(&json!({"metadata": metadata, "rules": rules})));
        let token = api.call("POST", &format!("{accounts}/{name}/token"), Some(&json!({"spec": {}})));
        let kubeconfig = api.kubeconfig(token["status"]["token"].as_str().unwrap());
        let spec = ProxySpec::kube_proxy(mode).config(json!({"clientConnection": {"kubeconfig": kubeconfig}}));
        let blindfold = Self { api, name, spec };
        blindfold.grant(&blindfold.name);
        blindfold
    }

    fn grant(&self, role: &str) {
        let binding = json!({
            "metadata": {"generateName": self.name},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": self.name}],
        });
        self.api.call("POST", &format!("{RBAC}/clusterrolebindings"), Some(&binding));
    }

    fn lift(&self) {
        self.grant("system:node-proxier");
    }
}

fn a_kube_proxy_that_has_not_synced_is_refused_or_awaited(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).load_balancer(&lab.n1).external_local().submit();
    let (paths, dial) = (every_path(lab, &web), lab.outside.dial(web.node_port(&lab.n1, V4)));
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    // What an earlier kube-proxy left behind is no sign of this one's sync.
    let _stale = lab.n1.temporarily("iptables -t nat -N KUBE-SERVICES", "iptables -t nat -X KUBE-SERVICES || true");
    let blindfold = Blindfold::new(lab, "iptables");
    let theirs = lab.prepare(&lab.n1, &blindfold.spec);
    theirs.spawn();

    without_a_failure(new_connections(&paths), || {
        let drain = Daemon::start("n1-drain", &mut ours.command("drain --no-wait"));
        wait_until("drain to wait", || drain.log().contains("kube-proxy has not finished its first sync"));
        assert_eq!(owner(lab, HEALTH), Some("kube-proxy"));
        wait_eq("the healthCheckNodePort", Some("shunt"), || owner(lab, web.health_port(&lab.n1, V4)));

        let refusal = ours.cli("drain --timeout 1s");
        assert_eq!(refusal.code, Some(1));
        assert!(refusal.failure().contains("has not finished its first sync"));
        assert_eq!(ours.cli("status -o json").json()["draining"], false);

        drain.assert_running();
        blindfold.lift();
        assert!(drain.wait().success(), "{}", drain.log());
    });
    assert!(served_by_kube_proxy(lab, dial));
}

fn ipvs_gets_no_connection_while_one_is_open_that_it_could_break(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).submit();
    let inner = lab.service(&[&lab.a1]).submit();
    let (dial, ours) = (lab.client.dial(web.cluster_ip(V4)), lab.start(&lab.n1, &coexisting()));
    let node_port = lab.n1.dial(web.node_port(&lab.n1, V4));
    let status = |field: &str| ours.cli("status -o json").json()[field].clone();
    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    let (harmless, of_the_pod, of_the_node) = (lab.n1.dial(inner.cluster_ip(V4)).tcp(), dial.tcp(), node_port.tcp());
    let _ipvs = ipvs_device(lab, &[dial.to]);
    let shares_a_backend = lab.n1.dial(dial.to).tcp();
    wait_eq("pods to leave the socket way", "host", || status("socketLb"));
    let by_the_stack = [dial.tcp(), node_port.tcp()];

    // A connection that is closed in one direction still needs its replies.
    let _lost = lab.a2.firewall(
        "filter hook output priority 0",
        &[&format!("tcp dport {} drop", of_the_pod.socket.local_addr().unwrap().port())],
    );
    of_the_pod.socket.shutdown(Shutdown::Write).unwrap();
    let [pod, node] = [lab.client.ip(V4), lab.n1.ip(V4)];
    let refusal = ours.cli("drain --no-wait --timeout 1s").failure();
    assert!(refusal.contains("IPVS could break"), "{refusal}");
    assert!(refusal.contains(&format!("open connections of {pod}, {node}.")), "{refusal}");
    of_the_pod.abort();

    let drain = Daemon::start("n1-drain", &mut ours.command("drain"));
    wait_until("drain to wait", || drain.log().contains(&format!("open connections of {node}.")));
    assert_eq!(status("draining"), false);
    of_the_node.close();
    assert!(ours.cli("drain --no-wait --timeout 1s").failure().contains(&format!("open connections of {node}.")));
    // A client that connects again does not hold it up.
    let again = lab.n1.dial(dial.to).tcp();
    shares_a_backend.close();
    assert!(drain.wait().success(), "{}", drain.log());
    by_the_stack.iter().chain([&harmless, &again]).for_each(|stream| stream.echo(100));
}

fn a_kube_proxy_that_starts_late_gets_every_port(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).load_balancer(&lab.n1).external_local().submit();
    let ports = [HEALTH, METRICS, web.health_port(&lab.n1, V4)];
    let owners = || ports.map(|port| owner(lab, port));
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    let drain = Daemon::start("n1-drain", &mut ours.command("drain --no-wait --timeout 5m"));
    wait_until("drain to wait", || drain.log().contains("kube-proxy does not answer"));
    wait_eq("shunt to answer meanwhile", [Some("shunt"); 3], owners);

    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    assert!(drain.wait().success(), "{}", drain.log());
    // As the guide says, a change to any Service has kube-proxy open the healthCheckNodePort.
    let _change = lab.service(&[]).submit();
    wait_eq("kube-proxy to answer", [Some("kube-proxy"); 3], owners);
}

fn the_ports_come_back_however_drain_ends(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).load_balancer(&lab.n1).external_local().submit();
    let ports = [HEALTH, METRICS, web.health_port(&lab.n1, V4)];
    let ports_go_to = |who| wait_eq("the ports' owner", [who; 3], || ports.map(|port| owner(lab, port)));
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    let start = |words| {
        ports_go_to(Some("shunt"));
        let drain = Daemon::start("n1-drain", &mut ours.command(words));
        ports_go_to(None);
        assert!(drain.log().starts_with("Giving up"), "{}", drain.log());
        drain
    };

    assert!(!start("drain").terminate().success());
    start("drain").while_frozen(|| ports_go_to(Some("shunt")));
    start("drain").kill();
    ours.restart();
    assert_eq!(start("drain --timeout 1s").wait().code(), Some(1));
    ports_go_to(Some("shunt"));
    lab.outside.reaches(web.node_port(&lab.n1, V4), &["a1"]);
}

fn kube_proxys_metrics_may_be_elsewhere(lab: &Lab) {
    let ours = lab.start(&lab.n1, &coexisting());
    let elsewhere = ProxySpec::kube_proxy("nftables").config(json!({"metricsBindAddress": "127.0.0.1:10250"}));
    let theirs = lab.start(&lab.n1, &elsewhere);
    let told = "drain --timeout 1s --kube-proxy-metrics-address 127.0.0.1:10250";
    assert!(!ours.cli(told).success().contains("Warning"));
    ours.cli("drain --undo").success();
    assert!(ours.cli("drain --timeout 1s").success().contains("Warning: kube-proxy has no metrics at 127.0.0.1:10249"));
    ours.cli("drain --undo").success();

    // It has synced, but its rules have been removed since.
    theirs.cli("--cleanup");
    assert!(ours.cli(told).failure().contains("kube-proxy has no rules on this node"));
}

fn a_silent_metrics_port_is_no_sign_of_a_sync(lab: &Lab) {
    let ours = lab.start(&lab.n1, &coexisting());
    let elsewhere = ProxySpec::kube_proxy("nftables").config(json!({"metricsBindAddress": "127.0.0.1:10250"}));
    let _theirs = lab.start(&lab.n1, &elsewhere);
    // As a kube-proxy that is starved of CPU does, this accepts connections and never answers.
    let silent = lab.n1.socket(socket2::Domain::IPV4, socket2::Type::STREAM, 0);
    silent.set_reuse_address(true).unwrap();
    silent.bind(&METRICS.into()).unwrap();
    silent.listen(64).unwrap();
    assert!(ours.cli("drain --timeout 9s").failure().contains("too busy to say so"));
    assert_eq!(ours.cli("status -o json").json()["draining"], false);
}

/// A folder in place of /proc/sys, because the size of the conntrack table is a setting of the whole machine.
fn stand_in_limit(node: &Node) -> (PathBuf, PathBuf) {
    let root = node.dir().join(format!("sysctls-{:x}", fastrand::u32(..)));
    let limit = root.join("net/netfilter/nf_conntrack_max");
    fs::create_dir_all(limit.parent().unwrap()).unwrap();
    (root, limit)
}

fn cleanup_leaves_the_sysctls_to_kube_proxy(lab: &Lab) {
    let (root, limit) = stand_in_limit(&lab.n1);
    let flags = format!("--sysctl-root {} --conntrack-max-per-core 1 --conntrack-min 131072", root.display());
    let read = || fs::read_to_string(&limit).unwrap();
    let raise = || {
        fs::write(&limit, "65536").unwrap();
        let ours = lab.start(&lab.n1, &ProxySpec::shunt().flags(&flags));
        wait_eq("the limit", "131072", read);
        ours
    };

    raise().remove();
    assert_eq!(read(), "65536", "with no kube-proxy");

    let (ours, theirs) = (raise(), lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables")));
    ours.remove();
    assert_eq!(read(), "131072", "under a kube-proxy that has rules");
    theirs.remove();

    let (ours, theirs) = (raise(), lab.prepare(&lab.n1, &Blindfold::new(lab, "nftables").spec));
    theirs.spawn();
    theirs.says("address already in use");
    ours.remove();
    assert_eq!(read(), "131072", "under a kube-proxy that has neither rules nor its ports yet");
}
