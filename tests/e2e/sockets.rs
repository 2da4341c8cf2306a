//! Clients whose sockets the cgroup hooks see: pods, and the node itself.

use shunt_lab::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(every_frontend_reaches_every_backend).also_offloaded()]
}

fn every_frontend_reaches_every_backend(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1, &lab.n3]).load_balancer(&lab.n3).create();
    for family in FAMILIES {
        for client in [&lab.client, &lab.n1] {
            for frontend in [
                web.cluster_ip(family),
                web.external_ip(family),
                web.load_balancer(family),
                web.node_port(&lab.n1, family),
            ] {
                client.reaches(frontend, &["a1", "a2", "n1", "n3"]);
            }
        }
    }
}
