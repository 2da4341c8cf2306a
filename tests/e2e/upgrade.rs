//! Upgrades from each release's own binary, under traffic, and the way back.

use std::{env, net::SocketAddr, time::Duration};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

#[derive(Clone, Copy)]
struct Release {
    version: &'static str,
    layout: u32,
}

const FIRST: Release = Release { version: "0.1.0", layout: 1 };
const SECOND: Release = Release { version: "0.2.0", layout: 2 };
const PRESENT_LAYOUT: u32 = 3;

macro_rules! from_each_release {
    ($story:ident) => {
        [
            Scenario::new(concat!(module_path!(), "::", stringify!($story), "::0.1.0"), |lab| $story(lab, FIRST)),
            Scenario::new(concat!(module_path!(), "::", stringify!($story), "::0.2.0"), |lab| $story(lab, SECOND)),
        ]
    };
}

pub fn scenarios() -> Vec<Scenario> {
    let on_both_networks = from_each_release!(all_that_the_release_stored_is_carried_over);
    let once = [
        from_each_release!(a_kill_at_any_step_leaves_a_datapath_that_serves),
        from_each_release!(a_failed_start_leaves_the_release_in_charge),
        from_each_release!(the_way_back_is_cleanup_and_the_old_release),
        [scenario!(flows_that_skip_the_stack_are_carried_over), scenario!(flows_that_a_firewall_admitted_go_on)],
    ];
    let once = once.into_iter().flatten().chain([
        scenario!(an_upgrade_that_was_left_half_done_is_finished),
        scenario!(masquerade_may_pick_the_port_of_a_flow_that_is_not_moved_yet),
        scenario!(a_client_may_reuse_the_port_of_a_flow_that_is_not_moved_yet),
        scenario!(a_pod_may_reuse_the_port_of_a_flow_that_the_release_translated),
    ]);
    let all = on_both_networks.map(Scenario::also_in_the_long_vm_run).into_iter().chain(once.map(Scenario::once));
    all.map(Scenario::bare).collect()
}

impl Release {
    fn spec(self) -> ProxySpec {
        ProxySpec::released(self.version)
    }
}

fn web<'a>(lab: &'a Lab, agents: &[Proxy]) -> Service<'a> {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).submit();
    lab.settle_for(agents);
    web
}

fn layouts(node: &Node) -> Vec<u32> {
    (1..=PRESENT_LAYOUT).filter(|version| pins::state_dir(node).join(format!("v{version}")).exists()).collect()
}

/// Starts an agent, and kills it this long after it has said `words`.
#[track_caller]
fn kill_at(agent: &Proxy, spec: &ProxySpec, words: &str, delay: Duration) {
    agent.spawn_as(spec);
    agent.daemon().kill_at(words, delay);
}

fn all_that_the_release_stored_is_carried_over(lab: &Lab, release: Release) {
    carry_over(lab, release, "");
}

fn flows_that_skip_the_stack_are_carried_over(lab: &Lab) {
    carry_over(lab, SECOND, "--routing direct");
}

/// Under such a rule, release 0.2.0 flips a bit of the backend's port, for netfilter to flip back.
fn flows_that_a_firewall_admitted_go_on(lab: &Lab) {
    let _firewall = lab.n1.firewall("filter hook forward priority 10", &["ct status dnat accept", "tcp dport 23 drop"]);
    carry_over(lab, SECOND, "--routing stack");
}

fn carry_over(lab: &Lab, release: Release, flags: &str) {
    let agents = lab.start_everywhere(&release.spec().flags(flags));
    let sticky = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1).affinity(600).submit();
    let direct = lab.service(&[&lab.a2, &lab.a3]).load_balancer(&lab.n1).annotate("forwarding", "dsr").submit();
    let web = web(lab, &agents);
    let (mut paths, by_dsr) = (every_path(lab, &web), FAMILIES.map(|one| lab.outside.dial(direct.load_balancer(one))));
    by_dsr.into_iter().for_each(|dial| (0..20).for_each(|_| wait_for_dsr(dial)));
    paths.extend(by_dsr);
    let favourites = || every_path(lab, &sticky).iter().map(|path| path.tcp().reply.backend).collect::<Vec<_>>();
    let (idle, before) = (Flows::open(&paths), favourites());
    let mut idle_probes = idle.probes();
    let peers = || idle.streams.iter().map(|stream| stream.socket.peer_addr().unwrap()).collect::<Vec<_>>();
    let (dialled, opened) = (peers(), agents[0].metric("shunt_new_flows_total"));

    // The entry node goes second, so that each release serves the other's DSR packets.
    undisturbed(&paths, || {
        for agent in [&agents[1], &agents[0], &agents[2]] {
            agent.restart_as(&ProxySpec::shunt().flags(flags));
            for dial in by_dsr {
                dial.reaches(&["a2", "a3"]);
                (0..10).for_each(|_| wait_for_dsr(dial));
            }
        }
    });

    assert_eq!(lab.nodes().map(layouts), [[PRESENT_LAYOUT]; 3]);
    // A guest is so slow that an idle UDP flow may have timed out.
    let kept = if env::var_os("LAB_VM").is_some() { idle.streams.len() } else { usize::MAX };
    idle_probes.iter_mut().take(kept).for_each(|probe| probe().unwrap());
    idle.streams.iter().for_each(|stream| stream.echo(1 << 16));
    assert_eq!((peers(), favourites()), (dialled, before));
    assert!(agents[0].metric("shunt_new_flows_total") > opened);

    // Old UDP flows follow the endpoints as new ones do.
    [&web, &direct].iter().for_each(|service| service.submit(|draft| draft.backends(&[&lab.b2])));
    idle.datagrams.iter().for_each(|flow| flow.moves_to("b2"));
}

fn a_kill_at_any_step_leaves_a_datapath_that_serves(lab: &Lab, release: Release) {
    let agents = lab.start_everywhere(&release.spec());
    let sticky = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1).affinity(600).submit();
    let (paths, agent) = (every_path(lab, &web(lab, &agents)), &agents[0]);
    let favourites = || every_path(lab, &sticky).iter().map(|path| path.tcp().reply.backend).collect::<Vec<_>>();
    // So many that copying and moving them takes a while.
    let mut idle: Vec<_> = (0..300).flat_map(|_| &paths).map(|path| path.tcp()).collect();
    let (busy, before) = (Flows::open(&paths), favourites());
    let probes = || busy.probes().into_iter().chain(new_connections(&paths)).collect();

    let mut steps = vec![("copying session affinity".to_owned(), 0)];
    match release.layout {
        // Steps 2 and 4 are long, and are killed in their middle too.
        1 => {
            let kills = [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0), (4, 1), (5, 0)];
            steps.extend(kills.map(|(step, delay)| (format!("step {step} of 5"), delay)));
        }
        // Some hooks have their new program by then, and some the old.
        _ => steps.extend([0, 10, 20, 40, 80, 160].map(|delay| ("attaching the new programs".to_owned(), delay))),
    }
    steps.push(("removing the old maps".to_owned(), 0));
    for (nth, (words, milliseconds)) in steps.iter().enumerate() {
        without_a_failure(probes(), || {
            kill_at(agent, &ProxySpec::shunt(), words, Duration::from_millis(*milliseconds));
            idle.iter().skip(nth).step_by(50).for_each(|stream| stream.echo(100));
            idle.extend(paths.iter().map(|path| path.tcp()));
            assert_eq!(favourites(), before, "after a kill at {words:?}");
        });
        if layouts(&lab.n1) != [release.layout, PRESENT_LAYOUT] {
            assert!(*milliseconds >= 10 || nth == steps.len() - 1, "the kill at {words:?} came too late");
            break;
        }
    }
    without_a_failure(probes(), || agent.restart());
    assert_eq!((layouts(&lab.n1), favourites()), (vec![PRESENT_LAYOUT], before));
    idle.iter().for_each(|stream| stream.echo(100));
}

fn an_upgrade_that_was_left_half_done_is_finished(lab: &Lab) {
    let agents = lab.start_everywhere(&FIRST.spec());
    let (paths, agent) = (every_path(lab, &web(lab, &agents)), &agents[0]);
    for step in 1..=5 {
        let idle: Vec<_> = (0..200).flat_map(|_| &paths).map(|path| path.tcp()).collect();
        undisturbed(&paths, || {
            kill_at(agent, &SECOND.spec(), &format!("step {step} of 5"), Duration::ZERO);
            assert_eq!(layouts(&lab.n1), [1, 2], "the kill in step {step} came too late");
            undisturbed(&paths, || agent.restart_as(&ProxySpec::shunt()));
        });
        assert_eq!(layouts(&lab.n1), [PRESENT_LAYOUT]);
        idle.iter().for_each(|stream| stream.echo(100));
        idle.into_iter().for_each(Stream::abort);
        agent.remove();
        lab.forget_connections();
        agent.restart_as(&FIRST.spec());
    }
}

fn kill_before_the_flows_are_moved(agent: &Proxy) {
    kill_at(agent, &ProxySpec::shunt(), "step 4 of 5", Duration::ZERO);
    assert!(!agent.log().contains("step 5 of 5"), "the kill came too late");
}

/// The kernel knows nothing of the ports that the release gave out.
fn masquerade_may_pick_the_port_of_a_flow_that_is_not_moved_yet(lab: &Lab) {
    let agents = lab.start_everywhere(&FIRST.spec());
    let web = lab.service(&[&lab.a2]).node_port().submit();
    lab.settle_for(&agents);
    let dials = FAMILIES.map(|family| lab.outside.dial(web.node_port(&lab.n1, family)));
    // So many that each kind of old flow is hit a dozen times.
    let each_dial = || (0..1000).flat_map(|_| dials);
    let open = Vec::from_iter(each_dial().map(Dial::tcp));
    each_dial().for_each(|dial| dial.tcp().close());
    each_dial().for_each(|dial| dial.tcp().abort());
    kill_before_the_flows_are_moved(&agents[0]);

    each_dial().for_each(|dial| dial.try_tcp_with_no_loss().unwrap().echo(100));
    agents[0].restart();
    open.iter().for_each(|stream| stream.echo(100));
}

fn a_client_may_reuse_the_port_of_a_flow_that_is_not_moved_yet(lab: &Lab) {
    let agents = lab.start_everywhere(&FIRST.spec());
    let web = lab.service(&[&lab.a2]).submit();
    lab.settle_for(&agents);
    let sources = FAMILIES.map(|family| [(); 20].map(|()| SocketAddr::new(lab.vm.ip(family), fresh_port())));
    let sources = sources.as_flattened();
    for &from in sources {
        let dial = lab.vm.dial(web.cluster_ip(Family::of(from.ip())));
        dial.from(from).tcp().abort();
        // These make the move long enough to be killed.
        (0..100).for_each(|_| dial.tcp().close());
    }
    kill_before_the_flows_are_moved(&agents[0]);

    for &from in sources {
        lab.vm.dial(lab.a2.address(Family::of(from.ip()))).from(from).try_tcp_with_no_loss().unwrap().echo(100);
    }
}

fn a_failed_start_leaves_the_release_in_charge(lab: &Lab, release: Release) {
    let agents = lab.start_everywhere(&release.spec());
    let (web, agent) = (web(lab, &agents), &agents[0]);
    undisturbed(&every_path(lab, &web), || {
        agent.spawn_as(&ProxySpec::shunt().flags("--bind-address-hard-fail --healthz-bind-address 192.0.2.77:10256"));
        assert!(!agent.daemon().wait().success());
        assert_eq!(layouts(&lab.n1), [release.layout]);
        agent.restart_as(&release.spec());
    });
    web.submit(|web| web.backends(&[&lab.b2]));
    lab.settle_for(&agents);
    lab.client.reaches(web.cluster_ip(V4), &["b2"]);
}

fn the_way_back_is_cleanup_and_the_old_release(lab: &Lab, release: Release) {
    let agents = lab.start_everywhere(&ProxySpec::shunt());
    let (paths, agent) = (every_path(lab, &web(lab, &agents)), &agents[0]);
    undisturbed(&paths, || {
        agent.spawn_as(&release.spec());
        assert!(!agent.daemon().wait().success());
        assert!(agent.log().contains(&format!("layout version {PRESENT_LAYOUT}")), "{}", agent.log());
    });
    agent.spawn_as(&ProxySpec::shunt());
    agent.remove();
    agent.restart_as(&release.spec());
    paths.iter().for_each(|path| path.reaches(&["a1", "a2", "n3"]));
}

/// A pod can move to the socket way with the upgrade: 0.1.0 kept every pod off it in a cluster with a service mesh.
fn a_pod_may_reuse_the_port_of_a_flow_that_the_release_translated(lab: &Lab) {
    let agents = lab.start_everywhere(&SECOND.spec().flags("--socket-lb host"));
    let services = [&lab.a1 as &dyn Backend, &lab.a2, &lab.n3].map(|backend| lab.service(&[backend]).submit());
    lab.settle_for(&agents);
    let dials =
        Vec::from_iter(services.iter().flat_map(|web| FAMILIES.map(|one| lab.client.dial(web.cluster_ip(one)))));
    let _ports = lab.client.temporary_sysctl("ipv4/ip_local_port_range", "40000 40003");
    let open = dials.iter().map(|dial| {
        let [closed, dropped, reset, open] = [(); 4].map(|()| dial.tcp());
        closed.close();
        drop(dropped);
        reset.abort();
        open
    });
    let open = Vec::from_iter(open);

    agents[0].restart_as(&ProxySpec::shunt());
    for dial in dials {
        [(); 3].map(|()| dial.tcp()).iter().for_each(|stream| stream.echo(100));
    }
    open.iter().for_each(|stream| stream.echo(100));
}
