//! Queues for a file, says so, and lets it go. Run it in a clone that is on a bus, with `bus` on the PATH:
//! `cargo run --example take_turns -- PATH`.

use std::time::Duration;

use meshbus::{Client, api};

fn main() -> meshbus::Result<()> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "README.md".into());
    let mut bus = Client::from_env(".")?;
    let targets = bus.targets(&[&path], None)?;

    let locked =
        bus.lock(api::Lock { targets: targets.clone(), wait: Some(Duration::from_secs(60)), ..Default::default() })?;
    if locked.provisional {
        println!("there is no quorum, so {path} is only provisionally mine");
    } else {
        println!("{path} is mine, with fencing token {}", locked.locks[0].token);
    }
    bus.call(api::Say { body: format!("I have had my turn with {path}"), ..Default::default() })?;
    bus.call(api::Unlock { targets, ..Default::default() }).map(drop)
}
