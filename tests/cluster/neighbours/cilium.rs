//! Cilium, with its own kube-proxy replacement off.

use shunt_cluster::*;

use crate::{KUBECONFIG, compare::compare, files, install_shunt_before_the_cni};

/// All that is turned off here would need other programs: the operator, Envoy and Hubble.
const FLAGS: &str = "--kube-proxy-replacement=false --routing-mode=tunnel --ipam=kubernetes --enable-ipv6=false
    --enable-l7-proxy=false --enable-hubble=false --enable-health-checking=false --enable-endpoint-health-checking=false
    --cgroup-root=/sys/fs/cgroup --write-cni-conf-when-ready=/etc/cni/net.d/05-cilium.conflist";

pub fn vxlan(cluster: &Cluster) {
    install_shunt_before_the_cni(cluster);
    cluster.admin.run(&format!("kubectl create --recursive -f {}/cilium-crds", files()));
    cluster.on_each_node(|node| {
        node.run(
            "cd /payload/neighbours; mkdir -p /var/lib/cilium
             cp -r cilium-bpf /var/lib/cilium/bpf; cp cilium-cni /usr/lib/cni; ln -s clang-19 /usr/bin/clang",
        );
        let environment = format!("K8S_NODE_NAME={} CILIUM_K8S_NAMESPACE=kube-system", node.name);
        let command = format!("/payload/neighbours/cilium-agent --k8s-kubeconfig-path={KUBECONFIG} {FLAGS}");
        node.start("cilium", &format!("{environment} {command}"));
    });
    cluster.add_workloads();
    compare(cluster, "iptables");
}
