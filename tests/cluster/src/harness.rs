//! Runs scenarios one after another on one cluster, with cargo's usual output and filters.

use std::{
    env,
    panic::{self, AssertUnwindSafe, catch_unwind},
    process::ExitCode,
    sync::{Mutex, OnceLock},
    time::Instant,
};

use clap::Parser;
use libtest_mimic::{Arguments, Failed, Trial};

use crate::Cluster;

/// A story. It finds shunt serving with no kube-proxy, and must leave the cluster so.
pub struct Scenario {
    pub path: &'static str,
    pub story: fn(&Cluster),
}

/// [`Scenario`]s named after their functions.
#[macro_export]
macro_rules! scenarios {
    ($($story:path),* $(,)?) => {
        vec![$($crate::Scenario { path: std::any::type_name_of_val(&$story), story: $story }),*]
    };
}

/// libtest's command line, which takes several filters where libtest-mimic takes one.
#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    #[arg(hide = true)]
    more_filters: Vec<String>,
}

static PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static CLUSTER: OnceLock<Cluster> = OnceLock::new();

/// The whole `main` of the test binary. With `LAB_KEEP` set, the cluster stays up at the end.
pub fn run_scenarios(scenarios: impl IntoIterator<Item = Scenario>) -> ExitCode {
    let CommandLine { mut arguments, more_filters } = CommandLine::parse();
    let filters: Vec<_> = arguments.filter.take().into_iter().chain(more_filters).collect();
    arguments.test_threads = Some(1);
    let trials = scenarios.into_iter().map(|Scenario { path, story }| {
        // Printed at once as well, since the end of the run may be far off.
        let show = |failure: &Failed| eprintln!("\n{}\n", failure.message().unwrap_or_default());
        Trial::test(path.split_once("::").map_or(path, |(_crate, name)| name), move || play(story).inspect_err(show))
    });
    let is_wanted = |trial: &Trial| filters.is_empty() || filters.iter().any(|filter| trial.name().contains(filter));
    let trials: Vec<_> = trials.filter(is_wanted).collect();
    if arguments.list {
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    if trials.is_empty() {
        eprintln!("error: no scenario's name contains any of {filters:?}");
        return ExitCode::FAILURE;
    }

    let outer_pid = std::process::id();
    shunt_lab::isolate();
    let (began, cluster) = (Instant::now(), CLUSTER.get_or_init(Cluster::new));
    panic::set_hook(Box::new(|panic| PANICS.lock().unwrap().push(panic.to_string())));
    let code = match attempt(cluster, Cluster::populate) {
        Ok(()) => {
            println!("The cluster came up in {} s", began.elapsed().as_secs());
            libtest_mimic::run(&arguments, trials).exit_code()
        }
        Err(report) => {
            eprintln!("error: the cluster did not come up: {report}");
            ExitCode::FAILURE
        }
    };
    if env::var_os("LAB_KEEP").is_some() {
        println!("The cluster stays up until Ctrl-C. To use it:");
        println!(
            "  sudo nsenter --all -t $(pgrep -nP {outer_pid}) env KUBECONFIG=/run/lab/kubeconfig PATH=\"$PATH\" bash"
        );
        loop {
            std::thread::park();
        }
    }
    code
}

fn play(story: fn(&Cluster)) -> Result<(), Failed> {
    Ok(attempt(CLUSTER.get().expect("the cluster is up"), story)?)
}

/// Returns a report if `work` panics, or harms a kernel.
fn attempt(cluster: &Cluster, work: fn(&Cluster)) -> Result<(), String> {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        work(cluster);
        cluster.nodes.iter().for_each(|node| node.assert_kernel_is_well());
    }));
    outcome.map_err(|_| {
        let state = catch_unwind(AssertUnwindSafe(|| state(cluster))).unwrap_or_default();
        std::mem::take(&mut *PANICS.lock().unwrap()).join("\n") + &state
    })
}

/// What one would look at first.
fn state(cluster: &Cluster) -> String {
    let mut text = String::new();
    for command in [
        "kubectl get pods --all-namespaces -o wide",
        "kubectl get events --all-namespaces --field-selector type=Warning --sort-by .lastTimestamp | tail -n 15",
        "kubectl -n kube-system logs --selector app.kubernetes.io/name=shunt --prefix --tail 15 --request-timeout 1m",
    ] {
        let ran = cluster.admin.try_run(command);
        text += &format!("\n\n--- {command}\n{}{}", ran.stdout, ran.stderr);
    }
    for node in &cluster.nodes {
        let logs = node.try_run(
            "wget -T 10 -qO- http://127.0.0.1:10249/metrics | grep '^shunt_drops_total.* [1-9]' || true
             tail -n 5 /var/log/containerd.log /var/log/kubelet.log | cut -c -400",
        );
        text += &format!("\n\n--- {}\n{}{}", node.name, node.console(), logs.unwrap_or_else(|error| error.to_string()));
    }
    text
}
