//! What an EndpointSlice says about one backend.

use serde_json::{Value, json};

use crate::{Addresses, Family, Host, Node};

/// Something that can stand behind a Service: a pod, a node (as a hostNetwork pod) or an [`Endpoint`].
pub trait Backend {
    fn endpoint(&self) -> Endpoint;
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub name: String,
    addresses: Addresses,
    fields: Value,
    pub(crate) weight: Option<u32>,
}

impl Endpoint {
    /// A ready endpoint, at which nothing need be listening.
    pub fn new(name: &str, addresses: Addresses, node_name: Option<&str>) -> Self {
        let target = json!({"kind": "Pod", "namespace": "default", "name": name});
        let fields = json!({"nodeName": node_name, "targetRef": target});
        Self { name: name.into(), addresses, fields, weight: None }.conditions(true, true, false)
    }

    pub fn unready(self) -> Self {
        self.conditions(false, false, false)
    }

    /// Shutting down, but still serving.
    pub fn terminating(self) -> Self {
        self.conditions(false, true, true)
    }

    fn conditions(mut self, ready: bool, serving: bool, terminating: bool) -> Self {
        self.fields["conditions"] = json!({"ready": ready, "serving": serving, "terminating": terminating});
        self
    }

    pub fn for_zone(mut self, zone: &str) -> Self {
        self.fields["hints"]["forZones"] = json!([{"name": zone}]);
        self
    }

    pub fn for_node(mut self, node: &str) -> Self {
        self.fields["hints"]["forNodes"] = json!([{"name": node}]);
        self
    }

    /// Puts the endpoint in a slice with this `shunt.dev/weight`.
    pub fn weight(self, weight: u32) -> Self {
        Self { weight: Some(weight), ..self }
    }

    pub(crate) fn json(&self, family: Family) -> Value {
        let mut fields = self.fields.clone();
        fields["addresses"] = json!([self.addresses.of(family)]);
        fields
    }
}

impl Backend for Endpoint {
    fn endpoint(&self) -> Endpoint {
        self.clone()
    }
}

impl Backend for Host {
    fn endpoint(&self) -> Endpoint {
        Endpoint::new(&self.name, self.addresses, self.node_name.as_deref())
    }
}

impl Backend for Node {
    fn endpoint(&self) -> Endpoint {
        Host::endpoint(self)
    }
}
