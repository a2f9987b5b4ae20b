//! Fills nodes with history, and weighs them through Linux's `/proc`.

use std::fmt;
use std::thread::sleep;
use std::time::Duration;

use meshbus::{Client, api};

use super::sentence;
use crate::support::Site;

const WRITERS: usize = 8;

fn from_proc(site: &Site, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{file}", site.running_pid().unwrap())).unwrap()
}

/// In MB.
pub struct Memory {
    pub resident: f64,
    /// What is not the program's own file.
    pub private: f64,
    pub peak: f64,
}

impl Memory {
    pub fn of(site: &Site) -> Self {
        let status = from_proc(site, "status");
        let field =
            |name| status.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap();
        let [resident, private, peak] = ["VmRSS:", "RssAnon:", "VmHWM:"].map(|name| field(name) * 1024.0 / 1e6);
        Self { resident, private, peak }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0} MB ({:.0} private, {:.0} at the peak)", self.resident, self.private, self.peak)
    }
}

/// The busiest one's share of a core, in percent.
pub fn load(sites: &[Site], over: Duration) -> f64 {
    let nanoseconds = |site: &Site| -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", site.running_pid().unwrap())).unwrap().flatten();
        let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        times.map(|times| times.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let before: Vec<f64> = sites.iter().map(nanoseconds).collect();
    sleep(over);
    let shares = sites.iter().zip(before).map(|(site, before)| (nanoseconds(site) - before) / 1e7 / over.as_secs_f64());
    shares.fold(0.0, f64::max)
}

/// Writes public messages through these sites. The words follow from `seed`.
pub fn fill(sites: &[&Site], messages: usize, seed: usize) {
    let writer = |nth: usize| {
        let mut client = Client::open(&sites[nth % sites.len()].dir).unwrap();
        let mut random = fastrand::Rng::with_seed((seed * WRITERS + nth) as u64);
        for _ in 0..messages.div_ceil(WRITERS) {
            client.call(api::Say { body: sentence(&mut random), ..Default::default() }).unwrap();
        }
    };
    std::thread::scope(|scope| (0..WRITERS).for_each(|nth| drop(scope.spawn(move || writer(nth)))));
}

/// How many a node has. It starts no node.
pub fn records(site: &Site) -> usize {
    let progress = Client::open(&site.dir).unwrap().node_program("/dev/null").call(api::GetProgress {});
    progress.map_or(0, |progress| progress.history.done as usize)
}

/// Waits until the nodes have everything, and their housekeeping is over.
pub fn settle(sites: &[Site]) {
    let mark = format!("settled {}", fastrand::u64(..));
    sites[0].ok(&["say", "all", &mark]);
    sites.iter().for_each(|site| drop((site.sees(&["chat"], &mark), site.ok(&["sync", "--skip"]))));
    while load(sites, Duration::from_secs(1)) > 2.0 {}
}
