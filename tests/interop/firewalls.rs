//! The firewalls that distributions ship.

use shunt_lab::*;

use crate::{
    compare::{compare, setting},
    root::Root,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(ufw).once(), scenario!(firewalld).on(Wiring::OVERLAY), scenario!(fail2ban).once()]
}

const NODES: [&str; 2] = ["192.0.2.0/24", "2001:db8:2::/64"];
const SERVICES: [&str; 2] = ["10.96.0.0/12", "fd00:10:96::/108"];

fn ufw(lab: &Lab) {
    let root = Root::new(&lab.n1);
    root.run("cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw");
    let (outside, cluster) = (lab.outside.addresses, [POD_CIDRS, NODES].concat().join(" "));
    let reset = |rules: &str| {
        root.run(&format!(
            "for file in user user6; do cp /usr/share/ufw/iptables/$file.rules /etc/ufw; done
             for range in {cluster}; do ufw allow from $range; ufw route allow from $range; done
             {rules}
             ufw --force enable; ufw reload"
        ));
    };
    let allow = format!("for ip in {} {}; do ufw route allow from $ip; done", outside.v4, outside.v6);
    let settings =
        [setting("the cluster is allowed", || reset("")), setting("the outside client too", || reset(&allow))];
    compare(lab, "iptables", &FAMILIES, &settings);
}

fn firewalld(lab: &Lab) {
    let root = Root::new(&lab.n1);
    root.run(
        "mkdir -p /run/dbus /var/log; echo messagebus:x:100:100::/:/usr/bin/false >> /etc/passwd
         echo messagebus:x:100: >> /etc/group; dbus-uuidgen --ensure=/etc/machine-id",
    );
    let _bus = root.start("dbus", "dbus-daemon --system --nofork --nopidfile --nosyslog");
    wait_until("D-Bus", || root.try_run("test -S /run/dbus/system_bus_socket").code == Some(0));
    let daemon = root.start("firewalld", "firewalld --nofork --nopid --log-target console");
    wait_until("firewalld", || {
        daemon.assert_running();
        root.try_run("firewall-cmd --state").code == Some(0)
    });
    let trusted = [POD_CIDRS, NODES, SERVICES].concat().into_iter().map(|range| format!("--add-source={range} "));
    root.run(&format!("firewall-cmd --permanent --zone=trusted {}", String::from_iter(trusted)));
    // A reload replaces the rules under the running proxy.
    let reload = |change: &str| drop(root.run(&format!("firewall-cmd --reload; {change}")));
    let Addresses { v4, v6 } = lab.outside.addresses;
    let ban = format!(
        "firewall-cmd --direct --add-rule ipv4 mangle PREROUTING 0 -s {v4} -j DROP
         firewall-cmd --direct --add-rule ipv6 mangle PREROUTING 0 -s {v6} -j DROP"
    );
    let settings =
        [setting("the cluster is trusted", || reload("")), setting("the outside client is banned", || reload(&ban))];
    compare(lab, "nftables", &FAMILIES, &settings);
}

fn fail2ban(lab: &Lab) {
    let root = Root::new(&lab.n1);
    root.write("/var/log/web.log", "");
    root.run("rm /etc/fail2ban/jail.d/*; mkdir -p /run/fail2ban /var/lib/fail2ban");
    let jail = |hook| {
        format!(
            "[{hook}]\nenabled = true\nfilter = sshd\nbackend = polling\nlogpath = /var/log/web.log\n\
             action = nftables[name={hook}, type=allports, protocol=\"tcp,udp\", table=f2b-{hook}, chain_hook={hook}]\n"
        )
    };
    const HOOKS: [&str; 3] = ["prerouting", "forward", "input"];
    root.write("/etc/fail2ban/jail.local", HOOKS.map(jail).concat());
    let daemon = root.start("fail2ban", "fail2ban-server -f --logtarget stdout start");
    wait_until("fail2ban's jails", || {
        daemon.assert_running();
        root.try_run("fail2ban-client status input").code == Some(0)
    });
    let ban = |hook: &str, hosts: &[&Host]| {
        let ips = hosts.iter().flat_map(|host| FAMILIES.map(|family| host.ip(family).to_string()));
        let ips = Vec::from_iter(ips);
        root.run(&format!(
            "fail2ban-client unban --all; for ip in {}; do fail2ban-client set {hook} banip $ip; done",
            ips.join(" ")
        ));
        wait_until("the bans", || {
            ips.iter().all(|ip| root.run(&format!("nft list table inet f2b-{hook} || true")).contains(ip))
        });
    };
    let settings = [
        setting("no ban", || ban("input", &[])),
        setting("the outside client, when forwarded", || ban("forward", &[&lab.outside])),
        setting("two pods, on arrival", || ban("prerouting", &[&lab.client, &lab.vm])),
    ];
    compare(lab, "nftables", &FAMILIES, &settings);
}
