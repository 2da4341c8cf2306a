//! Texts that a generator gone wrong could write.

use shunt_services::NodeView;

use crate::{options, refusal};

const HEAD: &str = "kind: Service\nmetadata:\n  name: web\n";

fn numbered(count: usize, each: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(each)).join(", ")
}

#[track_caller]
fn assert_refused(text: &str, limit: &str) {
    let error = refusal(text);
    assert!(error.contains(limit) && error.len() < 1100, "{error}");
}

#[test]
fn aliases_cannot_multiply_a_file() {
    let long = "x".repeat(500_000);
    let aliased = |count| format!("  annotations: {{long: &t {long}, {}}}\n", numbered(count, |n| format!("k{n}: *t")));
    assert_refused(&(HEAD.to_owned() + &aliased(5000)), "aliases add more to this file than the limit of 16 MiB");

    let modest = HEAD.to_owned() + &aliased(20);
    NodeView::from_manifests(&modest, &options()).unwrap();
    assert_refused(&format!("{modest}---\n{modest}"), "the limit of 16 MiB");

    let levels = (1..11).map(|n| format!("a{n}: &a{n} [{}]\n", numbered(9, |_| format!("*a{}", n - 1))));
    assert_refused(
        &format!("{HEAD}a0: &a0 [x, x]\n{}", String::from_iter(levels)),
        "anchors hold more values than the limit of 100000",
    );

    let copies = format!("- &w {{kind: Widget, spec: [{}]}}\n{}", "0,".repeat(10_000), "- *w\n".repeat(101));
    assert_refused(&copies, "aliases add more values to this document than the limit of 1000000");
}

#[test]
fn a_long_list_may_share_a_template() {
    let items = "- {<<: *widget}\n".repeat(51_000);
    let web = "- {kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.1}}";
    let view = NodeView::from_manifests(&format!("- &widget {{kind: Widget}}\n{items}{web}"), &options()).unwrap();
    assert_eq!(view.service_names().count(), 1);
}

#[test]
fn nesting_has_a_limit() {
    let nested = |open: &str, close: &str, depth| format!("{}1{}", open.repeat(depth), close.repeat(depth));
    for depth in [101, 100_000] {
        for value in [nested("[", "]", depth), nested("{\"a\":", "}", depth), nested("{\"items\":[", "]}", depth)] {
            assert_refused(&value, "the limit of 100 levels");
            assert_refused(&format!("{HEAD}spec: {value}"), "the limit of 100 levels");
        }
    }
    NodeView::from_manifests(&format!("kind: Widget\nspec: {}", nested("{a: ", "}", 99)), &options()).unwrap();
}

#[test]
fn one_object_has_a_limit_and_a_list_has_none() {
    let widget = |values| format!(r#"{{"kind":"Widget","spec":[{}0]}}"#, "0,".repeat(values));
    assert_refused(&widget(1_000_000), "more values than the limit of 1000000");
    let list = format!(r#"{{"items":[{0},{0}],"kind":"List"}}"#, widget(600_000));
    NodeView::from_manifests(&list, &options()).unwrap();
}

#[test]
fn a_long_value_gives_a_short_message() {
    let long = "x".repeat(100_000);
    assert_refused(&format!("{HEAD}spec: {{clusterIP: {long}}}"), "spec.clusterIP: ");
    assert_refused(&HEAD.replace("web", &long), "metadata.name: it is longer than the limit of 253 characters");
}
