//! The kernel, the cgroup root and bpffs.

use std::{fs, path::Path};

use anyhow::Result;

use super::{
    finding::{Finding, Findings},
    node::Node,
};
use crate::{
    datapath::kernel::{
        bpf::{Constants, Program, Programs},
        mounts,
    },
    node::kernel::Kernel,
};

pub fn kernel(node: &Node) -> Findings {
    let kernel = Kernel::running()?;
    let release = &kernel.release;
    if kernel.is_realtime() {
        let message = format!("Linux {release} is a PREEMPT_RT kernel, which shunt does not support");
        return Ok(vec![Finding::failure(
            message,
            "boot a kernel without PREEMPT_RT, or keep kube-proxy on this node",
        )]);
    }
    let proof = if node.state.is_serving() {
        "runs the programs"
    } else if mounts::check_bpf_root(&node.places.bpf_root).is_err() {
        return Ok(vec![Finding::skipped(format!("Linux {release}; the programs cannot be tried without bpffs"))]);
    } else if let Err(error) = try_programs(&node.places.bpf_root) {
        let remedy = "shunt needs Linux 6.1 or later, and the capabilities BPF, PERFMON, NET_ADMIN and SYS_ADMIN";
        return Ok(vec![Finding::failure(format!("Linux {release} does not load the programs: {error:#}"), remedy)]);
    } else {
        "accepts the programs"
    };
    Ok(vec![if kernel.is_old() {
        Finding::warning(format!("Linux {release} {proof}, but is older than any tested"), "upgrade to 6.1 or later")
    } else {
        Finding::ok(format!("Linux {release} {proof}"))
    }])
}

/// Has the verifier judge every program, and attaches none. The maps are pinned only until they are bound.
fn try_programs(bpf_root: &Path) -> Result<()> {
    let folder = bpf_root.join(format!("shunt-doctor-{}", std::process::id()));
    let programs = Programs::load(&folder, None, Constants::default());
    let _ = fs::remove_dir_all(&folder);
    programs?.verify(&[&Program::SOCKET_HOOKS[..], &Program::PACKET_PROGRAMS].concat())
}

pub fn cgroup(node: &Node) -> Findings {
    if node.report().is_some_and(|report| report.cgroup_root.is_none()) {
        return Ok(vec![Finding::skipped("the agent runs with no socket hooks")]);
    }
    // The agent's path may be one of its container.
    let agents = node.report().and_then(|report| report.cgroup_root.as_deref()).filter(|root| root.exists());
    let remedy = "give --cgroup-root the root of the host's cgroup v2 mount, or run with --socket-lb off";
    let root = match mounts::cgroup_root(node.places.cgroup_root.as_deref().or(agents)) {
        Ok(root) => root,
        Err(error) => return Ok(vec![Finding::failure(format!("{error:#}"), remedy)]),
    };
    let is_empty = fs::read_to_string(root.join("cgroup.events")).is_ok_and(|events| events.contains("populated 0"));
    Ok(vec![if is_empty {
        Finding::warning(
            format!("no process is in or below {}, so shunt's socket hooks see no connections", root.display()),
            remedy,
        )
    } else {
        Finding::ok(format!("cgroup v2 at {}", root.display()))
    }])
}

pub fn bpffs(node: &Node) -> Findings {
    let root = &node.places.bpf_root;
    Ok(vec![match mounts::check_bpf_root(root) {
        Ok(()) => Finding::ok(format!("mounted at {}", root.display())),
        Err(error) => Finding::failure(format!("{error:#}"), "or name the node's own bpffs mount with --bpf-root"),
    }])
}
