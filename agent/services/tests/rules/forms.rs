//! Manifests as people save them.

use serde_json::{Value, json};
use shunt_services::NodeView;

use crate::{endpoint, get, options, service, slice, view, with};

const YAML: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.1
  ports:
  - port: 80
    targetPort: http
---
addressType: IPv4
apiVersion: discovery.k8s.io/v1
endpoints:
- addresses: [10.0.0.1]
  nodeName: there
kind: EndpointSlice
metadata:
  creationTimestamp: null
  labels:
    kubernetes.io/service-name: web
  name: web-1
ports:
- port: 8080
";

const OTHER_KINDS: &str = "\
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.99}
---
spec: {ports: {1: one}, type: [odd]}
endpoints: 3
kind: Widget
apiVersion: example.com/v1
items: 7
---
apiVersion: v1
kind: ConfigMap
metadata: {name: web, labels: {app: a, app: a}}
odd: [!Ref tagged, !!binary aGk=, 12e345, .nan, 99999999999999999999999, {[a]: b, ~: c, 1: d}]
data:
  nested.yaml: |
    ---
    kind: Service
---
apiVersion: v1
kind: Pod
---
apiVersion: v1
kind: ServiceAccount
---
replicaCount: 3
---
";

fn objects() -> [Value; 2] {
    [service("web", json!({})), slice("web-1", "web", json!([endpoint("10.0.0.1", "")]))]
}

fn list_of(documents: &str) -> String {
    let items = documents.split("---\n").map(|document| format!("- {}\n", document.trim_end().replace('\n', "\n  ")));
    format!("apiVersion: v1\nitems:\n{}kind: List\nmetadata:\n  resourceVersion: \"\"\n", items.collect::<String>())
}

#[test]
fn every_form_gives_the_same_view() {
    let [web, backends] = objects();
    let untyped = |object: &Value| {
        let mut fields = object.as_object().unwrap().clone();
        fields.retain(|key, _| key != "kind" && key != "apiVersion");
        Value::from(fields)
    };
    let (bare_web, bare_backends) = (untyped(&web), untyped(&backends));
    let older = with(web.clone(), json!({"spec": {"clusterIP": "10.96.0.99"}}));
    let forms = [
        YAML.to_owned(),
        YAML.replace('\n', "\r\n"),
        format!("\u{feff}{}", YAML.replace("---\n", "\u{feff}---\n")),
        format!("%YAML 1.2\n---\n# nothing\n--- # web\n{}...\n---\n~\n", YAML.replace("80\n", "80 # port\n")),
        format!("{OTHER_KINDS}{YAML}---\n{OTHER_KINDS}"),
        YAML.replace(
            "  name: web\n",
            "  name: &name web\n  labels: {app: *name, version: 1.10, canary: no, empty: }\n",
        ),
        list_of(YAML),
        YAML.replace("  - port: 80\n", &format!("{0}  -\n{0}    port: 80\n", "  # a note\n".repeat(500))),
        format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": [web, backends]})),
        format!("{web}\n{backends}\n"),
        format!("{web}\r\n{backends}").replace('{', "{\t"),
        YAML.replace("  clusterIP", "  type: ''\n  sessionAffinity: ''\n  clusterIP")
            .replace("80\n", "80\n@protocol: \"\"\n")
            .replacen('@', "    ", 1)
            .replace('@', "  ")
            .replace("IPv4", "''"),
        YAML.replace("  name: web\n", "  name: old\n  name: web\n  labels: {app: a, app: a}\n"),
        format!("{web}\n{backends}").replace(r#""port":80}"#, r#""port":1,"port":80}"#),
        YAML.replace("- port: 8080", "- <<: [{port: 8080}, {port: 1}]"),
        format!("{older}\n---\n{web}\n--- {backends}"),
        format!("{older}\n{web}\n---\n{}", YAML.split_once("---\n").unwrap().1),
        YAML.replace("apiVersion", "\"apiVersion\""),
        format!("[\n{web}, # a comment\n{backends},\n]"),
        format!(
            r#"{{"kind":"ServiceList","items":[{bare_web}]}} {{"items":[{bare_backends}],"kind":"EndpointSliceList"}}"#
        ),
        format!(
            "{{kind: Service, metadata: {{name: web}},\n\
             spec: {{clusterIPs: [10.96.0.1], ports: [{{port: 80}}]}}}}\n---\n{backends}"
        ),
    ];
    let expected = get(&view(&objects()), "web");
    assert_eq!(expected.ports[0].endpoints.len(), 1);
    for form in forms {
        let view = NodeView::from_manifests(&form, &options()).unwrap_or_else(|error| panic!("{error} in\n{form}"));
        assert_eq!(get(&view, "web"), expected, "{form}");
    }
}

#[test]
fn a_broken_text_names_the_line_and_changes_nothing() {
    let json = format!("{:#}", objects()[0]);
    let table = [
        (YAML.replace("port: 80\n", "port: eighty\n"), 8, "number"),
        (YAML.replace("port: 8080", "port: 80800"), 23, "number"),
        (YAML.replace("10.96.0.1", "10.96.0.x"), 6, "\"10.96.0.x\" is not an IP address"),
        (
            YAML.replace("targetPort: http", "protocol: tcp"),
            9,
            "spec.ports[0].protocol: \"tcp\" is none of TCP, UDP, SCTP",
        ),
        (YAML.replace("  nodeName", "\tnodeName"), 15, "tab"),
        (YAML.replace("kind: Service\n", ""), 1, "no `kind`"),
        (YAML.replace("  name: web-1\n", ""), 11, "no `metadata.name`"),
        (YAML.replace("  name: web\n", "  name: a/b\n"), 4, "\"a/b\" is no valid name"),
        (YAML.replace("kind: Service", "kind: service"), 1, "needs `apiVersion: v1` and `kind: Service`"),
        (YAML.replace("kind: Service", "kind: Servcie"), 1, "needs `apiVersion: v1` and `kind: Service`"),
        (YAML.replace("apiVersion: v1", "apiVersion: core/v1"), 1, "needs `apiVersion: v1`"),
        (YAML.replace("k8s.io/v1", "k8s.com/v1"), 11, "needs `apiVersion: discovery.k8s.io/v1`"),
        (list_of(YAML).replace("items:", "item:"), 2, "item: unknown field; a list has `items`"),
        (format!("{json}\n---\n{}", YAML.replace("  nodeName", "\tnodeName")), 31, "tab"),
        (YAML.replace("discovery.k8s.io/v1", "v1"), 11, "needs `apiVersion: discovery.k8s.io/v1`"),
        (YAML.replace("---\n", ""), 15, "is a `---` missing"),
        (format!("{json}\n{}", json.replace("80", "80,")), 27, "key must be a string"),
        (list_of(&YAML.replace("port: 80\n", "port: eighty\n")), 10, "number"),
        (json.replace("80", "\"80\""), 11, "\"80\""),
        (format!("# first\n---\n{}", &json[..json.find("\"spec").unwrap()]), 3, "unclosed bracket"),
        (json[..json.find("\"spec").unwrap()].to_owned(), 7, "EOF"),
        ("just words".to_owned(), 1, "a Kubernetes object"),
    ];
    let mut view = view(&objects());
    let before = get(&view, "web");
    let wrong = table.iter().filter_map(|(text, line, cause)| {
        let error = view.replace_manifests(text).unwrap_err().to_string();
        let is_right = error.starts_with(&format!("manifests:{line}: ")) && error.contains(cause);
        (!is_right).then(|| format!("expected line {line} and {cause:?}, found: {error}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
    assert_eq!(get(&view, "web"), before);
}
