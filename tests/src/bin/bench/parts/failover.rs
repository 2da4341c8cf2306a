//! What a dead backend costs clients while Kubernetes still lists it as ready.

use std::{thread, time::Duration};

use shunt_lab::*;

use crate::{labs::Labs, options::Part, report::Measure, run::Run};

const CONNECTIONS: usize = 90;
/// Long enough for one repeated SYN.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the backend does with a SYN, and the measures for a pod and for an outside client.
const FAULTS: [(&str, [Measure; 2]); 2] = [
    (
        "reject with tcp reset",
        [
            Measure::new("refusing_pod", "A backend refuses: failures in a pod's 90 connections", ""),
            Measure::new("refusing_outside", "A backend refuses: failures in 90 from outside", ""),
        ],
    ),
    (
        "drop",
        [
            Measure::new("silent_pod", "A backend is silent: failures in a pod's 90 connections", ""),
            Measure::new("silent_outside", "A backend is silent: failures in 90 from outside", ""),
        ],
    ),
];

pub fn measure(run: &Run, labs: &mut Labs) {
    for contender in run.options.contenders() {
        let column = run.column(Part::Failover, contender.name(), None);
        column.doing("connecting");
        let lab = labs.fresh(Wiring::ROUTED);
        // A Service for each figure, so that no client gains from what another has taught the proxy.
        let service = || lab.service(&[&lab.a1, &lab.a2, &lab.a3]).only(V4).node_port().submit();
        let services = FAULTS.map(|_| [service(), service()]);
        let _proxy = lab.start(&lab.n1, &contender.spec());
        for ((verdict, measures), [inside, outside]) in FAULTS.into_iter().zip(&services) {
            let dials = [lab.client.dial(inside.cluster_ip(V4)), lab.outside.dial(outside.node_port(&lab.n1, V4))];
            for dial in dials {
                wait_for("the Service to be served", || dial.impatient().try_tcp());
            }
            let rule = format!("tcp dport {BACKEND_PORT} {verdict}");
            let _dead = lab.a2.firewall("filter hook input priority 0", &[&rule]);
            let counts = thread::scope(|scope| {
                dials.map(|dial| scope.spawn(move || failures(dial))).map(|thread| thread.join().unwrap())
            });
            measures.into_iter().zip(counts).for_each(|(measure, count)| column.record(measure, [count as f64]));
        }
    }
}

fn failures(dial: Dial) -> usize {
    (0..CONNECTIONS).filter(|_| dial.patience(PATIENCE).try_tcp().is_err()).count()
}
