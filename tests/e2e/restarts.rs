//! Crashes, upgrades and second agents: the datapath outlives them all.

use std::{fs, thread, time::Duration};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(a_kill_at_any_moment_breaks_nothing),
        scenario!(changes_made_while_the_agent_was_down_are_caught_up).once(),
        scenario!(a_new_binary_and_new_flags_break_nothing),
        scenario!(a_start_that_finds_pins_missing_keeps_what_is_serving).also_direct().once(),
        scenario!(state_of_a_newer_layout_is_refused_untouched).once(),
        scenario!(a_second_agent_on_the_same_state_is_refused).once(),
        scenario!(a_second_agent_with_folders_of_its_own_is_refused).once().also_in_the_long_vm_run(),
        scenario!(sigterm_leaves_the_datapath_serving).once(),
    ];
    all.map(Scenario::shunt_only).into()
}

fn web(lab: &Lab) -> Service<'_> {
    lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).create()
}

fn a_kill_at_any_moment_breaks_nothing(lab: &Lab) {
    let (web, agent) = (web(lab), lab.proxy(&lab.n1));
    undisturbed(&every_path(lab, &web), || {
        let began = std::time::Instant::now();
        agent.restart();
        let start_up = began.elapsed();
        // The moments are spread over a start, where the agent has most to get wrong.
        for tenth in [2, 4, 6, 7, 8, 9, 10] {
            agent.spawn();
            thread::sleep((start_up * tenth / 10).min(Duration::from_secs(10)));
            agent.kill();
        }
        agent.restart();
    });
}

fn changes_made_while_the_agent_was_down_are_caught_up(lab: &Lab) {
    let [doomed, changed] = [(); 2].map(|()| lab.service(&[&lab.a2]).node_port().create());
    let flows = [&lab.client, &lab.vm].map(|client| client.dial(changed.cluster_ip(V4)).connected_udp());
    flows.iter().chain(&flows).for_each(|flow| drop(flow.ask()));
    let sticky = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1).affinity(600).create();
    let favourites = || every_path(lab, &sticky).iter().map(|path| path.tcp().reply.backend).collect::<Vec<_>>();
    let before = favourites();

    lab.proxy(&lab.n1).kill();
    doomed.delete();
    changed.set_backends(&[&lab.a3]);
    let born = lab.service(&[&lab.b2]).create();
    lab.proxy(&lab.n1).restart();

    lab.outside.dial(doomed.node_port(&lab.n1, V4)).is_refused();
    lab.client.reaches(born.cluster_ip(V6), &["b2"]);
    flows.iter().for_each(|flow| flow.moves_to("a3"));
    assert_eq!(favourites(), before, "affinity is remembered");
}

fn a_new_binary_and_new_flags_break_nothing(lab: &Lab) {
    let (web, agent) = (web(lab), lab.proxy(&lab.n1));
    let binary = lab.n1.dir().join("shunt-next");
    fs::copy(shunt_binary(), &binary).unwrap();
    let next = ProxySpec { binary: Some(binary), ..ProxySpec::shunt() };
    let paths = every_path(lab, &web);
    undisturbed(&paths, || {
        agent.restart_as(&next.clone().flags("--socket-lb host --algorithm maglev --connected-udp socket"));
        agent.restart_as(&next.clone().flags("--socket-lb off --masquerade-all --service-metrics"));
        undisturbed(&paths, || agent.restart_as(&ProxySpec::shunt()));
    });
}

fn a_start_that_finds_pins_missing_keeps_what_is_serving(lab: &Lab) {
    let (web, agent) = (web(lab), lab.proxy(&lab.n1));
    let maps = pins::map_path(&lab.n1, "");
    // A monitor of an earlier story leaves its folder.
    let pinned = || Vec::from_iter(pins::files(&maps).into_iter().filter(|path| path.is_file()));
    let all = pinned();
    undisturbed(&every_path(lab, &web), || {
        let some = ["conntrack", "frontends_slots", "backend_ids_slots", "config", "connected"]
            .map(|name| vec![maps.join(name)]);
        for lost in some.iter().chain([&all]) {
            agent.kill();
            lost.iter().for_each(|pin| fs::remove_file(pin).unwrap());
            agent.restart();
            assert_eq!(pinned(), all);
        }
    });
    web.set_backends(&[&lab.b2]);
    every_path(lab, &web).iter().for_each(|path| path.reaches(&["b2"]));
}

fn state_of_a_newer_layout_is_refused_untouched(lab: &Lab) {
    let (web, agent, state) = (web(lab), lab.proxy(&lab.n1), pins::state_dir(&lab.n1));
    agent.kill();
    fs::rename(state.join("v3"), state.join("v999")).unwrap();
    let before = pins::files(&state);
    undisturbed(&every_path(lab, &web), || {
        agent.spawn();
        assert!(!agent.daemon().wait().success());
    });
    assert!(agent.log().contains("999"), "the message should name the layout");
    assert_eq!(pins::files(&state), before);
    fs::rename(state.join("v999"), state.join("v3")).unwrap();
    agent.restart();
}

fn a_second_agent_on_the_same_state_is_refused(lab: &Lab) {
    let (web, agent) = (web(lab), lab.proxy(&lab.n1));
    undisturbed(&every_path(lab, &web), || {
        let second = Daemon::start("n1-second", agent.run_command().arg("--status-bind-address=127.0.0.1:10267"));
        assert!(!second.wait().success());
        assert!(second.log().contains("already"), "the message should say that an agent already runs");
    });
    web.set_backends(&[&lab.b2]);
    lab.client.reaches(web.cluster_ip(V4), &["b2"]);
}

fn a_second_agent_with_folders_of_its_own_is_refused(lab: &Lab) {
    let (web, agent, folder) = (web(lab), lab.proxy(&lab.n1), lab.n1.dir().join("second"));
    let (bpf_root, run_dir) = (folder.join("bpf"), folder.join("run"));
    let path = bpf_root.display();
    let _mounted =
        lab.router.temporarily(&format!("mkdir -p {path}; mount -t bpf bpf {path}"), &format!("umount {path}"));
    undisturbed(&every_path(lab, &web), || {
        let mut command = agent.run_command();
        let second =
            Daemon::start("n1-second", command.arg("--bpf-root").arg(&bpf_root).arg("--run-dir").arg(&run_dir));
        assert!(!second.wait().success());
        assert!(second.log().contains("another shunt is already serving this node"), "{}", second.log());

        // A running agent would hide the loss of its table.
        agent.kill();
        let mut cleanup = agent.command("cleanup");
        assert!(cleanup.arg("--bpf-root").arg(&bpf_root).arg("--run-dir").arg(&run_dir).status().unwrap().success());
        lab.outside.reaches(web.load_balancer(V6), &["a1", "a2", "n3"]);
        agent.restart();
    });
}

fn sigterm_leaves_the_datapath_serving(lab: &Lab) {
    let (web, agent) = (web(lab), lab.proxy(&lab.n1));
    undisturbed(&every_path(lab, &web), || assert!(agent.terminate().success()));
    lab.outside.reaches(web.load_balancer(V6), &["a1", "a2", "n3"]);
    agent.restart();
}
