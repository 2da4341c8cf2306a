//! Asks who is on kube-proxy's health and metrics ports.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

const PATIENCE: Duration = Duration::from_secs(2);
const LARGEST_PAGE: u64 = 4 << 20;
const METRICS_PORT: u16 = 10249;

/// Set for each IP family when kube-proxy starts, and whenever a change arrives.
const LAST_QUEUED: &str = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds";
/// Set only by a sync that succeeded. The histograms of sync times count failed syncs too.
const LAST_SYNCED: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Nobody,
    Shunt,
    /// kube-proxy, which is behind, yet to program anything, or too busy to answer.
    Unhealthy,
    Healthy,
}

impl Answer {
    pub fn is_kube_proxy(self) -> bool {
        matches!(self, Self::Healthy | Self::Unhealthy)
    }
}

/// The answer of the health port, corrected by the metrics if they are in their usual place.
pub fn probe(address: SocketAddr) -> Answer {
    match health(address) {
        Answer::Healthy if metrics(usual_metrics_address(address)) == Answer::Unhealthy => Answer::Unhealthy,
        answer => answer,
    }
}

pub fn usual_metrics_address(health: SocketAddr) -> SocketAddr {
    SocketAddr::new(health.ip(), METRICS_PORT)
}

/// kube-proxy calls itself healthy from the moment it starts, so `Healthy` does not mean that it has synced.
pub fn health(address: SocketAddr) -> Answer {
    // Unlike /healthz, this does not depend on the Node's taints.
    get(address, "/livez").map_or_else(judge_failure, |page| match page {
        Page { is_shunt: true, .. } => Answer::Shunt,
        Page { is_ok: true, .. } => Answer::Healthy,
        _ => Answer::Unhealthy,
    })
}

/// `Healthy` if kube-proxy has written its rules since it started, for each IP family that it serves.
pub fn metrics(address: SocketAddr) -> Answer {
    get(address, "/metrics").map_or_else(judge_failure, |page| match page {
        Page { is_shunt: true, .. } => Answer::Shunt,
        Page { body, .. } => judge_metrics(&body),
    })
}

struct Page {
    is_shunt: bool,
    is_ok: bool,
    body: String,
}

fn get(address: SocketAddr, path: &str) -> io::Result<Page> {
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.take(LARGEST_PAGE).read_to_string(&mut response)?;
    // An agent that is closing the port hangs up without an answer.
    let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Page {
        is_shunt: head.lines().any(|line| line.eq_ignore_ascii_case("server: shunt")),
        is_ok: head.split(' ').nth(1) == Some("200"),
        body: body.to_owned(),
    })
}

/// A kube-proxy that is starved of CPU, as in a large first sync, accepts the connection and then stays silent.
fn judge_failure(error: io::Error) -> Answer {
    if error.kind() == io::ErrorKind::WouldBlock { Answer::Unhealthy } else { Answer::Nobody }
}

fn judge_metrics(page: &str) -> Answer {
    if !page.lines().any(|line| line.starts_with("kubeproxy_")) {
        return Answer::Nobody;
    }
    // Older releases have one sample, with no labels, for both families.
    let families_with = |metric| -> BTreeSet<_> {
        let samples = page.lines().filter_map(|line| line.strip_prefix(metric)?.rsplit_once(' '));
        samples.filter(|(_, time)| time.parse().is_ok_and(|time: f64| time > 0.0)).map(|(labels, _)| labels).collect()
    };
    let (started, synced) = (families_with(LAST_QUEUED), families_with(LAST_SYNCED));
    if !synced.is_empty() && started.is_subset(&synced) { Answer::Healthy } else { Answer::Unhealthy }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_family_that_has_started_must_have_synced() {
        let (v4, v6) = (r#"{ip_family="IPv4"} 1.79e+09"#, r#"{ip_family="IPv6"} 1.79e+09"#);
        for (queued, synced, expected) in [
            (&[v4, v6][..], &[][..], Answer::Unhealthy),
            (&[v4, v6], &[v6], Answer::Unhealthy),
            (&[v4, v6], &[v4, v6], Answer::Healthy),
            (&[v4], &[v4], Answer::Healthy),
            (&[" 1.79e+09"], &[" 0"], Answer::Unhealthy),
            (&[" 0"], &[" 0"], Answer::Unhealthy),
            (&[" 1.79e+09"], &[" 1.79e+09"], Answer::Healthy),
        ] {
            let queued = queued.iter().map(|sample| format!("{LAST_QUEUED}{sample}\n"));
            let page: String = queued.chain(synced.iter().map(|sample| format!("{LAST_SYNCED}{sample}\n"))).collect();
            assert_eq!(judge_metrics(&page), expected, "{page}");
        }
    }

    #[test]
    fn another_programs_metrics_say_nothing() {
        assert_eq!(judge_metrics("process_start_time_seconds 1.79e+09\n"), Answer::Nobody);
    }
}
