//! What the watcher asks of a server that fails, and of one that has come back.

use std::time::{Duration, Instant};

use serde_json::json;
use shunt_services::ServiceName;

use crate::{
    assert_quiet, changes,
    cluster::{Cluster, MOMENT, synced, watch_query},
    mock::{self, Request},
    service,
};

/// The next request for Services, which must be a watch and no list.
async fn next_watch(cluster: &mut Cluster, version: u32) -> Request {
    let request = cluster.services("").await;
    assert!(request.head.contains(&watch_query(version)), "{}", request.head);
    request
}

/// Ends the watch after one event, as a server in good health does, and returns the one that follows.
async fn reopened() -> (Cluster, Request) {
    let (mut cluster, mut watch) = synced().await;
    watch.event("MODIFIED", service("a", 81)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:81"]);
    drop(watch);
    let watch = next_watch(&mut cluster, 81).await;
    (cluster, watch)
}

async fn skip_the_silence(cluster: &mut Cluster) {
    assert_quiet(&mut cluster.watcher, MOMENT).await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(76)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn retry_after_is_honoured_and_no_list_follows() {
    let (mut cluster, watch) = reopened().await;
    let began = Instant::now();
    watch.fail_for(429, 2).await;
    let mut watch = next_watch(&mut cluster, 81).await.begin(200).await;
    assert!(began.elapsed() >= Duration::from_secs(2));

    assert_quiet(&mut cluster.watcher, Duration::from_millis(1500)).await;
    watch.event("MODIFIED", service("a", 82)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:82"]);
}

#[tokio::test]
async fn an_error_event_can_ask_for_a_wait_too() {
    let (mut cluster, mut watch) = synced().await;
    let (mut status, began) = (mock::status(429, "busy"), Instant::now());
    status["details"] = json!({"retryAfterSeconds": 2});
    watch.event("ERROR", status).await;
    next_watch(&mut cluster, 10).await;
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn an_event_that_is_refused_for_now_is_posted_again_later() {
    let (mut cluster, _watch) = synced().await;
    cluster.watcher.warn(&ServiceName::new("default", "a"), "Custom", "note");
    let (first, began) = (cluster.api.request("POST ").await, Instant::now());
    let body = first.body.clone();
    first.fail_for(503, 2).await;
    assert_eq!(cluster.api.request("POST ").await.body, body);
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn timeouts_bring_pauses_and_one_list_when_they_are_over() {
    let (mut cluster, watch) = reopened().await;
    let began = Instant::now();
    watch.fail(504, "gateway timeout").await;
    let mut watch = next_watch(&mut cluster, 81).await.begin(200).await;
    watch.event("ERROR", mock::status(504, "request did not complete")).await;
    let _working = next_watch(&mut cluster, 81).await.begin(200).await;
    assert!(began.elapsed() >= Duration::from_millis(800 + 1600));

    // Meanwhile etcd was restored to a state without `b`, and has passed version 81 again.
    cluster.relist_since(81).await.list(90, &[service("a", 81)]).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["b:gone"]);
    let mut watch = next_watch(&mut cluster, 90).await.begin(200).await;
    assert_quiet(&mut cluster.watcher, Duration::from_millis(1500)).await;
    watch.event("MODIFIED", service("a", 91)).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["a:91"]);
}

#[tokio::test]
async fn a_watch_that_ends_at_once_is_not_reopened_at_once() {
    let (mut cluster, watch) = reopened().await;
    let began = Instant::now();
    drop(watch.begin(200).await);
    next_watch(&mut cluster, 81).await;
    assert!(began.elapsed() >= Duration::from_millis(800));
}

#[tokio::test]
async fn a_version_that_the_server_has_not_reached_brings_the_newest_list() {
    let (mut cluster, mut watch) = synced().await;
    let mut status = mock::status(504, "Timeout");
    status["details"] = json!({"causes": [{"reason": "ResourceVersionTooLarge"}]});
    watch.event("ERROR", status.clone()).await;
    cluster.relist_since(10).await.begin(504).await.write(&status.to_string()).await;
    cluster.services(" HTTP").await.list(5, &[service("a", 80)]).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["b:gone"]);
    next_watch(&mut cluster, 5).await;
}

#[tokio::test]
async fn a_reopened_watch_that_stays_silent_is_checked_with_one_list() {
    let (mut cluster, watch) = reopened().await;
    let _silent = watch.begin(200).await;
    skip_the_silence(&mut cluster).await;
    cluster.relist_since(81).await.list(90, &[service("a", 81)]).await;
    assert_eq!(changes(&mut cluster.watcher).await, ["b:gone"]);

    let silent = next_watch(&mut cluster, 90).await.begin(200).await;
    skip_the_silence(&mut cluster).await;
    silent.closed().await;
    next_watch(&mut cluster, 90).await;
}
