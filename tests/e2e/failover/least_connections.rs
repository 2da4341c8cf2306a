//! `least-connections`, and the counts that it goes by.

use shunt_lab::*;

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    let ipvs = json!({"mode": "ipvs", "ipvs": {"scheduler": "wlc"}});
    vec![
        scenario!(connections_follow_the_weights).config(ipvs).once(),
        scenario!(counts_stay_right_through_closes_resets_and_a_restart).also_in_the_long_vm_run(),
        scenario!(many_backends_are_filled_evenly).once(),
    ]
}

fn connections_follow_the_weights(lab: &Lab) {
    let endpoints = [lab.a2.endpoint().weight(10_000), lab.a3.endpoint().weight(30_000)];
    let web = lab.service(&[]).endpoints(endpoints).load_balancer(&lab.n1).create();
    let mut streams = Vec::new();
    for dial in every_path(lab, &web) {
        let new = [(); 8].map(|()| dial.tcp());
        assert_eq!(new.iter().filter(|stream| stream.reply.backend == "a2").count(), 2, "{dial}");
        streams.push(new);
    }
}

fn counts_stay_right_through_closes_resets_and_a_restart(lab: &Lab) {
    let draft = || lab.service(&[&lab.a2]).load_balancer(&lab.n1).annotate("algorithm", "least-connections");
    let (web, dsr) = (draft().create(), draft().annotate("forwarding", "dsr").create());
    let mut paths = every_path(lab, &web);
    paths.push(lab.outside.dial(dsr.load_balancer(V4)));
    wait_for_dsr(paths[10]);
    let counts = || {
        [(&web, V4), (&web, V6), (&dsr, V4)]
            .map(|(web, family)| record(lab, web, &lab.a2, family)["activeConnections"].take())
    };
    let [closed, reset, last] = [(); 3].map(|()| Vec::from_iter(paths.iter().map(|dial| dial.tcp())));
    wait_eq("the counts", [15, 15, 3], counts);
    closed.into_iter().for_each(Stream::close);
    wait_eq("the counts after closing", [10, 10, 2], counts);
    lab.proxy(&lab.n1).restart();
    reset.into_iter().for_each(Stream::abort);
    wait_eq("the counts after resets", [5, 5, 1], counts);
    let broken = break_backend(&lab.a2, RESET);
    paths.iter().for_each(|dial| dial.is_refused());
    drop(broken);
    wait_eq("the counts after refusals", [5, 5, 1], counts);

    // The old connections must not be taken off the new record.
    for backends in [&lab.a3, &lab.a2] {
        [&web, &dsr].iter().for_each(|service| service.set_backends(&[backends]));
    }
    let _new = Vec::from_iter(paths.iter().map(|dial| dial.tcp()));
    last.into_iter().for_each(Stream::close);
    assert_eq!(counts(), [5, 5, 1]);
}

fn many_backends_are_filled_evenly(lab: &Lab) {
    let pods: Vec<_> = (0..12).map(|nth| lab.n2.pod(&format!("many{nth}"))).collect();
    let web = lab
        .service(&[])
        .endpoints(pods.iter().map(Backend::endpoint))
        .annotate("algorithm", "least-connections")
        .create();
    let streams: Vec<_> = (0..240).map(|_| lab.client.dial(web.cluster_ip(V4)).tcp()).collect();
    // At random, some backend would be 5 from the mean in nearly every run.
    for pod in &pods {
        let count = streams.iter().filter(|stream| stream.reply.backend == pod.name).count();
        assert!((10..=23).contains(&count), "{}: {count}", pod.name);
    }
}
