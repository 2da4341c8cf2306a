//! Addresses and credentials, found as kube-proxy finds them.

use std::{env, fs, path::Path};

use http::Uri;
use hyper_util::client::proxy::matcher::Intercept;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::json;

use super::proxy;
use crate::{ApiSource, Error};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Room for thousands of clusters. It stops a mistaken path.
const LARGEST_KUBECONFIG: u64 = 16 << 20;

/// How to reach one server.
pub struct Target {
    pub config: Config,
    pub proxy: Option<Intercept>,
}

/// At least one.
pub async fn load(source: &ApiSource) -> Result<Vec<Target>, Error> {
    let mut servers: Vec<Uri> = source.servers.iter().map(|server| parse_server(server)).collect::<Result<_, _>>()?;
    let mut proxy_url = None;
    let config = match (&source.kubeconfig, servers.first()) {
        (Some(path), first) => {
            let failed = |cause| Error::Config(format!("kubeconfig {}: {cause}", path.display()));
            if fs::metadata(path).is_ok_and(|file| file.len() > LARGEST_KUBECONFIG) {
                return Err(failed(format!("it is larger than the limit of {} MiB", LARGEST_KUBECONFIG >> 20)));
            }
            let mut file = Kubeconfig::read_from(path).map_err(|error| failed(with_causes(&error)))?;
            // A kubeconfig may leave the address to be given beside it.
            for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
                cluster.server = first.map(Uri::to_string).or(cluster.server.take());
            }
            proxy_url = current_proxy_url(&file);
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            config.map_err(|error| failed(with_causes(&error)))?
        }
        (None, Some(first)) => with_service_account(first, Path::new(SERVICE_ACCOUNT)).await?,
        (None, None) => Config::incluster().map_err(|error| {
            let cause = with_causes(&error);
            Error::Config(format!("no kubeconfig or API server address was given, and this is no pod: {cause}"))
        })?,
    };
    if servers.is_empty() {
        servers.push(config.cluster_url.clone());
    }
    let at = |server| {
        let proxy = proxy::choose(&server, proxy_url.as_deref(), |name| env::var(name).ok())?;
        let mut config = config.clone();
        config.cluster_url = server;
        Ok(Target { config, proxy })
    };
    servers.into_iter().map(at).collect()
}

/// `Config::proxy_url` mixes this with the environment, for one address only, and is never set in a pod.
fn current_proxy_url(file: &Kubeconfig) -> Option<String> {
    let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let cluster = &context.context.as_ref()?.cluster;
    file.clusters.iter().find(|named| named.name == *cluster)?.cluster.as_ref()?.proxy_url.clone()
}

/// `Config::incluster` insists on the address in the environment, which is a ClusterIP that nobody may serve yet.
/// Outside a pod there are no credentials, which suits `kubectl proxy`.
async fn with_service_account(server: &Uri, folder: &Path) -> Result<Config, Error> {
    let existing = |name| Some(folder.join(name)).filter(|path| path.exists());
    let (authority, token) = (existing("ca.crt"), existing("token"));
    let failed = |cause| Error::Config(format!("service account in {}: {cause}", folder.display()));
    let cluster = json!({ "server": server.to_string(), "certificate-authority": authority });
    let file = serde_json::from_value(json!({
        "current-context": "pod",
        "contexts": [{ "name": "pod", "context": { "cluster": "pod", "user": "pod" } }],
        "clusters": [{ "name": "pod", "cluster": cluster }],
        "users": [{ "name": "pod", "user": { "tokenFile": token } }],
    }));
    let file = file.map_err(|error| failed(with_causes(&error)))?;
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    let mut config = config.map_err(|error| failed(with_causes(&error)))?;
    config.root_cert_file = authority;
    Ok(config)
}

fn parse_server(text: &str) -> Result<Uri, Error> {
    let text = text.trim();
    let full = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_usable = |uri: &Uri| {
        let has_bad_port = uri.port_u16().is_none() && uri.authority().map(|all| all.as_str()) != uri.host();
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
            && !has_bad_port
    };
    full.parse().ok().filter(is_usable).ok_or_else(|| {
        Error::Config(format!("{text:?} is no API server address: expected one such as https://10.0.0.1:6443"))
    })
}

/// Some errors repeat their cause in their message, and some leave it out.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_addresses() {
        for (text, expected) in [
            ("10.0.0.1:6443", Some("https://10.0.0.1:6443/")),
            (" https://[fd00::1]:6443 ", Some("https://[fd00::1]:6443/")),
            ("http://api.example/prefix", Some("http://api.example/prefix")),
            ("ftp://api.example", None),
            ("https://api.example:99999", None),
            ("https://:6443", None),
            ("", None),
        ] {
            assert_eq!(parse_server(text).ok().map(|uri| uri.to_string()).as_deref(), expected, "{text:?}");
        }
    }

    #[tokio::test]
    async fn a_huge_kubeconfig_is_refused_unread() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(2 << 30).unwrap();
        let error = load(&ApiSource::new(Some(file.path().into()), Vec::new())).await.err().unwrap();
        assert!(error.to_string().ends_with("larger than the limit of 16 MiB"), "{error}");
    }

    #[tokio::test]
    async fn an_address_alone_uses_the_pods_token_and_authority() {
        let folder = tempfile::tempdir().unwrap();
        let (token, authority) = (folder.path().join("token"), folder.path().join("ca.crt"));
        std::fs::write(&token, "secret").unwrap();
        std::fs::write(&authority, "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n").unwrap();
        let config = with_service_account(&parse_server("10.0.0.1:6443").unwrap(), folder.path()).await.unwrap();
        assert_eq!(config.auth_info.token_file.as_deref(), token.to_str());
        assert_eq!((config.root_cert, config.root_cert_file), (Some(vec![vec![1, 2, 3]]), Some(authority)));
    }
}
