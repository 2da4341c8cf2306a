//! The program behind `cargo xtask demo`: real agents and real connections, with no cluster.

use std::{collections::BTreeMap, fs, net::SocketAddr};

use clap::{
    Parser,
    builder::styling::{AnsiColor, Style},
};
use shunt_lab::*;

#[derive(Parser)]
struct Options {
    /// Open a shell on the first node at the end
    #[arg(long)]
    shell: bool,
}

const CONNECTIONS: usize = 300;

const MAP: &str = "    outside ── router ──┬── n1 ── pods client, a1
                        ├── n2 ── pod a2
                        └── n3 ── pod a3";

fn main() {
    let options = Options::parse();
    isolate();

    heading("Three nodes in network namespaces, each with a shunt agent that reads Services from files");
    println!("{MAP}");
    let mut lab = Lab::new(Wiring::ROUTED, Source::Manifests);
    lab.use_proxies(Some(&ProxySpec::shunt()));

    let web = lab.service(&[&lab.a1, &lab.a2, &lab.a3]).name("web").only(V4).load_balancer(&lab.n1).create();
    cluster_ip(&lab, &web);
    node_port(&lab, &web);
    direct_server_return(&lab, &web);
    dead_backend(&lab);
    crash(&lab, &web);

    if options.shell {
        shell(&lab, &web);
    }
    println!("\nDone. The namespaces and all that ran in them end here.");
}

fn cluster_ip(lab: &Lab, web: &Service) {
    let dial = lab.client.dial(web.cluster_ip(V4));
    heading(&format!("A pod opens {CONNECTIONS} connections to the ClusterIP {}", dial.to));
    show_spread(dial);

    heading("a1 is removed from the EndpointSlice, and the pod opens as many again");
    web.set_backends(&[&lab.a2, &lab.a3]);
    show_spread(dial);
}

fn node_port(lab: &Lab, web: &Service) {
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    heading(&format!("An outside client uses the NodePort {} on n1, which now has no backend", dial.to));
    show_spread(dial);
}

fn direct_server_return(lab: &Lab, web: &Service) {
    let dial = lab.outside.dial(web.load_balancer(V4));
    heading(&format!("The outside client fetches 1 MiB from the load-balancer address {}, routed to n1", dial.to));
    show_way_back(lab, dial);

    heading("The same with direct server return (the annotation shunt.dev/forwarding: dsr)");
    web.change(|web| web.annotate("forwarding", "dsr"));
    wait_until("the agents to learn of each other", || {
        (0..10).all(|_| dial.impatient().try_tcp().is_ok_and(|stream| stream.reply.client.ip() == lab.outside.ip(V4)))
    });
    show_way_back(lab, dial);
}

fn dead_backend(lab: &Lab) {
    heading("a2 dies, but Kubernetes still lists it as ready. A pod and an outside client connect 90 times each");
    let cases = [("Without failover, as with kube-proxy", "false"), ("With failover, the default", "true")];
    let services = cases.map(|(_, failover)| {
        lab.service(&[&lab.a1, &lab.a2, &lab.a3]).only(V4).node_port().annotate("failover", failover).create()
    });
    // Only now, since `create` waits for an answer from a2.
    let _dead = lab.a2.firewall("filter hook input priority 0", &["meta l4proto tcp reject with tcp reset"]);
    for ((label, failover), service) in cases.into_iter().zip(&services) {
        let dials = [lab.client.dial(service.cluster_ip(V4)), lab.outside.dial(service.node_port(&lab.n1, V4))];
        let [inside, outside] = dials.map(|dial| (0..90).filter(|_| dial.try_tcp().is_err()).count());
        println!("    {label}: {inside} of the pod's fail, and {outside} of the outside client's");
        if failover == "true" {
            wait_until("the node's probes to convict a2", || lab.proxy(&lab.n1).metric("shunt_ejected_backends") > 0.0);
            let listing = lab.proxy(&lab.n1).cli(&format!("services {} --protocol tcp", service.name)).success();
            listing.split("\n\n").skip(1).flat_map(str::lines).for_each(|line| println!("    {line}"));
        }
    }
}

fn crash(lab: &Lab, web: &Service) {
    heading("Every agent is killed with SIGKILL. The kernel goes on serving");
    lab.proxies.iter().for_each(Proxy::kill);
    show_spread(lab.client.dial(web.cluster_ip(V4)));
}

fn show_spread(dial: Dial) {
    let mut answers = BTreeMap::from(["a1", "a2", "a3"].map(|pod| (pod.to_owned(), 0)));
    for _ in 0..CONNECTIONS {
        *answers.entry(dial.tcp().reply.backend).or_default() += 1;
    }
    for (pod, count) in answers {
        bar(&pod, count, CONNECTIONS);
    }
}

/// Shows whom the backend saw, and from which node's MAC address the router received the replies.
fn show_way_back(lab: &Lab, dial: Dial) {
    let client = lab.outside.ip(V4);
    let counters = lab.nodes().map(|node| lab.router.count_replies(node, client));
    let stream = dial.tcp();
    stream.echo(1 << 20);

    let Reply { backend, client: seen } = &stream.reply;
    let whose = if seen.ip() == client { "the client's own address" } else { "the entry node's address" };
    println!("    {backend} answered, and saw {}: {whose}.", seen.ip());
    println!("    Reply packets that the router got from each node:");
    let packets = counters.map(|counter| counter.packets() as usize);
    for (node, count) in lab.nodes().into_iter().zip(packets) {
        bar(&node.name, count, packets.iter().sum());
    }
}

fn shell(lab: &Lab, web: &Service) {
    lab.proxies.iter().for_each(Proxy::restart);
    let spaced = |address: SocketAddr| format!("{} {}", address.ip(), address.port());
    let (cluster_ip, manifests) = (web.cluster_ip(V4), lab.store.manifests());
    heading("The agents run again, and this is a shell on n1. Try:");
    for (command, effect) in [
        ("shunt services".into(), "what the agent has programmed"),
        (format!("shunt explain {cluster_ip}"), "which backends that address has, and why"),
        (format!("ask n1 {}", spaced(cluster_ip)), "connect from a host: who answers, and whom it sees"),
        (format!("ask outside {}", spaced(web.load_balancer(V4))), "the same through DSR"),
        ("ls".into(), "the manifests: edit one, and the agents follow"),
        ("exit".into(), "remove everything"),
    ] {
        println!("    {command:<32}{effect}");
    }

    let startup = lab_dir().join("bashrc");
    let functions = r#"
        PS1='n1 \W# '
        HISTFILE=
        shunt() { "$SHUNT_BIN" "$@"; }
        ask() { ip netns exec "$1" timeout 3 bash -c "head -c 64 < /dev/tcp/$2/$3" && echo; }
    "#;
    fs::write(&startup, functions).unwrap();
    let mut bash = lab.n1.command("bash");
    bash.arg("--rcfile").arg(startup).current_dir(manifests).env("SHUNT_BIN", shunt_binary());
    bash.env("SHUNT_CGROUP_ROOT", lab.n1.cgroup_root()).env("SHUNT_BPF_ROOT", lab.n1.bpf_root());
    bash.env("SHUNT_RUN_DIR", lab.n1.run_dir()).status().expect("bash");
}

fn heading(text: &str) {
    const BOLD: Style = Style::new().bold();
    anstream::println!("\n{BOLD}{text}{BOLD:#}");
}

fn bar(label: &str, count: usize, total: usize) {
    const GREEN: Style = AnsiColor::Green.on_default();
    anstream::println!("    {label} {count:>5} {GREEN}{}{GREEN:#}", "█".repeat((50 * count).div_ceil(total.max(1))));
}
