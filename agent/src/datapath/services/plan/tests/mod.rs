//! The planner against maps in memory: golden dumps, and properties under random change and failure.

mod fake_maps;
mod golden;
mod large;
mod properties;

use fake_maps::FakeMaps;
use proptest::test_runner::{Config, RngSeed};
use shunt_services::{EndpointGroup, NodeView, Options, ServiceName};

use super::{Balancing, Desired, Plan, Planner};
use crate::datapath::{options::SizeOverrides, sizes::Sizes};

pub(super) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn roomy() -> Sizes {
    Sizes::for_machine(0, 1, &SizeOverrides::default())
}

fn view(manifests: &str) -> NodeView {
    let mut options = Options::new("here");
    options.annotation_prefix = Some("shunt.dev/".into());
    options.weight_annotation = Some("shunt.dev/weight".into());
    NodeView::from_manifests(manifests, &options).unwrap()
}

fn desired(view: &NodeView, name: &ServiceName) -> Desired {
    view.outline(name).map_or_else(Desired::default, |outline| {
        let groups: Vec<_> = outline.groups.iter().map(EndpointGroup::endpoints).collect();
        Desired::new(&outline, &groups, Balancing::default().annotated(&outline.annotations, drop))
    })
}

fn plan<'a>(planner: &mut Planner, view: &NodeView, names: impl IntoIterator<Item = &'a ServiceName>) -> Plan {
    let mut plan = Plan::default();
    for name in names {
        planner.update(&mut plan, name, desired(view, name));
    }
    plan
}

/// What an agent does when it starts. Returns the number of writes too.
fn sync_all(maps: &mut FakeMaps, view: &NodeView, limits: Sizes) -> (Planner, usize) {
    let mut planner = Planner::adopt(limits, maps).unwrap();
    let mut names: Vec<_> = view.service_names().collect();
    names.sort();
    let writes = plan(&mut planner, view, names);
    writes.apply(maps).unwrap();
    let orphans = planner.prune();
    orphans.apply(maps).unwrap();
    (planner, writes.len() + orphans.len())
}

fn fresh(view: &NodeView) -> FakeMaps {
    let mut maps = FakeMaps::default();
    sync_all(&mut maps, view, roomy());
    maps
}
