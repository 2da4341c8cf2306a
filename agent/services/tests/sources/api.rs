use std::{
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::{Value, json};
use shunt_services::{Family, Options, ServiceName};

use crate::{
    assert_quiet, changes,
    cluster::{Cluster, MOMENT, OWN_NODE, SERVICES, SLICES, node, synced, watch_query},
    mock::{self, Mock},
    outcome, service,
};

#[tokio::test]
async fn the_first_delta_waits_for_every_list_however_it_is_cut_up() {
    let Cluster { mut api, mut watcher, folder: _folder } = Cluster::start(&[], Options::new("here")).await;
    api.request(OWN_NODE).await.list(10, &[node("here")]).await;
    let mut awkward = service("a", 8080);
    awkward["metadata"]["annotations"] = json!({"note": "caf\u{e9} \"}]\\"});
    let mut malformed = service("b", 80);
    malformed["spec"]["ports"] = json!("none");
    let list = mock::list(10, &[awkward, malformed, json!(1234), service("c", 80)]);
    api.request(SERVICES).await.begin(200).await.trickle(&list).await;
    assert_quiet(&mut watcher, MOMENT).await;

    api.request(SLICES).await.begin(200).await.write(r#"{"metadata":{"resourceVersion":"10"},"items":null}"#).await;
    assert_eq!(changes(&mut watcher).await, ["a:8080", "c:80"]);
}

#[tokio::test]
async fn a_watch_skips_a_malformed_object_and_resumes_from_its_bookmark() {
    let (mut cluster, mut watch) = synced().await;
    watch.event("MODIFIED", service("a", 81)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:81"]);
    let mut malformed = service("a", 82);
    malformed["spec"]["clusterIP"] = json!("garbage");
    watch.event("MODIFIED", malformed).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:gone"]);

    // Only a bookmark's version counts. The rest may be invalid.
    watch.event("BOOKMARK", json!({"metadata": {"name": "b", "resourceVersion": "99"}, "ports": ""})).await;
    watch.write(r#"{"type":"DELETED","object":{"metadata":{"resourceVersion":"100""#).await;
    drop(watch);
    let mut watch = cluster.watch_from(99).await;
    watch.event("MODIFIED", service("a", 100)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:100"]);
    watch.event("DELETED", service("b", 101)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["b:gone"]);
}

#[tokio::test]
async fn a_relist_prunes_only_when_complete_and_never_goes_back() {
    let (mut cluster, mut watch) = synced().await;
    watch.event("ERROR", mock::status(410, "too old")).await;
    let list = mock::list(20, &[service("a", 81), service("c", 80)]);
    cluster.relist_since(10).await.begin(200).await.write(&list[..list.len() - 20]).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:81"]);

    cluster.relist_since(20).await.begin(200).await.write("{}").await;
    cluster.relist_since(20).await.fail(504, "Too large resource version").await;
    assert_quiet(&mut cluster.watcher, MOMENT).await;
    cluster.services(" HTTP").await.list(15, &[service("a", 81)]).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["b:gone"]);
    cluster.watch_from(15).await;
}

#[tokio::test]
async fn another_server_takes_over_the_watch() {
    let mut spare = Mock::start().await;
    let mut cluster = Cluster::start(&[spare.url()], Options::new("here")).await;
    let watch = cluster.sync().await;
    drop((cluster.api, watch));
    let mut watch = spare.request(&format!("{SERVICES}{}", watch_query(10))).await.begin(200).await;
    watch.event("ADDED", service("c", 80)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["c:80"]);
}

#[tokio::test]
async fn a_refused_token_is_read_again_with_or_without_a_newline() {
    let mut cluster = Cluster::start(&[], Options::new("here")).await;
    for (sent, renewed) in [("first", "second\n"), ("second", "third"), ("third", "")] {
        let request = cluster.api.request(SERVICES).await;
        assert!(request.head.contains(&format!("authorization: Bearer {sent}\r\n")), "{}", request.head);
        fs::write(cluster.folder.path().join("token"), renewed).unwrap();
        request.fail(401, "Unauthorized").await;
    }
}

#[tokio::test]
async fn requests_go_through_the_kubeconfigs_http_proxy() {
    let proxy = Mock::start().await;
    let settings = json!({"proxy-url": proxy.url().replace("//", "//user:p%40ss@")});
    let servers = vec!["http://api.invalid:8080".to_owned()];
    let mut cluster = Cluster::start_with(proxy, servers, settings, Options::new("here")).await;
    let connect = cluster.api.request("CONNECT api.invalid:8080 ").await;
    assert!(connect.head.contains("Proxy-Authorization: Basic dXNlcjpwQHNz\r\n"), "{}", connect.head);
    assert!(!connect.head.contains("Bearer"), "{}", connect.head);
    let request = connect.tunnel().await;
    assert!(request.head.starts_with("GET /api") && request.head.contains("Bearer first"), "{}", request.head);
}

#[tokio::test]
async fn requests_go_through_the_kubeconfigs_socks_proxy() {
    let proxy = Mock::start().await;
    let settings = json!({"proxy-url": proxy.url().replace("http", "socks5")});
    let servers = vec!["http://api.invalid:8080".to_owned()];
    let mut cluster = Cluster::start_with(proxy, servers, settings, Options::new("here")).await;
    let request = cluster.api.socks_request("api.invalid", 8080).await;
    assert!(request.head.starts_with("GET /api"), "{}", request.head);
}

#[tokio::test]
async fn a_silent_watch_is_opened_anew() {
    let (mut cluster, watch) = synced().await;
    assert_quiet(&mut cluster.watcher, MOMENT).await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(76)).await;
    tokio::time::resume();
    watch.closed().await;
    cluster.watch_from(10).await;
}

#[tokio::test]
async fn a_node_that_cannot_be_had_is_an_error_that_says_why() {
    let mut options = Options::new("here");
    options.node_wait = Some(Duration::from_secs(1));
    let mut missing = Cluster::start(&[], options.clone()).await;
    missing.api.request(OWN_NODE).await.list(10, &[]).await;
    let mut forbidden = Cluster::start(&[], options).await;
    forbidden.api.request(OWN_NODE).await.fail(403, "nodes is forbidden").await;

    let error = outcome(&mut missing.watcher).await.unwrap_err().to_string();
    assert_eq!(error, "gave up on Node \"here\" after 1s: the cluster has no Node of that name");
    let error = outcome(&mut forbidden.watcher).await.unwrap_err().to_string();
    assert!(
        error.ends_with(&format!("API server {}/: status 403: nodes is forbidden", forbidden.api.url())),
        "{error}"
    );
}

#[tokio::test]
async fn pod_ranges_are_awaited_and_a_deleted_node_keeps_its_addresses() {
    let mut options = Options::new("here");
    (options.needs_pod_cidrs, options.node_wait) = (true, None);
    let Cluster { mut api, mut watcher, folder: _folder } = Cluster::start(&[], options).await;
    api.request(OWN_NODE).await.list(10, &[node("here")]).await;
    api.request(SLICES).await.list(10, &[]).await;
    api.request(SERVICES).await.list(10, &[]).await;
    assert_quiet(&mut watcher, MOMENT).await;

    let (mut watch, mut ranged) = (api.request(OWN_NODE).await.begin(200).await, node("here"));
    ranged["spec"] = json!({"podCIDRs": ["10.244.1.0/24"]});
    watch.event("MODIFIED", ranged.clone()).await;
    assert!(outcome(&mut watcher).await.unwrap().node);
    let before = watcher.view().read().node().clone();
    assert!(before.eligible && before.pod_cidrs.len() == 1);

    watch.event("DELETED", ranged).await;
    assert!(outcome(&mut watcher).await.unwrap().node);
    assert_eq!(*watcher.view().read().node(), shunt_services::Node { eligible: false, ..before });
}

#[tokio::test]
async fn peers_are_watched_only_on_request() {
    let (Cluster { mut api, mut watcher, folder: _folder }, _watch) = synced().await;
    assert!(!watcher.view().read().peers_listed());
    watcher.watch_peers(true);
    assert_quiet(&mut watcher, MOMENT).await;
    let list = mock::list(10, &[node("here"), node("there")]);
    let (most, end) = list.split_at(list.len() - 1);
    let mut answer = api.request("/nodes?resourceVersion=0 ").await.begin(200).await;
    answer.write(most).await;
    assert_quiet(&mut watcher, MOMENT).await;
    answer.write(end).await;
    drop(answer);
    assert_eq!(outcome(&mut watcher).await.unwrap().peers.len(), 2);
    assert!(watcher.view().read().peers_listed());

    let watch = api.request("/nodes?watch=true").await.begin(200).await;
    watcher.watch_peers(false);
    assert_eq!(outcome(&mut watcher).await.unwrap().peers.len(), 2);
    assert_eq!(watcher.view().read().peers().count(), 0);
    watch.closed().await;
}

#[tokio::test]
async fn faults_become_events_once_and_slices_tell_their_trigger_time() {
    let mut options = Options::new("here");
    options.weight_annotation = Some("weight".to_owned());
    let mut cluster = Cluster::start(&[], options).await;
    let mut services = cluster.sync().await;
    let slice = |time: &str, ip: &str| {
        let annotations = json!({"weight": "heavy", "endpoints.kubernetes.io/last-change-trigger-time": time});
        let metadata =
            json!({"name": "a-1", "labels": {"kubernetes.io/service-name": "a"}, "annotations": annotations});
        json!({"metadata": metadata, "addressType": "IPv6", "endpoints": [{"addresses": [ip]}]})
    };
    let mut slices = cluster.api.request(SLICES).await.begin(200).await;
    for (time, ip, families) in
        [("2001-01-01T00:00:00Z", "fd00::1", vec![]), ("2999-01-01T00:00:00Z", "fd00::2", vec![Family::V6])]
    {
        slices.event("MODIFIED", slice(time, ip)).await;
        let delta = outcome(&mut cluster.watcher).await.unwrap();
        assert_eq!(
            (delta.slice_events, delta.trigger_times.iter().map(|(family, _)| *family).collect()),
            (1, families)
        );
    }
    let mut thief = service("c", 80);
    thief["spec"]["externalIPs"] = json!([service("b", 80)["spec"]["clusterIP"]]);
    services.event("ADDED", thief).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["c:80"]);
    cluster.watcher.warn(&ServiceName::new("default", "b"), "Custom", "\u{20ac}".repeat(1000));

    for (uid, reason, note) in [
        ("uid-a", "InvalidWeight", "weight on EndpointSlice default/a-1 is no number from 0 to 65535; using 1"),
        ("uid-c", "AddressConflict", "10.96.0.98:80/TCP goes to Service default/b, which claims it too"),
        ("uid-b", "Custom", &"\u{20ac}".repeat(341)),
    ] {
        let post = cluster.api.request("POST /apis/events.k8s.io/v1/namespaces/default/events ").await.begin(201).await;
        let event: Value = serde_json::from_slice(&post.body).unwrap();
        assert_eq!([&event["regarding"]["uid"], &event["reason"], &event["note"]], [uid, reason, note]);
    }
}

#[tokio::test]
async fn an_unknown_word_costs_only_its_own_field_and_becomes_an_event() {
    let (mut cluster, mut watch) = synced().await;
    let name = ServiceName::new("default", "a");
    let plain = cluster.watcher.view().read().service(&name).unwrap();
    let ports = json!([{"port": 80}, {"name": "q", "port": 443, "protocol": "QUIC"}]);
    let balancer = json!({"ingress": [{"ip": "203.0.113.1", "ipMode": "Mirror"}]});
    for (section, field, value, note) in [
        ("spec", "sessionAffinity", json!("Cookie"), r#": "Cookie" is none of None, ClientIP; None applies"#),
        ("spec", "internalTrafficPolicy", json!("Near"), r#": "Near" is none of Cluster, Local; Cluster applies"#),
        ("spec", "externalTrafficPolicy", json!("a\nb"), r#": "a\nb" is none of Cluster, Local; Cluster applies"#),
        ("spec", "type", json!("Gateway"), r#": "Gateway" is none of ClusterIP, NodePort, LoadBalancer, "#),
        ("spec", "ports", ports, r#"[1].protocol: "QUIC" is none of TCP, UDP, SCTP; the port is not served"#),
        ("status", "loadBalancer", balancer, r#".ingress[0].ipMode: "Mirror" is none of VIP, Proxy; the address"#),
    ] {
        let mut changed = service("a", 80);
        changed[section][field] = value;
        watch.event("MODIFIED", changed).await;
        assert_eq!(changes(&mut cluster.watcher).await, ["a:80"]);
        assert_eq!(cluster.watcher.view().read().service(&name).unwrap(), plain, "{field}");

        let post = cluster.api.request("POST ").await.begin(201).await;
        let event: Value = serde_json::from_slice(&post.body).unwrap();
        assert_eq!([&event["regarding"]["uid"], &event["reason"]], ["uid-a", "UnsupportedValue"]);
        assert!(event["note"].as_str().unwrap().starts_with(&format!("{section}.{field}{note}")), "{event}");
    }

    let slice = json!({
        "metadata": {"name": "a-1", "labels": {"kubernetes.io/service-name": "a"}},
        "addressType": "IPv4", "endpoints": [{"addresses": ["10.0.0.1"]}],
        "ports": [{"port": 8443, "protocol": "QUIC"}, {"port": 8080}],
    });
    cluster.api.request(SLICES).await.begin(200).await.event("ADDED", slice).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:80"]);
    let endpoints = cluster.watcher.view().read().service(&name).unwrap().ports.remove(0).endpoints;
    assert_eq!(Vec::from_iter(endpoints.iter().map(|one| one.address.to_string())), ["10.0.0.1:8080"]);
}

#[tokio::test]
async fn hooks_see_every_socket_and_request() {
    let (log, mut options) = (Arc::new(Mutex::new(Vec::new())), Options::new("here"));
    let (sockets, requests) = (log.clone(), log.clone());
    options.prepare_socket = Some(Arc::new(move |socket| {
        let is_connected = std::net::TcpStream::from(socket.try_clone_to_owned()?).peer_addr().is_ok();
        sockets.lock().unwrap().push(format!("connected: {is_connected}"));
        Ok(())
    }));
    options.on_request = Some(Arc::new(move |verb, code, _| requests.lock().unwrap().push(format!("{verb} {code:?}"))));
    let mut cluster = Cluster::start(&[], options).await;
    drop(cluster.api.request(SLICES).await);
    cluster.sync().await;
    let seen: std::collections::BTreeSet<_> = log.lock().unwrap().iter().cloned().collect();
    assert_eq!(Vec::from_iter(seen), ["GET None", "GET Some(200)", "connected: false"]);
}
