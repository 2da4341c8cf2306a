//! An agent that reads files, with no cluster.

use std::{fs, os::unix::fs::symlink, path::Path};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario!(edits_are_followed_and_a_broken_file_changes_nothing),
        scenario!(a_mounted_config_map_is_followed),
        scenario!(a_dump_of_a_real_cluster_is_served),
    ]
    .map(|scenario| scenario.once().bare())
    .into()
}

const FRONTEND: ([u8; 4], u16) = ([10, 97, 0, 1], 80);

/// A Service and its slice, as an editor on Windows saves them.
fn manifest(backend: &Host) -> String {
    let text = format!(
        "\u{feff}# The shop.
apiVersion: v1
kind: ConfigMap
metadata: {{name: unrelated}}
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  clusterIP: 10.97.0.1
  ports: [{{port: 80}}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: shop-1
  labels: {{kubernetes.io/service-name: shop}}
addressType: IPv4
ports: [{{name: '', port: {BACKEND_PORT}}}]
endpoints:
  - addresses: [{}]
",
        backend.ip(V4)
    );
    text.replace('\n', "\r\n")
}

fn start_on(lab: &Lab, folder: &Path) -> Proxy {
    fs::write(folder.join("node.json"), lab.n1.object().to_string()).unwrap();
    lab.start(&lab.n1, &ProxySpec::shunt().flags(&format!("--manifests {}", folder.display())))
}

fn edits_are_followed_and_a_broken_file_changes_nothing(lab: &Lab) {
    let folder = lab.n1.dir().join("edited");
    let file = folder.join("shop.yaml");
    fs::create_dir(&folder).unwrap();
    fs::write(&file, manifest(&lab.a2)).unwrap();
    let agent = start_on(lab, &folder);
    let dial = lab.client.dial(FRONTEND.into());
    assert_eq!(dial.outcome(), "a2");

    without_a_failure(vec![dial.probe()], || {
        fs::write(&file, manifest(&lab.a3)).unwrap();
        dial.becomes("a3");
        fs::write(&file, manifest(&lab.a1).replace("[{port: 80}]", "[{port: 80]")).unwrap();
        wait_until("a complaint that names the file and line", || {
            agent.log().lines().any(|line| line.split_once("shop.yaml").is_some_and(|(_, rest)| rest.contains("12")))
        });
        assert_eq!(dial.outcome(), "a3");
        fs::write(&file, manifest(&lab.b2)).unwrap();
        dial.becomes("b2");
    });
    fs::remove_file(&file).unwrap();
    dial.becomes(Outcome::Dropped);
    assert_unanswered(lab.vm.dial(FRONTEND.into()));
}

fn a_mounted_config_map_is_followed(lab: &Lab) {
    // A kubelet writes each version to a hidden folder, and swaps one link.
    let folder = lab.n1.dir().join("mounted");
    let publish = |backend: &Host| {
        let version = format!("..{}", backend.name);
        fs::create_dir_all(folder.join(&version)).unwrap();
        fs::write(folder.join(&version).join("shop.yaml"), manifest(backend)).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish(&lab.a2);
    symlink("..data/shop.yaml", folder.join("shop.yaml")).unwrap();
    let _agent = start_on(lab, &folder);
    assert_eq!(lab.client.dial(FRONTEND.into()).outcome(), "a2");
    publish(&lab.a3);
    lab.client.dial(FRONTEND.into()).becomes("a3");
}

fn a_dump_of_a_real_cluster_is_served(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).external_local().affinity(60).submit();
    let folder = lab.n1.dir().join("dump");
    fs::create_dir(&folder).unwrap();
    let core = ["services", "endpoints", "nodes"].map(|kind| format!("/api/v1/{kind}"));
    for (index, path) in core.iter().chain([&"/apis/discovery.k8s.io/v1/endpointslices".to_owned()]).enumerate() {
        let mut list = lab.api().get(path);
        for item in list["items"].as_array_mut().unwrap() {
            item["metadata"]["fromANewerRelease"] = true.into();
        }
        fs::write(folder.join(format!("{index}.json")), format!("{list:#}")).unwrap();
    }
    let agent = lab.start(&lab.n1, &ProxySpec::shunt().flags(&format!("--manifests {}", folder.display())));
    assert_eq!(lab.client.dial(web.cluster_ip(V4)).outcome(), "a2");
    assert!(agent.log().contains("fromANewerRelease"), "{}", agent.log());
}
