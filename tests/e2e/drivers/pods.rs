//! Pods that are not behind a plain veth: macvlan, ipvlan and Open vSwitch.

use std::process::Command;

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(ipvlan_pods).flags("--masquerade-all"), scenario!(open_vswitch_pods)]
}

/// This one needs no guest.
pub fn macvlan() -> Scenario {
    scenario!(macvlan_pods).once().shunt_only().also_in_the_long_vm_run()
}

const GATEWAY: &str = "10.244.1.193";

/// Two pods of n1 in 10.244.1.192/26, which only the packet path sees. `plug` gives each its `eth0`.
fn pods(lab: &Lab, plug: impl Fn(&str) -> String) -> [Host; 2] {
    [("caller", 200), ("near", 201)].map(|(name, number)| {
        let addresses = Addresses::new(&format!("10.244.1.{number}"), &format!("fd00:10:244:1::{number}"));
        let mut pod = Host::new(name, addresses, None);
        pod.node_name = Some("n1".into());
        lab.n1.run(&plug(name));
        let Addresses { v4, v6 } = addresses;
        pod.run(&format!(
            "ip link set eth0 up; ip addr add {v4}/32 dev eth0; ip addr add {v6}/128 dev eth0 nodad
             ip route add default via {GATEWAY} dev eth0 onlink"
        ));
        pod.serving()
    })
}

fn assert_pods_are_served(lab: &Lab, [caller, near]: &[Host; 2]) {
    assert_served(lab, &[caller, near], near, &[V4]);
    assert_served(lab, &[caller], &lab.a2, &[V4]);
}

/// The node has a device of the same kind, which is its pods' gateway.
fn stacked_pods(lab: &Lab, kind: &str) {
    let _gateway = lab.n1.temporarily(
        &format!(
            "ip link add link eth0 name shim up type {kind}; ip addr add {GATEWAY}/26 dev shim
             for device in shim eth0; do echo 2 > /proc/sys/net/ipv4/conf/$device/rp_filter; done"
        ),
        "ip link del shim; echo 0 > /proc/sys/net/ipv4/conf/eth0/rp_filter",
    );
    attaches_to(lab.proxy(&lab.n1), &["shim"]);
    let pods = pods(lab, |pod| {
        format!("ip link add link eth0 name net1 netns {pod} type {kind}; ip -n {pod} link set net1 name eth0")
    });
    assert_pods_are_served(lab, &pods);
}

fn macvlan_pods(lab: &Lab) {
    stacked_pods(lab, "macvlan mode bridge");
}

fn ipvlan_pods(lab: &Lab) {
    stacked_pods(lab, "ipvlan mode l2");
    stacked_pods(lab, "ipvlan mode l3s");

    let _strict = lab.n1.temporarily("ip link add link eth0 name shim up type ipvlan", "ip link del shim");
    lab.proxy(&lab.n1).says("rp_filter is strict on the ipvlan shim");
}

fn open_vswitch_pods(lab: &Lab) {
    let folder = lab.n1.dir().display().to_string();
    let daemon = |words: &str| {
        let mut command: Command = lab.n1.command("env");
        Daemon::start("ovs", command.arg(format!("OVS_RUNDIR={folder}")).args(words.split(' ')))
    };
    // A repeated run finds the last one's files.
    lab.n1.run(&format!(
        "modprobe openvswitch; rm -f {folder}/db {folder}/db.sock
         ovsdb-tool create {folder}/db /usr/share/openvswitch/vswitch.ovsschema"
    ));
    let _database = daemon(&format!("ovsdb-server {folder}/db --remote=punix:{folder}/db.sock"));
    wait_until("the database", || lab.n1.dir().join("db.sock").exists());
    let _switch = daemon(&format!("ovs-vswitchd unix:{folder}/db.sock"));
    let vsctl = format!("ovs-vsctl --timeout=100 --db=unix:{folder}/db.sock");
    let _bridge = lab.n1.temporarily(
        &format!("{vsctl} add-br br-int; ip link set br-int up; ip addr add {GATEWAY}/26 dev br-int"),
        &format!("{vsctl} del-br br-int"),
    );
    let pods = pods(lab, |pod| {
        format!("ip link add to-{pod} up type veth peer name eth0 netns {pod}; {vsctl} add-port br-int to-{pod}")
    });
    attaches_to(lab.proxy(&lab.n1), &["br-int"]);
    wait_until("the ports to be left alone", || !status(lab.proxy(&lab.n1))["devices"].to_string().contains("to-"));
    assert_pods_are_served(lab, &pods);
    assert_eq!(status(lab.proxy(&lab.n1))["drops"]["forged-source"], 0);
}
