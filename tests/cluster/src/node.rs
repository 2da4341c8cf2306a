//! A QEMU guest on the router's bridge.

use std::{io, net::Ipv4Addr, ops::Deref, process::Command, sync::Mutex};

use serde::Deserialize;
use shunt_lab::{Daemon, Value, json};

use crate::{
    Client, ControlPlane, eventually,
    network::{POD_CIDR_V6, ROUTER_V6, on_router},
    protocol::Request,
};

/// `node/init.sh` writes it.
const POD_NETWORK: &str = "/etc/cni/net.d/10-pods.conflist";

/// As `cargo xtask cluster-test` describes it.
#[derive(Deserialize)]
pub(crate) struct Guest {
    kernel: String,
    command: Vec<String>,
}

pub struct Node {
    client: Client,
    /// Such as `6.1`.
    pub kernel: String,
    number: u8,
    /// IPv4 first.
    pod_cidrs: Vec<String>,
    ips: Vec<String>,
    boot_id: Mutex<String>,
    qemu: Daemon,
}

impl Deref for Node {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Node {
    /// The guest takes its name and addresses from `number`, which it reads off its network card.
    pub(crate) fn power_on(number: u8, guest: Guest) -> Self {
        let (name, ip) = (format!("n{number}"), Ipv4Addr::new(192, 0, 2, 10 + number));
        let pod_cidr = format!("10.244.{number}.0/24");
        on_router(&format!(
            "ip tuntap add to-{name} mode tap; ip link set to-{name} master fabric up; ip route add {pod_cidr} via {ip}"
        ));
        let mut qemu = Command::new(&guest.command[0]);
        qemu.args(&guest.command[1..]).args(["-smp", "1", "-m", "3G"]);
        qemu.args(["-netdev", &format!("tap,id=uplink,ifname=to-{name},script=no,downscript=no")]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev=uplink,romfile=,mac=02:00:00:00:00:0{number}")]);
        let qemu = Daemon::start(&format!("{name}-console"), &mut qemu);
        let (client, pod_cidrs, ips) = (Client { name, ip }, vec![pod_cidr], vec![ip.to_string()]);
        Self { client, kernel: guest.kernel, number, pod_cidrs, ips, boot_id: Mutex::default(), qemu }
    }

    /// Before it joins. A reboot undoes this.
    pub(crate) fn add_ipv6(&mut self) {
        let of_node = |number| (format!("2001:db8::1{number}"), format!("fd00:244:0:{number}::/64"));
        let ((ip, pods), (peer_ip, peer_pods)) = (of_node(self.number), of_node(3 - self.number));
        on_router(&format!("ip route add {pods} via {ip}"));
        self.run(&format!(
            "sysctl -qw net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
             ip address add {ip}/64 dev eth0 nodad
             ip route add default via {ROUTER_V6}; ip route add {peer_pods} via {peer_ip}
             ip6tables -t nat -A POSTROUTING -s {POD_CIDR_V6} ! -d {POD_CIDR_V6} -j MASQUERADE"
        ));
        self.pod_cidrs.push(pods);
        self.ips.push(ip);

        let mut network: Value = serde_json::from_str(&self.run(&format!("cat {POD_NETWORK}"))).unwrap();
        network["plugins"][0]["ipam"] = json!({
            "type": "host-local",
            "ranges": Vec::from_iter(self.pod_cidrs.iter().map(|range| json!([{"subnet": range}]))),
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        });
        self.write(POD_NETWORK, &network.to_string());
    }

    /// Gives the node its images, and its kubelet the credentials that it waits for.
    pub(crate) fn join(&self, admin: &ControlPlane) {
        assert!(self.run("uname -r").starts_with(&format!("{}.", self.kernel)));
        let spec = json!({"podCIDR": self.pod_cidrs[0], "podCIDRs": self.pod_cidrs});
        admin.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name}, "spec": spec}));
        eventually("containerd", || self.try_run("test -S /run/containerd/containerd.sock"));
        for image in ["pause", "workload", "shunt"] {
            self.import(image);
        }
        self.write("/etc/kubernetes/node-ips", &self.ips.join(","));
        for (path, text) in admin.credentials(&self.name) {
            self.write(path, &text);
        }
    }

    /// The file appears whole.
    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        self.run(&format!("cat > {path}.new <<'END'\n{text}\nEND\nmv {path}.new {path}"));
    }

    /// Starts a daemon, whose output goes to `/var/log/NAME.log`.
    #[track_caller]
    pub fn start(&self, name: &str, command: &str) {
        let command = Vec::from_iter(command.split_whitespace()).join(" ");
        self.run(&format!("env {command} < /dev/null > /var/log/{name}.log 2>&1 &"));
    }

    /// Imports one of the images that every guest brings along.
    #[track_caller]
    pub fn import(&self, image: &str) {
        self.run(&format!("ctr --connect-timeout 5m -n k8s.io images import /payload/{image}.tar"));
    }

    /// Gives an imported image the names by which pods ask for it.
    #[track_caller]
    pub fn tag(&self, image: &str, names: &[&str]) {
        self.run(&format!("ctr -n k8s.io images tag --force localhost/{image}:1 {}", names.join(" ")));
    }

    /// Runs shell commands in the guest, and returns what they print. All must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap()
    }

    /// Runs a block from the docs, in the folder that has shunt's binary. A guest has no user but root.
    #[track_caller]
    pub fn follow(&self, block: &str) {
        self.run(&format!("cd /payload\n{}", block.replace("sudo ", "")));
    }

    pub fn try_run(&self, script: &str) -> io::Result<String> {
        self.request(&Request::Run { script: script.into() })
    }

    /// Returns once the guest is up again. Its disk is kept.
    pub fn reboot(&self) {
        // After a moment, so that the answer gets out.
        self.run("reboot -d 1 > /dev/null 2>&1 &");
        self.await_new_boot();
    }

    pub(crate) fn await_new_boot(&self) {
        let old = self.boot_id.lock().unwrap().clone();
        // A session that the reboot cuts off would hang, so first the console must show the new boot.
        let new = eventually(&format!("{} to boot", self.name), || {
            self.qemu.assert_running();
            let console = self.console();
            let latest = console.lines().rev().find_map(|line| line.trim().strip_prefix("Boot "));
            latest.filter(|id| *id != old).map(String::from).ok_or(console.clone())
        });
        *self.boot_id.lock().unwrap() = new;
        eventually(&format!("{} to answer", self.name), || self.try_run("true"));
    }

    /// A kernel that panics reboots, and one that warns is tainted.
    #[track_caller]
    pub(crate) fn assert_kernel_is_well(&self) {
        let now = self.run("cat /proc/sys/kernel/random/boot_id");
        assert_eq!(now.trim(), self.boot_id.lock().unwrap().clone(), "{} has rebooted", self.name);
        assert_eq!(self.run("cat /proc/sys/kernel/tainted").trim(), "0", "{}", self.run("dmesg | tail -n 80"));
    }

    pub fn console(&self) -> String {
        self.qemu.log()
    }
}
