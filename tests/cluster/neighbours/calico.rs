//! Calico's Felix and CNI plugin, with IPIP between the nodes.

use shunt_cluster::*;
use shunt_lab::json;

use crate::{KUBECONFIG, compare::compare, files, install_shunt_before_the_cni};

pub fn ipip(cluster: &Cluster) {
    install_shunt_before_the_cni(cluster);
    cluster.admin.run(&format!("kubectl create -f {}/calico-crds", files()));
    cluster.admin.until("Calico's types", "kubectl apply -f tests/interop/calico.yaml");
    let spec = json!({"cidr": POD_CIDR, "ipipMode": "Always", "vxlanMode": "Never", "natOutgoing": true});
    let pool =
        json!({"apiVersion": "crd.projectcalico.org/v1", "kind": "IPPool", "metadata": {"name": "pods"}, "spec": spec});
    cluster.admin.apply(&pool);
    cluster.on_each_node(|node| {
        let name = &node.name;
        cluster.admin.run(&format!("kubectl annotate node {name} projectcalico.org/IPv4Address={}/24", node.ip));
        node.run("cp /payload/neighbours/calico /usr/lib/cni; mkdir -p /var/lib/calico; modprobe ipip");
        // The clean-up that is skipped needs libbpf, and this Felix is built without C.
        node.start(
            "felix",
            &format!(
                "KUBECONFIG={KUBECONFIG} DATASTORE_TYPE=kubernetes USE_POD_CIDR=true FELIX_FELIXHOSTNAME={name}
                 FELIX_IPTABLESBACKEND=nft FELIX_IPV6SUPPORT=false FELIX_DebugSkipCTLBCleanup=true
                 /payload/neighbours/felix"
            ),
        );
        let plugin = json!({
            "type": "calico",
            "datastore_type": "kubernetes",
            "nodename": name,
            "nodename_file_optional": true,
            "mtu": 1480,
            "ipam": {"type": "host-local", "subnet": "usePodCidr"},
            "policy": {"type": "k8s"},
            "kubernetes": {"kubeconfig": KUBECONFIG},
        });
        let network = json!({"cniVersion": "0.3.1", "name": "pods", "plugins": [plugin]});
        node.write("/etc/cni/net.d/10-calico.conflist", &network.to_string());
    });
    cluster.add_workloads();
    for (node, other) in cluster.nodes.iter().zip(cluster.backends().iter().rev()) {
        assert!(node.run(&format!("ip route get {}", other.ip)).contains("dev tunl0"));
    }
    compare(cluster, "iptables");
}
