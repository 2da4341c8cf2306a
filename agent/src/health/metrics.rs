//! kube-proxy's metrics, under its names and with its buckets, so that dashboards keep working.

use std::{
    collections::HashMap,
    sync::atomic::AtomicU64,
    time::{Duration, SystemTime},
};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family as Labelled,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets, linear_buckets},
    },
    registry::{Metric, Registry},
};
use shunt_services::{Delta, Endpoint, Family, FrontendKind, Selection, ServiceName, TrafficPolicy};

use super::process::{Process, unix_seconds};
use crate::datapath::Resolved;

type Label = (&'static str, &'static str);
type ByFamily<M> = Labelled<[Label; 1], M>;
type ByCode = Labelled<[(&'static str, u16); 1], Counter>;
/// The labels of `no_local_endpoints_total`.
type FamilyAndPolicy = [Label; 2];

/// One sync programs both, so both get every observation.
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub struct Metrics {
    pub healthz_answers: ByCode,
    pub livez_answers: ByCode,
    pub slis: Registry,
    pings: Labelled<[Label; 3], Counter>,
    programming: Histogram,
    any_sync: ByFamily<Histogram>,
    full_sync: ByFamily<Histogram>,
    partial_sync: ByFamily<Histogram>,
    network_programming: ByFamily<Histogram>,
    last_sync: ByFamily<Gauge<f64, AtomicU64>>,
    last_queued: ByFamily<Gauge<f64, AtomicU64>>,
    service_changes: Changes,
    endpoint_changes: Changes,
    udp_sweeps: ByFamily<Histogram>,
    udp_flows_removed: ByFamily<Counter>,
    no_local_endpoints: Labelled<FamilyAndPolicy, Gauge>,
    /// What each Service adds to `no_local_endpoints`; most add nothing and are left out.
    lacking: HashMap<ServiceName, Vec<FamilyAndPolicy>>,
}

struct Changes {
    total: Counter,
    pending: Gauge,
}

impl Changes {
    fn register(registry: &mut Registry, kind: &str) -> Self {
        let name = format!("sync_proxy_rules_{kind}_changes");
        Self {
            total: add(registry, &name, &format!("Changes to {kind}s"), Counter::default()),
            pending: add(registry, &format!("{name}_pending"), "Changes not yet programmed", Gauge::default()),
        }
    }

    fn queue(&self, events: u64) {
        self.total.inc_by(events);
        self.pending.inc_by(events.cast_signed());
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn sync_histogram() -> ByFamily<Histogram> {
    Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 15)))
}

fn network_programming_histogram() -> ByFamily<Histogram> {
    Labelled::new_with_constructor(|| {
        let steps = [(0.25, 0.25, 2), (1.0, 1.0, 59), (60.0, 5.0, 12), (120.0, 30.0, 7)];
        Histogram::new(steps.into_iter().flat_map(|(start, width, count)| linear_buckets(start, width, count)))
    })
}

fn label(family: Family) -> Label {
    match family {
        Family::V4 => ("ip_family", "IPv4"),
        Family::V6 => ("ip_family", "IPv6"),
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        registry.register_collector(Box::new(Process { started: SystemTime::now() }));
        let build = add(registry, "shunt_build_info", "The agent's version", Labelled::<[Label; 1], Gauge>::default());
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let programming = Histogram::new(exponential_buckets(0.000_025, 2.0, 20));
        let programming = add(registry, "shunt_programming_duration_seconds", "Time to program a change", programming);

        let mut slis = Registry::default();
        let check =
            add(&mut slis, "kubernetes_healthcheck", "A check's result", Labelled::<[Label; 2], Gauge>::default());
        check.get_or_create(&[("name", "ping"), ("type", "healthz")]).set(1);
        let pings = add(&mut slis, "kubernetes_healthchecks", "Checks answered", Labelled::default());

        let proxy = registry.sub_registry_with_prefix("kubeproxy");
        let mut histogram = |name, help, histogram| add(proxy, &format!("{name}_duration_seconds"), help, histogram);
        let metrics = Self {
            any_sync: histogram("sync_proxy_rules", "Time to sync", sync_histogram()),
            full_sync: histogram("sync_full_proxy_rules", "Time to sync every Service", sync_histogram()),
            partial_sync: histogram("sync_partial_proxy_rules", "Time to sync what changed", sync_histogram()),
            udp_sweeps: histogram("conntrack_reconciler_sync", "Time to remove stale UDP flows", sync_histogram()),
            network_programming: histogram(
                "network_programming",
                "Time from a change to a pod or Service until it is programmed",
                network_programming_histogram(),
            ),
            last_sync: add(
                proxy,
                "sync_proxy_rules_last_timestamp_seconds",
                "When the last sync ended",
                Labelled::default(),
            ),
            last_queued: add(
                proxy,
                "sync_proxy_rules_last_queued_timestamp_seconds",
                "When a sync was last asked for",
                Labelled::default(),
            ),
            service_changes: Changes::register(proxy, "service"),
            endpoint_changes: Changes::register(proxy, "endpoint"),
            no_local_endpoints: add(
                proxy,
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy whose backends are all on other nodes",
                Labelled::default(),
            ),
            udp_flows_removed: add(
                proxy,
                "conntrack_reconciler_deleted_entries",
                "Stale UDP flows removed",
                Labelled::default(),
            ),
            healthz_answers: add(proxy, "proxy_healthz", "Answers of /healthz", ByCode::default()),
            livez_answers: add(proxy, "proxy_livez", "Answers of /livez", ByCode::default()),
            programming,
            slis,
            pings,
            lacking: HashMap::new(),
        };
        metrics.start_at_zero();
        metrics
    }

    /// A series that appears only with its first event hides that event from `rate`.
    fn start_at_zero(&self) {
        for family in FAMILIES.map(label) {
            for histogram in
                [&self.any_sync, &self.full_sync, &self.partial_sync, &self.network_programming, &self.udp_sweeps]
            {
                histogram.get_or_create_owned(&[family]);
            }
            self.udp_flows_removed.get_or_create_owned(&[family]);
            for policy in ["internal", "external"] {
                self.no_local_endpoints.get_or_create_owned(&[family, ("traffic_policy", policy)]);
            }
        }
        for code in [200, 503] {
            self.healthz_answers.get_or_create_owned(&[("code", code)]);
            self.livez_answers.get_or_create_owned(&[("code", code)]);
        }
    }

    pub fn pinged(&self) {
        self.pings.get_or_create(&[("name", "ping"), ("status", "success"), ("type", "healthz")]).inc();
    }

    pub fn queued(&self, delta: &Delta) {
        self.service_changes.queue(delta.service_events);
        self.endpoint_changes.queue(delta.slice_events);
        for family in FAMILIES.map(label) {
            self.last_queued.get_or_create(&[family]).set(unix_seconds(SystemTime::now()));
        }
    }

    pub fn synced(&self, took: Duration, full: bool) {
        let (now, took) = (SystemTime::now(), took.as_secs_f64());
        self.programming.observe(took);
        self.service_changes.pending.set(0);
        self.endpoint_changes.pending.set(0);
        for family in FAMILIES.map(label) {
            self.any_sync.get_or_create(&[family]).observe(took);
            (if full { &self.full_sync } else { &self.partial_sync }).get_or_create(&[family]).observe(took);
            self.last_sync.get_or_create(&[family]).set(unix_seconds(now));
        }
    }

    pub fn programmed(&self, delta: &Delta) {
        for &(family, triggered) in &delta.trigger_times {
            let latency = SystemTime::now().duration_since(triggered).unwrap_or_default();
            self.network_programming.get_or_create(&[label(family)]).observe(latency.as_secs_f64());
        }
    }

    pub fn stale_udp_flows_removed(&self, family: Family, flows: u64, took: Duration) {
        self.udp_flows_removed.get_or_create(&[label(family)]).inc_by(flows);
        self.udp_sweeps.get_or_create(&[label(family)]).observe(took.as_secs_f64());
    }

    pub fn service_changed(&mut self, name: &ServiceName, service: Option<&Resolved>) {
        for labels in self.lacking.remove(name).unwrap_or_default() {
            self.no_local_endpoints.get_or_create(&labels).dec();
        }
        let lacking = service.map(ports_without_local_backends).unwrap_or_default();
        for labels in &lacking {
            self.no_local_endpoints.get_or_create(labels).inc();
        }
        if !lacking.is_empty() {
            self.lacking.insert(name.clone(), lacking);
        }
    }
}

fn ports_without_local_backends(Resolved { outline: service, groups }: &Resolved) -> Vec<FamilyAndPolicy> {
    let lacks_local = |endpoints: &Vec<Endpoint>| {
        endpoints.iter().any(|endpoint| endpoint.in_cluster_set == Selection::Selected)
            && !endpoints.iter().any(|endpoint| endpoint.in_local_set == Selection::Selected)
    };
    let (lacks_local, mut lacking) = (Vec::from_iter(groups.iter().map(lacks_local)), Vec::new());
    for port in service.ports.iter().filter(|port| lacks_local[port.group]) {
        let exposed = || port.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp);
        for (name, local) in [
            ("internal", service.internal_policy == TrafficPolicy::Local),
            ("external", service.external_policy == TrafficPolicy::Local && exposed()),
        ] {
            if local {
                lacking.push([label(port.family), ("traffic_policy", name)]);
            }
        }
    }
    lacking
}

/// client-go's `rest_client_*` metrics. Clones share their counts.
#[derive(Clone, Debug)]
pub struct ApiRequests {
    results: Labelled<[(&'static str, String); 2], Counter>,
    durations: Labelled<[(&'static str, String); 1], Histogram>,
}

impl Default for ApiRequests {
    fn default() -> Self {
        const BUCKETS: [f64; 12] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
        Self { results: Labelled::default(), durations: Labelled::new_with_constructor(|| Histogram::new(BUCKETS)) }
    }
}

impl ApiRequests {
    /// `code` is none for a request that got no answer.
    pub fn record(&self, verb: &str, code: Option<u16>, took: Duration) {
        let code = code.map_or_else(|| "<error>".to_owned(), |code| code.to_string());
        self.results.get_or_create(&[("code", code), ("method", verb.to_owned())]).inc();
        self.durations.get_or_create(&[("verb", verb.to_owned())]).observe(took.as_secs_f64());
    }

    pub(super) fn register(self, registry: &mut Registry) {
        registry.register("rest_client_requests", "Requests to the API server", self.results);
        registry.register("rest_client_request_duration_seconds", "Time until the API server answered", self.durations);
    }
}
