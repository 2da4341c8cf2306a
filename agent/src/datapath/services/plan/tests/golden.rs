use super::{
    super::{Balancing, Usage},
    FakeMaps, fresh, plan, roomy, sync_all, view,
};
use crate::datapath::sizes::Sizes;

/// A Service on port 80 whose slice has an endpoint for each number: odd ones on this node.
fn service(name: &str, annotations: &str, spec: &str, endpoints: impl IntoIterator<Item = u32>) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}, annotations: {{{annotations}}}}}\nspec: {{{spec}}}\n{}",
        slice(name, 1, endpoints)
    )
}

fn slice(service: &str, weight: u16, endpoints: impl IntoIterator<Item = u32>) -> String {
    let endpoint = |n: u32| {
        format!("{{addresses: [10.244.{}.{}], nodeName: {}}}", n / 256, n % 256, ["there", "here"][n as usize % 2])
    };
    format!(
        "---\napiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\naddressType: IPv4\nports: [{{name: web, port: 8080}}]\n\
         metadata: {{name: {service}-{weight}, labels: {{kubernetes.io/service-name: {service}}}, \
         annotations: {{shunt.dev/weight: '{weight}'}}}}\nendpoints: [{}]\n",
        endpoints.into_iter().map(endpoint).collect::<Vec<_>>().join(", ")
    )
}

fn plain(name: &str, last_byte: u8, endpoints: impl IntoIterator<Item = u32>) -> String {
    service(name, "", &format!("clusterIP: 10.96.0.{last_byte}, ports: [{{name: web, port: 80}}]"), endpoints)
}

const NODE_PORT: &str = "type: NodePort, clusterIP: 10.96.0.1, ports: [{name: web, port: 80, nodePort: 30080}]";

#[test]
fn cluster_ips() {
    let dual = "clusterIPs: [10.96.0.3, 'fd00::3'], internalTrafficPolicy: Local, ports: [{name: web, port: 80}]";
    let manifests = plain("full", 1, 1..=3) + &plain("empty", 2, []) + &service("elsewhere", "", dual, [2]);
    insta::assert_snapshot!(fresh(&view(&manifests)).dump());
}

#[test]
fn load_balancer_with_local_policy() {
    let spec = "type: LoadBalancer, clusterIP: 10.96.0.1, externalIPs: [203.0.113.2], externalTrafficPolicy: Local, \
                sessionAffinity: ClientIP, loadBalancerSourceRanges: [198.51.100.7/24], ports: [{name: web, port: 80, nodePort: 30080}]";
    let status = "\nstatus: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}\n---\napiVersion: disc";
    let manifests = service("web", "", spec, 1..=2).replace("\n---\napiVersion: disc", status);
    insta::assert_snapshot!(fresh(&view(&manifests)).dump());
}

#[test]
fn maglev_with_dsr_and_weights() {
    let manifests = service("web", "shunt.dev/forwarding: dsr, shunt.dev/algorithm: maglev", NODE_PORT, [1]);
    insta::assert_snapshot!(fresh(&view(&(manifests + &slice("web", 3, [2]) + &slice("web", 0, [3])))).dump());
}

#[test]
fn a_bad_annotation_is_described_and_ignored() {
    let view = view(&service("web", "shunt.dev/algorithm: fastest", NODE_PORT, [1]));
    let (service, mut complaints) = (view.service(view.service_names().next().unwrap()).unwrap(), Vec::new());
    assert!(!Balancing::default().annotated(&service.annotations, |complaint| complaints.push(complaint)).is_annotated);
    let expected = "the annotation shunt.dev/algorithm is \"fastest\", which is none of random, maglev, round-robin, \
                    source-hash, least-connections; the default applies";
    assert_eq!(complaints, [expected]);
}

#[test]
fn one_change_in_a_big_service_takes_a_few_writes() {
    let mut view = view(&plain("big", 1, 0..1000));
    let mut maps = FakeMaps::default();
    let (mut planner, _) = sync_all(&mut maps, &view, roomy());
    // Added, removed, replaced.
    for (endpoints, writes) in [(0..1001, 3), (1..1001, 4), (2..1002, 3)] {
        let delta = view.replace_manifests(&plain("big", 1, endpoints)).unwrap();
        let plan = plan(&mut planner, &view, &delta.services);
        plan.apply(&mut maps).unwrap();
        assert_eq!((plan.len(), maps.dump()), (writes, fresh(&view).dump()));
    }
}

#[test]
fn a_service_that_does_not_fit_fails_alone_and_still_loses_backends() {
    let mut view = view(&(plain("a", 1, 1..=2) + &plain("b", 2, 3..=4)));
    let mut maps = FakeMaps::default();
    let (mut planner, _) = sync_all(&mut maps, &view, Sizes { backends: 5, ..roomy() });
    let delta = view.replace_manifests(&(plain("a", 1, 2..=9) + &plain("b", 2, 3..=5))).unwrap();
    plan(&mut planner, &view, &delta.services).apply(&mut maps).unwrap();

    let failed: Vec<_> = planner.failed().iter().map(|(name, flag)| (name.as_str(), *flag)).collect();
    assert_eq!(failed, [("default/a", "--max-backends")]);
    assert_eq!(maps.dump(), fresh(&super::view(&(plain("a", 1, [2]) + &plain("b", 2, 3..=5)))).dump());
    assert_eq!(planner.usage(), Usage { frontends: 2, backends: 4, source_ranges: 0 });
}
