//! The router, which is the test's own network namespace, and the client beyond it.

use std::{net::Ipv4Addr, process::Command};

use shunt_lab::{Addresses, Host, Ran};

// `node/init.sh` has these addresses too.
pub const ROUTER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const POD_CIDR: &str = "10.244.0.0/16";
pub const SERVICE_CIDR: &str = "10.96.0.0/12";

pub const ROUTER_V6: &str = "2001:db8::1";
pub const POD_CIDR_V6: &str = "fd00:244::/48";
pub const SERVICE_CIDR_V6: &str = "fd00:96::/112";

#[track_caller]
pub fn on_router(script: &str) {
    Ran::of(Command::new("sh").args(["-ec", script])).success();
}

/// Returns the outside client.
pub fn build() -> Host {
    let outside = Host::new("outside", Addresses::new("198.51.100.16", "2001:db8:100::10"), None);
    on_router(&format!(
        "cd /proc/sys/net
         echo 1 > ipv4/ip_forward
         for device in all default; do
             echo 0 > ipv4/conf/$device/send_redirects; echo 0 > ipv4/conf/$device/rp_filter
         done
         ip link set lo up
         ip link add fabric address 02:00:00:00:02:01 up type bridge; ip address add {ROUTER}/24 dev fabric
         [ ! -e bridge/bridge-nf-call-iptables ] || echo 0 > bridge/bridge-nf-call-iptables
         ip route add blackhole {SERVICE_CIDR}
         ip link add to-outside up type veth peer name eth0 netns outside
         ip address add 198.51.100.1/24 dev to-outside"
    ));
    outside.run(&format!(
        "ip link set eth0 up; ip address add {}/24 dev eth0; ip route add default via 198.51.100.1",
        outside.addresses.v4
    ));
    outside
}
