//! A client of the API server that does nothing with what it gets, and so shows what no proxy can beat.

use std::{
    io::{self, BufRead, BufReader, Read},
    thread,
    time::{Duration, Instant},
};

use shunt_lab::{ApiServer, PATIENCE, Value};

const SERVICES: &str = "/api/v1/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";

/// The seconds that it takes to download all Services and all slices, side by side.
pub fn time_lists(api: &ApiServer) -> f64 {
    let began = Instant::now();
    thread::scope(|scope| {
        for path in [SERVICES, SLICES] {
            scope.spawn(move || {
                let list = api.stream(&format!("{path}?resourceVersion=0"), PATIENCE);
                io::copy(&mut BufReader::with_capacity(1 << 16, list), &mut io::sink()).expect("a list")
            });
        }
    });
    began.elapsed().as_secs_f64()
}

pub struct BareWatch(BufReader<Box<dyn Read + Send>>);

impl BareWatch {
    /// Watches one slice, for long enough to hear of `changes` changes.
    pub fn new(api: &ApiServer, slice: &Value, changes: usize) -> Self {
        let name = slice["metadata"]["name"].as_str().unwrap();
        let path = format!("{SLICES}?watch=true&resourceVersion=0&fieldSelector=metadata.name%3D{name}");
        let events = api.stream(&path, PATIENCE + Duration::from_secs(changes as u64));
        let mut watch = Self(BufReader::with_capacity(1 << 16, Box::new(events)));
        watch.expect("ADDED");
        watch
    }

    pub fn await_change(&mut self) {
        self.expect("MODIFIED");
    }

    fn expect(&mut self, kind: &str) {
        let mut event = String::new();
        self.0.read_line(&mut event).expect("a watch event");
        assert!(event.starts_with(&format!(r#"{{"type":"{kind}""#)), "the watch gave {event:?}, not {kind}");
    }
}
