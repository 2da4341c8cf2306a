//! `kubectl shunt install` and `uninstall`. Helm installs the chart, and two labels steer each node.
//!
//! All progress is in the cluster: in those labels, in kube-proxy's DaemonSet and in the release. So a run that fails
//! or is interrupted leaves every node with a proxy, and either command can go on from there.

mod checks;
mod cluster;
mod helm;
pub mod install;
mod kube_proxy;
mod migration;
mod pods;
mod release;
mod survey;
pub mod uninstall;
mod values;

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Args;

use crate::{config::parse, text};

/// A Node's label and its value.
type Label = (&'static str, &'static str);

/// The chart keeps the agent off a node that has this.
const AGENT_OFF: Label = ("shunt.dev/agent", "off");
/// Once its DaemonSet is confined, kube-proxy runs only on the nodes that have this.
const KUBE_PROXY_ON: Label = ("shunt.dev/kube-proxy", "on");

#[derive(Args, Debug)]
struct Conduct {
    /// Do not ask before changing the cluster
    #[arg(short, long)]
    yes: bool,
    /// How long a step may go without progress before the command stops. That breaks no connection
    #[arg(long, value_name = "DURATION", value_parser = parse::period, default_value = "10m")]
    timeout: Duration,
}

impl Conduct {
    fn confirm(&self) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let (mut answer, _) = (String::new(), write!(io::stderr(), "\nGo ahead? [y/N] "));
        io::stdin().read_line(&mut answer)?;
        let is_agreed = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
        ensure!(is_agreed, "nothing was changed. Answer `y`, or pass --yes");
        Ok(())
    }
}

/// Standard output is for `--dry-run`'s values. A closed pipe must not end a migration.
fn say(lines: &str) {
    lines.split('\n').for_each(|line| drop(writeln!(io::stderr(), "{}", text::printable(line))));
}

fn show_plan(steps: &[String]) {
    say("\nThe plan:");
    (1..).zip(steps).for_each(|(number, step)| say(&format!("  {number}. {step}")));
}

/// Prints lines about one node of several.
fn progress(done: usize, all: usize, node: &str) -> impl Fn(&str) {
    move |line| say(&format!("[{}/{all}] {node}: {line}", done + 1))
}
