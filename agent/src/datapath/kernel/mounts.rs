//! Finds the node's cgroup root and bpffs, and refuses those of the agent's own container.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    stat::{major, minor},
    statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, statfs},
};

pub fn cgroup_root(given: Option<&Path>) -> Result<PathBuf> {
    let root = match given {
        // systemd mounts v2 there on a host that has v1 too, so one manifest suits both kinds of node.
        Some(root) if !is_cgroup2(root) && is_cgroup2(&root.join("unified")) => root.join("unified"),
        Some(root) => root.to_owned(),
        None => cgroup2_mount(&fs::read_to_string("/proc/self/mounts")?).context(
            "cgroup v2 is not mounted: mount it, and name it with --cgroup-root; or run with --socket-lb off",
        )?,
    };
    fs::metadata(&root).with_context(|| format!("cannot open --cgroup-root {}", root.display()))?;
    ensure!(is_cgroup2(&root), "--cgroup-root {} is not in a cgroup v2 file system", root.display());
    ensure!(
        !is_own_container(&root),
        "the cgroup root {} is private to this container, so no pod would be served: mount the host's cgroup v2 root \
         and name it with --cgroup-root",
        root.display()
    );
    Ok(root)
}

fn is_cgroup2(path: &Path) -> bool {
    statfs(path).is_ok_and(|mount| mount.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

fn cgroup2_mount(mounts: &str) -> Option<PathBuf> {
    mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "cgroup2", ..] => Some(path.replace("\\040", " ").into()),
        _ => None,
    })
}

/// A node that is itself a container, as under kind, has a root that is not the machine's but holds no process.
fn is_own_container(root: &Path) -> bool {
    let is_machine_root = !root.join("cgroup.type").exists();
    let has_line =
        |path: &Path, line: &str| fs::read_to_string(path).is_ok_and(|text| text.lines().any(|each| each == line));
    !is_machine_root
        && has_line(&root.join("cgroup.procs"), &std::process::id().to_string())
        && has_line(Path::new("/proc/self/cgroup"), "0::/")
}

pub fn check_bpf_root(root: &Path) -> Result<()> {
    ensure!(
        statfs(root).is_ok_and(|mount| mount.filesystem_type() == BPF_FS_MAGIC),
        "--bpf-root {0} is not a bpffs mount: run `mount -t bpf bpf {0}` on the node or, in a container, mount the \
         node's there",
        root.display()
    );
    ensure!(
        !is_hidden_from_init(root),
        "the bpffs at {} is private to this container, so the datapath would vanish with it: mount the node's and name \
         it with --bpf-root",
        root.display()
    );
    if may_be_private(root) {
        tracing::warn!(
            "shunt cannot tell whether the bpffs at {} is the node's. If it was mounted inside this container, the \
             datapath will vanish when the container ends",
            root.display()
        );
    }
    Ok(())
}

/// As its container's init, the agent sees no other mounts. But propagation, or an earlier agent's state, is proof.
fn may_be_private(root: &Path) -> bool {
    let (Ok(mount), Ok(mounts)) = (fs::metadata(root), fs::read_to_string("/proc/self/mountinfo")) else {
        return false;
    };
    let is_propagated =
        lines_of(&mounts, mount.dev()).any(|line| line.contains(" shared:") || line.contains(" master:"));
    std::process::id() == 1 && !is_propagated && !root.join("shunt").exists()
}

/// The lines of a mountinfo file that are about this file system.
fn lines_of(mounts: &str, device: u64) -> impl Iterator<Item = &str> {
    let device = format!("{}:{}", major(device), minor(device));
    mounts.lines().filter(move |line| line.split(' ').nth(2) == Some(&device))
}

/// For an agent that shares the node's PID namespace.
fn is_hidden_from_init(root: &Path) -> bool {
    let (Ok(mount), Ok(init_mounts)) = (fs::metadata(root), fs::read_to_string("/proc/1/mountinfo")) else {
        return false;
    };
    let parent_mounts = fs::read_to_string(format!("/proc/{}/mountinfo", nix::unistd::getppid())).unwrap_or_default();
    let parent_is_outside = fs::read_link(format!("/proc/{}/ns/mnt", nix::unistd::getppid())).ok()
        != fs::read_link("/proc/self/ns/mnt").ok();
    let has_it = |mounts: &str| lines_of(mounts, mount.dev()).next().is_some();
    !has_it(&init_mounts) && parent_is_outside && !has_it(&parent_mounts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup2_is_found_beside_version_one() {
        let mounts = "cgroup /sys/fs/cgroup/cpu cgroup rw 0 0\ncgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        assert_eq!(cgroup2_mount(mounts), Some("/sys/fs/cgroup/unified".into()));
    }
}
