//! The way in for programs that have informers of their own.

use std::{fmt, mem, sync::Arc};

use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};

use crate::{
    Delta, NodeView, Options, SharedView,
    decode::{self, Decoder, wire::Metadata},
    record::{Feed, Update},
    warnings::Warnings,
};

/// k8s-openapi's `Service`, `EndpointSlice` or `Node`.
pub trait Kind: sealed::Kind {}

impl Kind for core::Service {}
impl Kind for discovery::EndpointSlice {}
impl Kind for core::Node {}

mod sealed {
    use k8s_openapi::{Metadata, apimachinery::pkg::apis::meta::v1::ObjectMeta};

    use super::{Feed, core, discovery};

    pub trait Kind: Metadata<Ty = ObjectMeta> + serde::Serialize {
        const FEEDS: &[Feed];
    }

    impl Kind for core::Service {
        const FEEDS: &[Feed] = &[Feed::Services];
    }

    impl Kind for discovery::EndpointSlice {
        const FEEDS: &[Feed] = &[Feed::Slices];
    }

    impl Kind for core::Node {
        const FEEDS: &[Feed] = &[Feed::Peers, Feed::OwnNode];
    }
}

/// Keeps a [`NodeView`] of the objects that it is given. It does no I/O and needs no runtime.
///
/// Its methods match the events of kube's `watcher`: `Init` is [`begin_list`](Self::begin_list), `InitApply` and
/// `Apply` are [`apply`](Self::apply), `InitDone` is [`end_list`](Self::end_list), and `Delete` is
/// [`delete`](Self::delete). Each of those blocks while the view is being [read](SharedView::read).
pub struct Feeder {
    options: Arc<Options>,
    view: SharedView,
    decoder: Decoder,
    warnings: Warnings,
    /// Changes that are in the view and not yet handed out.
    pending: Delta,
    has_started: bool,
}

impl Feeder {
    /// An empty view. The options about waiting, sockets and requests have no effect.
    pub fn new(options: Options) -> Self {
        let options = Arc::new(options);
        Self {
            view: NodeView::new(options.clone()).into(),
            decoder: Decoder::new(options.clone()),
            options,
            warnings: Warnings::new(None),
            pending: Delta::default(),
            has_started: false,
        }
    }

    /// A handle to the view, which is incomplete until the first delta.
    pub fn view(&self) -> SharedView {
        self.view.clone()
    }

    /// Says that every object of this kind is about to be [applied](Self::apply).
    pub fn begin_list<K: Kind>(&mut self) {
        K::FEEDS.iter().for_each(|&feed| self.view.write().begin_list(feed));
    }

    /// Removes the objects of this kind that were not applied since [`begin_list`](Self::begin_list).
    pub fn end_list<K: Kind>(&mut self) {
        K::FEEDS.iter().for_each(|&feed| self.view.write().end_list(feed, &mut self.pending));
    }

    /// Adds or replaces an object. A malformed one counts as absent, with a warning in the log.
    pub fn apply<K: Kind>(&mut self, object: &K) {
        // The Rust types differ from one Kubernetes version to the next, and their JSON does not.
        let lean = || serde_json::from_slice(&serde_json::to_vec(object)?);
        for (feed, key) in self.places_of(object) {
            let update = match lean() {
                Ok(object) => self.decoder.decode(feed, object),
                Err(error) => decode::malformed(feed, key, &error),
            };
            self.view.write().apply(update, &mut self.pending);
        }
    }

    /// Removes the object of this namespace and name.
    pub fn delete<K: Kind>(&mut self, object: &K) {
        for (feed, key) in self.places_of(object) {
            self.view.write().apply(Update::removal(feed, key), &mut self.pending);
        }
    }

    /// What changed since the last call, if anything did.
    ///
    /// The first delta comes once the lists of Services and of EndpointSlices have ended, and names every Service.
    /// Nodes are not awaited. Until this node's is applied, it has no zone and is not eligible.
    pub fn take_delta(&mut self) -> Option<Delta> {
        let view = self.view.read();
        if !self.has_started {
            if !(view.is_listed(Feed::Services) && view.is_listed(Feed::Slices)) {
                return None;
            }
            self.has_started = true;
            self.pending.node = true;
            self.pending.trigger_times.clear();
        }
        let delta = Some(mem::take(&mut self.pending)).filter(|delta| !delta.is_empty())?;
        self.warnings.give_about_changes(&view, &delta);
        Some(delta)
    }

    /// The feeds that an object belongs to, each with its key there.
    fn places_of<K: Kind>(&self, object: &K) -> Vec<(Feed, Arc<str>)> {
        let metadata = object.metadata();
        let metadata = Metadata::named(metadata.namespace.clone(), metadata.name.clone().unwrap_or_default());
        let feeds = K::FEEDS.iter().filter(|&&feed| feed != Feed::OwnNode || metadata.name == self.options.node_name);
        feeds.map(|&feed| (feed, decode::key(feed, &metadata))).collect()
    }
}

impl fmt::Debug for Feeder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feeder").field("options", &self.options).finish_non_exhaustive()
    }
}
