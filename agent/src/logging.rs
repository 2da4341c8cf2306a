//! Sends tracing's events to standard error, as text or JSON.

use std::{
    fmt,
    io::{self, IsTerminal},
};

use clap::{Args, ValueEnum};
use tracing::{Level, Subscriber, field::Field};
use tracing_subscriber::{
    filter::Targets,
    fmt::{MakeWriter, format},
    prelude::*,
};

use crate::text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Threshold {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Logging")]
pub struct LogArgs {
    /// The form of log lines [default: text]
    #[arg(long, alias = "logging-format", global = true, value_name = "FORMAT")]
    pub log_format: Option<Format>,
    /// The least important lines to log [default: info]
    #[arg(long, global = true, value_name = "LEVEL", ignore_case = true)]
    pub log_level: Option<Threshold>,
    /// kube-proxy's verbosity: 4 means debug, and 5 or more trace
    #[arg(short = 'v', long = "v", global = true, value_name = "N")]
    pub verbosity: Option<u32>,
}

impl LogArgs {
    pub fn level(&self) -> Level {
        match (self.log_level, self.verbosity.unwrap_or(0)) {
            (Some(Threshold::Error), _) => Level::ERROR,
            (Some(Threshold::Warn), _) => Level::WARN,
            (Some(Threshold::Info), _) | (None, ..4) => Level::INFO,
            (Some(Threshold::Debug), _) | (None, 4) => Level::DEBUG,
            (Some(Threshold::Trace), _) | (None, 5..) => Level::TRACE,
        }
    }

    /// Starts logging. Only the first call in a process counts.
    pub fn init(&self) {
        let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let _ = self.subscriber(io::stderr, colour).try_init();
    }

    fn subscriber<W>(&self, output: W, colour: bool) -> impl Subscriber + Send + Sync + use<W>
    where
        W: for<'a> MakeWriter<'a> + Clone + Send + Sync + 'static,
    {
        let ours = self.level();
        let libraries = if ours == Level::TRACE { Level::DEBUG } else { Level::ERROR };
        // A closed log pipe must not stop the agent, as reporting it to that same pipe would.
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
        let lines = match self.log_format.unwrap_or_default() {
            Format::Text => {
                let fields = format::debug_fn(write_field);
                lines.with_target(false).with_ansi(colour).fmt_fields(fields).with_writer(output).boxed()
            }
            Format::Json => lines.json().flatten_event(true).with_writer(EscapedJson(output)).boxed(),
        };
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("shunt", ours).with_default(libraries))
    }
}

fn write_field(line: &mut format::Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    let value = format!("{value:?}");
    match field.name() {
        "message" => line.write_str(&text::printable(&value)),
        // Source positions, added by the bridge from the `log` crate.
        name if name.starts_with("log.") => Ok(()),
        name => write!(line, " {name}={}", text::printable(&value)),
    }
}

/// JSON allows some control characters as they are; this spells them out too.
struct EscapedJson<W>(W);

impl<'a, W: MakeWriter<'a>> MakeWriter<'a> for EscapedJson<W> {
    type Writer = EscapedJson<W::Writer>;

    fn make_writer(&'a self) -> Self::Writer {
        EscapedJson(self.0.make_writer())
    }
}

impl<W: io::Write> io::Write for EscapedJson<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write_all(text::printable_json(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::Arc};

    use super::*;

    const HOSTILE: &str = "web\x1b[2J\nforged\u{9b}";

    fn logged(args: LogArgs) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing::subscriber::with_default(args.subscriber(Arc::new(file.reopen().unwrap()), false), || {
            tracing::warn!(service = %HOSTILE, "about {HOSTILE}");
            tracing::debug!("detail");
        });
        fs::read_to_string(file).unwrap()
    }

    #[test]
    fn text_is_one_line_without_control_characters() {
        let log = logged(LogArgs::default());
        assert!(
            log.ends_with("WARN about web\\u{1b}[2J\\nforged\\u{9b} service=web\\u{1b}[2J\\nforged\\u{9b}\n"),
            "{log}"
        );
    }

    #[test]
    fn json_keeps_the_value_without_control_characters() {
        let log = logged(LogArgs { log_format: Some(Format::Json), ..LogArgs::default() });
        assert!(!log.trim_end().contains(char::is_control), "{log:?}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&log).unwrap()["service"], HOSTILE);
    }

    #[test]
    fn verbosity_counts_unless_a_level_is_named() {
        let detailed = |verbosity, log_level| {
            logged(LogArgs { verbosity: Some(verbosity), log_level, log_format: None }).contains("detail")
        };
        assert!(!detailed(2, None));
        assert!(detailed(4, None));
        assert!(!detailed(4, Some(Threshold::Info)));
    }
}
