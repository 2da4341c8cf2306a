//! A look at an agent's pinned maps and links, through bpftool.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use shunt_lab::*;

pub fn state_dir(node: &Node) -> PathBuf {
    node.bpf_root().join("shunt/default")
}

pub fn map_path(node: &Node, map: &str) -> PathBuf {
    state_dir(node).join("v3/maps").join(map)
}

#[track_caller]
fn bpftool(words: &str, path: &Path, more: &[String]) -> Ran {
    Ran::of(Command::new("bpftool").args(words.split(' ')).arg("pinned").arg(path).args(more))
}

/// Keys and values, as bpftool writes and reads their bytes.
#[track_caller]
pub fn entries(node: &Node, map: &str) -> BTreeMap<Vec<String>, Vec<String>> {
    let bytes = |field: &Value| serde_json::from_value(field.clone()).unwrap_or_default();
    let dump = bpftool("-j map dump", &map_path(node, map), &[]).json();
    dump.as_array().unwrap().iter().map(|entry| (bytes(&entry["key"]), bytes(&entry["value"]))).collect()
}

/// Whether the programs follow the connection from this port.
#[track_caller]
pub fn has_progress(node: &Node, port: u16) -> bool {
    // A record begins with its direction's tuple, whose ports follow two addresses.
    let bytes = port.to_be_bytes().map(|byte| format!("{byte:#04x}"));
    entries(node, "progress").values().any(|record| record[32..36].chunks(2).any(|one| one == bytes))
}

#[track_caller]
pub fn delete(node: &Node, map: &str, key: &[String]) {
    bpftool("map delete", &map_path(node, map), &[&["key".into()], key].concat()).success();
}

#[track_caller]
pub fn insert(node: &Node, map: &str, key: &[String], value: &[String]) {
    bpftool("map update", &map_path(node, map), &[&["key".into()], key, &["value".into()], value].concat()).success();
}

/// From now on, the kernel refuses the agent's writes to this map.
#[track_caller]
pub fn freeze(node: &Node, map: &str) {
    bpftool("map freeze", &map_path(node, map), &[]).success();
}

#[track_caller]
pub fn capacity(node: &Node, map: &str) -> u64 {
    bpftool("-j map show", &map_path(node, map), &[]).json()["max_entries"].as_u64().unwrap()
}

/// Every file below a folder.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut all: Vec<_> = entries.flat_map(|path| [files(&path), vec![path]].concat()).collect();
    all.sort();
    all
}

/// Takes all of the agent's programs off their hooks, as a careless neighbour might.
pub fn detach_everything(node: &Node) {
    for link in files(&state_dir(node).join("links")).iter().filter(|path| path.is_file()) {
        bpftool("link detach", link, &[]).success();
    }
    // On kernels without TCX they hang on clsact.
    node.run(
        "for device in $(tc qdisc | awk '$2 == \"clsact\" { print $5 }'); do tc qdisc del dev $device clsact; done",
    );
}

/// How many elements each set and map of the agent's nftables table has.
#[track_caller]
pub fn elements(node: &Node) -> BTreeMap<String, usize> {
    let table = node.try_run("nft -j list table inet shunt-default").json();
    let sets = table["nftables"].as_array().unwrap().iter().filter_map(|item| item.get("map").or(item.get("set")));
    sets.map(|set| (set["name"].as_str().unwrap().into(), set["elem"].as_array().map_or(0, Vec::len))).collect()
}

const COUNTED_FROM_TRAFFIC: [&str; 6] = ["activeConnections", "newFlows", "refusals", "timeouts", "ejected", "failing"];

/// What the maps say of Services: the same for the same cluster, however it came about.
#[track_caller]
pub fn programmed(node: &Node, agent: &Proxy) -> Value {
    let counts = ["frontends", "backends"].map(|map| entries(node, map).len());
    // What belongs to a removed backend stays until the next check.
    let mut elements = elements(node);
    elements.retain(|set, _| !set.starts_with("backends") && !set.starts_with("hairpins"));
    let mut listing = agent.cli("services -o json").json();
    for frontend in listing["frontends"].as_array_mut().unwrap() {
        for list in ["backends", "outsideBackends"] {
            for backend in frontend[list].as_array_mut().into_iter().flatten() {
                backend.as_object_mut().unwrap().retain(|field, _| !COUNTED_FROM_TRAFFIC.contains(&&**field));
            }
        }
    }
    json!({"services": listing, "entries": counts, "elements": elements})
}
