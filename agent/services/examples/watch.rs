//! Prints a node's view as it changes: `watch NODE MANIFESTS`, or `watch NODE` with `KUBECONFIG` set or in a pod.

use std::env;

use shunt_services::{ApiSource, Options, Source, Watcher};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let node = env::args().nth(1).ok_or("usage: watch NODE [MANIFESTS]")?;
    let api = Source::Api(ApiSource::new(env::var_os("KUBECONFIG").map(Into::into), Vec::new()));
    let source = env::args().nth(2).map_or(api, |path| Source::Manifests(path.into()));
    let mut watcher = Watcher::start(source, Options::new(node)).await?;
    loop {
        for name in watcher.next().await.map_err(|error| error.to_string())?.services {
            let Some(service) = watcher.view().read().service(&name) else {
                println!("{name} is gone");
                continue;
            };
            for port in &service.ports {
                let frontends: Vec<_> = port.frontends.iter().map(|frontend| frontend.address).collect();
                let backends: Vec<_> = port.backends(service.internal_policy).map(|one| one.address).collect();
                println!("{name} {:?} {frontends:?} -> {backends:?}", port.protocol);
            }
        }
    }
}
