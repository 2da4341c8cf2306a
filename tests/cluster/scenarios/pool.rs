//! The load-balancer pool, by the commands of docs/load-balancer.md.

use std::net::SocketAddr;

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![an_exposed_service_gets_an_address_that_outside_clients_reach]
}

fn an_exposed_service_gets_an_address_that_outside_clients_reach(cluster: &Cluster) {
    cluster.follow(&docs::section("load-balancer.md", "Turn it on"));
    let backends = cluster.backends();
    let expose = |name: &str| {
        let pod = &backends[0].name;
        cluster.admin.run(&format!(
            "kubectl expose pod {pod} --name {name} --selector app=web --type LoadBalancer --port 80 --target-port 8080"
        ));
        let address: SocketAddr = eventually("an address", || {
            let status = cluster.admin.get(&format!("service {name}"))["status"].take();
            format!("{}:80", status["loadBalancer"]["ingress"][0]["ip"].as_str().unwrap_or_default()).parse()
        });
        let dial = cluster.outside.dial(address);
        eventually("the address to be served", || dial.impatient().try_tcp());
        dial
    };
    let dial = expose("exposed");
    assert_eq!(dial.to.ip().to_string(), "192.0.2.240");
    eventually("every backend", || {
        dial.tcp().reply.backend.eq(&backends[backends.len() - 1].name).then_some(()).ok_or(())
    });
    cluster.admin.until("`status` to name its node", "kubectl shunt status | grep 192.0.2.240");

    // The guests have the drivers for a VLAN on a bond, which this machine may lack.
    let node = &cluster.nodes[0];
    node.run(
        "ip netns add lan; ip link add lan0 type veth peer name eth0 netns lan
         ip link add bond7 type bond mode active-backup; ip link set lan0 master bond7; ip link set bond7 up
         ip link add link bond7 name vlan7 up type vlan id 7; ip -n lan link set eth0 up
         ip -n lan link add link eth0 name vlan7 up type vlan id 7
         ip addr add 172.30.0.1/24 dev bond7; ip -n lan addr add 172.30.0.2/24 dev eth0
         ip addr add 172.30.7.1/24 dev vlan7; ip -n lan addr add 172.30.7.2/24 dev vlan7",
    );
    // The node's socket hooks cover this namespace too, and would translate a call to port 80 before it sent a packet.
    let chain = "type nat hook output priority 0; tcp dport 81 dnat to :80;";
    node.run(&format!("ip netns exec lan nft 'table ip lan {{ chain out {{ {chain} }}; }}'"));
    for address in ["172.30.0.240", "172.30.7.240"] {
        cluster.admin.run(&format!("kubectl annotate --overwrite service exposed shunt.dev/addresses={address}"));
        let call = format!("ip netns exec lan timeout 5 nc {address} 81 < /dev/null");
        let greeting = eventually(address, || node.try_run(&call));
        assert!(greeting.starts_with("web"), "{greeting}");
    }
    node.run("ip link del bond7; ip netns del lan");
    cluster.admin.run("kubectl delete service exposed");
    cluster
        .admin
        .run("helm upgrade shunt deploy/chart -n kube-system --reuse-values --set-json 'loadBalancer.pool=[]'");
    cluster.admin.rolled_out("-n kube-system daemonset/shunt");
    cluster.assert_serves();
}
