//! The parts of a Rust toolchain that a plain install lacks.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};

use super::{apt, conda};
use crate::shell::{self, Run};

const BPF_LINKER_VERSION: &str = "0.13.0";
const CARGO_DENY_VERSION: &str = "0.19.0";

fn rustc(args: &[&str]) -> Result<String> {
    Ok(shell::command("rustc").args(args).read()?.trim().to_owned())
}

/// A line of `rustc -vV`.
fn rustc_fact(name: &str) -> Result<String> {
    let facts = rustc(&["-vV"])?;
    let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    value.map(str::to_owned).with_context(|| format!("rustc -vV does not give its {name}"))
}

pub fn host_triple() -> Result<String> {
    rustc_fact("host")
}

fn rustlib() -> Result<PathBuf> {
    Ok(PathBuf::from(rustc(&["--print", "sysroot"])?).join("lib/rustlib"))
}

fn rustup_add(kind: &str, name: &str) -> Result<()> {
    shell::step(format!("Installing {name} with rustup"));
    shell::command("rustup").args([kind, "add", name]).read().map(drop)
}

/// The BPF target has no prebuilt `core`, so it is compiled from these.
pub fn ensure_sources() -> Result<()> {
    let rustlib = rustlib()?;
    if rustlib.join("src/rust/library/Cargo.lock").exists() {
        return Ok(());
    }
    let Err(refusal) = rustup_add("component", "rust-src") else { return Ok(()) };
    eprintln!("rustup cannot install it; trying conda-forge");
    let prefix = conda::install(&format!("rust-src={}", rustc_fact("release")?), &["--no-deps"]);
    let prefix =
        prefix.with_context(|| format!("cannot install the rust-src component: {refusal}; and conda-forge"))?;
    let writable = nix::unistd::access(&rustlib, nix::unistd::AccessFlags::W_OK).is_ok();
    let mut copy = if writable { shell::command("cp") } else { shell::root_command("cp") };
    shell::step(format!("Copying the sources into {}", rustlib.display()));
    copy.arg("-RL").arg(prefix.join("lib/rustlib/src")).arg(&rustlib).run()
}

pub fn ensure_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if shell::cargo().args([subcommand, "--version"]).read().is_err() {
            rustup_add("component", component)?;
        }
    }
    Ok(())
}

/// conda-forge's build takes seconds, and one from source several minutes.
pub fn ensure_cargo_deny() -> Result<()> {
    if shell::command("cargo-deny").arg("--version").read().is_ok() {
        return Ok(());
    }
    match conda::install(&format!("cargo-deny={CARGO_DENY_VERSION}"), &[]) {
        Ok(prefix) => shell::link_tool("cargo-deny", &prefix.join("bin/cargo-deny")),
        Err(error) => {
            shell::step(format!("{error:#}; building cargo-deny {CARGO_DENY_VERSION}"));
            let mut install = shell::cargo();
            install.args(["install", "cargo-deny", "--force", "--locked", "--version", CARGO_DENY_VERSION]);
            install.arg("--root").arg(shell::cache_dir()).run()
        }
    }
}

/// Whether the target has a prebuilt standard library, after asking rustup for it if not.
pub fn try_add_target(triple: &str) -> Result<bool> {
    Ok(rustlib()?.join(triple).exists() || rustup_add("target", triple).is_ok())
}

/// bpf-linker reads rustc's bitcode, so it must be built with the same major version of LLVM.
pub fn ensure_bpf_linker() -> Result<()> {
    let works = || shell::command("bpf-linker").arg("--version").read().is_ok();
    if works() {
        return Ok(());
    }
    let version = rustc_fact("LLVM version")?;
    let major = version.split('.').next().unwrap_or_default();
    let folder = llvm_folder(major).with_context(|| {
        format!("bpf-linker is missing, and building it takes LLVM {major} (https://apt.llvm.org has it for Ubuntu)")
    })?;

    shell::step(format!("Building bpf-linker {BPF_LINKER_VERSION} with LLVM {major}"));
    let path = env::join_paths([folder].into_iter().chain(env::split_paths(&shell::search_path())))?;
    let mut install = shell::cargo();
    install.env("PATH", path).args(["install", "bpf-linker", "--force", "--locked", "--version", BPF_LINKER_VERSION]);
    install.args(["--no-default-features", "--features", &format!("llvm-{major}")]).run()?;
    ensure!(works(), "bpf-linker is installed but does not run: is cargo's bin folder on PATH?");
    Ok(())
}

/// The folder of this LLVM's programs, installed if need be.
fn llvm_folder(major: &str) -> Result<PathBuf> {
    if shell::which("apt-get").is_none() {
        for program in [format!("llvm-config-{major}"), "llvm-config".to_owned()] {
            let ask = |flag| shell::command(&program).arg(flag).read();
            if ask("--version").is_ok_and(|version| version.starts_with(&format!("{major}."))) {
                return Ok(ask("--bindir")?.trim().into());
            }
        }
    }
    let root = format!("/usr/lib/llvm-{major}");
    apt::ensure([
        (&*format!("{root}/lib/libLLVMCore.a"), &*format!("llvm-{major}-dev")),
        (&*format!("{root}/lib/libPolly.a"), &*format!("libpolly-{major}-dev")),
        ("/usr/include/zstd.h", "libzstd-dev"),
        ("/usr/include/zlib.h", "zlib1g-dev"),
        ("g++", "g++"),
    ])?;
    Ok(PathBuf::from(root).join("bin"))
}
