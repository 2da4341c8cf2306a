//! Fields that hold one of a few words, to which a newer API server may add.

use serde::{Deserialize, Deserializer};

use crate::{Protocol, TrafficPolicy};

/// The meanings of a field.
pub trait Words: Copy + 'static {
    const WORDS: &[(&str, Self)];
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Choice<T> {
    /// Absent, `null`, or the `""` that charts write.
    #[default]
    Unset,
    Known(T),
    Unknown(Box<str>),
}

impl<T: Words> Choice<T> {
    pub fn known(&self) -> Option<T> {
        if let Self::Known(meaning) = self { Some(*meaning) } else { None }
    }

    /// The meaning, which is `default` if the field is unset. `None` if the word is unknown.
    pub fn or(&self, default: T) -> Option<T> {
        if let Self::Unset = self { Some(default) } else { self.known() }
    }

    /// What is wrong, if the word is unknown.
    pub fn complaint(&self) -> Option<String> {
        let Self::Unknown(word) = self else { return None };
        let known: Vec<_> = T::WORDS.iter().map(|&(known, _)| known).collect();
        Some(format!("{:?} is none of {}", &word[..word.floor_char_boundary(64)], known.join(", ")))
    }
}

impl<'de, T: Words> Deserialize<'de> for Choice<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(word) = Option::<String>::deserialize(deserializer)?.filter(|word| !word.is_empty()) else {
            return Ok(Self::Unset);
        };
        let found = T::WORDS.iter().find(|&&(known, _)| known == word);
        Ok(found.map_or_else(|| Self::Unknown(word.into()), |&(_, meaning)| Self::Known(meaning)))
    }
}

impl Words for Protocol {
    const WORDS: &[(&str, Self)] = &[("TCP", Self::Tcp), ("UDP", Self::Udp), ("SCTP", Self::Sctp)];
}

impl Words for TrafficPolicy {
    const WORDS: &[(&str, Self)] = &[("Cluster", Self::Cluster), ("Local", Self::Local)];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceType {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

impl Words for ServiceType {
    const WORDS: &[(&str, Self)] = &[
        ("ClusterIP", Self::ClusterIp),
        ("NodePort", Self::NodePort),
        ("LoadBalancer", Self::LoadBalancer),
        ("ExternalName", Self::ExternalName),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    None,
    ClientIp,
}

impl Words for Affinity {
    const WORDS: &[(&str, Self)] = &[("None", Self::None), ("ClientIP", Self::ClientIp)];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpMode {
    Vip,
    Proxy,
}

impl Words for IpMode {
    const WORDS: &[(&str, Self)] = &[("VIP", Self::Vip), ("Proxy", Self::Proxy)];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressType {
    V4,
    V6,
    Fqdn,
}

impl Words for AddressType {
    const WORDS: &[(&str, Self)] = &[("IPv4", Self::V4), ("IPv6", Self::V6), ("FQDN", Self::Fqdn)];
}
