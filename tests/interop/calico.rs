//! Calico's Felix, which makes the routes between the nodes, and enforces NetworkPolicy and host policy.

use shunt_lab::*;

use crate::{
    compare::{Setting, compare, setting},
    policies,
    root::{self, Root},
};

pub fn scenarios() -> Vec<Scenario> {
    [scenario!(iptables_routed), scenario!(iptables_vxlan), scenario!(nftables_routed), scenario!(nftables_vxlan)]
        .map(Scenario::once)
        .into()
}

fn iptables_routed(lab: &Lab) {
    beside_felix(lab, "iptables", "Never");
}

fn iptables_vxlan(lab: &Lab) {
    beside_felix(lab, "iptables", "Always");
}

fn nftables_routed(lab: &Lab) {
    beside_felix(lab, "nftables", "Never");
}

fn nftables_vxlan(lab: &Lab) {
    beside_felix(lab, "nftables", "Always");
}

const GROUP: &str = "/apis/crd.projectcalico.org/v1";

fn create(lab: &Lab, kind: &str, plural: &str, metadata: Value, spec: Value) {
    let object = json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": metadata, "spec": spec});
    lab.api().call("POST", &format!("{GROUP}/{plural}"), Some(&object));
}

fn delete_all(lab: &Lab, plurals: &[&str]) {
    plurals.iter().for_each(|plural| drop(lab.api().call("DELETE", &format!("{GROUP}/{plural}"), None)));
}

/// Felix and kube-proxy both use `mode`.
fn beside_felix(lab: &Lab, mode: &'static str, vxlan_mode: &str) {
    let kubectl = format!(
        "HOME={} kubectl --kubeconfig {}",
        lab_dir().display(),
        lab.api().kubeconfig(ApiServer::ADMIN_TOKEN).display()
    );
    lab.router.run(&format!("{kubectl} apply --server-side -f {}/calico-crds", root::files().display()));
    let basics = format!("{kubectl} apply -f {}/interop/calico.yaml", env!("CARGO_MANIFEST_DIR"));
    wait_for("Calico's types", || {
        Some(lab.router.try_run(&basics)).filter(|ran| ran.code != Some(0)).map_or(Ok(()), Err)
    });
    delete_all(lab, &["ippools", "hostendpoints", "globalnetworkpolicies"]);
    for (name, cidr) in ["four", "six"].into_iter().zip(POD_CIDRS) {
        let spec = json!({"cidr": cidr, "ipipMode": "Never", "vxlanMode": vxlan_mode, "natOutgoing": true});
        create(lab, "IPPool", "ippools", json!({"name": name}), spec);
    }
    policies::register_pods(lab);
    let _felix = lab.nodes().map(|node| start(lab, node, mode));

    let mut settings = policies::settings(lab, &FAMILIES);
    let no_policy = std::mem::replace(&mut settings[0].apply, Box::new(|| {}));
    settings[0].apply = Box::new(move || {
        delete_all(lab, &["hostendpoints"]);
        no_policy();
    });
    settings.extend(host_policies(lab));
    compare(lab, mode, &FAMILIES, &settings);
    let route = lab.n1.run(&format!("ip route get {}", lab.a2.ip(V4)));
    assert_eq!(route.contains("vxlan.calico"), vxlan_mode == "Always", "{route}");
}

/// Takes the lab's own network away, and wires the pods as Calico's CNI plugin does.
fn start(lab: &Lab, node: &Node, mode: &str) -> Daemon {
    node.run(&format!(
        "nft delete table inet cni; ip route flush root {}; ip -6 route flush root {}",
        POD_CIDRS[0], POD_CIDRS[1]
    ));
    for pod in lab.pods().into_iter().filter(|pod| pod.node_name == node.node_name) {
        node.run(&format!(
            "name=cali$(printf default.{} | sha1sum | cut -c -11)
             ip link set {1} down; ip address flush {1}; ip link set {1} name $name address ee:ee:ee:ee:ee:ee up",
            pod.name, pod.peer_device
        ));
        pod.run(
            "ip route replace 169.254.1.1 dev eth0; ip route replace default via 169.254.1.1; ip neigh flush dev eth0
             ip -6 route replace default via fe80::ecee:eeff:feee:eeee dev eth0",
        );
    }
    let (own, tunnel) = (node.addresses, node.pod_gateway());
    let annotations = json!({
        "projectcalico.org/IPv4Address": format!("{}/24", own.v4),
        "projectcalico.org/IPv6Address": format!("{}/64", own.v6),
        "projectcalico.org/IPv4VXLANTunnelAddr": tunnel.v4,
        "projectcalico.org/IPv6VXLANTunnelAddr": tunnel.v6,
    });
    let patch = json!({"metadata": {"annotations": annotations}});
    lab.api().call("PATCH", &format!("/api/v1/nodes/{}", node.name), Some(&patch));

    let root = Root::new(node);
    root.install("felix");
    root.add_kubeconfig(lab);
    root.run("mkdir -p /var/lib/calico");
    let nftables = if mode == "nftables" { "Enabled" } else { "Disabled" };
    // Felix keeps conntrack off UDP to its VXLAN port, so a flow that kube-proxy masquerades to 4789 gets no reply, and
    // the comparison would fail. The kernel does not pick a port below 1024.
    let vxlan_port = 789;
    // Without the last variable, Felix would look for programs of its own on the machine's cgroup.
    let environment = format!(
        "KUBECONFIG=/kubeconfig DATASTORE_TYPE=kubernetes USE_POD_CIDR=true FELIX_FELIXHOSTNAME={} \
         FELIX_NFTABLESMODE={nftables} FELIX_IPTABLESBACKEND=nft FELIX_VXLANPORT={vxlan_port} \
         FELIX_DebugSkipCTLBCleanup=true",
        node.name
    );
    root.start("felix", &format!("{environment} felix"))
}

/// Policies on n1's uplink. Each also bans one of the outside client's other addresses, which shows when it is in force.
fn host_policies(lab: &Lab) -> Vec<Setting<'_>> {
    let nets = |addresses: Addresses| [format!("{}/32", addresses.v4), format!("{}/128", addresses.v6)];
    let deny = move |source: Addresses| nets(source).map(|net| json!({"action": "Deny", "source": {"nets": [net]}}));
    let host_policy = move |name, number: u32, stage: &'static str, rules: fn(&Lab) -> Vec<Value>| {
        setting(name, move || {
            lab.api().call("DELETE", policies::POLICIES, None);
            let ingress =
                [Vec::from(deny(lab.outside.addresses.plus(number))), rules(lab), vec![json!({"action": "Allow"})]];
            let mut spec =
                json!({"selector": "has(uplink)", "order": 1, "applyOnForward": true, "ingress": ingress.concat()});
            spec["types"] = json!(["Ingress"]);
            if !stage.is_empty() {
                spec[stage] = true.into();
            }
            let open = json!([{"action": "Allow"}]);
            let rest = json!({"selector": "has(uplink)", "order": 2, "types": ["Ingress", "Egress"], "ingress": open, "egress": open});
            delete_all(lab, &["hostendpoints", "globalnetworkpolicies"]);
            for (name, spec) in [("default.lab", spec), ("default.rest", rest)] {
                create(lab, "GlobalNetworkPolicy", "globalnetworkpolicies", json!({"name": name}), spec);
            }
            let uplink = json!({"node": "n1", "interfaceName": "eth0"});
            create(lab, "HostEndpoint", "hostendpoints", json!({"name": "n1", "labels": {"uplink": ""}}), uplink);
            for family in FAMILIES {
                let from = |step| {
                    lab.outside.dial(lab.n1.address(family)).from((lab.outside.addresses.plus(step).of(family), 0))
                };
                from(number).becomes(Outcome::Dropped);
                from(number + 8).becomes("n1");
                [&lab.a1, &lab.a2].iter().for_each(|to| lab.client.dial(to.address(family)).becomes(&*to.name));
            }
        })
    };
    vec![
        host_policy("only one NodePort is open, before DNAT", 1, "preDNAT", only_one_node_port),
        host_policy("a backend is closed to forwarded traffic", 2, "", one_closed_backend),
    ]
}

fn only_one_node_port(lab: &Lab) -> Vec<Value> {
    let port = &lab.api().get("/api/v1/namespaces/default/services/far")["spec"]["ports"][0]["nodePort"];
    let rule = |action, protocol, ports: Value| json!({"action": action, "protocol": protocol, "destination": {"ports": ports}});
    ["TCP", "UDP"]
        .map(|protocol| [rule("Allow", protocol, json!([port])), rule("Deny", protocol, json!(["30000:32767"]))])
        .concat()
}

fn one_closed_backend(_: &Lab) -> Vec<Value> {
    vec![json!({"action": "Deny", "destination": {"selector": "name in {'a1', 'b2'}"}})]
}
