//! One run of the benchmark: shows its progress, saves each figure at once, and outlives a step that fails.

use std::{
    env, fs,
    panic::{self, AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::{ExitCode, exit},
    sync::Mutex,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    options::{Options, Part},
    plot,
    report::{Figure, Measure, Report},
};

static PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub struct Run {
    pub options: Options,
    pub progress: Progress,
    report: Mutex<Report>,
    out: PathBuf,
}

impl Run {
    pub fn new(options: Options, out: PathBuf) -> Self {
        let run = Self { options, progress: Progress::new(), report: Report::new().into(), out };
        run.update(|_| ());
        panic::set_hook(Box::new(|panic| PANICS.lock().unwrap().push(panic.to_string())));
        run
    }

    /// Does the work. If that panics, the report says why and the run goes on.
    pub fn attempt(&self, step: &str, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            // Later panics only follow from the first.
            let reason = PANICS.lock().unwrap().drain(..).next().unwrap_or_default();
            self.progress.say(&format!("{step} FAILED: {reason}"));
            self.update(|report| report.failures.push((step.into(), reason)));
        }
    }

    /// The place for the figures of one proxy, or of the floor.
    pub fn column<'a>(&'a self, part: Part, subject: &'a str, services: Option<usize>) -> Column<'a> {
        Column { run: self, part, subject, services }
    }

    pub fn update(&self, change: impl FnOnce(&mut Report)) {
        let mut report = self.report.lock().unwrap();
        change(&mut report);
        let save = || -> anyhow::Result<()> {
            fs::create_dir_all(&self.out)?;
            fs::write(self.out.join("results.json"), format!("{:#}\n", report.json()))?;
            fs::write(self.out.join("results.md"), report.markdown())?;
            let plot_file = self.out.join(crate::report::PLOT_FILE);
            match plot::draw(&report.figures)? {
                Some(svg) => fs::write(plot_file, svg)?,
                None if plot_file.exists() => fs::remove_file(plot_file)?,
                None => {}
            }
            Ok(())
        };
        if let Err(error) = save() {
            eprintln!("error: cannot write the results to {}: {error:#}", self.out.display());
            exit(1);
        }
    }

    pub fn finish(self) -> ExitCode {
        self.progress.bar.finish_and_clear();
        let report = self.report.into_inner().unwrap();
        println!("{}", report.markdown());
        eprintln!("Took {:.0?}. The results are in {}", self.progress.began.elapsed(), self.out.display());
        if report.failures.is_empty() {
            return ExitCode::SUCCESS;
        }
        env::var("LAB_LOGS").iter().for_each(|logs| eprintln!("The logs are in {logs}"));
        ExitCode::FAILURE
    }
}

pub struct Column<'a> {
    run: &'a Run,
    part: Part,
    subject: &'a str,
    services: Option<usize>,
}

impl Column<'_> {
    /// Shows what is being done for this column.
    pub fn doing(&self, what: &str) {
        let size = self.services.map(|services| format!(", {services} Services")).unwrap_or_default();
        self.run.progress.begin(&format!("{}{size}, {}: {what}", self.part.name(), self.subject));
    }

    /// Takes `count` samples, with a bar that shows how far it has come.
    pub fn sample<T>(&self, what: &str, count: usize, mut take: impl FnMut(usize) -> T) -> Vec<T> {
        self.doing(what);
        (0..count).map(&mut take).inspect(|_| self.run.progress.advance(count)).collect()
    }

    pub fn record(&self, measure: Measure, samples: impl IntoIterator<Item = f64>) {
        let &Self { part, subject, services, .. } = self;
        let figure = Figure::new(part, measure, subject, services, samples.into_iter().collect());
        self.run.progress.say(&format!("    {}: {}", measure.title, figure.text()));
        self.run.update(|report| report.figures.push(figure));
    }
}

/// A line for each step, and below it on a terminal a bar.
pub struct Progress {
    bar: ProgressBar,
    began: Instant,
}

impl Progress {
    fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed_precise} {bar:30} {wide_msg}").unwrap();
        let bar = ProgressBar::new(1).with_style(style);
        bar.enable_steady_tick(Duration::from_millis(500));
        Self { bar, began: Instant::now() }
    }

    pub fn begin(&self, step: &str) {
        let seconds = self.began.elapsed().as_secs();
        self.say(&format!("{:2}:{:02} {step}", seconds / 60, seconds % 60));
        self.bar.set_position(0);
        self.bar.set_message(step.to_owned());
    }

    /// One more of the step's `total` pieces is done.
    pub fn advance(&self, total: usize) {
        self.bar.set_length(total as u64);
        self.bar.inc(1);
    }

    fn say(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{line}"));
    }
}
