//! More Services than a lab's API server could take in reasonable time, from manifests.

use std::fs;

use shunt_lab::*;

use super::scale::START;
use crate::{
    fleet::Fleet,
    options::Part,
    run::Run,
    sink::{self, Sink},
    usage::{self, MAP_MEMORY, PEAK_MEMORY},
};

const ENDPOINTS_EACH: usize = 10;
const SERVICES_IN_FILE: usize = 1000;

pub fn measure(run: &Run, lab: &Lab) {
    let size = run.options.file_services;
    let column = run.column(Part::Files, "shunt", Some(size));
    // The node's folder goes with the node.
    let folder = lab.n1.dir().join("fleet");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("node.json"), lab.n1.object().to_string()).unwrap();
    let mut fleet = Fleet::new(ENDPOINTS_EACH);
    column.sample("writing manifests", size.div_ceil(SERVICES_IN_FILE), |file| {
        let services = (0..SERVICES_IN_FILE.min(size - file * SERVICES_IN_FILE)).map(|_| fleet.enlist(lab));
        let objects = services.flat_map(|(service, backends)| sink::objects(&service, backends));
        let items: Vec<_> = objects.map(|object| object.to_string()).collect();
        let list = format!(r#"{{"apiVersion":"v1","kind":"List","items":[{}]}}"#, items.join(",\n"));
        fs::write(folder.join(format!("{file:03}.json")), list).unwrap();
    });

    let sink = Sink::new(lab);
    let proxy = lab.prepare(&lab.n1, &ProxySpec::shunt().flags(&format!("--manifests {}", folder.display())));
    usage::wait_for_quiet();
    column.record(START, column.sample("starting", run.options.repeats, |_| fleet.time_start(&proxy, &sink)));
    proxy.wait_ready();
    column.record(PEAK_MEMORY, [usage::peak_resident_mib(&proxy)]);
    column.record(MAP_MEMORY, [usage::maps_mib(&proxy, &lab.n1)]);
    fleet.check(&column, &sink);
}
