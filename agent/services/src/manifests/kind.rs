//! What an object's `apiVersion` and `kind` say that it is.

use strsim::osa_distance;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Service,
    Slice,
    Endpoints,
    Node,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Service, Self::Slice, Self::Endpoints, Self::Node];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::Slice => "EndpointSlice",
            Self::Endpoints => "Endpoints",
            Self::Node => "Node",
        }
    }

    fn api_version(self) -> &'static str {
        if self == Self::Slice { "discovery.k8s.io/v1" } else { "v1" }
    }
}

/// As written, so far.
#[derive(Clone, Default)]
pub struct Type {
    pub api_version: Option<String>,
    pub kind: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Ours(Kind),
    List,
    Other,
    Unknown,
}

impl Type {
    pub fn identify(&self) -> Identity {
        let Some(name) = self.kind.as_deref() else { return Identity::Unknown };
        if name.strip_suffix("List").is_some_and(|item| item.is_empty() || Kind::named(item).is_some()) {
            return Identity::List;
        }
        // Knative, for one, has a Service of its own, in another group.
        let is_in_group =
            |kind: &Kind| self.api_version.as_deref().is_none_or(|v| group(v) == group(kind.api_version()));
        Kind::named(name).filter(is_in_group).map_or(Identity::Other, Identity::Ours)
    }

    /// What to write instead, if one of our kinds was meant. To ignore it as another kind would hide the mistake.
    pub fn near_miss(&self) -> Option<String> {
        let (group, name) = (group(self.api_version.as_deref().unwrap_or_default()), self.kind.as_deref()?);
        let singular = |name: &str| name.trim().to_lowercase().trim_end_matches('s').to_owned();
        // A custom resource's group has a dot.
        let is_built_in = !group.contains('.') || osa_distance(group, "discovery.k8s.io") <= 3;
        let is_near = |kind: &Kind| osa_distance(&singular(kind.name()), &singular(name)) <= 1;
        let meant = Kind::ALL.into_iter().find(|kind| is_built_in && is_near(kind))?;
        Some(format!("this object needs `apiVersion: {}` and `kind: {}`", meant.api_version(), meant.name()))
    }

    /// The API server leaves the type out of a list's items.
    pub fn of_items(&self) -> Self {
        let kind = self.kind.as_deref().and_then(|kind| kind.strip_suffix("List")).filter(|kind| !kind.is_empty());
        kind.map_or_else(Self::default, |kind| Self { api_version: self.api_version.clone(), kind: Some(kind.into()) })
    }
}

fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}
