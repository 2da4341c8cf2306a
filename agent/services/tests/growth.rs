//! Time and memory grow in step with the input, and input beyond a limit costs little.
//!
//! This is a program of its own because it replaces the allocator with one that counts.

use std::{hint::black_box, time::Duration};

use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use shunt_services::{NodeView, Options};

#[derive(Debug)]
struct Cost {
    /// Of this thread's CPU, which a busy machine changes little.
    time: Duration,
    peak_bytes: u64,
}

fn cost(work: impl FnOnce()) -> Cost {
    let now = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let start = now();
    let peak_bytes = allocation_counter::measure(work).bytes_max;
    Cost { time: now() - start, peak_bytes }
}

/// What a proxy does with a text.
fn serve(text: &str) {
    let view = NodeView::from_manifests(text, &Options::new("here")).unwrap();
    assert!(view.service_names().next().is_some());
    for outline in view.service_names().filter_map(|name| view.outline(name)) {
        outline.groups.iter().for_each(|group| drop(black_box(group.endpoints())));
    }
}

/// Ten times the size may cost more than ten times, as buffers double and sorts take n log n. A square costs 100.
#[track_caller]
fn assert_linear(size: usize, text_of: impl Fn(usize) -> String) {
    let [small, large] = [size / 10, size].map(text_of).map(|text| cost(|| serve(&text)));
    println!("{small:?} at {}, and {large:?} at {size}", size / 10);
    assert!(large.time < 25 * small.time && large.peak_bytes < 20 * small.peak_bytes, "{small:?} became {large:?}");
}

#[track_caller]
fn assert_refused_cheaply(text: &str) {
    let mut error = String::new();
    let spent = cost(|| error = NodeView::from_manifests(text, &Options::new("here")).unwrap_err().to_string());
    assert!(error.contains("the limit of") && spent.peak_bytes < 32 << 20, "{error}, after {spent:?}");
}

fn address(second: u8, number: usize) -> String {
    format!("10.{}.{}.{}", usize::from(second) + (number >> 16), (number >> 8) & 255, number & 255)
}

fn ports(count: usize) -> Value {
    (1..=count).map(|port| json!({"name": format!("p{port}"), "port": port})).collect()
}

/// With a health check, which counts endpoints.
fn service(number: usize, ports: &Value) -> Value {
    let spec = json!({"clusterIP": address(96, number), "ports": ports, "externalIPs": ["203.0.113.1"],
        "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    json!({"kind": "Service", "metadata": {"name": format!("s{number}")}, "spec": spec})
}

fn slice(service: usize, ports: &Value, first: usize, count: usize) -> Value {
    let endpoint = |number| json!({"addresses": [address(200, number)], "nodeName": "here"});
    let labels = json!({"kubernetes.io/service-name": format!("s{service}")});
    json!({"kind": "EndpointSlice", "metadata": {"name": format!("s{service}-{first:06}"), "labels": labels},
        "ports": ports, "endpoints": Value::from_iter((first..first + count).map(endpoint))})
}

fn joined(objects: impl IntoIterator<Item = Value>, separator: &str) -> String {
    Vec::from_iter(objects.into_iter().map(|object| object.to_string())).join(separator)
}

/// They all claim one external address, too.
fn services(count: usize) -> impl Iterator<Item = Value> {
    (0..count).flat_map(|number| [service(number, &ports(1)), slice(number, &ports(1), number, 2)])
}

#[test]
fn in_services() {
    assert_linear(10_000, |count| joined(services(count), "\n"));
}

#[test]
fn in_yaml_documents() {
    assert_linear(2000, |count| joined(services(count), "\n---\n"));
}

#[test]
fn in_ports_and_endpoints_together() {
    assert_linear(20_000, |count| joined([service(0, &ports(count)), slice(0, &ports(count), 0, count)], "\n"));
}

#[test]
fn in_the_endpoints_of_one_service() {
    assert_linear(50_000, |count| {
        let slices = (0..count).step_by(100).map(|first| slice(0, &ports(1), first, 100));
        joined(slices.chain([service(0, &ports(1))]), "\n")
    });
}

#[test]
fn in_slices_that_each_serve_another_port() {
    assert_linear(10_000, |count| {
        let slices = (1..=count).map(|port| slice(0, &json!([{"name": format!("p{port}"), "port": 80}]), port, 1));
        joined(slices.chain([service(0, &ports(count))]), "\n")
    });
}

#[test]
fn in_ports_and_source_ranges_together() {
    assert_linear(10_000, |count| {
        let mut web = service(0, &ports(count));
        web["spec"]["loadBalancerSourceRanges"] = (0..count).map(|number| address(0, number) + "/32").collect();
        web.to_string()
    });
}

#[test]
fn frontends_beyond_the_limit_are_never_made() {
    let mut web = service(0, &ports(5000));
    web["spec"]["externalIPs"] = (0..5000).map(|number| address(0, number)).collect();
    let text = web.to_string();
    let spent = cost(|| serve(&text));
    assert!(spent.peak_bytes < 32 << 20, "{spent:?}");
}

#[test]
fn aliases_beyond_the_limit_are_never_expanded() {
    // The escape makes the parser copy the text for each alias.
    let long = format!("kind: Widget\nlong: &t \"\\t{}\"\nspec: [{}]", "x".repeat(500_000), "*t, ".repeat(5000));
    let doubling = (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
    for text in [long, format!("kind: Widget\na0: &a0 x\n{}", String::from_iter(doubling))] {
        assert_refused_cheaply(&text);
    }
}

#[test]
fn a_merge_or_a_key_beyond_the_limit_is_never_held() {
    let list = format!("[{}]", "0,".repeat(1_000_001));
    for text in [format!("kind: Widget\n<<: {{a: {list}}}"), format!("kind: Widget\nspec:\n  ? {list}\n  : 1")] {
        assert_refused_cheaply(&text);
    }
}
