//! What each port answers. Bodies and headers are kube-proxy's.

use std::time::SystemTime;

use hyper::{
    Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue, SERVER, X_CONTENT_TYPE_OPTIONS},
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use serde_json::{Value, json};

use super::state::State;

pub type Page = Response<String>;

/// The `Server` header, by which shunt's answers can be told from kube-proxy's.
pub const SERVER_NAME: &str = "shunt";

const TEXT: &str = "text/plain; charset=utf-8";

/// 10256, which load balancers and kube-proxy's liveness probes ask.
pub fn healthz_port(state: &State, path: &str) -> Page {
    let live = state.is_live();
    let (ok, counter) = match path {
        "/healthz" => (live && state.serving && state.node_eligible, &state.metrics.healthz_answers),
        "/livez" => (live, &state.metrics.livez_answers),
        _ => return not_found(),
    };
    counter.get_or_create(&[("code", status(ok).as_u16())]).inc();

    let now = timestamp(Some(SystemTime::now()));
    let family = json!({ "lastUpdated": timestamp(state.last_sync), "healthy": live });
    let mut body = json!({
        "lastUpdated": if ok { &now } else { &family["lastUpdated"] },
        "currentTime": now,
        "healthy": live,
        "status": { "IPv4": family, "IPv6": family },
    });
    if path == "/healthz" {
        body["nodeEligible"] = state.node_eligible.into();
    }
    json_page(status(ok), &body)
}

/// 10249.
pub fn metrics_port(state: &State, path: &str) -> Page {
    match path {
        "/metrics" => metrics(&state.registry),
        "/metrics/slis" => metrics(&state.metrics.slis),
        "/healthz" | "/healthz/ping" => {
            state.metrics.pinged();
            page(StatusCode::OK, TEXT, "ok")
        }
        "/proxyMode" => page(StatusCode::OK, TEXT, "shunt"),
        "/configz" => json_page(StatusCode::OK, &state.configz),
        _ => not_found(),
    }
}

/// shunt's own port. An adopted datapath is not enough here, so a rollout waits until each new agent has synced.
pub fn status_port(state: &State, path: &str) -> Page {
    match path {
        "/metrics" => metrics(&state.registry),
        "/healthz" | "/livez" if !state.is_live() => page(status(false), TEXT, "a change is overdue\n"),
        "/healthz" if state.last_sync.is_none() => page(status(false), TEXT, "not programmed yet\n"),
        "/healthz" | "/livez" => page(StatusCode::OK, TEXT, "ok\n"),
        _ => not_found(),
    }
}

/// A Service's healthCheckNodePort, on any path.
pub fn health_check_port(state: &State, port: u16) -> Page {
    let Some((service, &local_endpoints)) = state.health_checks.get(&port).and_then(|claims| claims.first_key_value())
    else {
        return page(status(false), TEXT, "no Service has this port\n");
    };
    let live = state.is_live();
    let body = json!({
        "service": { "namespace": service.namespace(), "name": service.name() },
        "localEndpoints": local_endpoints,
        "serviceProxyHealthy": live,
    });
    let mut page = json_page(status(live && local_endpoints > 0), &body);
    page.headers_mut().insert("x-load-balancing-endpoint-weight", local_endpoints.into());
    page
}

fn metrics(registry: &Registry) -> Page {
    let mut body = String::new();
    match prometheus_text::encode(&mut body, registry) {
        Ok(()) => page(StatusCode::OK, prometheus_text::CONTENT_TYPE, body),
        Err(_) => page(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "cannot collect the metrics\n"),
    }
}

/// Never is Go's zero time.
fn timestamp(time: Option<SystemTime>) -> Value {
    let time = time.and_then(|time| jiff::Timestamp::try_from(time).ok());
    time.map_or_else(|| "0001-01-01T00:00:00Z".into(), |time| time.to_string().into())
}

fn status(ok: bool) -> StatusCode {
    if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn not_found() -> Page {
    page(StatusCode::NOT_FOUND, TEXT, "404 page not found\n")
}

fn json_page(status: StatusCode, body: &Value) -> Page {
    page(status, "application/json", format!("{body:#}"))
}

fn page(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Page {
    let mut page = Response::new(body.into());
    *page.status_mut() = status;
    for (name, value) in [(CONTENT_TYPE, content_type), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (SERVER, SERVER_NAME)] {
        page.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    page
}
