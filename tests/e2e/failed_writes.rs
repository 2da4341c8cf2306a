//! A sync that the kernel fails halfway must end as a clean start would.

use std::{collections::HashSet, fs, process::Command};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [scenario!(a_failure_of_any_write_is_made_good), scenario!(a_map_that_could_not_grow_is_made_whole)];
    all.map(|scenario| scenario.bare().once()).into()
}

/// Has the `nth` such system call of the agent's main thread fail during `work`. Returns the trace.
fn failing(agent: &Proxy, call: &str, nth: u32, work: impl FnOnce()) -> String {
    let pid = agent.daemon().pid();
    let options = format!("-qq -p {pid} -e trace={call} -e inject={call}:error=ENOMEM:when={nth}");
    let strace = Daemon::start("strace", Command::new("strace").args(options.split(' ')));
    wait_until("strace to attach", || {
        strace.assert_running();
        !fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0\n")
    });
    work();
    strace.terminate();
    strace.log()
}

const INJECTED: &str = "(INJECTED)";

/// The numbers of the calls in a trace, but of its many lookups only the first in each map.
fn worth_failing(trace: &str, call: &str) -> Vec<u32> {
    let mut seen = HashSet::new();
    let calls = (1..).zip(trace.lines().filter(|line| line.starts_with(call)));
    let is_worth_it = |(_, line): &(u32, &str)| {
        !line.contains("LOOKUP_ELEM") || seen.insert(line.split(',').nth(1).map(String::from))
    };
    calls.filter(is_worth_it).map(|(nth, _)| nth).collect()
}

fn after_a_clean_start(lab: &Lab, agent: &Proxy) -> Value {
    agent.remove();
    agent.restart();
    pins::programmed(&lab.n1, agent)
}

fn a_failure_of_any_write_is_made_good(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let web = lab.service(&[&lab.a1]).only(V4).protocols(&["UDP"]).load_balancer(&lab.n1).submit();
    // Going from one to the other writes and deletes in every map.
    let states = [(&lab.a1, &lab.n1, 80, "0.0.0.0/1"), (&lab.a2, &lab.n2, 81, "128.0.0.0/1")];
    let submit = |state: usize| {
        let (one, other, port, range) = states[state];
        web.submit(|web| {
            web.backends(&[one, other]).port(port).source_ranges(&[range]).annotate("algorithm", "maglev")
        });
    };
    let clean = [0, 1].map(|state| {
        submit(state);
        after_a_clean_start(lab, &agent)
    });
    let change = |state: usize, call, nth| {
        failing(&agent, call, nth, || {
            submit(state);
            wait_eq("the maps of a clean start", clean[state].clone(), || pins::programmed(&lab.n1, &agent));
            let (one, other, ..) = states[state];
            for client in [&lab.vm, &*lab.n1] {
                let answered = || client.dial(web.cluster_ip(V4)).impatient().udp().try_ask();
                wait_until("an answer", || answered().is_ok_and(|by| [&one.name, &other.name].contains(&&by.backend)));
            }
        })
    };
    // The second sends nftables its batches.
    for call in ["bpf", "sendto"] {
        let [there, back] = [0, 1].map(|state| worth_failing(&change(state, call, u16::MAX.into()), call));
        let traces =
            there.into_iter().zip(back).flat_map(|(there, back)| [change(0, call, there), change(1, call, back)]);
        let failures = traces.filter(|trace| trace.contains(INJECTED)).count();
        assert!(failures >= 2, "hardly any {call} call was made to fail");
    }
}

fn a_map_that_could_not_grow_is_made_whole(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let first_room = pins::capacity(&lab.n1, "pages");
    // Each has a lookup table of its own.
    let services: Vec<_> =
        (0..5).map(|nth| lab.service(&[&lab.a1, &lab.a2]).target_port(9000 + nth).submit()).collect();
    let trace = failing(&agent, "rename,renameat,renameat2", 1, || {
        services.iter().for_each(|service| service.submit(|draft| draft.annotate("algorithm", "maglev")));
        agent.says("trying again");
        lab.settle_for([&agent]);
    });
    assert!(trace.contains(INJECTED) && pins::capacity(&lab.n1, "pages") > first_room);
    assert_eq!(pins::programmed(&lab.n1, &agent), after_a_clean_start(lab, &agent));
}
