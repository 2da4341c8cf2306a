//! One object of a manifest as a tree, whose strings still point into the file and so can tell their line.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor},
};

use super::limits::Budget;

pub enum Tree<'t> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Cow<'t, str>),
    List(Vec<Tree<'t>>),
    /// Ordered by key, and no key comes twice.
    Map(Vec<Field<'t>>),
}

pub type Field<'t> = (Cow<'t, str>, Tree<'t>);

/// The address of a byte of the file's text.
#[derive(Clone, Copy, Debug)]
pub struct Position(usize);

impl Position {
    pub fn at(part: &str) -> Self {
        Self(part.as_ptr().addr())
    }

    /// `None` for a string that the parser had to rebuild, as for an escape.
    #[expect(clippy::ptr_arg, reason = "whether it is borrowed is the point")]
    pub fn of(text: &Cow<'_, str>) -> Option<Self> {
        matches!(text, Cow::Borrowed(_)).then(|| Self::at(text))
    }

    /// Counted from 1.
    pub fn line_in(self, text: &str) -> Option<usize> {
        let before = text.as_bytes().get(..self.0.checked_sub(text.as_ptr().addr())?)?;
        Some(1 + memchr::memchr_iter(b'\n', before).count())
    }
}

impl<'t> Tree<'t> {
    /// Of two fields with one key the later counts, as in kubectl.
    pub fn map(mut fields: Vec<Field<'t>>) -> Self {
        fields.reverse();
        fields.sort_by(|(a, _), (b, _)| a.cmp(b));
        fields.dedup_by(|(a, _), (b, _)| a == b);
        Self::Map(fields)
    }

    /// A scalar as text, since people leave the quotes off `version: 2`.
    pub fn text(&self) -> Option<Cow<'t, str>> {
        match self {
            Self::Null => Some("".into()),
            Self::Bool(value) => Some(value.to_string().into()),
            Self::Integer(value) => Some(value.to_string().into()),
            Self::Float(value) => Some(format!("{value:?}").into()),
            Self::Text(text) => Some(text.clone()),
            Self::List(_) | Self::Map(_) => None,
        }
    }

    /// Where a field such as `spec.ports[1].protocol` is written, or else the nearest one around it.
    pub fn find(&self, path: &str) -> Option<Position> {
        let (mut tree, mut position) = (self, None);
        for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let inner = match tree {
                Self::Map(fields) => fields.iter().find(|(key, _)| key == step).map(|(key, value)| {
                    position = Position::of(key).or(position);
                    value
                }),
                Self::List(items) => step.parse().ok().and_then(|index: usize| items.get(index)),
                _ => None,
            };
            let Some(inner) = inner else { break };
            tree = inner;
        }
        position
    }
}

/// Builds a tree from whatever the parser has next.
pub struct Builder<'b> {
    pub budget: &'b mut Budget,
    pub depth: usize,
}

impl Builder<'_> {
    fn inner(&mut self) -> Builder<'_> {
        Builder { budget: self.budget, depth: self.depth + 1 }
    }
}

impl<'t> DeserializeSeed<'t> for Builder<'_> {
    type Value = Tree<'t>;

    fn deserialize<D: Deserializer<'t>>(self, deserializer: D) -> Result<Tree<'t>, D::Error> {
        self.budget.spend_value(self.depth).map_err(D::Error::custom)?;
        deserializer.deserialize_any(self)
    }
}

impl<'t> Visitor<'t> for Builder<'_> {
    type Value = Tree<'t>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Tree<'t>, E> {
        Ok(Tree::Null)
    }

    fn visit_none<E>(self) -> Result<Tree<'t>, E> {
        Ok(Tree::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Tree<'t>, E> {
        Ok(Tree::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Tree<'t>, E> {
        Ok(Tree::Integer(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Tree<'t>, E> {
        Ok(value.try_into().map_or(Tree::Float(value as f64), Tree::Integer))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Tree<'t>, E> {
        Ok(Tree::Float(value as f64))
    }

    fn visit_u128<E>(self, value: u128) -> Result<Tree<'t>, E> {
        Ok(Tree::Float(value as f64))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Tree<'t>, E> {
        Ok(Tree::Float(value))
    }

    fn visit_borrowed_str<E: Error>(self, text: &'t str) -> Result<Tree<'t>, E> {
        self.budget.spend_text(text).map_err(E::custom)?;
        Ok(Tree::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Tree<'t>, E> {
        self.budget.spend_text(text).map_err(E::custom)?;
        Ok(Tree::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'t>>(mut self, mut access: A) -> Result<Tree<'t>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.inner())? {
            items.push(item);
        }
        Ok(Tree::List(items))
    }

    fn visit_map<A: MapAccess<'t>>(mut self, mut access: A) -> Result<Tree<'t>, A::Error> {
        let mut fields = Vec::new();
        while let Some(key) = access.next_key_seed(self.inner())? {
            fields.push((key.text().unwrap_or_default(), access.next_value_seed(self.inner())?));
        }
        Ok(Tree::map(fields))
    }
}
