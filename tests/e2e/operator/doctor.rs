//! Each of `doctor`'s findings, from a real cause.

use std::{fs, process::Command};

use shunt_lab::*;

use super::{answer, ask, assert_line, column};
use crate::{
    coexistence::{coexisting, wait_for_rules},
    support::{foreign::ForeignProgram, *},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_sound_node_has_no_finding),
        scenario!(a_node_is_checked_before_shunt_is_on_it).once().bare(),
        scenario!(the_agent_and_its_api_access_are_checked).once(),
        scenario!(sysctls_and_bridges_are_checked).on(Wiring::OVERLAY),
        scenario!(devices_and_foreign_filters_are_checked).once().flags("--exclude-devices veth3"),
        scenario!(kube_proxy_and_its_leftovers_are_found).once().bare(),
        scenario!(a_network_that_drops_dsr_is_found).once(),
    ]
}

/// One check's findings, a line for each: the level, the message and how to fix it.
fn lines((_, diagnosis): &(i32, Value), check: &str) -> String {
    let findings = diagnosis["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == check);
    findings.map(|finding| format!("{} {} {}\n", finding["level"], finding["message"], finding["mend"])).collect()
}

pub fn findings(agent: &Proxy, check: &str) -> String {
    lines(&ask(agent, "doctor"), check)
}

/// Asserts that the check has nothing but good to say.
#[track_caller]
pub fn assert_passes(agent: &Proxy, check: &str) {
    let found = findings(agent, check);
    assert!(!found.is_empty() && found.lines().all(|line| line.starts_with("\"ok\"")), "{check}: {found}");
}

fn a_sound_node_has_no_finding(lab: &Lab) {
    lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    let text = lab.proxy(&lab.n1).cli("doctor --strict").success();
    assert_line(&text, &["0 failures, 0 warnings"]);
    assert_line(&text, &["ok", "firewall", "inet shunt-default"]);
    assert_line(&text, &["ok", "api", "from the API server"]);
    let levels = column(&ask(lab.proxy(&lab.n1), "doctor").1["findings"], "/level");
    assert_eq!(
        levels.iter().filter(|level| *level != "ok").collect::<Vec<_>>(),
        ["skipped"; 2],
        "only DSR and the pool have nothing to judge by"
    );
}

fn a_node_is_checked_before_shunt_is_on_it(lab: &Lab) {
    let pinned = pins::files(&lab.n1.bpf_root());
    let doctor = |mut command: Command, cgroup, bpf| {
        command.args(["doctor", "-o", "json", "--cgroup-root"]).arg(cgroup).arg("--bpf-root").arg(bpf);
        answer(Ran::of(command.arg("--run-dir").arg(lab.n1.run_dir())))
    };
    let shunt = || lab.n1.command(shunt_binary());
    let sound = doctor(shunt(), lab.n1.cgroup_root(), lab.n1.bpf_root());
    assert_eq!(sound.0, 0, "{:#}", sound.1);
    assert_line(&lines(&sound, "kernel"), &["ok", "accepts the programs"]);
    assert_line(&lines(&sound, "firewall"), &["ok", "the kernel has nftables"]);
    assert_line(&lines(&sound, "api"), &["skipped", "--kubeconfig"]);
    assert_eq!(pins::files(&lab.n1.bpf_root()), pinned, "it leaves nothing behind");

    let misplaced = doctor(shunt(), lab.n1.dir(), lab.n1.dir());
    assert_eq!(misplaced.0, 3);
    assert_line(&lines(&misplaced, "cgroup"), &["failure", "not in a cgroup v2 file system"]);
    assert_line(&lines(&misplaced, "bpffs"), &["failure", "mount -t bpf"]);

    let empty = lab.n1.cgroup_root().join("empty");
    fs::create_dir(&empty).unwrap();
    let mut powerless = lab.n1.command("setpriv");
    powerless.args(["--bounding-set", "-all", "--inh-caps", "-all"]).arg(shunt_binary());
    let powerless = doctor(powerless, empty.clone(), lab.n1.bpf_root());
    fs::remove_dir(empty).unwrap();
    assert_line(&lines(&powerless, "kernel"), &["failure", "does not load the programs", "capabilities"]);
    assert_line(&lines(&powerless, "cgroup"), &["warning", "no process"]);
    assert_line(&lines(&powerless, "firewall"), &["warning", "cannot check"]);
}

fn the_agent_and_its_api_access_are_checked(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let with = |flags: &str| lines(&ask(agent, &format!("doctor --node-wait 2s {flags}")), "api");
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    lab.api().call("POST", accounts, Some(&json!({"metadata": {"name": "no-role"}})));
    let token = lab.api().call("POST", &format!("{accounts}/no-role/token"), Some(&json!({"spec": {}})));
    for (token, cause) in [(token["status"]["token"].as_str().unwrap(), "(403)"), ("unknown", "(401)")] {
        assert_line(&with(&format!("--kubeconfig {}", lab.api().kubeconfig(token).display())), &["failure", cause]);
    }
    assert_line(&with("--hostname-override n9"), &["failure", "no Node of that name"]);
    lab.api().stop();
    assert_line(&with(""), &["failure", "cannot read from the API server", "--master"]);
    lab.api().start();

    agent.kill();
    let diagnosis = ask(agent, "doctor");
    assert_eq!(diagnosis.0, 3);
    assert_line(&lines(&diagnosis, "agent"), &["failure", "not running", "shunt cleanup"]);
    assert_line(&lines(&diagnosis, "api"), &["\"ok\""]);
}

fn sysctls_and_bridges_are_checked(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    lab.service(&[&lab.a2]).create();
    let set = |key, value| lab.n1.temporary_sysctl(key, value);
    for (name, value, check, parts) in [
        ("ipv4/ip_forward", "0", "sysctls", ["failure", "sysctl -w net.ipv4.ip_forward=1"]),
        ("ipv6/conf/all/forwarding", "0", "sysctls", ["failure", "net.ipv6.conf.all.forwarding=1"]),
        ("ipv4/conf/eth0/forwarding", "0", "sysctls", ["warning", "forwarding is off on eth0"]),
        ("ipv4/ip_local_port_range", "1024 65000", "sysctls", ["warning", "ip_local_reserved_ports"]),
        ("bridge/bridge-nf-call-iptables", "0", "br-netfilter", ["cni0", "net.bridge.bridge-nf-call-iptables=1"]),
        ("bridge/bridge-nf-call-ip6tables", "0", "br-netfilter", ["cni0", "net.bridge.bridge-nf-call-ip6tables=1"]),
    ] {
        let _set = set(name, value);
        assert_line(&findings(agent, check), &parts);
    }
    let _repaired =
        [set("ipv4/ip_local_port_range", "1024 65000"), set("ipv4/ip_local_reserved_ports", "22,30000-32767")];
    assert_passes(agent, "sysctls");

    // The module is the whole machine's, so its folder is hidden from this one command instead.
    let (doctor, hide) = (agent.command("doctor -o json"), "mount -t tmpfs none /proc/sys/net/bridge && exec \"$@\"");
    let mut hidden = lab.n1.command("unshare");
    hidden.args(["--mount", "sh", "-c", hide, "sh"]).args(doctor.get_args().skip(3));
    assert_line(&lines(&answer(Ran::of(&mut hidden)), "br-netfilter"), &["warning", "modprobe br_netfilter"]);
}

fn devices_and_foreign_filters_are_checked(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    lab.service(&[&lab.a2]).create();
    assert_line(&findings(agent, "devices"), &["warning", "no programs on veth3,", "--exclude-devices"]);
    assert_eq!([agent.cli("doctor").code, agent.cli("doctor --strict").code], [Some(0), Some(3)]);
    {
        let route = "unreachable 10.96.0.0/12";
        let _unrouted = lab.n1.temporarily(&format!("ip route add {route}"), &format!("ip route del {route}"));
        assert_line(&findings(agent, "devices"), &["warning", "no route to ClusterIPs"]);
    }
    assert_passes(agent, "tc-filters");
    let _qdisc = lab.n1.temporarily("tc qdisc replace dev veth2 clsact", "tc qdisc del dev veth2 clsact");
    let _foreign = ForeignProgram::on_device(&lab.n1, "veth2", "ingress");
    assert_line(&findings(agent, "tc-filters"), &["ok", "foreign-", "veth2 ingress", "sees every packet"]);
    let _dsr = lab.service(&[&lab.a2]).node_port().annotate("forwarding", "dsr").create();
    assert_line(&findings(agent, "tc-filters"), &["warning", "foreign-", "veth2 ingress", "after shunt"]);
    // A running agent would get ahead of it again.
    agent.kill();
    let _first = ForeignProgram::first_on_device(&lab.n1, "veth2");
    assert_line(&findings(agent, "tc-filters"), &["warning", "runs before shunt on veth2 ingress"]);
}

fn kube_proxy_and_its_leftovers_are_found(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).source_ranges(&["10.0.0.0/8"]).submit();
    let agent = lab.start(&lab.n1, &coexisting());
    assert_line(&findings(&agent, "kube-proxy"), &["warning", "nobody answers", "--mode replace"]);
    for (mode, place) in [("nftables", "in nftables"), ("iptables", "in iptables-")] {
        let kube_proxy = lab.start(&lab.n1, &ProxySpec::kube_proxy(mode));
        wait_for_rules(&lab.n1, &web);
        agent.cli("doctor --strict").success();
        kube_proxy.kill();
        assert_line(&findings(&agent, "kube-proxy-rules"), &["warning", place, "kube-proxy --cleanup"]);
        kube_proxy.remove();
        assert_passes(&agent, "kube-proxy-rules");
    }
    {
        let _ipvs = lab.n1.temporarily("ip link add kube-ipvs0 type bridge", "ip link del kube-ipvs0");
        assert_line(&findings(&agent, "kube-proxy-rules"), &["warning", "in IPVS"]);
    }
    agent.restart_as(&coexisting().flags("--external-path kernel"));
    assert_line(&findings(&agent, "kube-proxy"), &["failure", "shunt leaves traffic to it"]);
    let _kube_proxy = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    agent.restart_as(&ProxySpec::shunt());
    assert_line(&findings(&agent, "kube-proxy"), &["warning", "waits for its ports"]);
}

fn a_network_that_drops_dsr_is_found(lab: &Lab) {
    let [entry, backend] = [&lab.n1, &lab.n2].map(|node| lab.proxy(node));
    let direct =
        || lab.service(&[&lab.a2]).load_balancer(&lab.n1).annotate("forwarding", "dsr").create().load_balancer(V4);
    let (working, filtered, walled) = (direct(), direct(), direct());
    // A client that keeps trying, in the background.
    let knock = |to: std::net::SocketAddr| {
        let socket = lab.outside.dial(to).socket(socket2::Type::STREAM).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.connect(&to.into()).unwrap_err();
        socket
    };
    let finds = |agent, parts: &[&str]| {
        wait_for("the finding", || {
            let found = findings(agent, "dsr");
            if found.lines().any(|line| parts.iter().all(|part| line.contains(part))) { Ok(()) } else { Err(found) }
        });
    };
    let _stream = lab.outside.dial(working).tcp();
    assert_passes(backend, "dsr");
    {
        let set = |state| format!("ethtool -K eth0 gro {state} rx-udp-gro-forwarding {state}");
        let _merging = lab.n2.temporarily(&set("on"), &set("off"));
        finds(backend, &["warning", "ethtool -K eth0 rx-udp-gro-forwarding off"]);
    }
    let anti_spoofing = format!("ip saddr {} drop", filtered.ip());
    let _filter = lab.router.firewall("filter hook forward priority 0", &[&anti_spoofing]);
    let _client = knock(filtered);
    finds(backend, &["failure", &format!("replies from {} leave", filtered.ip()), "--forwarding snat"]);

    let _wall = lab
        .router
        .firewall(&format!("filter hook ingress device {} priority 0", lab.n1.peer_device), &["udp dport 6091 drop"]);
    let _client = knock(walled);
    finds(entry, &["warning", &walled.ip().to_string(), "UDP port 6091"]);
}
