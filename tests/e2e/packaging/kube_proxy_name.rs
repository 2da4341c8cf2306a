//! For installers that cannot turn kube-proxy off, and get shunt in its place.

use std::{net::Ipv4Addr, os::unix::fs::symlink, process::Command};

use shunt_lab::*;

use super::container::scratch;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(it_serves_and_cleans_up), scenario!(it_takes_every_flag_of_the_real_one)]
}

/// shunt on n1, under the name kube-proxy.
fn disguised(lab: &Lab) -> Command {
    let link = scratch(&lab.n1, "bin").join("kube-proxy");
    symlink(shunt_binary(), &link).unwrap();
    let mut command = lab.n1.command(link);
    command.env("SHUNT_CGROUP_ROOT", lab.n1.cgroup_root()).env("SHUNT_BPF_ROOT", lab.n1.bpf_root());
    command.env("SHUNT_RUN_DIR", lab.n1.run_dir());
    command
}

fn it_serves_and_cleans_up(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).node_port().submit();
    let mut command = disguised(lab);
    command.arg("--kubeconfig").arg(lab.api().kubeconfig(ApiServer::PROXY_TOKEN));
    command.args([
        "--cluster-cidr=10.244.0.0/16",
        "--hostname-override=N1",
        "--v=2",
        "--healthz-bind-address=127.0.0.1",
    ]);
    // The size of the conntrack table is a setting of the whole machine.
    let proxy = Daemon::start("disguised", command.args(["--conntrack-max-per-core=0", "--ipvs-strict-arp=true"]));
    wait_eq("the health port", Some(200), || {
        proxy.assert_running();
        lab.n1.http_status((Ipv4Addr::LOCALHOST, 10256), "/healthz")
    });
    assert_eq!(lab.outside.http_status((lab.n1.ip(V4), 10256), "/healthz"), None);
    lab.client.reaches(web.cluster_ip(V4), &["a1", "a2"]);
    lab.outside.reaches(web.node_port(&lab.n1, V4), &["a1", "a2"]);
    assert_eq!(proxy.log().matches("--ipvs-strict-arp").count(), 1, "{}", proxy.log());

    assert!(proxy.terminate().success());
    Ran::of(disguised(lab).arg("--cleanup")).success();
    assert!(!lab.client.dial(web.cluster_ip(V4)).impatient().outcome().is_answered());
}

fn it_takes_every_flag_of_the_real_one(lab: &Lab) {
    let help = Ran::of(Command::new("kube-proxy").arg("--help")).success();
    let lines = help.lines().map(|line| line.trim_start().trim_start_matches("-v, "));
    let flags: Vec<_> = lines.filter(|line| line.starts_with("--")).collect();
    assert!(flags.len() > 40, "{help}");
    for line in flags {
        let (flag, rest) = line.split_once(' ').unwrap();
        let default = rest.rsplit_once("(default ").map(|(_, default)| default.trim_end_matches(')').trim_matches('"'));
        let value = match rest.split(' ').next().unwrap() {
            "" => "false",
            "duration" => "1m",
            "Level" => "2",
            _ => default.unwrap_or("x"),
        };
        // --help is acted on only once the flags before it have been read.
        Ran::of(disguised(lab).arg(format!("{flag}={value}")).arg("--help")).success();
    }
}
