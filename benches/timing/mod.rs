//! What the benchmarks share.

pub mod etcd;
pub mod hcom;

use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub const TRUE: &str = if cfg!(target_os = "macos") { "/usr/bin/true" } else { "/bin/true" };

pub fn word(random: &mut fastrand::Rng) -> String {
    (0..random.usize(4..10)).map(|_| random.lowercase()).collect()
}

/// Runs a process that must exit with `code`.
pub fn time(command: &mut Command, code: i32) -> (Duration, Output) {
    let started = Instant::now();
    let output = command.output().unwrap();
    let took = started.elapsed();
    assert_eq!(output.status.code(), Some(code), "{command:?}: {output:?}");
    (took, output)
}

/// In milliseconds.
pub fn percentile(mut samples: Vec<Duration>, percent: usize) -> f64 {
    samples.sort();
    samples[samples.len() * percent / 100].as_secs_f64() * 1000.0
}

pub fn median(samples: Vec<Duration>) -> f64 {
    percentile(samples, 50)
}
