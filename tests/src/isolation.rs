//! Moves the program into namespaces of its own, so that nothing reaches the machine and nothing outlives the run.
//!
//! Processes die with the PID namespace, devices with the network namespaces, and files with the private `/run`.
//! Only the cgroup folder belongs to no namespace, so a janitor process removes it however the program ends.

use std::{
    env, fs,
    io::{self, Read},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{self, exit},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        signal::Signal,
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, Uid, fork, setsid},
};

/// The lab's scratch folder, which only its own processes see.
pub fn lab_dir() -> &'static Path {
    Path::new("/run/lab")
}

/// Returns as the first process of new PID, mount and network namespaces. Call it before any thread starts.
///
/// The calling process stays outside, and exits with the status of the one inside.
pub fn isolate() {
    if let Err(error) = try_isolate() {
        eprintln!("error: cannot make the lab: {error:#}");
        exit(1);
    }
}

pub(crate) fn is_isolated() -> bool {
    process::id() == 1 && lab_dir().exists()
}

fn try_isolate() -> Result<()> {
    ensure!(Uid::effective().is_root(), "it needs root, for network namespaces and BPF");
    ensure!(fs::read_dir("/proc/self/task")?.count() == 1, "a thread has been started already");
    let cgroup = own_cgroup()?.join(format!("shunt-lab-{}", process::id()));

    let (mut alive, keep_alive) = io::pipe()?;
    if split()?.is_none() {
        drop(keep_alive);
        setsid()?;
        // Nothing is ever written: the read ends when the program and the lab have both gone.
        let _ = alive.read(&mut [0]);
        exit(remove_cgroup(&cgroup).is_err().into());
    }
    fs::create_dir(&cgroup).with_context(|| format!("cannot create {}", cgroup.display()))?;

    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    if let Some(lab) = split()? {
        let status = waitpid(lab, None)?;
        remove_cgroup(&cgroup).with_context(|| format!("cannot remove {}", cgroup.display()))?;
        exit(if let WaitStatus::Exited(_, code) = status { code } else { 1 });
    }
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    std::mem::forget(keep_alive);
    furnish(&cgroup)
}

/// Forks, and returns the child's id in the parent.
fn split() -> Result<Option<Pid>> {
    // SAFETY: the process has one thread, so the child may do anything.
    Ok(match unsafe { fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

fn furnish(cgroup: &Path) -> Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).context("cannot make namespaces")?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), NONE)?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;

    // `ip netns exec` mounts a fresh /sys, which hides the machine's cgroup mount.
    let inside = lab_dir().join("cgroup");
    fs::create_dir_all(&inside)?;
    mount(Some(cgroup), &inside, NONE, MsFlags::MS_BIND, NONE)?;

    let logs = lab_dir().join("logs");
    match env::var_os("LAB_LOGS") {
        Some(kept) => fs::create_dir_all(&kept).and_then(|()| symlink(fs::canonicalize(&kept)?, logs))?,
        None => fs::create_dir(logs)?,
    }
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy")) {
        // SAFETY: the process still has one thread.
        unsafe { env::remove_var(name) };
    }
    Ok(())
}

fn own_cgroup() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let root = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "cgroup2", ..] => Some(path),
        _ => None,
    });
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Ok(Path::new(root.context("cgroup v2 is not mounted")?).join(own))
}

/// Removes a cgroup and those below it, giving their processes time to die.
pub(crate) fn remove_cgroup(folder: &Path) -> io::Result<()> {
    fn remove(folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.path().is_dir()) {
            remove(&entry.path())?;
        }
        fs::remove_dir(folder)
    }
    for _ in 0..1000 {
        if remove(folder).is_ok() || !folder.exists() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(20));
    }
    remove(folder)
}
