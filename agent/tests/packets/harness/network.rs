//! The node's devices and routes, in namespaces of its own. They carry no traffic, but the programs look routes up.

use std::{
    fs::{self, File},
    io::Write,
    net::IpAddr,
    process::{Command, Stdio},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use shunt_services::Family;

/// An address in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(&'static str, &'static str);

impl Host {
    pub fn ip(self, family: Family) -> IpAddr {
        if family == Family::V4 { self.0 } else { self.1 }.parse().unwrap()
    }
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub const NODE: Host = Host("192.0.2.1", "2001:db8:1::1");
pub const OTHER_NODE: Host = Host("192.0.2.2", "2001:db8:1::2");
pub const ROUTER: Host = Host("192.0.2.254", "2001:db8:1::fe");
pub const CLIENT: Host = Host("203.0.113.7", "2001:db8:c11e:4700:89ab:cdef:1234:5678");
pub const OTHER_CLIENT: Host = Host("203.0.113.200", "2001:db8:bad::1");
pub const LOAD_BALANCER: Host = Host("198.51.100.10", "2001:db8:1b::a");
pub const CLUSTER_IP: Host = Host("10.96.0.10", "fd00:96::a");
pub const LOCAL_POD: Host = Host("10.244.1.2", "fd00:244:1::2");
pub const CLIENT_POD: Host = Host("10.244.1.3", "fd00:244:1::3");
pub const REMOTE_POD: Host = Host("10.244.2.2", "fd00:244:2::2");
pub const SPARE_POD: Host = Host("10.244.2.3", "fd00:244:2::3");
/// On the other node, by a route with [`NARROW_MTU`].
pub const NARROW_POD: Host = Host("10.244.3.2", "fd00:244:3::2");
/// On the other node, with no route to it.
pub const LOST_POD: Host = Host("10.244.4.2", "fd00:244:4::2");
pub const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:244::/32"];

pub const MTU: usize = 1500;
pub const NARROW_MTU: usize = 1400;

/// Its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device(pub u8);

pub const UPLINK: Device = Device(10);
/// No route leads out of it.
pub const SECOND_UPLINK: Device = Device(11);
pub const LOCAL_POD_VETH: Device = Device(12);
pub const CLIENT_POD_VETH: Device = Device(13);

impl Device {
    pub const ALL: [Self; 4] = [UPLINK, SECOND_UPLINK, LOCAL_POD_VETH, CLIENT_POD_VETH];

    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.0]
    }

    pub fn neighbour_mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 1, self.0]
    }

    pub fn is_pod_side(self) -> bool {
        matches!(self, LOCAL_POD_VETH | CLIENT_POD_VETH)
    }
}

/// Where this thread has a bpffs of its own, after [`isolate`].
pub const BPF_ROOT: &str = "/sys/fs/bpf";

/// Moves this thread into new namespaces, and returns the network's.
pub fn isolate() -> File {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("the packet tests need root");
    mount::<str, _, str, str>(None, "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None).unwrap();
    mount::<_, _, _, str>(Some("bpf"), BPF_ROOT, Some("bpf"), MsFlags::empty(), None).expect("cannot mount a bpffs");
    for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        fs::write(format!("/proc/sys/net/{switch}"), "1").unwrap();
    }
    run_ip(&commands());
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Runs `ip` commands in this thread's namespace.
pub fn run_ip(commands: &[String]) {
    let mut ip = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().expect("cannot run `ip`");
    ip.stdin.take().unwrap().write_all(commands.join("\n").as_bytes()).unwrap();
    assert!(ip.wait().unwrap().success(), "`ip` failed on one of {commands:?}");
}

fn name(device: Device) -> String {
    format!("dev{}", device.0)
}

fn text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

pub fn neighbour(ip: IpAddr, device: Device, mac: [u8; 6]) -> String {
    format!("neighbour replace {ip} dev {} lladdr {}", name(device), text(mac))
}

fn commands() -> Vec<String> {
    let mut commands = vec!["link set lo up".to_owned()];
    for device @ Device(index) in Device::ALL {
        let (name, mac) = (name(device), text(device.mac()));
        let end = u32::from(index) + 100;
        commands.extend([
            format!("link add {name} index {index} address {mac} mtu {MTU} type veth peer name end{index} index {end}"),
            format!("link set end{index} up"),
            format!("link set {name} up"),
        ]);
    }
    for (family, subnet) in [(Family::V4, "24"), (Family::V6, "64 nodad")] {
        let (other_node, uplink) = (OTHER_NODE.ip(family), name(UPLINK));
        commands.extend([
            format!("address add {}/{subnet} dev {uplink}", NODE.ip(family)),
            format!("route add default via {}", ROUTER.ip(family)),
            format!("route add {} dev {}", LOCAL_POD.ip(family), name(LOCAL_POD_VETH)),
            format!("route add {} dev {}", CLIENT_POD.ip(family), name(CLIENT_POD_VETH)),
            format!("route add {} via {other_node} mtu lock {NARROW_MTU}", NARROW_POD.ip(family)),
            format!("route add unreachable {}", LOST_POD.ip(family)),
        ]);
        let neighbours =
            [(ROUTER, UPLINK), (OTHER_NODE, UPLINK), (LOCAL_POD, LOCAL_POD_VETH), (CLIENT_POD, CLIENT_POD_VETH)];
        commands.extend(neighbours.map(|(host, device)| neighbour(host.ip(family), device, device.neighbour_mac())));
    }
    commands
}
