//! What the benchmarks share.

pub mod etcd;
pub mod hcom;
pub mod nodes;

use std::process::{Command, Output};
use std::time::{Duration, Instant};

use crate::support::Site;

pub const TRUE: &str = if cfg!(target_os = "macos") { "/usr/bin/true" } else { "/bin/true" };

pub fn word(random: &mut fastrand::Rng) -> String {
    (0..random.usize(4..10)).map(|_| random.lowercase()).collect()
}

pub fn sentence(random: &mut fastrand::Rng) -> String {
    (0..random.usize(4..20)).map(|_| word(random)).collect::<Vec<_>>().join(" ")
}

/// The words after `--` on the command line.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect()
}

/// The parts that the command line names, or if it names none, all.
pub fn chosen<T>(parts: impl IntoIterator<Item = (&'static str, T)>) -> impl Iterator<Item = (&'static str, T)> {
    let named = arguments();
    parts.into_iter().filter(move |(name, _)| named.is_empty() || named.iter().any(|one| one == name))
}

/// Times a program, given with its arguments, that must succeed.
pub fn run(site: &Site, words: &[&str]) -> Duration {
    time(site.program(words[0]).args(&words[1..]), 0).0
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
