//! Which proxy, if any, stands between this node and an API server, by Go's rules.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::Error;

/// `configured` is the kubeconfig's `proxy-url`, which beats all that `variable` finds in the environment.
pub fn choose(
    server: &Uri,
    configured: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, Error> {
    if let Some(url) = configured.filter(|url| !url.is_empty()) {
        return parse("the kubeconfig's proxy-url", url, server).map(Some);
    }
    let either_case =
        |name: &str| [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|v| !v.is_empty());
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    match either_case(name) {
        Some(url) if !is_exempt(server, &either_case("NO_PROXY").unwrap_or_default()) => {
            parse(name, &url, server).map(Some)
        }
        _ => Ok(None),
    }
}

/// The error leaves the URL out, as it may hold a password.
fn parse(setting: &str, url: &str, server: &Uri) -> Result<Intercept, Error> {
    let proxy = Matcher::builder().all(url.trim()).build().intercept(server);
    let proxy = proxy.filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")));
    proxy.ok_or_else(|| Error::Config(format!("{setting} is no URL of an http, https or socks5 proxy")))
}

/// hyper matches addresses, ranges and domains. Go also knows loopback, `*`, `*.domain` and ports.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = format!(":{}", super::connect::port_of(server));
    let entries = no_proxy.split(',').map(str::trim);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) || entries.clone().any(|e| e == "*")
    {
        return true;
    }
    let plain = entries.map(|entry| match entry.parse::<IpAddr>() {
        Ok(_) => entry,
        Err(_) => entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches('*').trim_matches(['[', ']']),
    });
    Matcher::builder().all("any").no(plain.collect::<Vec<_>>().join(",")).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, configured: Option<&str>, environment: &[(&str, &str)]) -> Result<Option<String>, Error> {
        let variable =
            |name: &str| environment.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        Ok(choose(&server.parse().unwrap(), configured, variable)?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn the_kubeconfig_comes_first_and_then_the_variable_of_the_servers_scheme() {
        let all = [("HTTPS_PROXY", "secure:1"), ("https_proxy", "lower:2"), ("http_proxy", "socks5://plain:3")];
        for (server, configured, environment, expected) in [
            ("https://api", None, &all[..], Some("http://secure:1/")),
            ("https://api", Some(""), &[("HTTPS_PROXY", ""), all[1]], Some("http://lower:2/")),
            ("http://api", None, &all, Some("socks5://plain:3/")),
            ("https://api", None, &[all[2], ("ALL_PROXY", "other:4")], None),
            ("https://api", Some("https://u:p@own:5"), &[all[0], ("NO_PROXY", "*")], Some("https://own:5/")),
        ] {
            assert_eq!(chosen(server, configured, environment).unwrap().as_deref(), expected, "{environment:?}");
        }
    }

    #[test]
    fn no_proxy() {
        for (server, list, is_direct) in [
            ("10.0.0.1:6443", "", false),
            ("10.0.0.1:6443", "*", true),
            ("10.0.0.1:6443", "example.com, 10.0.0.0/8,", true),
            ("10.0.0.1:6443", "10.0.0.1:6443", true),
            ("10.0.0.1:6443", "10.0.0.1:443,10.0.0.10", false),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("[fd00::1:443]", "fd00::1:443", true),
            ("api.example.com", "EXAMPLE.com:443", true),
            ("api.example.com", "*.example.com", true),
            ("api.example.com", "ample.com", false),
            ("127.0.0.2:6443", "", true),
            ("[::1]:6443", "", true),
            ("localhost", "", true),
        ] {
            let proxy = chosen(&format!("https://{server}"), None, &[("HTTPS_PROXY", "proxy:1"), ("no_proxy", list)]);
            assert_eq!(proxy.unwrap().is_none(), is_direct, "{server} with {list:?}");
        }
    }

    #[test]
    fn an_unusable_proxy_is_an_error_that_keeps_its_password() {
        let error = chosen("https://api", None, &[("HTTPS_PROXY", "ftp://user:secret@proxy")]).unwrap_err();
        assert_eq!(error.to_string(), "HTTPS_PROXY is no URL of an http, https or socks5 proxy");
    }
}
