//! Lists and watches one kind of object.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use anyhow::{Context, Result, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, WatchEvent, WatchParams},
};
use shunt_services::ApiAccess;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::objects::Lean;
use crate::kubernetes::{self, Resource, plain};

const PAGE: u32 = 500;
const PATIENCE: Duration = Duration::from_secs(30);
const WATCH_SECONDS: u32 = 290;

/// By namespace and name.
pub type Objects<T> = BTreeMap<(Option<String>, String), T>;

pub struct Store<T> {
    /// `None` until the first list. An outage leaves it as it is.
    pub objects: Option<Objects<T>>,
    pub trouble: Option<String>,
}

#[derive(Clone)]
pub struct Query {
    pub access: ApiAccess,
    pub kind: Resource,
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

/// As client-go's.
pub fn backoff() -> impl Iterator<Item = Duration> {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(800)).with_jitter();
    pauses.with_max_delay(Duration::from_secs(30)).without_max_times().build()
}

fn key(object: &DynamicObject) -> (Option<String>, String) {
    (object.namespace(), object.name_any())
}

impl Query {
    pub fn all(access: &ApiAccess, kind: Resource) -> Self {
        Self { access: access.clone(), kind, namespace: None, labels: None, fields: None }
    }

    pub fn api(&self) -> Result<Api<DynamicObject>> {
        Ok(self.kind.api(self.access.client()?, self.namespace.as_deref()))
    }

    /// A consistent list, and its version.
    pub async fn list<T: Lean>(&mut self) -> Result<(Objects<T>, String)> {
        let (api, mut objects, mut continue_token) = (self.api()?, Objects::new(), None);
        loop {
            let (label_selector, field_selector) = (self.labels.clone(), self.fields.clone());
            let params = ListParams { label_selector, field_selector, continue_token, ..ListParams::default() };
            let page = match timeout(PATIENCE, api.list(&params.limit(PAGE))).await.context("no answer")? {
                // Kubernetes before 1.31 cannot select Services by their type.
                Err(error) if kubernetes::code(&error) == Some(400) && self.fields.take().is_some() => {
                    continue_token = None;
                    continue;
                }
                page => page.map_err(plain)?,
            };
            objects.extend(page.items.iter().filter_map(|object| Some((key(object), T::of(object)?))));
            continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if continue_token.is_none() {
                return Ok((objects, page.metadata.resource_version.unwrap_or_default()));
            }
        }
    }

    /// Follows the objects on a task of its own.
    pub fn follow<T: Lean + Send + Sync>(mut self) -> watch::Receiver<Store<T>> {
        let (store, receiver) = watch::channel(Store { objects: None, trouble: None });
        tokio::spawn(async move {
            let mut pauses = backoff();
            loop {
                let began = Instant::now();
                if let Err(error) = self.list_and_watch(&store).await {
                    let trouble = format!("cannot follow the {}s for the pool: {error:#}", self.kind.name());
                    tracing::warn!("{trouble}");
                    store.send_modify(|store| store.trouble = Some(trouble));
                }
                if began.elapsed() > Duration::from_secs(120) {
                    pauses = backoff();
                }
                sleep(pauses.next().unwrap_or(PATIENCE)).await;
            }
        });
        receiver
    }

    /// Returns when the objects must be listed again.
    async fn list_and_watch<T: Lean>(&mut self, store: &watch::Sender<Store<T>>) -> Result<()> {
        let (objects, mut version) = self.list().await?;
        store.send_replace(Store { objects: Some(objects), trouble: None });
        let (label_selector, field_selector) = (self.labels.clone(), self.fields.clone());
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() }.timeout(WATCH_SECONDS);
        loop {
            let (api, began) = (self.api()?, Instant::now());
            let mut events =
                pin!(timeout(PATIENCE, api.watch(&params, &version)).await.context("no answer")?.map_err(plain)?);
            let longest = Duration::from_secs(WATCH_SECONDS.into()) + PATIENCE;
            while let Some(event) = timeout(longest, events.next()).await.context("the watch has stalled")? {
                let (object, lean) = match event.map_err(plain)? {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                        let lean = T::of(&object);
                        (object, lean)
                    }
                    WatchEvent::Deleted(object) => (object, None),
                    WatchEvent::Bookmark(bookmark) => {
                        version = bookmark.metadata.resource_version;
                        continue;
                    }
                    WatchEvent::Error(status) if status.code == 410 => return Ok(()),
                    WatchEvent::Error(status) => bail!("{}", status.message),
                };
                version = object.resource_version().unwrap_or(version);
                store.send_if_modified(|store| {
                    let objects = store.objects.get_or_insert_default();
                    let old = match lean.clone() {
                        Some(lean) => objects.insert(key(&object), lean),
                        None => objects.remove(&key(&object)),
                    };
                    old != lean
                });
            }
            // A server that ends each watch at once must not be asked in a tight loop.
            sleep_until(began + Duration::from_secs(1)).await;
        }
    }
}
