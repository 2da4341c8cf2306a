//! A small node at rest. Each proxy has a node of its own, so that all are watched at once.

use std::{
    thread,
    time::{Duration, Instant},
};

use shunt_lab::*;

use crate::{
    fleet::Fleet,
    options::{FEWEST_SERVICES, Part},
    report::Measure,
    run::Run,
    usage::{self, MAP_MEMORY},
};

const ANONYMOUS: Measure = Measure::new("anonymous", "Anonymous memory", "MiB");
const CPU: Measure = Measure::new("cpu", "CPU", "% of a core");

pub fn measure(run: &Run, lab: &Lab, fleet: &mut Fleet) {
    fleet.grow(run, lab, FEWEST_SERVICES);
    run.progress.begin("idle: starting the proxies");
    assert!(run.options.contenders().count() <= lab.nodes().len(), "idle has nodes for only three of --proxies");
    let places = run.options.contenders().zip(lab.nodes());
    let running: Vec<_> = places.map(|(who, node)| (who, node, lab.start(node, &who.spec()))).collect();
    usage::wait_for_quiet();

    let cpu_time = |proxy: &Proxy| usage::cpu_time(proxy.daemon().pid()).expect("the proxy has ended");
    let (began, before) = (Instant::now(), running.iter().map(|(.., proxy)| cpu_time(proxy)).collect::<Vec<_>>());
    run.progress.begin("idle: watching");
    for _ in 0..run.options.idle_seconds {
        thread::sleep(Duration::from_secs(1));
        run.progress.advance(run.options.idle_seconds);
    }
    for ((contender, node, proxy), before) in running.iter().zip(before) {
        let column = run.column(Part::Idle, contender.name(), Some(FEWEST_SERVICES));
        column.doing("at rest");
        column.record(CPU, [100.0 * (cpu_time(proxy) - before).div_duration_f64(began.elapsed())]);
        column.record(ANONYMOUS, [usage::anonymous_mib(proxy)]);
        if contender.is_shunt() {
            column.record(MAP_MEMORY, [usage::maps_mib(proxy, node)]);
        }
    }
}
