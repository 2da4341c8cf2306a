//! The `process_*` metrics that every Prometheus client has.

use std::{fmt, fs, time::SystemTime};

use nix::sys::{
    resource::{Resource, UsageWho, getrlimit, getrusage},
    time::TimeValLike,
};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

#[derive(Debug)]
pub struct Process {
    pub started: SystemTime,
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
            let seconds = (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
            let help = "User and system CPU time spent.";
            ConstCounter::new(seconds).encode(encoder.encode_descriptor(
                "process_cpu_seconds",
                help,
                None,
                MetricType::Counter,
            )?)?;
        }
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let bytes = |field: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(field))?;
            Some(value.trim().strip_suffix(" kB")?.parse::<f64>().ok()? * 1024.0)
        };
        let open_files = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
        let max_files = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft as f64);
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory, without the BPF maps.", bytes("VmRSS:")),
            ("shunt_anonymous_memory_bytes", "The agent's heap and stacks.", bytes("RssAnon:")),
            ("process_virtual_memory_bytes", "Virtual memory.", bytes("VmSize:")),
            ("process_open_fds", "Open file descriptors.", open_files),
            ("process_max_fds", "The limit on open file descriptors.", max_files),
            ("process_start_time_seconds", "When the agent started.", Some(unix_seconds(self.started))),
        ] {
            if let Some(value) = value {
                ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
            }
        }
        Ok(())
    }
}
