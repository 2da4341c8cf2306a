//! One Service with thousands of endpoints.
//!
//! A connection seldom meets the one new backend, so times come from the agent's metrics, and connections confirm
//! them afterwards.

use std::{
    collections::HashSet,
    thread,
    time::{Duration, SystemTime},
};

use shunt_lab::*;

use super::scale::REST;
use crate::{
    options::Part,
    report::Measure,
    run::{Column, Run},
    sink::{self, ANSWER, Sink},
    usage,
    watch::BareWatch,
};

const CHANGE: Measure = Measure::new("change", "One endpoint changes: watch event until programmed", "ms");
const SYNC: Measure = Measure::new("sync", "One endpoint changes: planning and map writes alone", "ms");
const BURST_RATE: Measure = Measure::new("burst_rate", "Burst: slice updates that the API server took", "a second");
const BURST_LAG: Measure = Measure::new("burst_lag", "Burst: start of the last write until programmed", "ms");

/// The EndpointSlice controller's default.
const ENDPOINTS_IN_SLICE: usize = 100;
const EVENTS: &str = "kubeproxy_sync_proxy_rules_endpoint_changes_total";
const PENDING: &str = "kubeproxy_sync_proxy_rules_endpoint_changes_pending";
const LAST_SYNC: &str = r#"kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}"#;
const SYNC_SECONDS: &str = "shunt_programming_duration_seconds_sum";

struct Slice<'a> {
    service: &'a Draft<'a>,
    number: usize,
    backends: Vec<usize>,
}

impl Slice<'_> {
    fn object(&self) -> Value {
        let [mut slice, _] = sink::objects(self.service, self.backends.iter().copied());
        slice["metadata"]["name"] = format!("large-{}", self.number).into();
        slice
    }

    fn replace_oldest_backend(&mut self) -> Value {
        self.backends.remove(0);
        self.backends.extend(sink::fresh_backends(1));
        self.object()
    }
}

pub fn measure(run: &Run, lab: &Lab) {
    let (sink, service) = (Sink::new(lab), sink::service(lab));
    let backends: Vec<_> = sink::fresh_backends(run.options.large_endpoints).collect();
    let slice = |(number, backends): (usize, &[usize])| Slice { service: &service, number, backends: backends.into() };
    let mut slices: Vec<_> = backends.chunks(ENDPOINTS_IN_SLICE).enumerate().map(slice).collect();
    slices.iter().for_each(|slice| lab.store.put(&slice.object()));

    for algorithm in ["random", "maglev"] {
        let subject = format!("shunt {algorithm}");
        run.attempt(&format!("large, {subject}"), || {
            let column = run.column(Part::Large, &subject, None);
            column.doing("starting");
            // The flag would build no Maglev table for a Service with only a ClusterIP.
            lab.store.put(&sink::objects(&service.clone().annotate("algorithm", algorithm), [])[1]);
            let proxy = lab.start(&lab.n1, &ProxySpec::shunt());
            let listed = proxy
                .cli(&format!(
                    "services {} -o json",
                    sink::objects(&service, [])[1]["metadata"]["name"].as_str().unwrap()
                ))
                .json();
            assert_eq!(listed["frontends"][0]["algorithm"], algorithm);
            let trial = Trial { run, api: lab.api(), column, proxy };
            for step in [Trial::single_changes, Trial::burst] {
                usage::wait_for_quiet();
                let first_new = sink::fresh_backends(0).start;
                step(&trial, &mut slices);
                confirm(&sink, &slices, first_new);
            }
        });
    }
}

struct Trial<'a> {
    run: &'a Run,
    api: &'a ApiServer,
    column: Column<'a>,
    proxy: Proxy,
}

impl Trial<'_> {
    fn single_changes(&self, slices: &mut [Slice]) {
        let (slice, rounds) = (&mut slices[slices.len() / 2], self.run.options.rounds);
        let mut watch = BareWatch::new(self.api, &slice.object(), rounds);
        let times = self.column.sample("changing one endpoint", rounds, |_| {
            let (events, busy) = (self.proxy.metric(EVENTS), self.proxy.metric(SYNC_SECONDS));
            let object = slice.replace_oldest_backend();
            let heard = thread::scope(|scope| {
                scope.spawn(|| self.api.replace(&object));
                watch.await_change();
                unix_seconds()
            });
            [self.programmed_at(events + 1.0) - heard, self.proxy.metric(SYNC_SECONDS) - busy]
        });
        self.column.record(CHANGE, times.iter().map(|[whole, _]| whole * 1e3));
        self.column.record(SYNC, times.iter().map(|[_, sync]| sync * 1e3));
    }

    fn burst(&self, slices: &mut [Slice]) {
        let (updates, events) = (self.run.options.burst, self.proxy.metric(EVENTS));
        self.column.doing(&format!("a burst of {updates} updates"));
        // Each writer has slices of its own, so no write can undo a later one.
        let shares = slices.chunks_mut(slices.len().div_ceil(ApiServer::CONNECTIONS));
        let (writers, began) = (shares.len(), unix_seconds());
        let write = |writer: usize, share: &mut [Slice]| {
            let mut last_began = began;
            for turn in 0..(writer..updates).step_by(writers).len() {
                let object = share[turn % share.len()].replace_oldest_backend();
                last_began = unix_seconds();
                self.api.replace(&object);
                self.run.progress.advance(updates);
            }
            last_began
        };
        let last_began = thread::scope(|scope| {
            let threads: Vec<_> =
                shares.enumerate().map(|(writer, share)| scope.spawn(move || write(writer, share))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).fold(began, f64::max)
        });
        let rate = updates as f64 / (unix_seconds() - began);
        let lag = self.programmed_at(events + updates as f64) - last_began;
        self.column.record(BURST_RATE, [rate]);
        self.column.record(BURST_LAG, [lag * 1e3]);
    }

    /// When the agent finished with its `events`th slice event, in Unix seconds.
    fn programmed_at(&self, events: f64) -> f64 {
        // To ask at once would delay the agent.
        thread::sleep(REST);
        wait_until("the agent to program every change", || {
            self.proxy.metric(EVENTS) >= events && self.proxy.metric(PENDING) == 0.0
        });
        let at = self.proxy.metric(LAST_SYNC);
        assert!(at > 0.0, "the agent has no metric {LAST_SYNC}");
        at
    }
}

/// Asserts that connections reach only the present backends, and among them one that is new.
fn confirm(sink: &Sink, slices: &[Slice], first_new: usize) {
    let present: HashSet<_> = slices.iter().flat_map(|slice| &slice.backends).collect();
    let (frontend, mut has_met_new) = (sink::frontend(slices[0].service), false);
    for tries in 0..200 + 20 * present.len() {
        let backend = sink.ask(frontend, ANSWER).expect("an answer from the large Service");
        assert!(present.contains(&backend), "a connection reached backend {backend}, which was removed");
        has_met_new |= backend >= first_new;
        if has_met_new && tries >= 200 {
            return;
        }
    }
    panic!("no connection reached a new backend");
}

fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_secs_f64()
}
