//! How a broken backend shows in `explain`, `monitor`, the metrics and Events.

use shunt_lab::*;

use super::*;
use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(an_ejection_is_shown_everywhere).flags("--service-metrics").once(),
        scenario!(explain_says_why_a_service_has_no_backend).once(),
        scenario!(several_monitors_see_each_client_and_outcome).also_in_the_long_vm_run(),
    ]
}

#[track_caller]
fn explain(lab: &Lab, words: &str, status: i32) -> String {
    let ran = lab.proxy(&lab.n1).cli(&format!("explain {words}"));
    assert_eq!(ran.code, Some(status), "{ran:?}");
    ran.stdout + &ran.stderr
}

fn an_ejection_is_shown_everywhere(lab: &Lab) {
    let web = lab.service(&[&lab.a2, &lab.a3]).name("shop").node_port().annotate("algorithm", "round-robin").create();
    let (agent, dial, _broken) =
        (lab.proxy(&lab.n1), lab.client.dial(web.cluster_ip(V4)), break_backend(&lab.a2, RESET));
    assert_eq!(failures(dial, 12), 1);
    wait_eq("the ejection", true, || record(lab, &web, &lab.a2, V4)["ejected"].take());
    let _open = dial.tcp();
    let text = explain(lab, "default/shop:tcp-80", 0);
    assert!(text.contains("served by 1 of 2 endpoints, with 1 ejected"), "{text}");
    assert!(
        text.contains("a2 is ejected: it fails this node's probes. 1 connection in a row from one client failed"),
        "{text}"
    );
    assert!(explain(lab, "default/shop:80 --from outside", 0).contains(&web.node_port(&lab.n1, V4).to_string()));
    assert!(agent.cli("services").success().contains("a2 (ejected)"));
    assert_eq!(status(agent)["ejectedBackends"], 1);
    let of = |metric: &str, pod: &Host| {
        agent.metric(&format!(
            r#"shunt_backend_{metric}{{service="default/shop",port="tcp-80",backend="{}"}}"#,
            pod.address(V4)
        ))
    };
    let seen = [
        of("ejected", &lab.a2),
        of("refusals_total", &lab.a2),
        of("new_flows_total", &lab.a3),
        agent.metric("shunt_ejected_backends"),
    ];
    assert_eq!(seen, [1.0, 1.0, 12.0, 1.0]);
    wait_eq("the active connections", 1.0, || of("active_connections", &lab.a3));
    assert!(event(lab, &web, "BackendEjected").contains(&lab.a2.address(V4).to_string()));

    let _also = break_backend(&lab.a3, RESET);
    failures(dial, 2);
    agent.kill();
    assert!(explain(lab, "default/shop", 3).contains("failing: the latest connection to each backend failed"));
}

fn explain_says_why_a_service_has_no_backend(lab: &Lab) {
    let web = lab.service(&[]).name("bare").protocols(&["TCP"]).create();
    assert!(explain(lab, "default/bare", 3).contains("its selector matches no running pod"));
    web.change(|web| web.endpoints([lab.a2.endpoint().unready()]));
    assert!(explain(lab, "default/bare", 3).contains("its pods are not ready"));
    for mut slice in web.draft().backends(&[&lab.a2]).objects().into_iter().filter(|one| one["kind"] == "EndpointSlice")
    {
        slice["ports"][0]["name"] = "http".into();
        lab.store.put(&slice);
    }
    lab.settle();
    let text = explain(lab, "default/bare:80", 3);
    assert!(text.contains(r#"no EndpointSlice has the port "tcp-80 TCP" (they have "http TCP")"#), "{text}");
    assert!(explain(lab, "default/bare:81", 3).contains("has no port 81; its ports are tcp-80 (80/TCP)"));
    assert!(explain(lab, "default/absent", 3).contains("serves no Service default/absent"));
}

fn several_monitors_see_each_client_and_outcome(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).name("watched").node_port().create());
    let monitors =
        ["one", "two"].map(|name| Daemon::start(name, &mut agent.command("monitor watched --count 8 -o json")));
    monitors.iter().for_each(|monitor| wait_until("the monitor to watch", || monitor.log().contains("watching")));
    let (pod, outside) = (lab.client.dial(web.cluster_ip(V6)), lab.outside.dial(web.node_port(&lab.n1, V4)));
    let mut expected = Vec::new();
    for (how, outcome) in [("accept", "connected"), (RESET, "refused"), ("drop", "timeout")] {
        let _broken = break_backend(&lab.a2, how);
        for dial in [pod, outside] {
            let _ = dial.patience(std::time::Duration::from_millis(1300)).try_tcp();
            expected.push(format!("{} {outcome:?}", dial.host.ip(Family::of(dial.to.ip()))));
        }
    }
    // Netfilter chooses for the node's own UDP, and tells no monitor.
    lab.n1.dial(web.cluster_ip(V4)).udp().ask();
    for client in [&lab.a1, &lab.vm] {
        let flow = client.dial(web.cluster_ip(V4)).udp();
        expected.push(format!("{} null", flow.ask().client.ip()));
    }
    for monitor in &monitors {
        assert!(monitor.wait().success());
        let log = monitor.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let client = |line: &Value| line["client"].as_str().expect(&log).parse::<std::net::SocketAddr>().unwrap().ip();
        assert_eq!(Vec::from_iter(lines.map(|line| format!("{} {}", client(&line), line["outcome"]))), expected);
    }
}
