//! What the agent and the kernel programs agree on: map layouts, wire formats and pure arithmetic.
//!
//! Every map key and value derives `Pod`, which refuses padding at compile time: uninitialised padding in a key
//! makes lookups miss silently. Ports and addresses are in network byte order throughout.
#![no_std]
#![forbid(unsafe_code)]

mod addr;
pub mod checksum;
pub mod flow;
pub mod hash;
pub mod node;
pub mod report;
pub mod routing;
pub mod service;
pub mod tcp;
pub mod time;
pub mod wire;

pub use addr::{Addr, Peer, Port};

/// The version of everything that is pinned. Raise it, with a migration, when a pinned type changes.
pub const LAYOUT_VERSION: u32 = 1;

const _: () = assert!(cfg!(target_endian = "little"), "the bytecode is little-endian");

/// Declares a set of flags that can be part of a map key or value.
macro_rules! flags {
    ($(#[$doc:meta])* $name:ident: $bits:ty { $($body:tt)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name($bits);

        bitflags::bitflags! { impl $name: $bits { $($body)* } }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                bitflags::parser::to_writer(self, f)
            }
        }
    };
}

/// Declares a one-byte enumeration for which every bit pattern is valid, as a map may hold anything.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $code:ident = $value:literal, $label:literal;)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$each])* pub const $code: Self = Self($value);)*
            pub const ALL: &[Self] = &[$(Self::$code),*];

            /// The name in metrics and JSON output.
            pub const fn label(self) -> &'static str {
                match self.0 {
                    $($value => $label,)*
                    _ => "unknown",
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.label())
            }
        }
    };
}

pub(crate) use {codes, flags};
