//! What a cluster needs from its proxy. These are cheap, and need only one node.

use shunt_cluster::{protocol::Request, *};
use shunt_lab::Value;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        the_agents_are_healthy_and_alone,
        a_cluster_ip_serves_pods_and_nodes,
        a_node_port_serves_everyone,
        a_load_balancer_serves_outside_clients,
        the_local_policy_keeps_the_clients_address,
        pods_find_services_by_name,
        pods_reach_the_api_by_its_service,
    ]
}

fn the_agents_are_healthy_and_alone(cluster: &Cluster) {
    for (node, agent) in cluster.nodes.iter().zip(cluster.agents()) {
        assert_eq!(agent.restarts(), 0);
        assert_eq!(cluster.outside.http_status(node.at(10256), "/healthz"), Some(200));
        cluster.admin.run(&format!("kubectl -n kube-system exec {} -- shunt doctor", agent.name));
        let rules = node.run("nft list ruleset");
        assert!(!rules.contains("KUBE-SERVICES") && !rules.contains("kube-proxy"), "{rules}");
    }
}

fn a_cluster_ip_serves_pods_and_nodes(cluster: &Cluster) {
    let (web, backends) = (cluster.web().cluster_ip(), cluster.backends());
    for client in cluster.clients() {
        client.reaches(web, &names(&backends));
        let mut connection = client.connect(web);
        assert_eq!(connection.reply.client.ip(), client.ip);
        connection.echo(1 << 20).unwrap();
    }
    // A backend reaches itself too.
    backends.iter().for_each(|backend| backend.reaches(web, &names(&backends)));
    cluster.nodes.iter().for_each(|node| node.reaches(web, &names(&backends)));
}

fn a_node_port_serves_everyone(cluster: &Cluster) {
    let (clients, backends) = (cluster.clients(), cluster.backends());
    for port in cluster.nodes.iter().map(|node| cluster.web().node_port(node)) {
        cluster.outside.reaches(port, &names(&backends));
        clients.iter().for_each(|client| client.reaches(port, &names(&backends)));
        cluster.nodes.iter().for_each(|node| node.reaches(port, &names(&backends)));
    }
}

fn a_load_balancer_serves_outside_clients(cluster: &Cluster) {
    let backends = cluster.backends();
    for (node, client) in cluster.nodes.iter().zip(cluster.clients()) {
        let balancer = cluster.web().balancer_via(node);
        cluster.outside.reaches(balancer, &names(&backends));
        client.reaches(balancer, &names(&backends));
        cluster.outside.dial(balancer).spreads("a large echo", &names(&backends), || {
            let stream = cluster.outside.dial(balancer).try_tcp()?;
            stream.try_echo(100_000).map(|()| stream.reply)
        });
    }
}

fn the_local_policy_keeps_the_clients_address(cluster: &Cluster) {
    let local = cluster.expose("local", "web", "Local");
    for (node, backend) in cluster.nodes.iter().zip(cluster.backends()) {
        for address in [local.balancer_via(node), local.node_port(node)] {
            cluster.outside.reaches(address, &[&backend.name]);
            assert_eq!(cluster.outside.dial(address).tcp().reply.client.ip(), cluster.outside.addresses.v4);
        }
        let health =
            eventually("the health check's port", || cluster.outside.get(local.health_check(node), "/healthz"));
        assert_eq!((health.status, &health.json()["localEndpoints"]), (200, &1.into()));
    }
    cluster.admin.run("kubectl delete service local");
}

fn pods_find_services_by_name(cluster: &Cluster) {
    let backends = cluster.backends();
    for client in cluster.clients() {
        for name in ["web:80", "web.default.svc.cluster.local.:80"] {
            client.try_reach(Transport::Tcp, name, &names(&backends)).unwrap();
        }
        // A resolver that gets no answer says "Temporary failure" instead.
        let unknown = client.ask(Transport::Tcp, "absent.default.svc.cluster.local.:80").unwrap_err();
        assert!(unknown.to_string().contains("not known"), "{unknown}");
    }
}

fn pods_reach_the_api_by_its_service(cluster: &Cluster) {
    for client in cluster.clients() {
        for host in ["10.96.0.1", "kubernetes.default.svc"] {
            // Unlike /version, this is closed to a client with no token.
            let body = client.request(&Request::Api { url: format!("https://{host}/api") }).unwrap();
            assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["kind"], "APIVersions");
        }
    }
}
