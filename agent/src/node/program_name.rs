//! The name of a loaded BPF program.

use std::os::fd::AsFd;

use aya::programs::ProgramInfo;

use super::btf;
use crate::{bpf_syscall, netlink::c_text};

/// Empty if it has none.
///
/// aya tests for the kernel's support of names with a tracing program. So on a kernel built without tracing it loads
/// every program with no name, and only the program's own types have one.
pub fn of(program: &ProgramInfo) -> String {
    if program.name().is_empty() { of_main_function(program).unwrap_or_default() } else { c_text(program.name()) }
}

fn of_main_function(program: &ProgramInfo) -> Option<String> {
    let (types, id) = bpf_syscall::program_types(program.fd().ok()?.as_fd()).ok()?;
    btf::records(&types)?.nth(id.checked_sub(1)? as usize)?.name().map(c_text)
}
