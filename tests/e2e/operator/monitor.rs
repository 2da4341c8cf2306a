//! `monitor`.

use shunt_lab::*;

use super::{assert_line, column};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(flows_and_drops_are_shown_by_name).once(), scenario!(a_monitor_that_falls_behind_says_so).once()]
}

fn watch(agent: &Proxy, words: &str) -> Daemon {
    watch_as("monitor", agent, words)
}

fn watch_as(name: &str, agent: &Proxy, words: &str) -> Daemon {
    let monitor = Daemon::start(name, &mut agent.command(&format!("monitor {words}")));
    wait_until("the monitor to watch", || monitor.log().contains("watching"));
    monitor
}

#[track_caller]
fn events(monitor: &Daemon) -> Value {
    assert!(monitor.wait().success(), "{}", monitor.log());
    monitor.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect()
}

fn flows_and_drops_are_shown_by_name(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let monitor = watch(agent, "web --count 4 -o json");
    let others: Vec<_> = (1..8).map(|nth| watch_as(&format!("monitor{nth}"), agent, "")).collect();
    assert_line(&agent.cli("monitor").failure(), &["8 monitors are running"]);
    drop(others);
    // It is newer than the monitor, and the lab's traffic meanwhile is filtered out.
    let web = lab.service(&[&lab.a2]).name("web").load_balancer(&lab.n1).source_ranges(&["10.0.0.0/8"]).create();
    lab.client.dial(web.cluster_ip(V6)).tcp();
    let stream = lab.outside.dial(web.node_port(&lab.n1, V4)).tcp();
    lab.vm.dial(web.cluster_ip(V4)).udp().ask();
    assert_eq!(lab.outside.dial(web.load_balancer(V4)).outcome(), Outcome::Dropped);
    let seen = events(&monitor);
    assert_eq!(column(&seen, "/service"), ["default/web"; 4]);
    assert_eq!(column(&seen, "/path"), ["socket", "stack", "stack", "null"]);
    assert_eq!(column(&seen, "/device"), ["null", "eth0", &lab.vm.peer_device, "eth0"]);
    assert_eq!(seen[1]["client"], stream.socket.local_addr().unwrap().to_string());
    assert_eq!([&seen[0]["backend"]["pod"], &seen[2]["protocol"], &seen[3]["reason"]], ["a2", "UDP", "source-range"]);

    // What a killed monitor left in the ring is not the next one's news.
    let empty = lab.service(&[]).name("empty").create();
    watch(agent, "").kill();
    lab.client.dial(empty.cluster_ip(V6)).is_refused();
    agent.kill();
    let monitor = watch(agent, "--drops --count 1");
    lab.client.dial(web.cluster_ip(V4)).tcp();
    lab.client.dial(empty.cluster_ip(V4)).is_refused();
    assert!(monitor.wait().success());
    assert_line(&monitor.log(), &["drop", "default/empty", &format!("{}/TCP", empty.cluster_ip(V4)), "no-endpoints"]);
    assert_eq!(agent.cli("monitor --duration 50ms -o json").success(), "");
}

fn a_monitor_that_falls_behind_says_so(lab: &Lab) {
    let (agent, empty) = (lab.proxy(&lab.n1), lab.service(&[]).create());
    let monitor = watch(agent, "no-such-service");
    let socket = lab.client.dial(empty.cluster_ip(V4)).socket(socket2::Type::STREAM).unwrap();
    // The hook refuses each of these, so none becomes a packet.
    monitor.while_frozen(|| (0..50_000).for_each(|_| drop(socket.connect(&empty.cluster_ip(V4).into()).unwrap_err())));
    wait_until("the loss to be told", || monitor.log().contains("events lost"));
    agent.remove();
    assert_eq!(monitor.wait().code(), Some(1));
    assert_line(&monitor.log(), &["the datapath has been removed"]);
}
