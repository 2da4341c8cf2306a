//! The router, the nodes and the two kinds of pod network.

use std::{
    fs,
    net::IpAddr,
    ops::Deref,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde_json::{Value, json};

use crate::{Addresses, Family, Host, Ran, isolation::remove_cgroup, lab_dir};

pub const POD_CIDRS: [&str; 2] = ["10.244.0.0/16", "fd00:10:244::/48"];
pub(crate) const SERVICE_CIDRS: [&str; 2] = ["10.96.0.0/12", "fd00:10:96::/108"];
const NODE_NUMBERS: [u32; 3] = [1, 2, 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    /// A veth and a route for each pod, as Calico and most cloud CNIs have.
    Routed,
    /// A bridge on each node and VXLAN between them, as flannel has.
    Overlay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offloads {
    /// Checksums are finished and verified, and no packet exceeds the MTU.
    Off,
    /// The same on the wire, but nodes merge what they receive.
    Gro,
    /// Unfinished checksums and 64 KiB packets cross every link.
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wiring {
    pub network: Network,
    pub offloads: Offloads,
}

impl Wiring {
    pub const ROUTED: Self = Self { network: Network::Routed, offloads: Offloads::Off };
    pub const OVERLAY: Self = Self { network: Network::Overlay, offloads: Offloads::Gro };

    pub const fn offloaded(self) -> Self {
        Self { offloads: Offloads::On, ..self }
    }

    pub fn name(self) -> String {
        let suffix = if self.offloads == Offloads::On { "_offloaded" } else { "" };
        format!("{:?}{suffix}", self.network).to_lowercase()
    }
}

/// The router's second address on the nodes' network, at which the API server also answers.
pub(crate) const SPARE_ROUTER_IP: &str = "192.0.2.2";

fn fabric(number: u32) -> Addresses {
    Addresses::new(&format!("192.0.2.{number}"), &format!("2001:db8:2::{number}"))
}

fn pod_network(node: u32) -> Addresses {
    Addresses::new(&format!("10.244.{node}.0"), &format!("fd00:10:244:{node}::"))
}

/// Makes the lab's own namespace the router.
pub(crate) fn router() -> Host {
    Ran::of(Command::new("ip").args(["netns", "attach", "router", "1"])).success();
    let router = Host::adopt("router", fabric(1), None);
    let (Addresses { v4, v6 }, [services4, services6]) = (router.addresses, SERVICE_CIDRS);
    router.sysctl(&[
        "ipv4/ip_forward=1",
        "ipv6/conf/all/forwarding=1",
        "ipv4/conf/all/send_redirects=0",
        "ipv4/conf/default/send_redirects=0",
    ]);
    router.run(&format!(
        "ip link add fabric address 02:00:00:00:02:01 up type bridge mcast_snooping 0
         ip addr add {v4}/24 dev fabric; ip addr add {SPARE_ROUTER_IP}/24 dev fabric; ip addr add {v6}/64 dev fabric nodad
         ip route add blackhole {services4}; ip route add blackhole {services6}
         for setting in /proc/sys/net/bridge/bridge-nf-call-ip*; do [ ! -e $setting ] || echo 0 > $setting; done"
    ));
    router
}

/// Joins `host` to the router by a veth pair, and routes all its traffic there.
fn plug_in(router: &Host, host: &Host, gateway: Addresses, offloads: Offloads) {
    let (name, peer, Addresses { v4, v6 }) = (&host.name, &host.peer_device, host.addresses);
    let [tx, gro] = [Offloads::On, Offloads::Gro].map(|least| if offloads >= least { "on" } else { "off" });
    router.run(&format!("ip link add {peer} up type veth peer name eth0 netns {name}; ethtool -K {peer} tx {tx}"));
    host.run(&format!(
        "ethtool -K eth0 tx {tx} gro {gro}; ip link set eth0 up
         ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0 nodad
         ip route add default via {}; ip route add default via {}",
        gateway.v4, gateway.v6
    ));
}

/// The client beyond the router. It also has the addresses `plus(1)` to `plus(15)`.
pub(crate) fn outside(router: &Host, offloads: Offloads) -> Host {
    let gateway = Addresses::new("198.51.100.1", "2001:db8:100::1");
    let host = Host::new("outside", gateway.plus(15), None);
    plug_in(router, &host, gateway, offloads);
    router.run(&format!(
        "ip addr add {}/24 dev to-outside; ip addr add {}/64 dev to-outside nodad",
        gateway.v4, gateway.v6
    ));
    // A deprecated address is never chosen as a source unless a socket asks for it.
    let more = (1..16).map(|step| host.addresses.plus(step));
    let more = more
        .map(|ip| format!("addr add {}/24 dev eth0\naddr add {}/64 dev eth0 nodad preferred_lft 0\n", ip.v4, ip.v6));
    host.run(&format!("ip -batch - <<END\n{}END", more.collect::<String>()));
    host
}

/// A host with pods, and with its own cgroup, bpffs and run directory.
pub struct Node {
    host: Host,
    pub number: u32,
    network: Network,
    pods_made: AtomicU32,
    // Dropped after the host, whose process keeps the cgroup busy.
    folders: Folders,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub(crate) fn new(router: &Host, number: u32, wiring: Wiring) -> Self {
        let name = format!("n{number}");
        let folders = Folders::new(&name);
        let mut host = Host::new(&name, fabric(10 + number), Some(&folders.cgroup.join("system")));
        host.node_name = Some(name);
        host.sysctl(&["ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1", "ipv4/conf/all/rp_filter=1"]);
        plug_in(router, &host, router.addresses, wiring.offloads);
        router.run(&format!("ip link set {} master fabric; ip neigh flush dev fabric", host.peer_device));
        let node = Self { host: host.serving(), number, network: wiring.network, pods_made: 0.into(), folders };
        node.install_firewall();
        match wiring.network {
            Network::Routed => node.route_to_peers(),
            Network::Overlay => node.tunnel_to_peers(),
        }
        node
    }

    /// What CNIs and distributions install, and what punishes a datapath that shows netfilter half a flow.
    fn install_firewall(&self) {
        let [pods4, pods6] = POD_CIDRS;
        self.run(&format!(
            "nft -f - <<END
             table inet cni {{
                 chain leaving {{
                     type nat hook postrouting priority srcnat + 10
                     ip saddr {pods4} ip daddr != {pods4} masquerade
                     ip6 saddr {pods6} ip6 daddr != {pods6} masquerade
                 }}
                 chain crossing {{
                     type filter hook forward priority filter
                     meta l4proto {{ tcp, udp }} ct state invalid counter drop
                 }}
             }}\nEND"
        ));
    }

    fn peers(&self) -> impl Iterator<Item = u32> {
        NODE_NUMBERS.into_iter().filter(|&number| number != self.number)
    }

    fn route_to_peers(&self) {
        for peer in self.peers() {
            let (pods, via) = (pod_network(peer), fabric(10 + peer));
            self.run(&format!(
                "ip route add {}/24 via {}; ip route add {}/64 via {}",
                pods.v4, via.v4, pods.v6, via.v6
            ));
        }
    }

    fn tunnel_to_peers(&self) {
        let (number, own, gateway) = (self.number, pod_network(self.number), self.pod_gateway());
        self.sysctl(&["bridge/bridge-nf-call-iptables=1", "bridge/bridge-nf-call-ip6tables=1"]);
        self.run(&format!(
            "ip link add cni0 address 02:00:00:00:0c:0{number} mtu 1450 up type bridge mcast_snooping 0
             ip addr add {}/24 dev cni0; ip addr add {}/64 dev cni0 nodad
             ip link add vxlan0 address 02:00:00:00:0f:0{number} mtu 1450 up \
                 type vxlan id 1 dstport 8472 local {} dev eth0 nolearning
             ip addr add {}/32 dev vxlan0; ip addr add {}/128 dev vxlan0 nodad",
            gateway.v4, gateway.v6, self.addresses.v4, own.v4, own.v6
        ));
        for peer in self.peers() {
            let (Addresses { v4, v6 }, mac) = (pod_network(peer), format!("02:00:00:00:0f:0{peer}"));
            self.run(&format!(
                "bridge fdb add {mac} dev vxlan0 dst {}
                 ip neigh add {v4} lladdr {mac} dev vxlan0; ip route add {v4}/24 via {v4} dev vxlan0 onlink
                 ip neigh add {v6} lladdr {mac} dev vxlan0; ip route add {v6}/64 via {v6} dev vxlan0 onlink",
                fabric(10 + peer).v4
            ));
        }
    }

    /// The node's address as its pods see it.
    pub fn pod_gateway(&self) -> Addresses {
        pod_network(self.number).plus(1)
    }

    /// A serving pod, whose sockets the cgroup hooks see.
    pub fn pod(&self, name: &str) -> Host {
        self.add_pod(name, Some(self.folders.cgroup.join("pods")))
    }

    /// A serving pod outside the node's cgroup: like a VM, it is seen only by its packets.
    pub fn vm(&self, name: &str) -> Host {
        self.add_pod(name, None)
    }

    fn add_pod(&self, name: &str, cgroup: Option<PathBuf>) -> Host {
        let (index, gateway) = (2 + self.pods_made.fetch_add(1, Ordering::Relaxed), self.pod_gateway());
        let mut pod = Host::new(name, pod_network(self.number).plus(index), cgroup.as_deref());
        pod.node_name = self.node_name.clone();
        pod.peer_device = format!("veth{index}");
        let (veth, Addresses { v4, v6 }, Addresses { v4: gateway4, v6: gateway6 }) =
            (&pod.peer_device, pod.addresses, gateway);
        self.run(&match self.network {
            Network::Routed => format!(
                "ip link add {veth} up type veth peer name eth0 netns {name}
                 ip addr add {gateway4}/32 dev {veth}; ip route add {v4} dev {veth}
                 ip addr add {gateway6}/128 dev {veth} nodad; ip route add {v6} dev {veth}"
            ),
            Network::Overlay => format!(
                "ip link add {veth} mtu 1450 master cni0 up type veth peer name eth0 mtu 1450 netns {name}
                 bridge link set dev {veth} hairpin on"
            ),
        });
        let (length4, length6) = if self.network == Network::Routed { (32, 128) } else { (24, 64) };
        pod.run(&format!(
            "ip link set eth0 up; ip addr add {v4}/{length4} dev eth0; ip addr add {v6}/{length6} dev eth0 nodad
             ip route add default via {gateway4} dev eth0 onlink; ip route add default via {gateway6} dev eth0 onlink"
        ));
        pod.serving()
    }

    /// Whether this is one of the addresses that the lab gave the node.
    pub fn owns(&self, ip: IpAddr) -> bool {
        let own = [self.addresses, self.pod_gateway(), pod_network(self.number)];
        own.iter().any(|addresses| addresses.of(Family::of(ip)) == ip)
    }

    /// The Node object, as a kubelet would register it.
    pub fn object(&self) -> Value {
        let (pods, Addresses { v4, v6 }) = (pod_network(self.number), self.addresses);
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": {"topology.kubernetes.io/zone": format!("zone-{}", self.number)}},
            "spec": {"podCIDRs": [format!("{}/24", pods.v4), format!("{}/64", pods.v6)]},
            "status": {"addresses": [{"type": "InternalIP", "address": v4}, {"type": "InternalIP", "address": v6}]},
        })
    }

    /// A folder for files that belong to this node.
    pub fn dir(&self) -> PathBuf {
        self.folders.files.clone()
    }

    pub fn cgroup_root(&self) -> PathBuf {
        self.folders.cgroup.clone()
    }

    pub fn bpf_root(&self) -> PathBuf {
        self.folders.files.join("bpf")
    }

    pub fn run_dir(&self) -> PathBuf {
        self.folders.files.join("run")
    }
}

struct Folders {
    files: PathBuf,
    cgroup: PathBuf,
}

impl Folders {
    fn new(node: &str) -> Self {
        let (files, cgroup) = (lab_dir().join(node), lab_dir().join("cgroup").join(node));
        for folder in [files.join("bpf"), files.join("run"), cgroup.join("system"), cgroup.join("pods")] {
            fs::create_dir_all(folder).unwrap();
        }
        mount(Some("bpf"), &files.join("bpf"), Some("bpf"), MsFlags::empty(), None::<&str>).expect("a bpffs mount");
        Self { files, cgroup }
    }
}

impl Drop for Folders {
    fn drop(&mut self) {
        let _ = umount2(&self.files.join("bpf"), MntFlags::MNT_DETACH);
        let _ = fs::remove_dir_all(&self.files);
        let _ = remove_cgroup(&self.cgroup);
    }
}
