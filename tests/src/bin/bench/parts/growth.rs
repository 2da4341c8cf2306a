//! Whether ten times the input costs ten times as much.

use std::{fs, net::Ipv4Addr};

use shunt_lab::*;

use crate::{options::Part, report::Measure, run::Run, usage};

const CPU: Measure = Measure::new("cpu", "CPU until all is served", "s");
const ENDPOINTS_EACH: u32 = 10;

/// A name, and the numbers of Services and of ports in each, and the algorithm.
const CASES: [(&str, u32, u32, &str); 7] = [
    ("empty", 0, 0, "random"),
    ("5,000 Services", 5000, 1, "random"),
    ("50,000 Services", 50_000, 1, "random"),
    ("500 ports", 1, 500, "random"),
    ("5,000 ports", 1, 5000, "random"),
    ("100 with Maglev", 100, 1, "maglev"),
    ("1,000 with Maglev", 1000, 1, "maglev"),
];

pub fn measure(run: &Run, lab: &Lab) {
    let file = lab.n1.dir().join("growth.json");
    for (name, services, ports, algorithm) in CASES {
        let column = run.column(Part::Growth, name, None);
        let objects = (0..services).flat_map(|nth| objects(nth, ports, algorithm)).chain([lab.n1.object()]);
        fs::write(&file, objects.map(|object| format!("{object}\n")).collect::<String>()).unwrap();
        let samples = column.sample("starting", run.options.repeats, |_| {
            let proxy = lab.start(&lab.n1, &ProxySpec::shunt().flags(&format!("--manifests {}", file.display())));
            let cpu = usage::cpu_time(proxy.daemon().pid()).expect("the agent").as_secs_f64();
            let memory = [usage::peak_resident_mib(&proxy), usage::maps_mib(&proxy, &lab.n1)];
            assert_eq!(
                proxy.metric(r#"shunt_map_entries{map="backends"}"#),
                f64::from(services * ports * ENDPOINTS_EACH)
            );
            [cpu, memory[0], memory[1]]
        });
        for (nth, measure) in [CPU, usage::PEAK_MEMORY, usage::MAP_MEMORY].into_iter().enumerate() {
            column.record(measure, samples.iter().map(|sample| sample[nth]));
        }
    }
}

fn objects(nth: u32, ports: u32, algorithm: &str) -> [Value; 2] {
    let (name, ip) = (format!("s{nth}"), |base: u32, offset| Ipv4Addr::from(base + offset));
    let ports = Vec::from_iter((1..=ports).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let endpoints = (0..ENDPOINTS_EACH).map(|one| json!({"addresses": [ip(0x0a80_0001, nth * ENDPOINTS_EACH + one)]}));
    [
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "annotations": {"shunt.dev/algorithm": algorithm}},
            "spec": {"clusterIP": ip(0x0a60_0010, nth), "ports": ports},
        }),
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": ports,
            "endpoints": Vec::from_iter(endpoints),
        }),
    ]
}
