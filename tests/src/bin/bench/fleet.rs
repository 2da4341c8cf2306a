//! Many Services, each with backends of its own in the [`Sink`].

use std::{
    net::SocketAddr,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use shunt_lab::*;

use crate::{
    run::{Column, Run},
    sink::{self, ANSWER, Sink},
};

/// How many Services stand for all while a start is timed.
const WATCHED: usize = 20;
const LONGEST_WAIT: Duration = Duration::from_secs(900);

pub struct Fleet {
    endpoints_each: usize,
    frontends: Vec<SocketAddr>,
}

impl Fleet {
    pub fn new(endpoints_each: usize) -> Self {
        Self { endpoints_each, frontends: Vec::new() }
    }

    pub fn backends(&self, index: usize) -> Range<usize> {
        index * self.endpoints_each..(index + 1) * self.endpoints_each
    }

    /// Adds a Service, whose objects the caller must write.
    pub fn enlist<'a>(&mut self, lab: &'a Lab) -> (Draft<'a>, Range<usize>) {
        let index = self.frontends.len();
        // Names sort in the order of the fleet, so the last Service is the last in a list.
        let service = sink::service(lab).name(&format!("fleet-{index:06}"));
        self.frontends.push(sink::frontend(&service));
        (service, self.backends(index))
    }

    /// Creates Services in the API server until there are `size`.
    pub fn grow(&mut self, run: &Run, lab: &Lab, size: usize) {
        run.progress.begin(&format!("growing the cluster to {size} Services"));
        let added: Vec<_> = (self.frontends.len()..size).map(|_| self.enlist(lab)).collect();
        thread::scope(|scope| {
            for share in added.chunks(added.len().div_ceil(ApiServer::CONNECTIONS).max(1)) {
                scope.spawn(|| {
                    for (service, backends) in share.iter() {
                        sink::objects(service, backends.clone()).iter().for_each(|object| lab.api().create(object));
                        run.progress.advance(added.len());
                    }
                });
            }
        });
    }

    /// Starts a proxy on a clean node. Returns the seconds until Services from the first to the last answer.
    pub fn time_start(&self, proxy: &Proxy, sink: &Sink) -> f64 {
        proxy.remove();
        let last = self.frontends.len() - 1;
        let early = sink.ask(self.frontends[last], Duration::from_millis(50));
        assert!(early.is_none(), "a Service answers before the proxy has started");
        let began = Instant::now();
        proxy.spawn();
        for index in (0..WATCHED).rev().map(|step| last * step / (WATCHED - 1)) {
            await_backend(proxy, sink, self.frontends[index], self.backends(index), began);
        }
        began.elapsed().as_secs_f64()
    }

    /// Asserts that every Service leads to one of its own backends.
    pub fn check(&self, column: &Column, sink: &Sink) {
        column.sample("connecting to every Service", self.frontends.len(), |index| {
            let (frontend, backends) = (self.frontends[index], self.backends(index));
            let reached = sink.ask(frontend, ANSWER);
            let is_right = reached.is_some_and(|backend| backends.contains(&backend));
            assert!(is_right, "{frontend} led to backend {reached:?}, not to one of {backends:?}");
        });
    }
}

/// Connects until one of `backends` answers. Tries grow rarer as the wait grows, to leave the CPU to the proxy.
pub fn await_backend(proxy: &Proxy, sink: &Sink, frontend: SocketAddr, backends: Range<usize>, began: Instant) {
    loop {
        let pause = began.elapsed() / 100;
        if sink.ask(frontend, pause.max(Duration::from_millis(1))).is_some_and(|backend| backends.contains(&backend)) {
            return;
        }
        proxy.daemon().assert_running();
        assert!(began.elapsed() < LONGEST_WAIT, "{frontend} did not lead to its backends within {LONGEST_WAIT:?}");
        thread::sleep(pause);
    }
}
