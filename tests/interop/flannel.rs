//! flannel, which makes the network between the nodes' bridges.

use shunt_lab::*;

use crate::{
    compare::{compare, setting},
    root::Root,
};

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario!(vxlan),
        scenario!(host_gw),
        scenario!(a_first_install),
        scenario!(a_live_network_moves_to_shunt_and_back),
    ]
    .map(|scenario| scenario.on(Wiring::OVERLAY))
    .into()
}

/// Takes the lab's own network away, and returns once flannel has made another.
fn start(lab: &Lab, backend: &str) -> [Daemon; 3] {
    let daemons = spawn(lab, backend, &lab.api().urls[0]);
    await_network(lab);
    daemons
}

fn spawn(lab: &Lab, backend: &str, api_server: &str) -> [Daemon; 3] {
    let config =
        json!({"Network": POD_CIDRS[0], "IPv6Network": POD_CIDRS[1], "EnableIPv6": true, "Backend": {"Type": backend}});
    lab.nodes().map(|node| {
        node.run("ip link del vxlan0; nft delete table inet cni");
        // flannel expects some annotation, and must not find an earlier run's.
        let path = format!("/api/v1/nodes/{}", node.name);
        lab.api().call("PATCH", &path, Some(&json!({"metadata": {"annotations": null}})));
        lab.api().call("PATCH", &path, Some(&json!({"metadata": {"annotations": {"lab": "true"}}})));
        let root = Root::new(node);
        root.install("flannel");
        root.add_kubeconfig_for(lab, api_server);
        root.write("/net-conf.json", config.to_string());
        let flags =
            "--kube-subnet-mgr --kubeconfig-file /kubeconfig --net-config-path /net-conf.json --ip-masq --iface eth0";
        root.start("flannel", &format!("NODE_NAME={} flannel {flags}", node.name))
    })
}

fn await_network(lab: &Lab) {
    let pods = [&lab.a1, &lab.a2, &lab.a3];
    for (from, to) in pods.iter().flat_map(|from| pods.map(|to| (from, to))) {
        FAMILIES.into_iter().for_each(|family| from.dial(to.address(family)).becomes(&*to.name));
    }
}

fn vxlan(lab: &Lab) {
    let _flannel = start(lab, "vxlan");
    compare(lab, "iptables", &FAMILIES, &[setting("VXLAN", || {})]);
}

fn host_gw(lab: &Lab) {
    let _flannel = start(lab, "host-gw");
    compare(lab, "nftables", &FAMILIES, &[setting("host-gw", || {})]);
}

/// flannel finds the API server as its pod would, so shunt must serve with no pod network, and then follow the new one.
fn a_first_install(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).node_port().submit();
    lab.nodes().iter().for_each(|node| drop(node.run("ip link set vxlan0 down")));
    let _agents = lab.start_everywhere(&ProxySpec::shunt());
    let _flannel = spawn(lab, "vxlan", "https://10.96.0.1:443");
    await_network(lab);
    for family in FAMILIES {
        [&lab.client, &lab.vm, &*lab.n3]
            .iter()
            .for_each(|client| client.reaches(web.cluster_ip(family), &["a1", "a2"]));
        lab.outside.reaches(web.node_port(&lab.n3, family), &["a1", "a2"]);
    }
}

/// The steps of docs/migration.md, on n1.
fn a_live_network_moves_to_shunt_and_back(lab: &Lab) {
    let _flannel = start(lab, "vxlan");
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    let kube_proxy = lab.start(&lab.n1, &ProxySpec::kube_proxy("iptables"));
    let of = |family| {
        let inside = [&lab.client, &lab.vm, &*lab.n1].map(|client| client.dial(web.cluster_ip(family)));
        inside.into_iter().chain([lab.outside.dial(web.load_balancer(family))])
    };
    let paths: Vec<_> = FAMILIES.into_iter().flat_map(of).collect();
    let streams: Vec<_> = paths.iter().map(|path| path.tcp()).collect();
    let probes = streams.iter().map(Stream::probe).chain(paths.iter().map(|path| path.probe()));
    without_a_failure(probes.collect(), || {
        let agent = lab.start(&lab.n1, &ProxySpec::shunt().flags("--mode coexist"));
        kube_proxy.kill();
        agent.restart_as(&ProxySpec::shunt());
        kube_proxy.remove();
        paths.iter().for_each(|path| path.reaches(&["a1", "a2"]));

        agent.restart_as(&ProxySpec::shunt().flags("--mode coexist"));
        kube_proxy.restart();
        agent.cli("drain --no-wait").success();
        agent.remove();
        paths.iter().for_each(|path| path.reaches(&["a1", "a2"]));
    });
}
