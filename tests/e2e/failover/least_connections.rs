//! `least-connections`, and the counts that it goes by.

use shunt_lab::*;

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    let ipvs = json!({"mode": "ipvs", "ipvs": {"scheduler": "wlc"}});
    vec![
        scenario!(connections_follow_the_weights).config(ipvs).once(),
        scenario!(counts_stay_right_through_closes_resets_and_a_restart).also_in_the_long_vm_run(),
        scenario!(a_dead_backend_gets_no_more_than_chance_gives_it).flags("--failover=false").once(),
        scenario!(counts_outlive_a_readiness_flap).once(),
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

fn a_dead_backend_gets_no_more_than_chance_gives_it(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.b2, &lab.a3]).annotate("algorithm", "least-connections").create();
    for dial in [lab.client.dial(web.cluster_ip(V4)), lab.outside.dial(web.load_balancer(V6))] {
        let streams = (0..30).map(|_| dial.tcp());
        let (_busy, idle): (Vec<_>, Vec<_>) = streams.partition(|stream| stream.reply.backend == "a2");
        idle.into_iter().for_each(Stream::close);
        let _broken = [&lab.b2, &lab.a3].map(|pod| break_backend(pod, RESET));
        // Chance loses 400, give or take 12.
        let failed = failures(dial, 600);
        assert!(failed <= 460, "{dial}: {failed} of 600");
    }
}

fn counts_outlive_a_readiness_flap(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).annotate("algorithm", "least-connections").create();
    let dial = lab.client.dial(web.cluster_ip(V4));
    let mut streams: Vec<_> = (0..60).map(|_| dial.tcp()).collect();
    let broken = break_backend(&lab.a3, RESET);
    wait_until("a refusal", || dial.try_tcp().is_err());
    drop(broken);
    web.change(|web| web.endpoints([lab.a2.endpoint(), lab.a3.endpoint().unready()]));
    web.set_backends(&[&lab.a2, &lab.a3]);
    streams.extend((0..40).map(|_| dial.tcp()));
    let count = streams.iter().filter(|stream| stream.reply.backend == "a3").count();
    assert!((49..=51).contains(&count), "a3 has {count} of 100");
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
