//! Makes the same calls under shunt and under kube-proxy, for each of a few NetworkPolicies.

use std::{io, net::SocketAddr, thread, time::Duration};

use shunt_cluster::{migration, *};
use shunt_lab::{BACKEND_PORT, Reply, Value, json};

/// A pod or a node, or else the outside client.
#[derive(Clone, Copy)]
struct Call<'a> {
    from: Option<&'a Client>,
    to: SocketAddr,
    transport: Transport,
}

struct Policy {
    name: &'static str,
    spec: Value,
    /// Whether each client pod then reaches each backend by its own address.
    admits: [[bool; 2]; 2],
}

/// Moves the live cluster to kube-proxy in this mode between the two rounds, and back to shunt at the end.
pub fn compare(cluster: &Cluster, mode: &str) {
    let (clients, backends) = (cluster.clients(), cluster.backends());
    for pod in clients.iter().chain(&backends) {
        cluster.admin.run(&format!("kubectl label pod {} node={}", pod.name, pod.node));
    }
    let services = services(cluster);
    let inside = clients.iter().map(|pod| &**pod).chain(cluster.nodes.iter().map(|node| &**node));
    let calls = calls(cluster, &services, &Vec::from_iter(inside));
    let policies = policies();
    let observe = || {
        let fates = Vec::from_iter(policies.iter().map(|policy| {
            enforce(cluster, policy, &clients, &backends);
            fates(cluster, &calls)
        }));
        enforce(cluster, &policies[0], &clients, &backends);
        fates
    };

    let ours = observe();
    for agent in cluster.agents() {
        // Each neighbour is set up soundly, so any warning would be false.
        cluster.admin.run(&format!("kubectl -n kube-system exec {} -- shunt doctor --strict", agent.name));
    }
    migration::add_stopped_kube_proxy(cluster, mode);
    under_traffic(cluster.new_flows(), || migration::move_out(cluster, mode));
    cluster.assert_shunt_is_gone();
    let theirs = observe();

    let answered =
        Vec::from_iter(theirs.iter().map(|fates| fates.iter().filter(|fate| fate.contains(" sees ")).count()));
    eprintln!("\nanswered of {} calls under kube-proxy, for each policy: {answered:?}", calls.len());
    assert!(answered[0] > calls.len() / 2, "kube-proxy itself serves little");
    assert!(theirs.windows(2).all(|pair| pair[0] != pair[1]), "some policy changes nothing");
    let mut differences = Vec::new();
    for (policy, (theirs, ours)) in policies.iter().zip(theirs.iter().zip(&ours)) {
        for (Call { from, to, transport }, (theirs, ours)) in calls.iter().zip(theirs.iter().zip(ours)) {
            if theirs != ours {
                let from = from.map_or("outside", |client| &client.name);
                differences.push(format!(
                    "{}: {transport:?} from {from} to {to}: kube-proxy: {theirs}; shunt: {ours}",
                    policy.name
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{} calls differ:\n{}", differences.len(), differences.join("\n"));

    under_traffic(cluster.new_flows(), || migration::move_in(cluster, mode));
    cluster.assert_serves();
}

/// Each has one backend, so that one call shows all that can become of it. One leads a client to itself.
fn services(cluster: &Cluster) -> Vec<Service> {
    let add = |(name, app, node, policy)| {
        let service = cluster.add_service(name, &json!({"app": app, "node": node}), policy);
        let balancer = cluster.outside.dial(service.balancer_via(&cluster.nodes[0]));
        eventually(name, || balancer.impatient().try_tcp());
        eventually(name, || cluster.nodes[1].ask(Transport::Tcp, service.cluster_ip()));
        service
    };
    let services = [
        ("near", "web", "n1", "Cluster"),
        ("near-local", "web", "n1", "Local"),
        ("far", "web", "n2", "Cluster"),
        ("itself", "client", "n2", "Cluster"),
    ];
    services.map(add).into()
}

fn calls<'a>(cluster: &Cluster, services: &[Service], inside: &[&'a Client]) -> Vec<Call<'a>> {
    let mut calls = Vec::new();
    for service in services {
        let external =
            Vec::from_iter(cluster.nodes.iter().map(|node| service.node_port(node)).chain([service.balancer()]));
        let from_inside = inside.iter().flat_map(|&client| {
            external.iter().copied().chain([service.cluster_ip()]).map(move |to| (Some(client), to))
        });
        for (from, to) in from_inside.chain(external.iter().map(|&to| (None, to))) {
            calls.extend([Transport::Tcp, Transport::Udp].map(|transport| Call { from, to, transport }));
        }
    }
    calls
}

fn policies() -> [Policy; 4] {
    let web = json!({"matchLabels": {"app": "web"}});
    let ingress = |from: Value| json!({"podSelector": web, "policyTypes": ["Ingress"], "ingress": [{"from": [from]}]});
    let egress = json!({
        "podSelector": {"matchLabels": {"app": "client"}},
        "policyTypes": ["Egress"],
        "egress": [{"to": [{"podSelector": {"matchLabels": {"app": "web", "node": "n2"}}}]}],
    });
    [
        Policy { name: "no policy", spec: Value::Null, admits: [[true; 2]; 2] },
        Policy {
            name: "ingress by label",
            spec: ingress(json!({"podSelector": {"matchLabels": {"node": "n1"}}})),
            admits: [[true; 2], [false; 2]],
        },
        Policy {
            name: "ingress from outside",
            spec: ingress(json!({"ipBlock": {"cidr": "198.51.100.0/24"}})),
            admits: [[false; 2]; 2],
        },
        Policy { name: "egress to one backend", spec: egress, admits: [[false, true]; 2] },
    ]
}

fn enforce(cluster: &Cluster, Policy { name, spec, admits }: &Policy, clients: &[Pod], backends: &[Pod]) {
    if spec.is_null() {
        cluster.admin.run("kubectl delete networkpolicies --all");
    } else {
        let kind = "NetworkPolicy";
        cluster.admin.apply(
            &json!({"apiVersion": "networking.k8s.io/v1", "kind": kind, "metadata": {"name": "lab"}, "spec": spec}),
        );
    }
    let direct = clients.iter().flat_map(|client| {
        backends.iter().map(move |to| Call { from: Some(client), to: to.at(BACKEND_PORT), transport: Transport::Tcp })
    });
    let direct = Vec::from_iter(direct);
    eventually(name, || match Vec::from_iter(replies(cluster, &direct).iter().map(Result::is_ok)) {
        seen if seen == admits.concat() => Ok(()),
        seen => Err(seen),
    });
}

/// A drop takes a while to be sure of, so all calls wait at once. They start in turn, to spare the guests.
fn replies(cluster: &Cluster, calls: &[Call]) -> Vec<io::Result<Reply>> {
    let make = |&Call { from, to, transport }: &Call| {
        let outside = cluster.outside.dial(to).patience(Duration::from_secs(20));
        match (from, transport) {
            (Some(client), _) => client.ask(transport, to),
            (None, Transport::Tcp) => outside.try_tcp().map(|stream| stream.reply),
            (None, _) => outside.udp().try_ask(),
        }
    };
    thread::scope(|scope| {
        let start = |call| {
            thread::sleep(Duration::from_millis(30));
            scope.spawn(move || make(call))
        };
        Vec::from_iter(calls.iter().map(start)).into_iter().map(|call| call.join().unwrap()).collect()
    })
}

/// What became of each call. A node counts as one source, whichever of its addresses it uses.
fn fates(cluster: &Cluster, calls: &[Call]) -> Vec<String> {
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| (&node.name, node.run("ip -4 -o address"))));
    let fate = |reply: io::Result<Reply>| match reply {
        Ok(Reply { backend, client }) => {
            let node = addresses.iter().find(|(_, list)| list.contains(&format!("inet {}/", client.ip())));
            format!("{backend} sees {}", node.map_or(client.ip().to_string(), |(name, _)| name.to_string()))
        }
        Err(error) if error.to_string().contains("Connection refused") => "refused".into(),
        Err(_) => "no answer".into(),
    };
    replies(cluster, calls).into_iter().map(fate).collect()
}
