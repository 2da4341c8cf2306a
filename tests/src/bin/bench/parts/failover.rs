//! What a dead backend or node costs clients while Kubernetes still lists it as ready.

use std::{thread, time::Duration};

use shunt_lab::*;

use crate::{labs::Labs, options::Part, report::Measure, run::Run};

/// For 40 seconds, which is how long Kubernetes takes to notice a dead node.
const CALLS: usize = 1000;
const PAUSE: Duration = Duration::from_millis(40);
const PATIENCE: Duration = Duration::from_secs(2);
const SERVICES_ON_THE_NODE: usize = 20;

const REFUSING: Measure = Measure::new("refusing_pod", "A backend refuses: lost of a pod's 1,000 connections", "");
const SILENT: Measure = Measure::new("silent_outside", "A backend is silent: lost of 1,000 from outside", "");
const DEAD_NODE: Measure = Measure::new("dead_node", "A node dies under 20 Services: lost of 1,000 connections", "");
const DEAD_DNS: Measure = Measure::new("dead_dns", "A node with a DNS pod dies: lost of 1,000 queries", "");

pub fn measure(run: &Run, labs: &mut Labs) {
    for contender in run.options.contenders() {
        let column = run.column(Part::Failover, contender.name(), None);
        column.doing("connecting");
        let lab = labs.fresh(Wiring::ROUTED);
        // Each Service has a doomed pod of its own, and the two deaths are of different nodes, so that no figure gains
        // from what another has taught the proxy.
        let spare = lab.n2.pod("spare");
        let doomed: Vec<_> = (0..SERVICES_ON_THE_NODE).map(|nth| lab.n3.pod(&format!("doomed{nth}"))).collect();
        let service = |pod: &Host, other: &Host| lab.service(&[&lab.a1, other, pod]).only(V4).node_port().submit();
        let (refusing, silent, dns) = (service(&lab.b2, &lab.a2), service(&spare, &lab.a2), service(&lab.a2, &lab.a3));
        let on_the_node: Vec<_> = doomed.iter().map(|pod| service(pod, &lab.a2)).collect();
        let _proxy = lab.start(&lab.n1, &contender.spec());
        let inside = |service: &Service| lab.client.dial(service.cluster_ip(V4)).patience(PATIENCE);
        let outside = lab.outside.dial(silent.node_port(&lab.n1, V4)).patience(PATIENCE);
        for dial in on_the_node.iter().chain([&refusing, &dns]).map(inside).chain([outside]) {
            wait_for("the Service to be served", || dial.impatient().try_tcp());
        }

        let block = |host: &Host, rule: &str| host.firewall("filter hook prerouting priority -300", &[rule]);
        let faults = [block(&lab.b2, "meta l4proto tcp reject with tcp reset"), block(&spare, "meta l4proto tcp drop")];
        thread::scope(|scope| {
            let refused = scope.spawn(|| lost(|_| inside(&refusing).try_tcp().is_ok()));
            column.record(SILENT, [lost(|_| outside.try_tcp().is_ok())]);
            column.record(REFUSING, [refused.join().unwrap()]);
        });
        drop(faults);
        let death = block(&lab.n3, "drop");
        column.record(DEAD_NODE, [lost(|nth| inside(&on_the_node[nth % SERVICES_ON_THE_NODE]).try_tcp().is_ok())]);
        drop(death);
        wait_until("n3 to be back", || inside(&dns).udp().outcome(UdpFlow::SMALLEST) == "a3");
        let _death = block(&lab.n2, "drop");
        column.record(DEAD_DNS, [lost(|_| inside(&dns).connected_udp().try_ask().is_ok())]);
    }
}

/// Each call starts on time, whether or not the earlier ones have ended.
fn lost(call: impl Fn(usize) -> bool + Sync) -> f64 {
    let call = &call;
    thread::scope(|scope| {
        let start = |nth| {
            thread::sleep(PAUSE);
            scope.spawn(move || call(nth))
        };
        let calls: Vec<_> = (0..CALLS).map(start).collect();
        calls.into_iter().map(|call| f64::from(!call.join().unwrap())).sum()
    })
}
