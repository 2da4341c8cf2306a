//! An API server that is down, cut off or half there.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(the_datapath_serves_through_an_outage_and_catches_up),
        scenario!(a_restore_of_etcd_needs_no_restart),
        scenario!(https_proxy_and_no_proxy_are_honoured),
        scenario!(nothing_is_pruned_until_both_lists_are_complete),
        scenario!(the_agent_fails_over_to_another_address),
        scenario!(stale_maps_do_not_cut_the_agent_off_from_the_api_server),
    ];
    all.map(|scenario| scenario.once().shunt_only()).into()
}

/// Resets connections to the API server's port that match the expression.
fn cut_off(lab: &Lab, expression: &str) -> Undo {
    lab.router
        .firewall("filter hook input priority 0", &[&format!("{expression} tcp dport 6443 reject with tcp reset")])
}

fn the_datapath_serves_through_an_outage_and_catches_up(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create();
    let doomed = lab.service(&[&lab.a2]).node_port().create();
    undisturbed(&every_path(lab, &web), || {
        lab.api().stop();
        let partition = cut_off(lab, "iifname fabric");
        let attempts = lab.router.count("input", &format!("ip saddr {} tcp dport 6443 tcp flags syn", lab.n1.ip(V4)));
        // n1's agent starts during the outage. The others keep watches that the new server will call too old.
        lab.proxy(&lab.n1).spawn();
        wait_until("the new agent to try the server", || attempts.packets() > 3);
        lab.api().start();
        doomed.delete();
        lab.api().stop();
        lab.api().start();
        lab.outside.reaches(doomed.node_port(&lab.n1, V4), &["a2"]);

        drop(partition);
        lab.settle();
        for node in lab.nodes() {
            lab.outside.dial(doomed.node_port(node, V4)).becomes(Outcome::Refused);
        }
    });
    web.set_backends(&[&lab.a3]);
    lab.nodes().iter().for_each(|node| node.reaches(web.cluster_ip(V4), &["a3"]));
}

fn a_restore_of_etcd_needs_no_restart(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    lab.api().back_up();
    // Enough changes that the restored etcd stays behind the version that the agents have seen.
    for _ in 0..50 {
        web.submit(|draft| draft.backends(&[&lab.a1]));
        web.submit(|draft| draft.backends(&[&lab.a3]));
    }
    lab.settle();
    lab.client.reaches(web.cluster_ip(V4), &["a3"]);

    lab.api().restore();
    lab.api().start();
    lab.settle();
    lab.nodes().iter().for_each(|node| node.dial(web.cluster_ip(V4)).becomes("a2"));
    web.set_backends(&[&lab.b2]);
    lab.nodes().iter().for_each(|node| node.reaches(web.cluster_ip(V4), &["b2"]));
}

/// An HTTP proxy on the router, which tunnels to the API server and nowhere else.
fn start_http_proxy(lab: &Lab) -> SocketAddr {
    let api_server = SocketAddr::new(lab.router.ip(V4), 6443);
    let listener = TcpListener::bind((lab.router.ip(V4), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let tunnel = move |mut client: TcpStream| -> io::Result<()> {
        let head = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        if head.collect::<Vec<_>>().first() != Some(&format!("CONNECT {api_server} HTTP/1.1")) {
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
        }
        let server = TcpStream::connect(api_server)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let relay = |mut from: &TcpStream, mut to: &TcpStream| {
            _ = io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Both)
        };
        thread::scope(|scope| {
            scope.spawn(|| relay(&client, &server));
            relay(&server, &client)
        })
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = thread::spawn(move || tunnel(client))));
    address
}

fn https_proxy_and_no_proxy_are_honoured(lab: &Lab) {
    let (web, agent) = (lab.service(&[&lab.a2]).create(), lab.proxy(&lab.n1));
    let direct_way = cut_off(lab, &format!("ip saddr {}", lab.n1.ip(V4)));
    let elsewhere = ProxySpec::shunt().variable("NO_PROXY", "example.com,");
    agent.restart_as(&elsewhere.variable("HTTPS_PROXY", start_http_proxy(lab)));
    web.set_backends(&[&lab.a3]);
    lab.client.reaches(web.cluster_ip(V4), &["a3"]);

    drop(direct_way);
    let dead_proxy = ProxySpec::shunt().variable("HTTPS_PROXY", "http://192.0.2.1:1");
    agent.spawn_as(&dead_proxy);
    agent.says("through the proxy http://192.0.2.1:1/");
    agent.restart_as(&dead_proxy.variable("no_proxy", "192.0.2.0/24"));
    web.set_backends(&[&lab.a2]);
    lab.client.reaches(web.cluster_ip(V4), &["a2"]);
}

/// Lets the ServiceAccount `half-blind` list and watch these resources.
fn grant(lab: &Lab, group: &str, resources: &[&str]) {
    let (rbac, metadata) =
        ("/apis/rbac.authorization.k8s.io/v1", json!({"name": format!("half-blind-{}", resources[0])}));
    let rules = json!([{"apiGroups": [group], "resources": resources, "verbs": ["get", "list", "watch"]}]);
    lab.api().call("POST", &format!("{rbac}/clusterroles"), Some(&json!({"metadata": metadata, "rules": rules})));
    let binding = json!({
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "half-blind"}],
    });
    lab.api().call("POST", &format!("{rbac}/clusterrolebindings"), Some(&binding));
}

fn nothing_is_pruned_until_both_lists_are_complete(lab: &Lab) {
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    lab.api().call("POST", accounts, Some(&json!({"metadata": {"name": "half-blind"}})));
    let token = lab.api().call("POST", &format!("{accounts}/half-blind/token"), Some(&json!({"spec": {}})));
    let kubeconfig = lab.api().kubeconfig(token["status"]["token"].as_str().unwrap());
    grant(lab, "", &["services", "nodes"]);

    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create();
    let doomed = lab.service(&[&lab.a2]).node_port().create();
    let (agent, stale) = (lab.proxy(&lab.n1), lab.outside.dial(doomed.node_port(&lab.n1, V4)));
    agent.kill();
    doomed.delete();
    undisturbed(&every_path(lab, &web), || {
        agent.spawn_as(&ProxySpec::shunt().flags(&format!("--kubeconfig {}", kubeconfig.display())));
        wait_until("slices to be refused twice", || {
            agent.metric_if_up(r#"rest_client_requests_total{code="403""#) >= Some(2.0)
        });
        assert_eq!(lab.n1.http_status(agent.status_address(), "/livez"), Some(200));
        stale.reaches(&["a2"]);
        grant(lab, "discovery.k8s.io", &["endpointslices"]);
        stale.becomes(Outcome::Refused);
    });
}

fn the_agent_fails_over_to_another_address(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let agent = lab.proxy(&lab.n1);
    // The first address is dead from the start. The second dies under the agent's watches.
    let [first, second] = &lab.api().urls;
    agent.restart_as(&ProxySpec::shunt().flags(&format!("--master https://192.0.2.1:1,{first},{second}")));
    let _dead = cut_off(lab, &format!("ip saddr {} ip daddr 192.0.2.1", lab.n1.ip(V4)));
    web.set_backends(&[&lab.a3]);
    lab.client.reaches(web.cluster_ip(V4), &["a3"]);
}

fn stale_maps_do_not_cut_the_agent_off_from_the_api_server(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    lab.proxies[1..].iter().for_each(Proxy::remove);
    let usurper = lab.service(&[&lab.a2]).only(V4).port(6443).spec("externalIPs", json!([lab.router.ip(V4)])).create();
    let api_server = lab.n1.dial((lab.router.ip(V4), 6443).into());
    assert_eq!(api_server.outcome(), "a2");
    agent.kill();
    usurper.delete();
    agent.restart();
    assert_eq!(lab.n1.http_status(api_server.to, "/"), Some(400), "the API server's answer to plain HTTP");
}
