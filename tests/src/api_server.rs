//! A real etcd and kube-apiserver on the router.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ureq::{
    http::Request,
    tls::{Certificate, RootCerts, TlsConfig},
};

use crate::{
    Daemon, Host, PATIENCE, Ran, lab_dir,
    network::{SERVICE_CIDRS, SPARE_ROUTER_IP},
    object::api_paths,
    wait::wait_within,
};

pub struct ApiServer {
    /// Two addresses of the one server.
    pub urls: [String; 2],
    dir: PathBuf,
    client: ureq::Agent,
    server: Mutex<Option<Daemon>>,
    etcd: Mutex<Daemon>,
}

impl ApiServer {
    /// The bearer token of a cluster administrator.
    pub const ADMIN_TOKEN: &str = "admin";
    /// The bearer token of `system:kube-proxy`, which has the `system:node-proxier` role and nothing more.
    pub const PROXY_TOKEN: &str = "kube-proxy";
    /// How many threads can make requests at once, each over a connection that is kept alive.
    pub const CONNECTIONS: usize = 8;

    pub(crate) fn new(router: &Host) -> Self {
        let dir = lab_dir().join("api");
        fs::create_dir(&dir).unwrap();
        let ips = [router.addresses.v4.to_string(), SPARE_ROUTER_IP.into()];
        let names = [&ips[..], &["10.96.0.1".into()]].concat();
        let identity = rcgen::generate_simple_self_signed(names).unwrap();
        fs::write(dir.join("server.crt"), identity.cert.pem()).unwrap();
        fs::write(dir.join("server.key"), identity.signing_key.serialize_pem()).unwrap();
        let tokens =
            format!("{},admin,1,system:masters\n{},system:kube-proxy,2\n", Self::ADMIN_TOKEN, Self::PROXY_TOKEN);
        fs::write(dir.join("tokens"), tokens).unwrap();

        #[allow(deprecated, reason = "the lab needs no post-quantum key exchange, and ring is quick to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[Certificate::from_der(identity.cert.der()).to_owned()]))
            .unversioned_rustls_crypto_provider(crypto);
        let client = ureq::Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
        let client = client.max_idle_connections(Self::CONNECTIONS).max_idle_connections_per_host(Self::CONNECTIONS);
        let client = client.timeout_global(Some(PATIENCE)).build().into();

        let etcd = start_etcd(&dir).into();
        let api = Self { urls: ips.map(|ip| format!("https://{ip}:6443")), dir, client, server: None.into(), etcd };
        api.start();
        api
    }

    /// Starts the server unless it runs, and waits until it is ready.
    pub fn start(&self) {
        let mut server = self.server.lock().unwrap();
        if server.is_some() {
            return;
        }
        let mut command = Command::new("kube-apiserver");
        // Its garbage collector would take much of a small machine.
        command.env("GOGC", "400").current_dir(&self.dir).args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=192.0.2.1",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://lab",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--enable-priority-and-fairness=false",
            "--allow-privileged",
            &format!("--service-cluster-ip-range={}", SERVICE_CIDRS.join(",")),
        ]);
        let daemon = Daemon::start("kube-apiserver", &mut command);
        for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            wait_within(5 * PATIENCE, "the API server", || {
                self.etcd.lock().unwrap().assert_running();
                daemon.assert_running();
                self.try_call("GET", path, None)
            });
        }
        *server = Some(daemon);
    }

    /// Kills the server. etcd keeps the objects.
    pub fn stop(&self) {
        self.server.lock().unwrap().take();
    }

    /// Saves etcd's files as they are now.
    pub fn back_up(&self) {
        let copy = || _ = Ran::of(Command::new("cp").args(["-aT", "etcd", "backup"]).current_dir(&self.dir)).success();
        self.etcd.lock().unwrap().while_frozen(copy);
    }

    /// Stops the server, and takes etcd back to its backup, revision and all.
    pub fn restore(&self) {
        self.stop();
        let mut etcd = self.etcd.lock().unwrap();
        etcd.kill();
        fs::remove_dir_all(self.dir.join("etcd")).unwrap();
        fs::rename(self.dir.join("backup"), self.dir.join("etcd")).unwrap();
        *etcd = start_etcd(&self.dir);
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.join("server.crt")
    }

    /// A kubeconfig for the holder of this token.
    pub fn kubeconfig(&self, token: &str) -> PathBuf {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {"server": self.urls[0], "certificate-authority": self.ca_file()}}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        let path = self.dir.join(format!("kubeconfig-{:x}", fastrand::u64(..)));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, None)
    }

    /// The body of a GET as it arrives, for a watch or a long list. Reads fail once `patience` has passed.
    #[track_caller]
    pub fn stream(&self, path: &str, patience: Duration) -> impl Read + Send + use<> {
        let request = self.client.get(format!("{}{path}", self.urls[0]));
        let request = request.header("Authorization", format!("Bearer {}", Self::ADMIN_TOKEN));
        let response = request.config().timeout_global(Some(patience)).http_status_as_error(true).build().call();
        response.expect("an API request").into_body().into_reader()
    }

    /// Creates an object behind the store's back: it has no manifest, and outlives [`Lab::reset`](crate::Lab::reset).
    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.call("POST", &api_paths(object).0, Some(object));
    }

    /// Replaces an object, with one request and nothing else.
    #[track_caller]
    pub fn replace(&self, object: &Value) {
        self.call("PUT", &api_paths(object).1, Some(object));
    }

    /// A request as the administrator, which must succeed. A PATCH is a merge patch.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        self.try_call(method, path, body).expect("an API request")
    }

    pub fn try_call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.urls[0]))
            .header("Authorization", format!("Bearer {}", Self::ADMIN_TOKEN))
            .header(
                "Content-Type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            );
        let mut response = self.client.run(request.body(body.map(Value::to_string).unwrap_or_default())?)?;
        let text = response.body_mut().with_config().limit(u64::MAX).read_to_string()?;
        ensure!(response.status().is_success(), "{method} {path}: {}: {text}", response.status());
        Ok(serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }
}

fn start_etcd(dir: &Path) -> Daemon {
    Daemon::start("etcd", Command::new("etcd").env("GOGC", "400").arg("--data-dir").arg(dir.join("etcd")))
}
