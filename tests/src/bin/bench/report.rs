//! The figures, as Markdown and as JSON.

use std::{collections::BTreeSet, env, fs, process::Command, thread};

use shunt_lab::{Value, json, shunt_binary};

use crate::options::Part;

pub const PLOT_FILE: &str = "scale.svg";

/// The value in a line `name: value`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|pair| pair.1.trim())
}

/// The column for what no proxy can beat.
pub const FLOOR: &str = "floor";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    /// The name in JSON.
    pub key: &'static str,
    pub title: &'static str,
    /// Empty for a count.
    pub unit: &'static str,
}

impl Measure {
    pub const RATIO: &str = "× direct";

    pub const fn new(key: &'static str, title: &'static str, unit: &'static str) -> Self {
        Self { key, title, unit }
    }
}

pub struct Figure {
    pub part: Part,
    pub measure: Measure,
    pub subject: String,
    pub services: Option<usize>,
    pub median: f64,
    samples: Vec<f64>,
}

impl Figure {
    pub fn new(part: Part, measure: Measure, subject: &str, services: Option<usize>, samples: Vec<f64>) -> Self {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Self { part, measure, subject: subject.into(), services, median, samples }
    }

    pub fn text(&self) -> String {
        let number = match (self.median.abs(), self.measure.unit) {
            (100.0.., _) | (_, "") => with_commas(self.median.round() as i64),
            (10.0.., _) => format!("{:.1}", self.median),
            (0.1.., _) => format!("{:.2}", self.median),
            _ => format!("{:.3}", self.median),
        };
        format!("{number} {}", self.measure.unit).trim_end().into()
    }
}

pub fn with_commas(number: i64) -> String {
    match number.abs() {
        ..1000 => number.to_string(),
        size => format!("{},{:03}", with_commas(number / 1000), size % 1000),
    }
}

/// Each item once, in the order of its first appearance.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

#[derive(Default)]
pub struct Report {
    setting: Vec<(&'static str, String)>,
    pub figures: Vec<Figure>,
    /// What the `paths` benchmark printed.
    pub paths: Option<String>,
    /// Each step that failed, and why.
    pub failures: Vec<(String, String)>,
}

impl Report {
    pub fn new() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let command: Vec<_> = ["cargo xtask bench".into()].into_iter().chain(env::args().skip(1)).collect();
        let setting = vec![
            ("command", command.join(" ")),
            ("cpu", format!("{cores} × {}", field(&read("/proc/cpuinfo"), "model name").unwrap_or(env::consts::ARCH))),
            ("kernel", read("/proc/sys/kernel/osrelease").trim().into()),
            ("agent", version(Command::new(shunt_binary()))),
            ("kube-proxy", version(Command::new("kube-proxy"))),
            ("nft", version(Command::new("nft"))),
        ];
        Self { setting, ..Self::default() }
    }

    pub fn json(&self) -> Value {
        let figure = |figure: &Figure| {
            json!({
                "part": figure.part.name(),
                "measure": figure.measure.key,
                "unit": figure.measure.unit,
                "subject": figure.subject,
                "services": figure.services,
                "median": figure.median,
                "samples": figure.samples,
            })
        };
        let failures = self.failures.iter().map(|(step, reason)| json!({"step": step, "reason": reason}));
        json!({
            "setting": self.setting.iter().cloned().collect::<Value>(),
            "figures": self.figures.iter().map(figure).collect::<Value>(),
            "paths": self.paths,
            "failures": failures.collect::<Value>(),
        })
    }

    pub fn markdown(&self) -> String {
        let mut text = String::from("# Benchmark results\n\n");
        text.extend(self.setting.iter().map(|(name, value)| format!("- {name}: `{value}`\n")));
        for part in self.figures.iter().map(|figure| figure.part).collect::<BTreeSet<_>>() {
            let figures: Vec<_> = self.figures.iter().filter(|figure| figure.part == part).collect();
            text += &format!("\n## {}\n\n{}", part.name(), table(&figures));
            if part == Part::Scale {
                text += &format!("\n![The same against the number of Services]({})\n", PLOT_FILE);
            }
        }
        text.extend(self.paths.iter().map(|table| format!("\n## paths\n\n{}\n", table.trim())));
        text.extend(self.failures.iter().map(|(step, why)| format!("\n## Failed: {step}\n\n```text\n{why}\n```\n")));
        text
    }
}

fn version(mut program: Command) -> String {
    let output = program.arg("--version").output();
    output.map_or("missing".into(), |output| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// A column for each subject, and a row for each measure and size.
fn table(figures: &[&Figure]) -> String {
    let subjects = distinct(figures.iter().map(|figure| &*figure.subject));
    let has_sizes = figures.iter().any(|figure| figure.services.is_some());
    let row = |title: &str, size: String, cells: Vec<String>| {
        let cells: Vec<_> = [title.into()].into_iter().chain(has_sizes.then_some(size)).chain(cells).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let mut text = row("Measure", "Services".into(), subjects.iter().map(|&subject| subject.into()).collect());
    text += &row("---", "---:".into(), vec!["---:".into(); subjects.len()]);
    for measure in distinct(figures.iter().map(|figure| figure.measure)) {
        let measured = || figures.iter().filter(|figure| figure.measure == measure);
        for services in distinct(measured().map(|figure| figure.services)) {
            let find = |subject| measured().find(|figure| figure.services == services && figure.subject == subject);
            let cells = subjects.iter().map(|&subject| find(subject).map(|figure| figure.text()).unwrap_or_default());
            let size = services.map(|services| with_commas(services as i64)).unwrap_or_default();
            text += &row(measure.title, size, cells.collect());
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_has_medians_and_leaves_what_was_not_measured_empty() {
        let start = Measure::new("start", "Start", "ms");
        let figure = |subject, services, samples: &[f64]| {
            Figure::new(Part::Scale, start, subject, Some(services), samples.to_vec())
        };
        let figures = [
            figure("shunt", 1000, &[90.0, 1.0, 2.0]),
            figure("other", 1000, &[5000.0, 5082.0]),
            figure("shunt", 30_000, &[12.34]),
        ];
        let expected = "| Measure | Services | shunt | other |\n\
                        | --- | ---: | ---: | ---: |\n\
                        | Start | 1,000 | 2.00 ms | 5,041 ms |\n\
                        | Start | 30,000 | 12.3 ms |  |\n";
        assert_eq!(table(&figures.each_ref()), expected);
    }
}
