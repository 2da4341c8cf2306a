//! Finding our kinds in a document that may hold any, alone or in lists.
//!
//! Items become records as the parser passes them, so a large list is never in memory as objects.

use std::{cell::RefCell, collections::BTreeSet, fmt, path::Path};

use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor},
};

use super::{
    check::checked,
    kind::{Identity, Kind, Type},
    limits::Budget,
    tree::{Builder, Field, Position, Tree},
};
use crate::{
    decode::{
        Decoder, SERVICE_NAME,
        choice::ServiceType,
        wire::{Address, Object, Spec},
    },
    record::{Feed, Update},
};

/// Fields that show a Kubernetes object, even without a `kind`.
const TELLING_FIELDS: [&str; 7] = ["metadata", "spec", "status", "addressType", "endpoints", "ports", "subsets"];

/// A line of a text, and what is wrong there.
pub type Complaint = (usize, String);

/// Gathers the objects of one file.
pub struct Collector<'a> {
    path: &'a Path,
    decoder: &'a mut Decoder,
    budget: Budget,
    updates: Vec<Update>,
    skipped_fields: RefCell<BTreeSet<String>>,
    /// The cause of the error, which the parser has left behind by the time that an object is checked.
    pub fault: Option<Position>,
}

impl<'a> Collector<'a> {
    pub fn new(path: &'a Path, text: &str, decoder: &'a mut Decoder) -> Self {
        let budget = Budget::new(text);
        Self { path, decoder, budget, updates: Vec::new(), skipped_fields: RefCell::default(), fault: None }
    }

    pub fn document(&mut self) -> Item<'_, 'a> {
        Item { collector: self, list: None, depth: 0 }
    }

    pub fn into_updates(self) -> Vec<Update> {
        let fields = self.skipped_fields.into_inner();
        if !fields.is_empty() {
            tracing::warn!(file = %self.path.display(), ?fields, "ignoring unknown fields of objects from a cluster");
        }
        self.updates
    }

    fn refuse<E: Error>(&mut self, position: Option<Position>, message: impl fmt::Display) -> E {
        self.fault = position;
        E::custom(message)
    }

    fn add<E: Error>(&mut self, Written { r#type, start, fields }: Written<'_>) -> Result<(), E> {
        let looks_like_one =
            r#type.api_version.is_some() || fields.iter().any(|(key, _)| TELLING_FIELDS.contains(&&**key));
        let kind = match r#type.identify() {
            Identity::Ours(kind) => kind,
            Identity::Unknown if looks_like_one => return Err(self.refuse(start, "this object has no `kind`")),
            Identity::List => {
                let Some((key, _)) = fields.iter().find(|(key, _)| key != "metadata") else { return Ok(()) };
                let message = format!("{}: unknown field; a list has `items`", key.escape_debug());
                return Err(self.refuse(Position::of(key).or(start), message));
            }
            _ => return r#type.near_miss().map_or(Ok(()), |message| Err(self.refuse(start, message))),
        };
        let object = checked(kind, &Tree::map(fields), &self.skipped_fields);
        let object = object.map_err(|fault| self.refuse::<E>(fault.position.or(start), fault))?;
        if let Some(omission) = omission(kind, &object) {
            let name = format!("{}/{}", object.metadata.namespace(), object.metadata.name);
            tracing::warn!(file = %self.path.display(), name, "skipping a {omission}");
        }
        self.updates.push(match kind {
            Kind::Service => self.decoder.decode(Feed::Services, object),
            Kind::Slice => self.decoder.decode(Feed::Slices, object),
            Kind::Endpoints => self.decoder.mirror(object),
            Kind::Node => self.decoder.decode(Feed::Peers, object),
        });
        Ok(())
    }
}

/// What a cluster would have filled in, and without which the object does nothing.
fn omission(kind: Kind, object: &Object) -> Option<&'static str> {
    let is_complete = |spec: &Spec| {
        let mut addresses = spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten());
        spec.r#type.known() == Some(ServiceType::ExternalName) || addresses.any(|&address| address != Address::Unset)
    };
    match kind {
        Kind::Service if !object.spec.as_ref().is_some_and(is_complete) => {
            Some("Service with no clusterIP: only an API server assigns them")
        }
        Kind::Slice if object.metadata.label(SERVICE_NAME).is_none() => {
            Some("slice with no kubernetes.io/service-name label")
        }
        _ => None,
    }
}

/// An object of any kind.
pub struct Written<'t> {
    r#type: Type,
    start: Option<Position>,
    /// All but its type and its items.
    fields: Vec<Field<'t>>,
}

/// An object, a list or nothing.
pub struct Item<'c, 'a> {
    collector: &'c mut Collector<'a>,
    /// The type that the enclosing list gives its items, so far.
    list: Option<&'c Type>,
    depth: usize,
}

impl<'a> Item<'_, 'a> {
    fn inner<'c>(&'c mut self, list: Option<&'c Type>) -> Item<'c, 'a> {
        Item { collector: self.collector, list, depth: self.depth + 1 }
    }

    fn tree(&mut self) -> Builder<'_> {
        Builder { budget: &mut self.collector.budget, depth: self.depth + 1 }
    }
}

impl<'t> DeserializeSeed<'t> for Item<'_, '_> {
    /// The items that still wait for their list's `kind`.
    type Value = Vec<Written<'t>>;

    fn deserialize<D: Deserializer<'t>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let Self { collector, list, depth } = self;
        let held = collector.budget.values_held();
        collector.budget.spend_value(depth).map_err(D::Error::custom)?;
        let waiting = deserializer.deserialize_any(Item { collector, list, depth })?;
        if waiting.is_empty() {
            collector.budget.release_to(held);
        }
        Ok(waiting)
    }
}

impl<'t> Visitor<'t> for Item<'_, '_> {
    type Value = Vec<Written<'t>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object or a list of them")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'t>>(mut self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut waiting = Vec::new();
        while let Some(more) = items.next_element_seed(self.inner(self.list))? {
            waiting.extend(more);
        }
        Ok(waiting)
    }

    fn visit_map<A: MapAccess<'t>>(mut self, mut access: A) -> Result<Self::Value, A::Error> {
        let mut object = Written { r#type: self.list.cloned().unwrap_or_default(), start: None, fields: Vec::new() };
        let (mut waiting, mut has_own_kind) = (Vec::new(), false);
        while let Some(key) = access.next_key_seed(self.tree())? {
            let key = key.text().unwrap_or_default();
            object.start = object.start.or(Position::of(&key));
            match &*key {
                "apiVersion" => object.r#type.api_version = word(&access.next_value_seed(self.tree())?),
                // kubectl would keep the second object and silently lose the first.
                "kind" if has_own_kind && object.r#type.kind.as_deref().and_then(Kind::named).is_some() => {
                    let message = "duplicate `kind`: is a `---` missing between two objects?";
                    return Err(self.collector.refuse(Position::of(&key), message));
                }
                "kind" => (object.r#type.kind, has_own_kind) = (word(&access.next_value_seed(self.tree())?), true),
                "items" if matches!(object.r#type.identify(), Identity::List | Identity::Unknown) => {
                    waiting = access.next_value_seed(self.inner(Some(&object.r#type.of_items())))?;
                }
                _ => object.fields.push((key, access.next_value_seed(self.tree())?)),
            }
        }
        if object.r#type.identify() != Identity::Other {
            for item in waiting {
                self.collector.add(Written { r#type: object.r#type.of_items(), ..item })?;
            }
        }
        if self.list.is_some() && object.r#type.kind.is_none() {
            return Ok(vec![object]);
        }
        self.collector.add(object).map(|()| Vec::new())
    }
}

/// Clipped, because a list's type is copied into each of its items.
fn word(tree: &Tree<'_>) -> Option<String> {
    let text = tree.text().filter(|text| !text.is_empty())?;
    Some(text[..text.floor_char_boundary(512)].to_owned())
}
