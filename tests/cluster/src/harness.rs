//! Runs scenarios one after another, with cargo's usual output and filters.

use std::{
    env,
    panic::{self, AssertUnwindSafe, catch_unwind},
    process::{self, Command, ExitCode},
    sync::{Mutex, OnceLock},
    time::Instant,
};

use clap::Parser;
use libtest_mimic::{Arguments, Failed, Trial};
use nix::sys::{prctl, signal::Signal};

use crate::Cluster;

/// A story. On a shared cluster it finds shunt serving with no kube-proxy, and must leave the cluster so.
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

/// Tells a process which one scenario it is to play.
const OWN_SCENARIO: &str = "LAB_SCENARIO";

fn name_of(scenario: &Scenario) -> &'static str {
    scenario.path.split_once("::").map_or(scenario.path, |(_crate, name)| name)
}

/// The scenarios that the command line asks for, each played by `play`.
fn select(scenarios: Vec<Scenario>, play: fn(&Scenario) -> Result<(), Failed>) -> (Arguments, Vec<Trial>) {
    let CommandLine { mut arguments, more_filters } = CommandLine::parse();
    let filters: Vec<_> = arguments.filter.take().into_iter().chain(more_filters).collect();
    arguments.test_threads = Some(1);
    let trials = scenarios.into_iter().map(|scenario| {
        // Printed at once as well, since the end of the run may be far off.
        let show = |failure: &Failed| eprintln!("\n{}\n", failure.message().unwrap_or_default());
        Trial::test(name_of(&scenario), move || play(&scenario).inspect_err(show))
    });
    let is_wanted = |trial: &Trial| filters.is_empty() || filters.iter().any(|filter| trial.name().contains(filter));
    let trials: Vec<_> = trials.filter(is_wanted).collect();
    if trials.is_empty() && !arguments.list {
        eprintln!("error: no scenario's name contains any of {filters:?}");
        process::exit(1);
    }
    (arguments, trials)
}

/// The whole `main` of a test binary whose scenarios share a cluster.
pub fn run_scenarios(scenarios: Vec<Scenario>) -> ExitCode {
    let (arguments, trials) =
        select(scenarios, |scenario| Ok(attempt(CLUSTER.get().expect("the cluster is up"), scenario.story)?));
    if arguments.list {
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    let outer_pid = process::id();
    shunt_lab::isolate();
    let (began, cluster) = (Instant::now(), CLUSTER.get_or_init(Cluster::boot));
    record_panics();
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
    stay_up_if_asked(outer_pid);
    code
}

/// The same for scenarios that each start from guests that have only booted. Each runs in a process of its own.
pub fn run_on_new_clusters(scenarios: Vec<Scenario>) -> ExitCode {
    let own = env::var(OWN_SCENARIO).ok();
    let Some(scenario) = scenarios.iter().find(|scenario| own.as_deref() == Some(name_of(scenario))) else {
        let (arguments, trials) = select(scenarios, |scenario| {
            let status = Command::new(env::current_exe()?).env(OWN_SCENARIO, name_of(scenario)).status()?;
            if status.success() { Ok(()) } else { Err(Failed::without_message()) }
        });
        return libtest_mimic::run(&arguments, trials).exit_code();
    };
    prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    let outer_pid = process::id();
    shunt_lab::isolate();
    let cluster = Cluster::boot();
    record_panics();
    let outcome = attempt(&cluster, scenario.story).inspect_err(|report| eprintln!("\n{report}"));
    stay_up_if_asked(outer_pid);
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// With `LAB_KEEP` set, it never returns. `outer_pid` is this process's id before it was isolated.
pub fn stay_up_if_asked(outer_pid: u32) {
    if env::var_os("LAB_KEEP").is_some() {
        println!("The cluster stays up until Ctrl-C. To use it:");
        println!(
            "  sudo nsenter --all -t $(pgrep -nP {outer_pid}) env KUBECONFIG=/run/lab/kubeconfig PATH=\"$PATH\" bash"
        );
        loop {
            std::thread::park();
        }
    }
}

/// Keeps the messages for [`attempt`]'s report.
pub fn record_panics() {
    panic::set_hook(Box::new(|panic| PANICS.lock().unwrap().push(panic.to_string())));
}

/// Returns a report if `work` panics, or harms a kernel.
pub fn attempt(cluster: &Cluster, work: fn(&Cluster)) -> Result<(), String> {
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
            "timeout 10 wget -qO- http://127.0.0.1:10249/metrics | grep '^shunt_drops_total.* [1-9]' || true
             grep -m 3 -iE 'panic|fatal' /var/log/*.log | cut -c -400
             tail -n 5 /var/log/*.log | cut -c -400",
        );
        text += &format!("\n\n--- {}\n{}{}", node.name, node.console(), logs.unwrap_or_else(|error| error.to_string()));
    }
    text
}
