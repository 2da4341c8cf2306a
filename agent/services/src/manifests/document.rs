//! Finding our three kinds in a document that may hold any, alone or in lists.
//!
//! Items become records as the parser passes them, so a large list is never in memory as objects.

use std::{fmt, path::Path};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

use crate::{
    decode::{
        Decoder, SERVICE_NAME,
        choice::ServiceType,
        unknown::unknown_words,
        wire::{Address, Metadata, Object, Spec},
    },
    record::{Feed, Update},
};

pub struct Collector<'a> {
    pub path: &'a Path,
    pub decoder: &'a mut Decoder,
    pub updates: Vec<Update>,
}

impl<'a> Collector<'a> {
    pub fn document(&mut self) -> Item<'_, 'a> {
        Item { collector: self, list: None }
    }

    fn finish<E: Error>(&mut self, mut partial: Partial) -> Result<(), E> {
        let feed = match partial.r#type.identify() {
            Identity::Ours(feed) => feed,
            Identity::Unknown if partial.r#type.api_version.is_some() || !partial.undecided.is_empty() => {
                return Err(E::custom("this object has no `kind`"));
            }
            _ => return partial.r#type.near_miss().map_or(Ok(()), |message| Err(E::custom(message))),
        };
        let kind = feed.kind();
        for (name, value) in partial.undecided {
            let field = Field { name: &name, object: &mut partial.object };
            field.deserialize(value).map_err(|error| E::custom(format!("in `{name}` of this {kind}: {error}")))?;
        }
        let object = partial.object;
        check_names(kind, &object.metadata).map_err(E::custom)?;
        if let Some(word) = unknown_words(&object).first() {
            return Err(E::custom(format!("{}: {}", word.field, word.complaint)));
        }
        let omission = omission(feed, &object);
        let update = self.decoder.decode(feed, object);
        if let Some(omission) = omission {
            tracing::warn!(file = %self.path.display(), name = &*update.key, "skipping a {omission}");
        }
        self.updates.push(update);
        Ok(())
    }
}

/// An API server would refuse these.
fn check_names(kind: &str, metadata: &Metadata) -> Result<(), String> {
    if metadata.name.is_empty() {
        return Err(format!("this {kind} has no `metadata.name`"));
    }
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    match [&metadata.name, metadata.namespace()].into_iter().find(|name| !name.chars().all(is_allowed)) {
        Some(name) => Err(format!("{name:?} is no valid name: use letters, digits, `-` and `.`")),
        None => Ok(()),
    }
}

/// What a cluster would have filled in, and without which the object does nothing.
fn omission(feed: Feed, object: &Object) -> Option<&'static str> {
    let is_complete = |spec: &Spec| {
        let mut addresses = spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten());
        spec.r#type.known() == Some(ServiceType::ExternalName) || addresses.any(|&address| address != Address::Unset)
    };
    match feed {
        Feed::Services if !object.spec.as_ref().is_some_and(is_complete) => {
            Some("Service with no clusterIP: only an API server assigns them")
        }
        Feed::Slices if object.metadata.label(SERVICE_NAME).is_none() => {
            Some("slice with no kubernetes.io/service-name label")
        }
        _ => None,
    }
}

#[derive(Clone, Default)]
struct Type {
    api_version: Option<String>,
    kind: Option<String>,
}

enum Identity {
    Ours(Feed),
    List,
    Other,
    Unknown,
}

impl Type {
    fn identify(&self) -> Identity {
        // Knative, for one, has a Service of its own, in another group.
        let group = self.api_version.as_deref().map(|version| version.split_once('/').map_or("", |(group, _)| group));
        match (self.kind.as_deref(), group) {
            (None, _) => Identity::Unknown,
            (Some("Service"), None | Some("")) => Identity::Ours(Feed::Services),
            (Some("Node"), None | Some("")) => Identity::Ours(Feed::Peers),
            (Some("EndpointSlice"), None | Some("discovery.k8s.io")) => Identity::Ours(Feed::Slices),
            (Some("List" | "ServiceList" | "NodeList" | "EndpointSliceList"), _) => Identity::List,
            _ => Identity::Other,
        }
    }

    /// What to write instead, if one of our kinds was meant. To ignore it as another kind would hide the mistake.
    fn near_miss(&self) -> Option<String> {
        let (version, kind) = (self.api_version.as_deref().unwrap_or("v1"), self.kind.as_deref()?);
        let is_built_in = !version.contains('/') || version.starts_with("discovery.k8s.io/");
        let meant = Feed::ALL.into_iter().find(|feed| is_built_in && feed.kind().eq_ignore_ascii_case(kind.trim()))?;
        let version = if meant == Feed::Slices { "discovery.k8s.io/v1" } else { "v1" };
        Some(format!("this object needs `apiVersion: {version}` and `kind: {}`", meant.kind()))
    }

    /// Whether the fields to come are ours; `None` if it is too early to say. kubectl sorts a slice's `endpoints`
    /// ahead of its `kind`, but its group has no other kind.
    fn is_ours(&self) -> Option<bool> {
        match (self.identify(), self.api_version.as_deref()) {
            (Identity::List | Identity::Other, _) => Some(false),
            (Identity::Ours(_), _) => Some(true),
            (Identity::Unknown, Some(version)) if version.starts_with("discovery.k8s.io/") => Some(true),
            _ => None,
        }
    }

    /// The API server leaves the type out of a list's items.
    fn of_items(&self) -> Self {
        let kind = self.kind.as_deref().and_then(|kind| kind.strip_suffix("List")).filter(|kind| !kind.is_empty());
        kind.map_or_else(Self::default, |kind| Self { api_version: self.api_version.clone(), kind: Some(kind.into()) })
    }
}

/// An object as far as it has been read.
#[derive(Default)]
pub struct Partial {
    r#type: Type,
    object: Object,
    /// Fields that came before the type was known. In another kind they may have any shape.
    undecided: Vec<(String, Value)>,
}

/// An object, a list or nothing.
pub struct Item<'c, 'a> {
    collector: &'c mut Collector<'a>,
    /// The type that the enclosing list gives its items, so far.
    list: Option<&'c Type>,
}

impl<'de> DeserializeSeed<'de> for Item<'_, '_> {
    /// The items that still wait for their list's `kind`.
    type Value = Vec<Partial>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Item<'_, '_> {
    type Value = Vec<Partial>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object or a list of them")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut waiting = Vec::new();
        while let Some(more) = items.next_element_seed(Item { collector: self.collector, list: self.list })? {
            waiting.extend(more);
        }
        Ok(waiting)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut partial = Partial { r#type: self.list.cloned().unwrap_or_default(), ..Partial::default() };
        let mut waiting = Vec::new();
        while let Some(name) = fields.next_key::<String>()? {
            match (name.as_str(), partial.r#type.is_ours()) {
                ("apiVersion", _) => partial.r#type.api_version = fields.next_value()?,
                ("kind", _) => partial.r#type.kind = fields.next_value()?,
                ("items", _) if matches!(partial.r#type.identify(), Identity::List | Identity::Unknown) => {
                    let list = partial.r#type.of_items();
                    waiting = fields.next_value_seed(Item { collector: self.collector, list: Some(&list) })?;
                }
                (_, Some(true)) => fields.next_value_seed(Field { name: &name, object: &mut partial.object })?,
                (_, None) if FIELDS.contains(&name.as_str()) => partial.undecided.push((name, fields.next_value()?)),
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        if !matches!(partial.r#type.identify(), Identity::Other) {
            for item in waiting {
                self.collector.finish(Partial { r#type: partial.r#type.of_items(), ..item })?;
            }
        }
        if self.list.is_some() && partial.r#type.kind.is_none() {
            return Ok(vec![partial]);
        }
        self.collector.finish(partial).map(|()| Vec::new())
    }
}

const FIELDS: [&str; 6] = ["metadata", "spec", "status", "addressType", "endpoints", "ports"];

/// Reads one top-level field into an object.
struct Field<'a> {
    name: &'a str,
    object: &'a mut Object,
}

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        match self.name {
            "metadata" => self.object.metadata = Deserialize::deserialize(value)?,
            "spec" => self.object.spec = Deserialize::deserialize(value)?,
            "status" => self.object.status = Deserialize::deserialize(value)?,
            "addressType" => self.object.address_type = Deserialize::deserialize(value)?,
            "endpoints" => self.object.endpoints = Deserialize::deserialize(value)?,
            "ports" => self.object.ports = Deserialize::deserialize(value)?,
            _ => _ = IgnoredAny::deserialize(value)?,
        }
        Ok(())
    }
}
