//! The words in an object that this version does not know, and what is done about each.

use super::{
    choice::{Choice, Words},
    wire::Object,
};

pub struct UnknownWord {
    /// As in `spec.ports[1].protocol`.
    pub field: String,
    pub complaint: String,
    /// What the decoder does instead, which is what kube-proxy does.
    pub outcome: &'static str,
}

pub fn unknown_words(object: &Object) -> Vec<UnknownWord> {
    let mut found = Found::default();
    found.check(format_args!("addressType"), &object.address_type, "the slice is not used");
    for (index, port) in object.ports.iter().flatten().enumerate() {
        found.check(format_args!("ports[{index}].protocol"), &port.protocol, "the port is not used");
    }
    for (outer, subset) in object.subsets.iter().flatten().enumerate() {
        for (index, port) in subset.ports.iter().flatten().enumerate() {
            let field = format_args!("subsets[{outer}].ports[{index}].protocol");
            found.check(field, &port.protocol, "the port is not used");
        }
    }
    if let Some(spec) = &object.spec {
        found.check(format_args!("spec.type"), &spec.r#type, "the Service's addresses and ports are served");
        found.check(format_args!("spec.sessionAffinity"), &spec.session_affinity, "None applies");
        found.check(format_args!("spec.internalTrafficPolicy"), &spec.internal_traffic_policy, "Cluster applies");
        found.check(format_args!("spec.externalTrafficPolicy"), &spec.external_traffic_policy, "Cluster applies");
        for (index, port) in spec.ports.iter().flatten().enumerate() {
            found.check(format_args!("spec.ports[{index}].protocol"), &port.protocol, "the port is not served");
        }
    }
    for (index, ingress) in object.ingress().iter().enumerate() {
        let field = format_args!("status.loadBalancer.ingress[{index}].ipMode");
        found.check(field, &ingress.ip_mode, "the address is not served");
    }
    found.0
}

#[derive(Default)]
struct Found(Vec<UnknownWord>);

impl Found {
    fn check<T: Words>(&mut self, field: std::fmt::Arguments<'_>, choice: &Choice<T>, outcome: &'static str) {
        self.0.extend(choice.complaint().map(|complaint| UnknownWord { field: field.to_string(), complaint, outcome }));
    }
}
