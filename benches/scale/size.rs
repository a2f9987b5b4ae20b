//! Meshes of up to 64 nodes, with four agents on each.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{Site, World, eventually};
use crate::timing::nodes::{Memory, load};
use crate::timing::{self, median};

fn loopback_bytes() -> f64 {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    devices.split("lo:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// Traffic is counted on the whole loopback device, so this needs a network namespace of its own.
pub fn run() {
    let (world, mut sites) = (World::new(), Vec::<Site>::new());
    for nodes in [8, 16, 32, 64] {
        while sites.len() < nodes {
            let (site, ticket) = (world.stranger(&format!("n{}", sites.len())), sites.first().map(Site::ticket));
            for agent in 0..4 {
                site.ok(&[&["join", "--name", &format!("a{}-{agent}", sites.len())][..], ticket.as_deref().as_slice()]
                    .concat());
            }
            sites.push(site);
        }
        eventually("all are linked", || {
            sites.iter().all(|site| !site.column(&["peers"], "nodes", "online").contains(&"false".into()))
        });
        sleep(Duration::from_secs(5));
        let leaders = || {
            sites[0]
                .read(".git/bus/node.log")
                .lines()
                .filter_map(|line| line.split("standing leader=").nth(1)?.split(' ').next().map(String::from))
                .collect::<std::collections::BTreeSet<_>>()
        };
        let (before, started) = (loopback_bytes(), Instant::now());
        for nth in 0..nodes * 4 {
            sites[nth / 4].ok(&["--as", &format!("a{}-{}", nth / 4, nth % 4), "say", "all", &format!("round{nodes}")]);
        }
        let heard = |site: &Site| site.column(&["search", &format!("round{nodes}"), "-n", "999"], "hits", "from").len();
        sites.iter().for_each(|site| eventually("every message arrives", || heard(site) == nodes * 4));
        sleep(Duration::from_secs(1));
        let (busy, quiet_from) = (loopback_bytes() - before, loopback_bytes());
        let lasted = started.elapsed();
        let at_rest = load(&sites, lasted);
        let each = (busy - (loopback_bytes() - quiet_from)) / (nodes * 4) as f64 / 1000.0;
        println!(
            "{nodes} nodes: {each:.0} kB a message, {:.1} kB for each node; leaders so far: {}",
            each / nodes as f64,
            leaders().len()
        );
        let lock = |nth| {
            timing::run(
                &sites[nodes - 1],
                &[crate::support::BUS, "--as", &format!("a{}-0", nodes - 1), "lock", &format!("f{nodes}-{nth}")],
            )
        };
        let (quiet, lock) =
            ((loopback_bytes() - quiet_from) / lasted.as_secs_f64() / 1000.0, median((0..50).map(lock).collect()));
        println!(
            "  at rest {quiet:.0} kB/s in all; the leader has {} and {at_rest:.1}% of a core; `lock` takes {lock:.1} ms",
            Memory::of(&sites[0])
        );
    }
    let one_too_many = world.stranger("n64");
    one_too_many.fails(1, &["join", &sites[0].ticket(), "--name", "late"], "limit of 64 nodes");
    println!("The 65th is refused");
}
