//! The maps that traffic fills: their sizes, and the agent's memory limit.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(conntrack_is_small_until_a_service_needs_it).bare(),
        scenario!(new_sizes_keep_flows_and_affinity).bare(),
        scenario!(a_table_that_had_to_wait_grows_once_the_oldest_flows_have_ended).bare(),
        scenario!(twenty_thousand_clients_evict_nobodys_affinity),
        scenario!(full_affinity_keeps_every_client_in_place_and_empties_again).flags("--max-affinity 256"),
    ];
    let limited = own_memory_cgroup().map(|_| scenario!(a_busy_minute_fits_in_128_mib).bare());
    all.into_iter().chain(limited).map(|scenario| scenario.once().shunt_only()).collect()
}

/// How many maps the programs look in for a flow.
fn tables_in_use(node: &Node) -> usize {
    pins::entries(node, "conntrack_slots").values().filter(|map| !map.is_empty()).count()
}

fn conntrack_is_small_until_a_service_needs_it(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::shunt().flags("--max-tcp-flows 30000 --max-udp-flows 20000"));
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).submit();
    lab.settle_for(&agents);
    every_path(lab, &web).iter().for_each(|path| path.reaches(&["a2"]));
    assert_eq!((pins::capacity(&lab.n1, "conntrack"), pins::entries(&lab.n1, "conntrack").len()), (256, 0));

    web.submit(|web| web.annotate("forwarding", "dsr"));
    let dial = lab.outside.dial(web.load_balancer(V4));
    wait_for_dsr(dial);
    // Two entries for each flow.
    assert_eq!(pins::capacity(&lab.n1, "conntrack"), 100_000);
    agents[0].restart();
    wait_for_dsr(dial);
    agents[0].kill();
    let streams: Vec<_> = (0..2000).map(|_| dial.try_tcp_with_no_loss().unwrap()).collect();
    assert!(pins::entries(&lab.n1, "conntrack").len() >= streams.len());
    streams.into_iter().for_each(Stream::abort);
}

fn sized(size: u64) -> ProxySpec {
    let maps = ["frontends", "backends", "source-ranges", "tcp-flows", "udp-flows", "new-flows", "affinity"];
    ProxySpec::shunt().flags("--routing direct").flags(&maps.map(|map| format!("--max-{map} {size}")).join(" "))
}

fn new_sizes_keep_flows_and_affinity(lab: &Lab) {
    let agents = lab.start_everywhere(&sized(60_000));
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).submit();
    lab.settle_for(&agents);
    assert_eq!(pins::capacity(&lab.n1, "affinity"), 256, "its size while no Service has affinity");
    let sticky = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1).affinity(600).submit();
    lab.settle_for(&agents);
    let favourites = || every_path(lab, &sticky).iter().map(|path| path.tcp().reply.backend).collect::<Vec<_>>();
    let capacities = || ["conntrack", "affinity"].map(|map| pins::capacity(&lab.n1, map));
    let (paths, before) = (every_path(lab, &web), favourites());
    let (idle, outsider) = (Flows::open(&paths), lab.outside.dial(web.load_balancer(V4)).tcp());
    let mut idle_probes = idle.probes();
    assert_eq!(capacities(), [240_000, 60_000]);
    undisturbed(&paths, || {
        agents[0].restart_as(&sized(15_000));
        assert_eq!((capacities(), tables_in_use(&lab.n1)), ([60_000, 15_000], 2));
        // The second slot is taken, so this size must wait.
        undisturbed(&paths, || agents[0].restart_as(&sized(100_000)));
        agents[0].says("conntrack has room for 30000 flows");
        assert_eq!(capacities(), [60_000, 100_000]);
    });
    let client = outsider.socket.local_addr().unwrap().to_string();
    assert!(agents[0].cli("flows").success().contains(&client), "the old table's flows are listed");
    idle_probes.iter_mut().for_each(|probe| probe().unwrap());
    assert_eq!(favourites(), before);
}

fn a_table_that_had_to_wait_grows_once_the_oldest_flows_have_ended(lab: &Lab) {
    let agent = lab.start(&lab.n1, &sized(20_000));
    let dns = lab.service(&[&lab.a2]).node_port().submit();
    lab.settle_for([&agent]);
    let dial = lab.outside.dial(dns.node_port(&lab.n1, V4));
    dial.udp().ask();
    agent.restart_as(&sized(60_000));
    let newer = dial.tcp();
    without_a_failure(vec![newer.probe(), dial.probe()], || {
        agent.restart_as(&sized(100_000));
        assert_eq!(pins::capacity(&lab.n1, "conntrack"), 240_000);
        wait_eq("the table's size", 400_000, || pins::capacity(&lab.n1, "conntrack"));
    });
}

/// Gives the outside client 131,072 more addresses.
fn crowd(lab: &Lab) -> [Undo; 2] {
    let on =
        |host: &Host, route: &str| host.temporarily(&format!("ip route add {route}"), &format!("ip route del {route}"));
    [
        on(&lab.outside, "local 100.64.0.0/15 dev lo"),
        on(&lab.router, &format!("100.64.0.0/15 via {}", lab.outside.ip(V4))),
    ]
}

fn one_of_the_crowd(nth: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 1).to_bits() + nth), 0).into()
}

/// The backend that the `nth` client of the crowd gets for a new UDP flow.
#[track_caller]
fn visit(lab: &Lab, service: &Service, nth: u32) -> String {
    lab.outside.dial(service.node_port(&lab.n1, V4)).from(one_of_the_crowd(nth)).udp().ask().backend
}

fn sticky(lab: &Lab) -> Service<'_> {
    lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).node_port().affinity(600).create()
}

fn twenty_thousand_clients_evict_nobodys_affinity(lab: &Lab) {
    let (_crowd, quiet, busy) = (crowd(lab), sticky(lab), sticky(lab));
    let homes = || (0..16).map(|nth| visit(lab, &quiet, nth)).collect::<Vec<_>>();
    let before = homes();
    let first: Vec<_> = (0..20_000).map(|nth| visit(lab, &busy, nth)).collect();
    assert_eq!(homes(), before);
    (0..20_000).step_by(100).for_each(|nth| assert_eq!(visit(lab, &busy, nth), first[nth as usize], "client {nth}"));
    lab.forget_connections();
}

fn full_affinity_keeps_every_client_in_place_and_empties_again(lab: &Lab) {
    let (_crowd, quiet, busy, agent) = (crowd(lab), sticky(lab), sticky(lab), lab.proxy(&lab.n1));
    let homes = |service, clients: u32| (0..clients).map(|nth| visit(lab, service, nth)).collect::<Vec<_>>();
    let (before, first) = (homes(&quiet, 16), homes(&busy, 600));
    assert_eq!((homes(&quiet, 16), homes(&busy, 600)), (before.clone(), first));
    agent.says("raise --max-affinity");
    wait_until("the metric", || agent.metric("shunt_affinity_full_total") > 0.0);

    busy.change(|busy| busy.affinity(1));
    wait_eq("the clients that are remembered", 16, || pins::entries(&lab.n1, "affinity").len());
    assert_eq!(homes(&quiet, 16), before);
}

/// In cgroup v1. The lab cannot count on being given version 2's controller.
fn own_memory_cgroup() -> Option<PathBuf> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let (_, own) = cgroups.lines().find_map(|line| line.split_once(":memory:/"))?;
    Some(Path::new("/sys/fs/cgroup/memory").join(own)).filter(|folder| folder.exists())
}

/// A memory cgroup below the test's own, mounted where an agent sees it.
struct Limited {
    cgroup: PathBuf,
    view: PathBuf,
}

impl Limited {
    fn new(bytes: u64) -> Self {
        let cgroup = own_memory_cgroup().unwrap().join(format!("shunt-lab-{:x}", fastrand::u64(..)));
        let this = Self { cgroup, view: lab_dir().join("memory") };
        [&this.cgroup, &this.view].iter().for_each(|folder| fs::create_dir(folder).unwrap());
        Ran::of(Command::new("mount").arg("--bind").args([&this.cgroup, &this.view])).success();
        fs::write(this.view.join("memory.limit_in_bytes"), bytes.to_string()).unwrap();
        this
    }

    fn agent(&self) -> ProxySpec {
        let (script, view, shunt) = (lab_dir().join("limited-shunt"), self.view.display(), shunt_binary());
        let text = format!("#!/bin/sh -e\necho 0 > {view}/cgroup.procs\nexec {} \"$@\"\n", shunt.display());
        fs::write(&script, text).unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
        ProxySpec { binary: Some(script), ..ProxySpec::shunt() }
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        Ran::of(Command::new("umount").arg(&self.view));
        [&self.cgroup, &self.view].iter().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}

fn a_busy_minute_fits_in_128_mib(lab: &Lab) {
    let (limited, _crowd) = (Limited::new(128 << 20), crowd(lab));
    let agent = lab.start(&lab.n1, &limited.agent().flags("--routing direct"));
    agent.says("the memory limit of 128 MiB");
    let web = lab.service(&[&lab.a2, &lab.b2, &lab.a3]).node_port().affinity(600).submit();
    lab.settle_for([&agent]);
    let to = web.node_port(&lab.n1, V4);
    let old: Vec<_> = (0..20).map(|_| lab.outside.dial(to).tcp()).collect();
    // Each client leaves a flow of each protocol behind, and its affinity.
    let call = |nth| {
        let dial = lab.outside.dial(to).from(one_of_the_crowd(nth)).patience(Duration::from_secs(5));
        if let Err(error) = dial.udp().try_ask().and_then(|_| dial.try_tcp().map(Stream::abort)) {
            let used = fs::read_to_string(limited.view.join("memory.usage_in_bytes")).unwrap();
            panic!("client {nth}: {error}. Drops: {}. Bytes in use: {used}", status(&agent)["drops"]);
        }
    };
    // One at a time, they would mostly wait for a busy machine's scheduler.
    const AT_ONCE: usize = 16;
    thread::scope(|scope| {
        for first in 0..AT_ONCE as u32 {
            scope.spawn(move || (first..80_000).step_by(AT_ONCE).for_each(call));
        }
    });
    agent.daemon().assert_running();
    without_a_failure(old.iter().map(Stream::probe).collect(), || agent.restart());
    lab.outside.dial(to).tcp();
    let record = fs::read_to_string(limited.view.join("memory.oom_control")).unwrap();
    assert!(record.contains("oom_kill 0"), "{record}");
}
