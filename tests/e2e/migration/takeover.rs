//! The checks around the removal of kube-proxy's rules.

use std::net::SocketAddr;

use shunt_lab::*;

use crate::{coexistence::coexisting, support::fresh_port};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_rules_stay_until_shunt_can_serve_alone),
        scenario!(shunts_table_alone_keeps_kube_proxys_connections_going),
        scenario!(the_nodes_own_connections_do_not_hang_with_the_ipvs_device).once(),
        scenario!(ipvs_connections_are_awaited).only_in_the_vm(),
        scenario!(ipvs_keeps_its_connections_under_dsr_with_maglev).only_in_the_vm(),
        scenario!(a_pod_may_reuse_a_port_that_ipvs_remembers).only_in_the_vm(),
    ]
}

fn the_rules_stay_until_shunt_can_serve_alone(lab: &Lab) {
    let theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("iptables"));
    let ours = lab.prepare(&lab.n1, &coexisting());
    let is_refused = |reason: &str| {
        let refusal = ours.cli("takeover wait").failure();
        assert!(refusal.contains(reason), "{refusal}");
    };
    is_refused("no shunt agent is serving");
    ours.restart();
    is_refused("coexist mode");
    ours.restart_as(&ProxySpec::shunt());
    is_refused("kube-proxy still answers");
    ours.cli("drain --no-wait").success();
    theirs.kill();
    is_refused("draining");
    ours.cli("drain --undo").success();
    let host_port = lab.n1.temporarily(
        "iptables -t nat -N CNI-DN-1 && iptables -t nat -A CNI-DN-1 -j KUBE-MARK-MASQ",
        "iptables -t nat -F CNI-DN-1 && iptables -t nat -X CNI-DN-1",
    );
    is_refused("chain CNI-DN-1 of table ip nat jumps to kube-proxy's KUBE-MARK-MASQ");
    drop(host_port);
    ours.kill();
    is_refused("no shunt agent is serving");

    ours.restart();
    ours.cli("takeover wait").success();
    assert!(ours.cli("takeover verify").failure().contains("kube-proxy still has rules in iptables"));
    theirs.remove();
    ours.cli("takeover verify").success();
}

/// Starts `takeover wait`, and sees that it waits for this one connection and no longer.
fn is_awaited(ours: &Proxy, stream: Stream) {
    let impatient = ours.cli("takeover wait --timeout 0").success();
    assert!(impatient.contains("will break 1 connection."), "{impatient}");
    let wait = Daemon::start("n1-takeover", &mut ours.command("takeover wait"));
    wait_until("the wait to begin", || wait.log().contains("Waiting for 1 connection"));
    stream.echo(100);
    wait.assert_running();
    stream.close();
    assert!(wait.wait().success() && wait.log().contains("No connection needs"), "{}", wait.log());
}

fn shunts_table_alone_keeps_kube_proxys_connections_going(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().submit();
    let theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    let old = lab.outside.dial(web.node_port(&lab.n1, V4)).tcp();
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    theirs.kill();
    let masquerade = lab.n1.run("nft list chain inet cni leaving");
    let _no_nat = lab.n1.temporarily("nft flush chain inet cni leaving", &format!("nft -f - <<END\n{masquerade}END"));
    assert!(ours.cli("takeover wait --timeout 0").success().contains("No connection needs"));
    theirs.remove();
    old.echo(100);
}

/// As far as it concerns the node's own addresses, on a kernel that may have neither IPVS nor dummy devices.
pub fn ipvs_device(lab: &Lab, frontends: &[SocketAddr]) -> Undo {
    let add =
        |to: &SocketAddr| format!(" && ip address add {} dev kube-ipvs0 noprefixroute nodad 2> /dev/null", to.ip());
    let addresses = String::from_iter(frontends.iter().map(add));
    lab.n1.temporarily(&format!("ip link add kube-ipvs0 type bridge{addresses}"), "ip link del kube-ipvs0")
}

fn the_nodes_own_connections_do_not_hang_with_the_ipvs_device(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).submit();
    let frontends = FAMILIES.map(|family| web.cluster_ip(family));
    let ipvs = ipvs_device(lab, &frontends);
    // This keeps sockets from being connected straight to a backend.
    let rule = format!("ip daddr {} counter", frontends[0].ip());
    let _rule = lab.n1.firewall("filter hook output priority -200", &[&rule]);
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    let kept = frontends.map(|to| lab.n1.dial(to).tcp());
    assert!(lab.n1.run("conntrack -L -p tcp --dst-nat 2> /dev/null").contains(&frontends[0].ip().to_string()));
    is_awaited(&ours, lab.n1.dial(frontends[0]).from((frontends[0].ip(), fresh_port())).tcp());
    drop(ipvs);
    kept.iter().for_each(|stream| stream.echo(100));
}

/// What kube-proxy's IPVS mode sets up on n1.
fn virtual_server(lab: &Lab, frontend: SocketAddr, backend: SocketAddr) -> Undo {
    lab.n1.temporarily(
        &format!(
            "ip link add kube-ipvs0 type dummy && ip address add {} dev kube-ipvs0
             ipvsadm -A -t {frontend} -s rr && ipvsadm -a -t {frontend} -r {backend} -m
             echo 1 > /proc/sys/net/ipv4/vs/conntrack",
            frontend.ip()
        ),
        "ipvsadm --clear && ip link delete kube-ipvs0",
    )
}

fn a_pod_may_reuse_a_port_that_ipvs_remembers(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).only(V4).submit();
    let dial = lab.client.dial(web.cluster_ip(V4));
    let ipvs = virtual_server(lab, dial.to, lab.a2.address(V4));
    // The pod has one source port, and no TIME_WAIT to keep it from using that again.
    let _one_port = lab.client.temporary_sysctl("ipv4/ip_local_port_range", "45000 45000");
    let _no_time_wait = lab.client.temporary_sysctl("ipv4/tcp_max_tw_buckets", "0");
    dial.tcp().close();

    let ours = lab.start(&lab.n1, &coexisting().flags("--check-interval 1s"));
    assert!(lab.n1.run("ipvsadm --list --connection --numeric").contains(":45000"));
    dial.tcp().echo(100);
    let socket_lb = || ours.cli("status -o json").json()["socketLb"].clone();
    assert_eq!(socket_lb(), "host");
    drop(ipvs);
    wait_eq("pods to take the socket path", "all", socket_lb);
}

/// With these two settings, shunt takes on any packet in mid-stream that it does not know to be the kernel's.
fn ipvs_keeps_its_connections_under_dsr_with_maglev(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).only(V4).node_port();
    let web = web.annotate("forwarding", "dsr").annotate("algorithm", "maglev").submit();
    let (dial, backend) = (lab.outside.dial(web.node_port(&lab.n1, V4)), lab.a2.address(V4));
    let _ipvs = virtual_server(lab, dial.to, backend);
    let masquerade = format!("ip daddr {} masquerade", backend.ip());
    let _masquerade = lab.n1.firewall("nat hook postrouting priority 100", &[&masquerade]);
    let old = dial.tcp();
    let _ours = lab.start(&lab.n1, &coexisting());
    dial.becomes("a1");
    old.echo(100);
    old.close();
}

fn ipvs_connections_are_awaited(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).only(V4).submit();
    let frontend = web.cluster_ip(V4);
    let ipvs = virtual_server(lab, frontend, lab.a1.address(V4));
    let dial = lab.vm.dial(frontend);
    let old = dial.tcp();
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    let new = dial.tcp();
    is_awaited(&ours, old);

    assert!(ours.cli("takeover verify").failure().contains("IPVS"));
    drop(ipvs);
    ours.cli("takeover verify").success();
    new.echo(100);
    dial.reaches(&["a1"]);
}
