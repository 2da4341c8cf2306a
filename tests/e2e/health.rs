//! kube-proxy's ports, on which probes, load balancers and dashboards rely.

use std::{
    io::{self, Read, Write},
    net::Ipv4Addr,
    thread,
    time::Duration,
};

use shunt_lab::*;
use socket2::Type;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(the_node_is_healthy_until_it_is_to_be_deleted),
        scenario!(the_metrics_port_answers_as_kube_proxys_does),
        scenario!(a_health_check_node_port_counts_local_ready_endpoints),
    ];
    let restarts = [
        scenario!(the_stand_in_answers_while_the_agent_is_down),
        scenario!(the_stand_in_gives_up_on_an_agent_that_stays_away),
    ];
    all.into_iter().chain(restarts.map(Scenario::bare)).map(Scenario::once).collect()
}

fn the_node_is_healthy_until_it_is_to_be_deleted(lab: &Lab) {
    let get = |path| lab.outside.get((lab.n1.ip(V4), 10256), path).unwrap();
    let healthz = get("/healthz");
    assert_eq!((healthz.status, &*healthz.headers["content-type"]), (200, "application/json"));
    assert_eq!([&healthz.json()["healthy"], &healthz.json()["nodeEligible"]], [true, true]);
    assert!(healthz.json()["lastUpdated"].is_string());

    let mut tainted = lab.n1.object();
    tainted["spec"]["taints"] = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    lab.store.put(&tainted);
    wait_eq("/healthz", 503, || get("/healthz").status);
    assert_eq!(get("/livez").status, 200);
    lab.store.put(&lab.n1.object());
    wait_eq("/healthz", 200, || get("/healthz").status);
}

fn the_metrics_port_answers_as_kube_proxys_does(lab: &Lab) {
    let get = |path| lab.n1.get((Ipv4Addr::LOCALHOST, 10249), path).unwrap();
    assert_eq!([get("/healthz").status, get("/proxyMode").status], [200, 200]);
    assert_eq!(get("/configz").json()["kubeproxy.config.k8s.io"].to_string().matches(POD_CIDRS[0]).count(), 1);
    assert_eq!(lab.outside.http_status((lab.n1.ip(V4), 10249), "/metrics"), None, "metrics are for the node alone");

    let syncs = || lab.proxy(&lab.n1).metric("kubeproxy_sync_proxy_rules_duration_seconds_count");
    let before = syncs();
    lab.service(&[&lab.a2]).create();
    assert!(syncs() > before);
    let page = get("/metrics").body;
    for name in [
        "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
        "rest_client_requests_total",
        "process_resident_memory_bytes",
    ] {
        assert!(page.lines().any(|line| line.starts_with(name)), "no sample of {name}");
    }
}

fn a_health_check_node_port_counts_local_ready_endpoints(lab: &Lab) {
    let leaving = lab.a3.endpoint().terminating();
    let web = lab.service(&[&lab.a2, &lab.b2, &leaving]).load_balancer(&lab.n3).external_local().create();
    let check = |node: &Node| {
        let answer = lab.outside.get(web.health_port(node, V4), "/any/path").ok()?;
        assert_eq!(answer.json()["service"], json!({"namespace": "default", "name": web.name}));
        assert_eq!(answer.headers["x-load-balancing-endpoint-weight"], answer.json()["localEndpoints"].to_string());
        Some((answer.status, answer.json()["localEndpoints"].as_u64()?))
    };
    wait_eq("the health checks", [Some((503, 0)), Some((200, 2)), Some((503, 0))], || lab.nodes().map(check));
    wait_eq("the check over IPv6", Some(200), || lab.outside.http_status(web.health_port(&lab.n2, V6), "/"));
    lab.outside.reaches(web.load_balancer(V4), &["a3"]);

    web.set_backends(&[&lab.a1, &lab.a2]);
    wait_eq("the health checks", [Some((200, 1)), Some((200, 1)), Some((503, 0))], || lab.nodes().map(check));
    web.change(|web| web.spec("externalTrafficPolicy", "Cluster"));
    wait_eq("the closed port", None, || check(&lab.n2));
    web.change(Draft::external_local);
    wait_eq("the reopened port", Some((200, 1)), || check(&lab.n2));
}

/// Returns once the agent has left its answers where the stand-in finds them.
fn start_stand_in(lab: &Lab, agent: &Proxy, flags: &str, last_change: &str) -> Daemon {
    let answers = || std::fs::read_to_string(lab.n1.run_dir().join("default/health.json")).unwrap_or_default();
    wait_until("the agent's answers", || answers().contains(last_change));
    let stand_in = Daemon::start("stand-in", &mut agent.command(&format!("stand-in {flags}")));
    wait_until("the stand-in", || stand_in.log().contains("waiting for the agent"));
    stand_in
}

fn the_stand_in_answers_while_the_agent_is_down(lab: &Lab) {
    let [here, there] =
        [&lab.a1, &lab.a2].map(|pod| lab.service(&[pod]).load_balancer(&lab.n1).external_local().submit());
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let stand_in = start_stand_in(lab, &agent, "", &there.name);
    let ports = [(lab.n1.ip(V4), 10256).into(), here.health_port(&lab.n1, V6), there.health_port(&lab.n1, V4)];
    let answers = || ports.map(|port| lab.outside.http_status(port, "/healthz"));
    let usual = [200, 200, 503].map(Some);

    for stop in [Proxy::kill, |agent: &Proxy| assert!(agent.terminate().success())] {
        stop(&agent);
        wait_eq("the stand-in's answers", usual, answers);
        let closings = || stand_in.log().matches("closed the health ports").count();
        let closed = closings();
        // A check that is slow to send its request is open at almost every moment.
        let slow_check = || {
            let mut socket = lab.outside.dial(ports[0]).socket(Type::STREAM)?;
            socket.connect(&ports[0].into())?;
            thread::sleep(Duration::from_millis(100));
            socket.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
            socket.read_exact(&mut [0; 12])
        };
        let check = || match answers() {
            answers if answers == usual => Ok(()),
            answers => Err(io::Error::other(format!("the answers were {answers:?}"))),
        };
        without_a_failure(vec![Box::new(check), Box::new(slow_check)], || {
            agent.restart();
            wait_until("the hand-over", || closings() > closed);
        });
    }

    // Only the agent knows of a later change.
    there.submit(|there| there.backends(&[&lab.a1]));
    wait_eq("the new answers", [Some(200); 3], answers);
    assert!((0..30).all(|_| answers() == [Some(200); 3]));
    agent.remove();
    wait_eq("the closed ports", [None; 3], answers);
}

fn the_stand_in_gives_up_on_an_agent_that_stays_away(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let stand_in = start_stand_in(lab, &agent, "--limit 5s", "10256");
    agent.kill();
    wait_until("the stand-in to give up", || stand_in.log().contains("the agent has stayed away"));
    wait_eq("the closed port", None, || lab.outside.http_status((lab.n1.ip(V4), 10256), "/healthz"));
}
