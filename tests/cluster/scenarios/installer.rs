//! `kubectl shunt install` and `uninstall`, by the commands of docs/install.md.

use std::thread;

use shunt_cluster::{
    migration::{add_stopped_kube_proxy, have_rules, reconnect_for_ipvs},
    *,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![with_no_kube_proxy, a_failure_stops_the_move_and_harms_nothing, ipvs_connections_are_waited_for]
}

/// The page's command, with more flags.
fn command(heading: &str, flags: &str) -> String {
    let block = &docs::section("install.md", heading)[0];
    format!("{} {flags}", block.trim_end().replace("$IMAGE_REPOSITORY", "localhost/shunt"))
}

fn install(flags: &str) -> String {
    command("Install", flags)
}

fn uninstall(flags: &str) -> String {
    command("Uninstall", flags)
}

fn give_back(cluster: &Cluster, mode: &str) {
    add_stopped_kube_proxy(cluster, mode);
    under_traffic(cluster.all_traffic(), || cluster.follow(&[uninstall("--yes")]));
    cluster.assert_shunt_is_gone();
    assert!(!cluster.admin.run("kubectl get nodes --show-labels").contains("shunt.dev"));
    cluster.assert_serves();
}

fn assert_alone(cluster: &Cluster, list_rules: &str) {
    assert!(!have_rules(cluster, list_rules).contains(&true));
    assert_eq!(cluster.admin.run("kubectl -n kube-system get pods -l k8s-app=kube-proxy -o name"), "");
    cluster.assert_serves();
    cluster.admin.run("kubectl -n kube-system delete daemonset,configmap kube-proxy");
}

fn with_no_kube_proxy(cluster: &Cluster) {
    let refusal = under_traffic(cluster.new_flows(), || cluster.admin.try_run(&uninstall("--yes")).failure());
    assert!(refusal.contains("stopped at n1, with 0 of") && refusal.contains("still installed"), "{refusal}");
    cluster.follow(&[uninstall("--yes --force")]);
    cluster.assert_shunt_is_gone();

    cluster.follow(&[format!("echo y | {}", install(""))]);
    let values = cluster.admin.try_run("helm get values shunt -n kube-system -o json").json();
    assert_eq!(values["apiServers"][0], format!("https://{ROUTER}:6443"));
    assert_eq!(values["kubeProxyConfig"]["detectLocalMode"], "NodeCIDR");
    cluster.await_dns();
    cluster.assert_serves();
}

fn a_failure_stops_the_move_and_harms_nothing(cluster: &Cluster) {
    let list_rules = "iptables-save -t nat";
    give_back(cluster, "iptables");
    under_traffic(cluster.all_traffic(), || {
        let declined = cluster.admin.try_run(&format!("echo n | {}", install(""))).failure();
        assert!(declined.contains("The plan:") && declined.contains("nothing was changed"), "{declined}");
        assert_eq!(cluster.admin.run("helm list -n kube-system -q"), "");

        let stopped = cluster.admin.try_run(&install("--yes --set 'extraArgs={--no-such-flag}'")).failure();
        assert!(stopped.contains("stopped at n1, with 0 of") && stopped.contains("--no-such-flag"), "{stopped}");
        cluster.assert_shunt_is_gone();
        cluster.pods("k8s-app=kube-proxy");
        assert!(!have_rules(cluster, list_rules).contains(&false));

        cluster.follow(&[install("--yes --set extraArgs=null")]);
    });
    assert_alone(cluster, list_rules);
}

fn ipvs_connections_are_waited_for(cluster: &Cluster) {
    let list_rules = "ip address show type dummy";
    let client = &cluster.clients()[0];
    // The client listens on the backends' port, so netfilter translates its calls to one on its own node.
    let remote = &cluster.backends()[1].name;
    let mut connections = (0..100).map(|_| client.connect(cluster.web().cluster_ip()));
    let mut unknown_to_ipvs = connections.find(|one| one.reply.backend == *remote).expect(remote);
    add_stopped_kube_proxy(cluster, "ipvs");
    under_traffic(cluster.new_flows(), || {
        thread::scope(|scope| {
            let uninstalling = scope.spawn(|| cluster.follow(&[uninstall("--yes 2>&1 | tee ~/uninstall.log")]));
            let named = format!("grep 'IPVS could break.* {}[,. ]' ~/uninstall.log", client.ip);
            cluster.admin.until("the wait for the connection", &named);
            reconnect_for_ipvs(cluster);
            assert!(!uninstalling.is_finished());
            unknown_to_ipvs.echo(32).unwrap();
            drop(unknown_to_ipvs);
        });
    });
    cluster.assert_shunt_is_gone();
    let (mut old, named) = (client.connect(cluster.web().cluster_ip()), format!("through IPVS, from {}", client.ip));

    under_traffic(cluster.new_flows(), || {
        thread::scope(|scope| {
            let installing = scope.spawn(|| cluster.follow(&[install("--yes")]));
            let log = "kubectl -n kube-system logs -l app.kubernetes.io/name=shunt-installer -c wait";
            eventually("the wait for the connection", || {
                assert!(!installing.is_finished());
                old.echo(32).unwrap();
                Some(cluster.admin.try_run(log)).filter(|ran| ran.stdout.contains(&named)).ok_or("no word yet")
            });
            assert!(have_rules(cluster, list_rules)[0]);
            old.echo(32).unwrap();
            drop(old);
        });
    });
    assert_alone(cluster, list_rules);
    let values = cluster.admin.try_run("helm get values shunt -n kube-system -o json").json();
    assert_eq!(values["kubeProxyConfig"]["mode"], "ipvs");
}
