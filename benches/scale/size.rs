//! Meshes of up to 64 nodes, with four agents on each.
//! Traffic is counted on the whole loopback device, so this needs a network namespace of its own.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{BUS, Site, World, eventually};
use crate::timing::nodes::{Memory, load};
use crate::timing::{self, median, sentence};

const AGENTS: usize = 4;
/// In which every node has one agent speak. It is the same at each size, since a node batches what comes sooner.
const ROUND: Duration = Duration::from_millis(1500);
/// Until the nodes have stopped telling each other of the last joins.
const CALM: Duration = Duration::from_secs(25);
const AT_REST: Duration = Duration::from_secs(10);

fn loopback_kilobytes() -> f64 {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    devices.split("lo:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1000.0
}

fn add_node(world: &World, sites: &mut Vec<Site>) {
    let (site, ticket) = (world.stranger(&format!("n{}", sites.len())), sites.first().map(Site::ticket));
    for agent in 0..AGENTS {
        site.ok(&[&["join", "--name", &format!("a{}-{agent}", sites.len())][..], ticket.as_deref().as_slice()].concat());
    }
    sites.push(site);
}

/// As the agent that is `nth` in a round of all the nodes.
fn as_agent(sites: &[Site], nth: usize, words: &[&str]) -> Duration {
    let (node, agent) = (nth % sites.len(), nth / sites.len() % AGENTS);
    timing::run(&sites[node], &[&[BUS, "--as", &format!("a{node}-{agent}")], words].concat())
}

fn terms(site: &Site) -> usize {
    let log = site.read(".git/bus/node.log");
    log.lines().filter_map(|line| line.split(" term=").nth(1)).collect::<BTreeSet<_>>().len()
}

/// Each agent says one thing. Returns kB a message, beyond `at_rest` kB a second.
fn talk(sites: &[Site], at_rest: f64) -> f64 {
    let (mark, mut random) = (format!("round{}.", sites.len()), fastrand::Rng::new());
    let (messages, before, started) = (sites.len() * AGENTS, loopback_kilobytes(), Instant::now());
    for nth in 0..messages {
        as_agent(sites, nth, &["say", "all", &mark, &sentence(&mut random)]);
        sleep(ROUND / sites.len() as u32);
    }
    sleep(Duration::from_secs(2));
    let traffic = loopback_kilobytes() - before - at_rest * started.elapsed().as_secs_f64();
    let heard = |site: &Site| site.column(&["search", &mark, "-n", "999"], "hits", "from").len();
    sites.iter().for_each(|site| eventually("every message arrives", || heard(site) == messages));
    traffic / messages as f64
}

pub fn run() {
    let (world, mut sites) = (World::new(), Vec::new());
    println!("Nodes    Terms  kB a message and node  `lock` ms  kB/s at rest  Leader's load  Leader's memory");
    for nodes in [8, 16, 32, 64] {
        (sites.len()..nodes).for_each(|_| add_node(&world, &mut sites));
        eventually("all are linked", || {
            sites.iter().all(|site| !site.column(&["peers"], "nodes", "online").contains(&"false".into()))
        });
        sleep(CALM);
        let (before, load) = (loopback_kilobytes(), load(&sites[..1], AT_REST));
        let at_rest = (loopback_kilobytes() - before) / AT_REST.as_secs_f64();
        let each = talk(&sites, at_rest) / nodes as f64;
        let lock = median((0..64).map(|nth| as_agent(&sites, nth, &["lock", &format!("f{nodes}-{nth}")])).collect());
        let (terms, memory) = (terms(&sites[0]), Memory::of(&sites[0]));
        println!("{nodes:5} {terms:8} {each:22.2} {lock:10.1} {at_rest:13.0} {load:13.1}%  {memory}");
    }
    world.stranger("n64").fails(1, &["join", &sites[0].ticket(), "--name", "late"], "limit of 64 nodes");
    println!("The 65th is refused");
}
