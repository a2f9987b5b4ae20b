//! Real nodes on simulated time, network and crashes. One thread runs them all, and a seed
//! decides everything, so any run can be replayed.

mod cluster;
mod network;
mod random_faults;
mod scenarios;

use tokio::runtime::{Builder, RngSeed};

/// Runs `story` with the clock jumping ahead whenever every task is waiting.
fn simulate<T>(seed: u64, story: impl Future<Output = T>) -> T {
    meshbus_net::seed_this_thread(seed);
    let scheduler = RngSeed::from_bytes(&seed.to_le_bytes());
    Builder::new_current_thread().enable_time().start_paused(true).rng_seed(scheduler).build().unwrap().block_on(story)
}
