//! Declares the flag sets and enumerations that maps hold.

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
