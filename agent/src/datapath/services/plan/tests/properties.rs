use proptest::{collection::vec, option, prelude::*, sample::Index};
use serde_json::{Value, json};

use super::{FakeMaps, fresh, plan, roomy, seeded, sync_all, view};

/// Few addresses and ports, so that Services often fight over them.
#[derive(Clone, Debug)]
struct Spec {
    cluster_ip: u8,
    node_port: Option<u16>,
    balancer: Option<(u8, Vec<u8>)>,
    is_local: [bool; 2],
    is_udp: bool,
    /// The target of a second port. If that is the first one's too, they share a table.
    second_target: Option<u16>,
    algorithm: &'static str,
    forwarding: &'static str,
    /// The address, its weight and whether it is ready.
    endpoints: Vec<(u8, u16, bool)>,
}

fn endpoint() -> impl Strategy<Value = (u8, u16, bool)> {
    (0..12_u8, prop_oneof![12 => Just(1), 1 => Just(3), 1 => Just(0)], prop::bool::weighted(0.85))
}

fn spec() -> impl Strategy<Value = Spec> {
    let algorithm =
        prop_oneof![8 => Just("random"), 1 => Just("maglev"), 1 => Just("source-hash"), 1 => Just("round-robin")];
    let frontends = (0..5_u8, option::of(30_000..30_003_u16), option::of((0..3_u8, vec(0..4_u8, 0..3))));
    (
        frontends,
        (any::<[bool; 2]>(), any::<bool>(), option::weighted(0.3, 8080..8082_u16)),
        algorithm,
        prop_oneof![Just("snat"), Just("dsr")],
        vec(endpoint(), 0..7),
    )
        .prop_map(
            |(
                (cluster_ip, node_port, balancer),
                (is_local, is_udp, second_target),
                algorithm,
                forwarding,
                endpoints,
            )| Spec {
                cluster_ip,
                node_port,
                balancer,
                is_local,
                is_udp,
                second_target,
                algorithm,
                forwarding,
                endpoints,
            },
        )
}

#[derive(Clone, Debug)]
enum Change {
    Service(Option<Spec>),
    AddEndpoint((u8, u16, bool)),
    RemoveEndpoint(Index),
}

type Cluster = [Option<Spec>; 4];

/// Each step changes a few Services at once.
fn history() -> impl Strategy<Value = Vec<Cluster>> {
    let change = prop_oneof![
        option::weighted(0.8, spec()).prop_map(Change::Service),
        endpoint().prop_map(Change::AddEndpoint),
        any::<Index>().prop_map(Change::RemoveEndpoint),
    ];
    vec(vec((0..4_usize, change), 1..4), 2..10).prop_map(|steps| {
        let mut cluster = Cluster::default();
        let mut apply = |changes: Vec<(usize, Change)>| {
            for (which, change) in changes {
                match (change, &mut cluster[which]) {
                    (Change::Service(spec), slot) => *slot = spec,
                    (Change::AddEndpoint(endpoint), Some(spec)) => spec.endpoints.push(endpoint),
                    (Change::RemoveEndpoint(at), Some(spec)) if !spec.endpoints.is_empty() => {
                        spec.endpoints.remove(at.index(spec.endpoints.len()));
                    }
                    _ => {}
                }
            }
            cluster.clone()
        };
        steps.into_iter().map(&mut apply).collect()
    })
}

fn manifests(cluster: &Cluster) -> String {
    let items: Vec<Value> = cluster
        .iter()
        .enumerate()
        .flat_map(|(nth, spec)| spec.iter().flat_map(move |spec| objects(nth, spec)))
        .collect();
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

fn objects(nth: usize, spec: &Spec) -> Vec<Value> {
    let (name, protocol) = (format!("s{nth}"), if spec.is_udp { "UDP" } else { "TCP" });
    let [internal, external] = spec.is_local.map(|is_local| if is_local { "Local" } else { "Cluster" });
    let ranges: Vec<_> =
        spec.balancer.iter().flat_map(|(_, ranges)| ranges).map(|n| format!("198.51.{n}.0/24")).collect();
    let ingress: Vec<_> = spec.balancer.iter().map(|(n, _)| json!({"ip": format!("203.0.113.{n}")})).collect();
    let mut ports = vec![json!({"name": "a", "port": 80, "protocol": protocol, "nodePort": spec.node_port})];
    ports.extend(spec.second_target.map(|_| json!({"name": "b", "port": 81, "protocol": protocol})));
    let targets = [("a", 8080), ("b", spec.second_target.unwrap_or(1))];
    let targets = targets.map(|(name, port)| json!({"name": name, "port": port, "protocol": protocol}));
    let service = json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"name": name, "annotations": {"shunt.dev/algorithm": spec.algorithm, "shunt.dev/forwarding": spec.forwarding, "shunt.dev/failover": "true"}},
        "spec": {
            "type": "LoadBalancer", "clusterIP": format!("10.96.0.{}", spec.cluster_ip + 1), "loadBalancerSourceRanges": ranges,
            "internalTrafficPolicy": internal, "externalTrafficPolicy": external,
            "ports": ports,
        },
        "status": {"loadBalancer": {"ingress": ingress}},
    });
    let slice = |weight: u16| {
        let endpoint = |&(n, _, ready): &(u8, u16, bool)| {
            let node = if n % 2 == 0 { "here" } else { "there" };
            json!({"addresses": [format!("10.244.{nth}.{}", n + 1)], "nodeName": node, "conditions": {"ready": ready},
                "hints": {"forNodes": [{"name": if nth == 0 { node } else { "here" }}]},
            })
        };
        let endpoints: Vec<_> = spec.endpoints.iter().filter(|endpoint| endpoint.1 == weight).map(endpoint).collect();
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {
                "name": format!("{name}-{weight}"), "labels": {"kubernetes.io/service-name": name},
                "annotations": {"shunt.dev/weight": weight.to_string()},
            },
            "ports": targets, "endpoints": endpoints,
        })
    };
    vec![service, slice(0), slice(1), slice(3)]
}

fn damage<K: Ord + Copy, V>(map: &mut std::collections::BTreeMap<K, V>, at: Index, change: Option<fn(&mut V)>) {
    let Some(&key) = map.keys().nth(at.index(map.len().max(1))) else { return };
    match change {
        Some(change) => map.get_mut(&key).into_iter().for_each(change),
        None => drop(map.remove(&key)),
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn any_sequence_of_deltas_ends_in_the_maps_of_a_fresh_sync(history in history()) {
        let (mut view, mut maps) = (view(&manifests(&Cluster::default())), FakeMaps::default());
        let (mut planner, _) = sync_all(&mut maps, &view, roomy());
        for cluster in &history {
            let delta = view.replace_manifests(&manifests(cluster)).unwrap();
            plan(&mut planner, &view, &delta.services).apply(&mut maps).unwrap();
            prop_assert_eq!(maps.dump(), fresh(&view).dump());
            prop_assert!(planner.agrees_with(&maps).unwrap());
            prop_assert_eq!(sync_all(&mut maps.clone(), &view, roomy()).1, 0, "a restart rewrites something");
        }
    }

    #[test]
    fn damage_to_any_map_is_noticed_and_repaired(history in history(), harms in vec((0..12_u8, any::<Index>()), 1..4)) {
        let view = view(&manifests(history.last().unwrap()));
        let mut maps = FakeMaps::default();
        let (planner, _) = sync_all(&mut maps, &view, roomy());
        let (whole, before) = (maps.dump(), maps.clone());
        for (harm, at) in harms {
            match harm {
                0 => damage(&mut maps.frontends, at, None),
                1 => damage(&mut maps.frontends, at, Some(|frontend| frontend.outside.count = u32::MAX)),
                2 => damage(&mut maps.frontends, at, Some(|frontend| frontend.id += 1)),
                3 => damage(&mut maps.backends, at, None),
                4 => damage(&mut maps.backends, at, Some(|backend| backend.port.0 += 1)),
                5 => damage(&mut maps.pages, at, Some(|page| page.slots[0] ^= 1)),
                6 => damage(&mut maps.members, at, Some(|member| member.port.0 += 1)),
                7 => damage(&mut maps.members, at, None),
                8 => damage(&mut maps.ranges, at, None),
                9 => damage(&mut maps.spares, at, None),
                10 => damage(&mut maps.spares, at, Some(|spares| spares.pool.count += 1)),
                _ => damage(&mut maps.ports, at, None),
            }
        }
        prop_assert_eq!(planner.agrees_with(&maps).unwrap(), maps == before);
        sync_all(&mut maps, &view, roomy());
        prop_assert_eq!(maps.dump(), whole);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_failure_after_any_write_leaves_readers_the_old_set_or_the_new(history in history()) {
        let (mut view, mut maps) = (view(&manifests(&Cluster::default())), FakeMaps::default());
        let (mut planner, _) = sync_all(&mut maps, &view, roomy());
        for cluster in &history {
            let delta = view.replace_manifests(&manifests(cluster)).unwrap();
            let (plan, before) = (plan(&mut planner, &view, &delta.services), maps.clone());
            plan.apply(&mut maps).unwrap();
            let (old, new, whole) = (before.reach(), maps.reach(), maps.dump());
            for writes in 0..plan.len() {
                let mut torn = FakeMaps { writes_left: Some(writes), ..before.clone() };
                prop_assert!(plan.apply(&mut torn).is_err());
                let seen = torn.reach();
                for key in old.keys().chain(new.keys()) {
                    for side in 0..2 {
                        let [seen, old, new] = [&seen, &old, &new].map(|reach| reach.get(key).map(|reach| &reach[side]));
                        // A frontend that is about to leave a set may first see that set's new backends.
                        let left = before.frontends.get(key).map(|frontend| maps.set([frontend.inside, frontend.outside][side].set));
                        let is_whole = seen == old || seen == new || seen == left.as_ref().filter(|set| !set.is_empty());
                        prop_assert!(is_whole && (seen.is_some() || old.is_none() || new.is_none()), "after {writes} writes, {key:?} reaches {seen:?}");
                    }
                }
                // Tables are slow to build unoptimised, and their pages all fail alike.
                if plan.len() < 64 || writes % 16 == 0 {
                    torn.writes_left = None;
                    sync_all(&mut torn, &view, roomy());
                    prop_assert_eq!(&torn.dump(), &whole, "a restart after {} writes", writes);
                }
            }
        }
    }
}
