//! Where a Kubernetes object belongs.

use serde_json::Value;

pub(crate) fn identity(object: &Value) -> [&str; 3] {
    let metadata = &object["metadata"];
    [&object["kind"], &metadata["namespace"], &metadata["name"]].map(|field| field.as_str().unwrap_or_default())
}

/// The paths of the object's collection and of the object.
pub(crate) fn api_paths(object: &Value) -> (String, String) {
    let [kind, namespace, name] = identity(object);
    let collection = match kind {
        "Node" => "/api/v1/nodes".into(),
        "Service" => format!("/api/v1/namespaces/{namespace}/services"),
        "EndpointSlice" => format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"),
        _ => panic!("the store does not keep objects of kind {kind:?}"),
    };
    let path = format!("{collection}/{name}");
    (collection, path)
}
