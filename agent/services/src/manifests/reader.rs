//! Reads a [`Tree`] into a Rust type, and says where it does not fit.

use std::{fmt, slice};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor, value::StrDeserializer},
    forward_to_deserialize_any,
};

use super::tree::{Field, Position, Tree};

/// What is wrong with an object.
#[derive(Debug, thiserror::Error)]
#[error("{field}{}{message}", if field.is_empty() { "" } else { ": " })]
pub struct Fault {
    pub position: Option<Position>,
    /// As in `spec.ports[1].protocol`.
    field: String,
    message: String,
}

impl Fault {
    pub fn new(tree: &Tree<'_>, field: &str, message: impl Into<String>) -> Self {
        Self { position: tree.find(field), field: field.to_owned(), message: message.into() }
    }

    /// Adds the step that leads to the faulty value from its parent.
    fn within(mut self, step: &str, position: Option<Position>) -> Self {
        let dot = if self.field.is_empty() || self.field.starts_with('[') { "" } else { "." };
        self.field = format!("{}{dot}{}", step[..step.floor_char_boundary(100)].escape_debug(), self.field);
        self.position = self.position.or(position);
        self
    }
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { position: None, field: String::new(), message: message.to_string() }
    }
}

/// Is given a field that a struct does not have, and those that it has. An error refuses the object.
pub type OnUnknown<'a> = &'a dyn Fn(&str, &'static [&'static str]) -> Result<(), String>;

pub fn read<T: for<'de> Deserialize<'de>>(tree: &Tree<'_>, on_unknown: OnUnknown<'_>) -> Result<T, Fault> {
    T::deserialize(Reader { tree, on_unknown })
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    tree: &'a Tree<'a>,
    on_unknown: OnUnknown<'a>,
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Self { tree, on_unknown } = self;
        match tree {
            Tree::Null => visitor.visit_unit(),
            Tree::Bool(value) => visitor.visit_bool(*value),
            Tree::Integer(value) if *value >= 0 => visitor.visit_u64(value.unsigned_abs()),
            Tree::Integer(value) => visitor.visit_i64(*value),
            Tree::Float(value) => visitor.visit_f64(*value),
            Tree::Text(text) => visitor.visit_str(text),
            Tree::List(items) => visitor.visit_seq(Items { items, next: 0, on_unknown }),
            Tree::Map(fields) => visitor.visit_map(Fields { fields: fields.iter(), current: None, on_unknown }),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Tree::Map(fields) = self.tree else { return Err(de::Error::custom("expected fields, as in `key: value`")) };
        for (key, _) in fields.iter().filter(|(key, _)| !known.contains(&&**key)) {
            let refuse = |message| <Fault as de::Error>::custom(message).within(key, Position::of(key));
            (self.on_unknown)(key, known).map_err(refuse)?;
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if let Tree::Null = self.tree { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.tree.text() {
            Some(text) => visitor.visit_str(&text),
            None => self.deserialize_any(visitor),
        }
    }

    /// kubectl reads YAML 1.1, which has more words for true and false.
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Tree::Text(text) = self.tree else { return self.deserialize_any(visitor) };
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => visitor.visit_bool(true),
            "false" | "no" | "n" | "off" => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf unit unit_struct seq tuple tuple_struct
        map enum identifier
    }
}

struct Items<'a> {
    items: &'a [Tree<'a>],
    next: usize,
    on_unknown: OnUnknown<'a>,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        let index = self.next;
        let Some(tree) = self.items.get(index) else { return Ok(None) };
        self.next += 1;
        seed.deserialize(Reader { tree, on_unknown: self.on_unknown }).map(Some).map_err(|fault| {
            let position = if let Tree::Text(text) = tree { Position::of(text) } else { None };
            fault.within(&format!("[{index}]"), position)
        })
    }
}

struct Fields<'a> {
    fields: slice::Iter<'a, Field<'a>>,
    current: Option<&'a Field<'a>>,
    on_unknown: OnUnknown<'a>,
}

impl<'de> MapAccess<'de> for Fields<'_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        self.current = self.fields.next();
        self.current.map(|(key, _)| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let (key, tree) = self.current.ok_or_else(|| de::Error::custom("a value was asked for before its key"))?;
        let value = seed.deserialize(Reader { tree, on_unknown: self.on_unknown });
        value.map_err(|fault| fault.within(key, Position::of(key)))
    }
}
