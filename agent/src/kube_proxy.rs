//! Asks who is on kube-proxy's health port.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Nobody,
    Shunt,
    /// kube-proxy, either behind or yet to program anything.
    Unhealthy,
    Healthy,
}

pub fn probe(address: SocketAddr) -> Answer {
    ask(address).map_or(Answer::Nobody, |response| judge(&response))
}

fn ask(address: SocketAddr) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // Unlike /healthz, this does not depend on the Node's taints.
    stream.write_all(b"GET /livez HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    stream.take(1 << 16).read_to_string(&mut response)?;
    Ok(response)
}

fn judge(response: &str) -> Answer {
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or((response, ""));
    if head.lines().any(|line| line.eq_ignore_ascii_case("server: shunt")) {
        return Answer::Shunt;
    }
    // It says 200 before its first sync too, with Go's zero time for each family.
    let body: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
    let has_synced =
        |family: &serde_json::Value| family["lastUpdated"].as_str().is_some_and(|time| !time.starts_with("0001"));
    let is_programmed = body["status"].as_object().is_none_or(|families| families.values().any(has_synced));
    if head.split(' ').nth(1) == Some("200") && is_programmed { Answer::Healthy } else { Answer::Unhealthy }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kube_proxy_that_has_programmed_nothing_is_not_healthy() {
        let answer =
            |time| judge(&format!("HTTP/1.0 200 OK\r\n\r\n{{\"status\":{{\"IPv4\":{{\"lastUpdated\":\"{time}\"}}}}}}"));
        assert_eq!(answer("0001-01-01T00:00:00Z"), Answer::Unhealthy);
        assert_eq!(answer("2026-01-01T00:00:00Z"), Answer::Healthy);
        assert_eq!(judge("HTTP/1.0 200 OK\r\nserver: shunt\r\n\r\n{}"), Answer::Shunt);
    }
}
