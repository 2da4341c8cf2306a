//! Reads the fields of a hook's context, and of its socket.

/// Reads a field with one load of its own size, as the verifier requires of a context or socket.
macro_rules! field {
    ($pointer:expr, $($path:tt)+) => {{
        let pointer = $pointer;
        // SAFETY: the kernel keeps the context and its socket valid during the hook.
        unsafe { core::ptr::read_volatile(&raw const (*pointer).$($path)+) }
    }};
}

macro_rules! words {
    ($pointer:expr, $name:ident) => {
        [field!($pointer, $name[0]), field!($pointer, $name[1]), field!($pointer, $name[2]), field!($pointer, $name[3])]
    };
}

pub(super) use field;
pub(super) use words;
