//! Runs scenarios in shared labs, with cargo's usual output and filters.

use std::{
    collections::BTreeMap,
    env, fs,
    panic::{self, AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::ExitCode,
    sync::Mutex,
};

use clap::Parser;
use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::Value;

use crate::{
    Lab, Offloads, Program, ProxySpec, Source, Wiring, isolate, lab_dir,
    process::last_lines,
    shards::{Shard, run_shards},
};

/// How many labs run at once, unless `--test-threads` says otherwise.
const LABS: usize = 4;

/// A story, and the lab that it needs. By default it runs on both networks, with shunt on every node.
#[derive(Clone)]
pub struct Scenario {
    name: &'static str,
    story: fn(&Lab),
    proxy: Option<ProxySpec>,
    wirings: Vec<Wiring>,
    shunt_only: bool,
    also_direct: bool,
    spoils_the_lab: bool,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    ThisMachine,
    /// And among a guest's usual few.
    Everywhere,
    /// And in a guest's long list.
    BothKernels,
    /// Only in a guest's long list.
    Guest,
}

/// A [`Scenario`] named after its function.
#[macro_export]
macro_rules! scenario {
    ($story:path) => {
        $crate::Scenario::new(std::any::type_name_of_val(&$story), $story)
    };
}

impl Scenario {
    pub fn new(path: &'static str, story: fn(&Lab)) -> Self {
        let name = path.split_once("::").map_or(path, |(_crate, name)| name);
        let wirings = vec![Wiring::ROUTED, Wiring::OVERLAY];
        let proxy = Some(ProxySpec::shunt());
        let (shunt_only, also_direct, spoils_the_lab) = (false, false, false);
        Self { name, story, proxy, wirings, shunt_only, also_direct, spoils_the_lab, place: Place::ThisMachine }
    }

    /// Flags for the agents, separated by spaces.
    pub fn flags(self, flags: &str) -> Self {
        Self { proxy: self.proxy.map(|proxy| proxy.flags(flags)), ..self }
    }

    /// Fields of the proxies' KubeProxyConfiguration.
    pub fn config(self, config: Value) -> Self {
        Self { proxy: self.proxy.map(|proxy| proxy.config(config)), ..self }
    }

    /// Starts with no proxy: the story starts its own.
    pub fn bare(self) -> Self {
        Self { proxy: None, ..self }.shunt_only()
    }

    /// Leaves the nodes changed, so the next story gets new ones.
    pub fn spoils_the_lab(self) -> Self {
        Self { spoils_the_lab: true, ..self }
    }

    /// Goes beyond what kube-proxy does.
    pub fn shunt_only(self) -> Self {
        Self { shunt_only: true, ..self }
    }

    /// For a story in which the pod network plays no part.
    pub fn once(self) -> Self {
        self.on(Wiring::ROUTED)
    }

    pub fn on(self, wiring: Wiring) -> Self {
        Self { wirings: vec![wiring], ..self }
    }

    /// Runs on the oldest kernel too, where there is no API server and everything is slow.
    pub fn also_in_the_vm(self) -> Self {
        Self { place: Place::Everywhere, ..self }
    }

    /// The same, but only with `vm-test --all`.
    pub fn also_in_the_long_vm_run(self) -> Self {
        Self { place: Place::BothKernels, ..self }
    }

    /// Needs drivers that only a guest's kernel is sure to have. It runs with `vm-test --all`.
    pub fn only_in_the_vm(self) -> Self {
        Self { place: Place::Guest, ..self }
    }

    /// Runs with offloads on as well.
    pub fn also_offloaded(mut self) -> Self {
        self.wirings.extend(self.wirings.clone().into_iter().map(Wiring::offloaded));
        self
    }

    /// Runs with `--routing direct` as well, where shunt's own conntrack carries outside clients.
    pub fn also_direct(self) -> Self {
        Self { also_direct: true, ..self }
    }
}

/// libtest's command line, which takes several filters where libtest-mimic takes one.
#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    #[arg(hide = true)]
    more_filters: Vec<String>,
}

/// The whole `main` of a test binary with `harness = false`.
///
/// With `LAB_KUBE_PROXY=nftables` or `iptables`, the real kube-proxy takes shunt's place, which shows that the
/// scenarios ask for the right behaviour. `LAB_LOGS=DIR` keeps the logs. With `LAB_VM` set, the agents read
/// manifests, and no filter means only the scenarios that are meant for the VM.
pub fn run_scenarios(scenarios: impl IntoIterator<Item = Scenario>) -> ExitCode {
    let CommandLine { mut arguments, more_filters } = CommandLine::parse();
    let filters: Vec<_> = arguments.filter.take().into_iter().chain(more_filters).collect();
    let in_vm = env::var_os("LAB_VM").is_some();
    let source = if in_vm { Source::Manifests } else { Source::Api };
    // An emulated machine has no time to spare.
    let labs = arguments.test_threads.replace(1).unwrap_or(if in_vm { 1 } else { LABS });
    let program = env::var("LAB_KUBE_PROXY").map_or(Program::Shunt, |mode| Program::KubeProxy(mode.leak()));

    let is_long_run = env::var_os("LAB_VM").is_some_and(|list| list == "all");
    let belongs_here = |scenario: &Scenario| match scenario.place {
        place if !in_vm => place != Place::Guest,
        _ if !filters.is_empty() => true,
        place => place == Place::Everywhere || is_long_run && place != Place::ThisMachine,
    };
    let mut runs = Vec::new();
    for mut scenario in scenarios.into_iter().filter(belongs_here) {
        scenario.proxy = scenario.proxy.map(|proxy| ProxySpec { program, ..proxy });
        // Each wiring is a new lab, whose agents are slow to start in a guest.
        if in_vm && !is_long_run && filters.is_empty() {
            scenario.wirings.retain(|wiring| wiring.offloads != Offloads::On);
        }
        let direct = scenario.also_direct.then(|| ("_direct", scenario.clone().flags("--routing direct").shunt_only()));
        for (suffix, scenario) in direct.into_iter().chain([("", scenario)]) {
            runs.extend(scenario.wirings.iter().map(|&wiring| (wiring, suffix, scenario.clone())));
        }
    }
    // Neighbours that need the same lab share it.
    let lab_of = |wiring, scenario: &Scenario| (wiring, scenario.proxy.is_none(), format!("{:?}", scenario.proxy));
    runs.sort_by_cached_key(|(wiring, _, scenario)| lab_of(*wiring, scenario));
    let times = env::var("LAB_REPEAT").map_or(1, |times| times.parse().expect("LAB_REPEAT is a number"));
    let trials = runs.into_iter().flat_map(|run| std::iter::repeat_n(run, times)).map(|(wiring, suffix, scenario)| {
        let lab = lab_of(wiring, &scenario);
        let ignored = scenario.shunt_only && program != Program::Shunt;
        let name = format!("{}::{}{suffix}", scenario.name, wiring.name());
        let show = move |failure: &Failed| {
            if arguments.nocapture {
                eprintln!("\n{}\n", failure.message().unwrap_or_default());
            }
        };
        (lab, Trial::test(name, move || play(&scenario, wiring, source).inspect_err(show)).with_ignored_flag(ignored))
    });
    let matches = |name: &str, filter: &String| if arguments.exact { name == filter } else { name.contains(filter) };
    let is_wanted = |trial: &Trial| filters.is_empty() || filters.iter().any(|filter| matches(trial.name(), filter));
    let trials: Vec<_> = trials.filter(|(_, trial)| is_wanted(trial) && !arguments.is_filtered_out(trial)).collect();

    let trials = match (Shard::of_this_process(), labs.min(trials.len())) {
        (Some(shard), _) => shard.select(trials),
        (None, labs @ 2..) if !arguments.list => return run_shards(labs),
        (None, _) => trials.into_iter().map(|(_, trial)| trial).collect(),
    };
    if !arguments.list && !trials.is_empty() {
        isolate();
        panic::set_hook(Box::new(|panic| PANICS.lock().unwrap().push(panic.to_string())));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

static PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static STAGE: Mutex<Stage> = Mutex::new(Stage::Unbuilt);

enum Stage {
    Unbuilt,
    Ready(Lab),
    /// A failed story may have left anything behind.
    Soiled(Lab),
    Broken,
}

fn play(scenario: &Scenario, wiring: Wiring, source: Source) -> Result<(), Failed> {
    let mut stage = STAGE.lock().unwrap();
    let logs = proxy_logs();
    let built = catch_unwind(AssertUnwindSafe(|| match std::mem::replace(&mut *stage, Stage::Broken) {
        Stage::Unbuilt => Lab::new(wiring, source),
        Stage::Ready(lab) if lab.wiring == wiring => lab,
        Stage::Ready(lab) | Stage::Soiled(lab) => lab.rewire(wiring),
        Stage::Broken => panic!("the lab could not be built: see the first failure"),
    }));
    let Ok(mut lab) = built else { return Err(report(&logs)) };

    let played = catch_unwind(AssertUnwindSafe(|| {
        lab.use_proxies(scenario.proxy.as_ref());
        (scenario.story)(&lab);
        lab.reset();
    }));
    if played.is_ok() {
        *stage = if scenario.spoils_the_lab { Stage::Soiled(lab) } else { Stage::Ready(lab) };
        return Ok(());
    }
    let failure = report(&logs);
    let _ = catch_unwind(AssertUnwindSafe(|| lab.proxies.clear()));
    PANICS.lock().unwrap().clear();
    *stage = Stage::Soiled(lab);
    Err(failure)
}

/// The logs of the nodes' processes.
fn proxy_logs() -> BTreeMap<PathBuf, u64> {
    let entries = fs::read_dir(lab_dir().join("logs")).unwrap().flatten();
    let entries =
        entries.filter(|entry| !["etcd.log", "kube-apiserver.log"].contains(&&*entry.file_name().to_string_lossy()));
    entries.map(|entry| (entry.path(), entry.metadata().unwrap().len())).collect()
}

/// The panics, and what each log has gained since it had the given length.
fn report(lengths: &BTreeMap<PathBuf, u64>) -> Failed {
    let mut text = std::mem::take(&mut *PANICS.lock().unwrap()).join("\n");
    for path in proxy_logs().into_keys() {
        let log = fs::read(&path).unwrap_or_default();
        let fresh = String::from_utf8_lossy(&log[lengths.get(&path).map_or(0, |&length| length as usize)..]);
        if !fresh.is_empty() {
            text += &format!("\n\n--- {}\n{}", path.file_name().unwrap().display(), last_lines(&fresh, 15));
        }
    }
    text.into()
}
