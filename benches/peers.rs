//! Times `bus` beside hcom and a three-node etcd, on an empty bus and on one with a long history, and weighs its nodes.
//! It needs Linux, and `hcom`, `etcd` and `etcdctl` on the PATH: `cargo bench --bench peers [-- speed|history]`.

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use std::io::{BufRead, BufReader};
use std::thread::sleep;
use std::time::{Duration, Instant};

use meshbus::{Client, api};
use support::{BUS, Site, World};
use timing::etcd::{Etcd, PUT};
use timing::nodes::{Memory, fill, load, records, settle};
use timing::{hcom, median, percentile, run, sentence, word};

const ROUNDS: usize = 300;
const CLIENTS: usize = 8;
const RATE_OVER: Duration = Duration::from_secs(3);
const MESSAGES: usize = 100_000;
const PAST_LOCK_EVENTS: usize = 100_000;
const HELD_LOCKS: usize = 10_000;
/// For a waiting command to have started and asked.
const LISTENING: Duration = Duration::from_millis(30);

type Work<'a> = Box<dyn Fn(&str) -> Duration + 'a>;

/// From the start of `send` to the first output of a `listen` that was waiting.
fn delivery((from, send): (&Site, &[&str]), (to, listen): (&Site, &[&str])) -> Duration {
    let mut listener = to.program(listen[0]).args(&listen[1..]).spawn().unwrap();
    sleep(LISTENING);
    let (started, mut sender) = (Instant::now(), from.program(send[0]).args(&send[1..]).spawn().unwrap());
    let mut output = BufReader::new(listener.stdout.take().unwrap()).lines();
    output.next().unwrap().unwrap();
    let took = started.elapsed();
    output.for_each(drop);
    assert!(sender.wait().unwrap().success() && listener.wait().unwrap().success());
    took
}

/// The everyday work of `bob`, who is on a follower.
fn work<'a>([_, bob, carol]: &'a [Site; 3]) -> Vec<(&'static str, Work<'a>)> {
    let read = |command: &'static str| (command, Box::new(move |_: &str| run(bob, &[BUS, command])) as Work);
    let lock = |text: &str| {
        let path = format!("src/{}.rs", text.replace(' ', "/"));
        (run(bob, &[BUS, "lock", &path]), run(bob, &[BUS, "unlock", &path])).0
    };
    vec![
        ("say to wait", Box::new(|text| delivery((bob, &[BUS, "say", "carol", text]), (carol, &[BUS, "wait"])))),
        (
            "hook on a held file",
            Box::new(|_| hcom::pipe(bob, &[BUS, "hook", "claude"], &hcom::edit(bob, "src/a.rs"), 0)),
        ),
        read("sync"),
        read("locks"),
        read("peers"),
        ("lock", Box::new(lock)),
        ("say", Box::new(|text| run(bob, &[BUS, "say", "all", text]))),
    ]
}

/// Runs them in turn, on the same words.
fn in_turn<const N: usize>(works: [&Work; N]) -> [Vec<Duration>; N] {
    let (mut samples, mut random) = (works.map(|_| Vec::new()), fastrand::Rng::new());
    for round in 0..ROUNDS {
        let text = sentence(&mut random);
        (0..N).map(|nth| (nth + round) % N).for_each(|which| samples[which].push(works[which](&text)));
    }
    samples
}

/// Operations a second, from [`CLIENTS`] threads. `start` makes each one's step, which returns how many it did.
fn rate<Step: FnMut(&str) -> usize>(start: impl Fn(usize) -> Step + Sync) -> f64 {
    let client = |nth| {
        let (mut step, mut random, started) = (start(nth), fastrand::Rng::new(), Instant::now());
        let done: usize =
            std::iter::from_fn(|| (started.elapsed() < RATE_OVER).then(|| step(&sentence(&mut random)))).sum();
        done as f64 / started.elapsed().as_secs_f64()
    };
    std::thread::scope(|scope| {
        (0..CLIENTS)
            .map(|nth| scope.spawn(move || client(nth)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|one| one.join().unwrap())
            .sum()
    })
}

fn lock_rate(sites: &[Site; 3]) -> f64 {
    rate(|nth| {
        let mut client = Client::open(&sites[nth % 3].dir).unwrap().acting_as(["alice", "bob", "carol"][nth % 3]);
        move |text: &str| {
            let targets = client.targets(&[text.replace(' ', "-")], None).unwrap();
            assert!(!client.lock(api::Lock { targets: targets.clone(), ..Default::default() }).unwrap().provisional);
            client.call(api::Unlock { targets, ..Default::default() }).map(|_| 2).unwrap()
        }
    })
}

fn speed() {
    let (world, etcd) = (World::new(), Etcd::start());
    let (sites, hcom, follower) =
        (world.mesh(["alice", "bob", "carol"]), hcom::start(&world), etcd.url(etcd.leader() + 1));
    let send = |text: &str| run(&hcom, &["hcom", "send", "--name", "alice", "@carol", "--", text]);
    println!("{:24} {:>7} {:>7} {:>7}", "Medians in ms", "bus", "peer", "ratio");
    for (label, ours) in work(&sites) {
        let (peer, theirs): (&str, Work) = match label {
            "say to wait" => (
                "hcom send to listen",
                Box::new(|text| {
                    delivery(
                        (&hcom, &["hcom", "send", "--name", "alice", "@bob", "--", text]),
                        (&hcom, &["hcom", "listen", "--name", "bob", "--timeout", "5", "--json"]),
                    )
                }),
            ),
            "hook on a held file" => {
                ("hcom pre", Box::new(|_| hcom::pipe_as_session(&hcom, "pre", &hcom::edit(&hcom, "src/a.rs"))))
            }
            "lock" => {
                ("etcdctl put", Box::new(|text| run(&hcom, &["etcdctl", "--endpoints", &follower, "put", text, "v"])))
            }
            "say" => ("hcom send", Box::new(send)),
            _ => ("hcom list", Box::new(|_| run(&hcom, &["hcom", "list"]))),
        };
        let [ours, theirs] = in_turn([&ours, &theirs]).map(median);
        println!("{label:24} {ours:7.2} {theirs:7.2} {:6.2}x {peer}", ours / theirs);
    }
    let bob = &sites[1];
    let says = rate(|_| |text: &str| (run(bob, &[BUS, "say", "all", text]), 1).1);
    let sends = rate(|_| |text: &str| (send(text), 1).1);
    println!("{:24} {says:7.0} {sends:7.0} {:6.2}x hcom send", "8 senders, a second", says / sends);
    let urls = [0, 1, 2].map(|member| etcd.url(member) + "/v3/kv/put");
    let puts = rate(|nth| {
        let (agent, url) = (ureq::Agent::new_with_defaults(), urls[nth % 3].clone());
        move |_: &str| {
            agent.post(&url).send(PUT).and_then(|answer| answer.into_body().read_to_vec()).map(|_| 1).unwrap()
        }
    });
    let locks = lock_rate(&sites);
    println!("{:24} {locks:7.0} {puts:7.0} {:6.2}x etcd's gateway", "8 lockers, a second", locks / puts);
}

fn add_locks(site: &Site) {
    let (mut client, mut random) = (Client::open(&site.dir).unwrap(), fastrand::Rng::with_seed(1));
    for batch in 0..(PAST_LOCK_EVENTS / 2 + HELD_LOCKS) / 1000 {
        let paths: Vec<String> = (0..1000).map(|nth| format!("lib/{}/{batch}-{nth}.rs", word(&mut random))).collect();
        let targets = client.targets(&paths, None).unwrap();
        client.call(api::Lock { targets: targets.clone(), ..Default::default() }).unwrap();
        if batch < PAST_LOCK_EVENTS / 2000 {
            client.call(api::Unlock { targets, ..Default::default() }).unwrap();
        }
    }
}

fn history() {
    let worlds = [World::new(), World::new()];
    let [empty, long] = worlds.each_ref().map(|world| world.mesh(["alice", "bob", "carol"]));
    sleep(Duration::from_secs(3));
    println!("At rest: {}, {:.2}% of a core", Memory::of(&empty[0]), load(&empty, Duration::from_secs(10)));
    fill(&[&long[0], &long[2]], MESSAGES, 0);
    settle(&long);
    let mut random = fastrand::Rng::with_seed(0);
    let searches =
        (0..50).map(|_| run(&long[1], &[BUS, "search", sentence(&mut random).split(' ').next().unwrap()])).collect();
    println!("At {MESSAGES} messages: {}; search {:.1} ms", Memory::of(&long[1]), median(searches));

    let (newcomer, started, mut slowest) = (worlds[1].clone_repo("dave"), Instant::now(), Duration::ZERO);
    let joining = newcomer.spawn(&["join", &long[0].ticket(), "--name", "dave"]);
    while records(&newcomer) < MESSAGES {
        slowest = slowest.max(run(&long[1], &[BUS, "lock", "meanwhile"]));
        sleep(Duration::from_millis(100));
    }
    println!("A new node caught up in {:.1?}; the slowest lock took {slowest:.0?}", started.elapsed());
    support::finish(joining);
    settle(std::slice::from_ref(&newcomer));
    println!("It then has {}", Memory::of(&newcomer));
    newcomer.end_node(rustix::process::Signal::KILL);
    for command in [&[BUS, "sync", "--peek"][..], &[BUS, "say", "all", "back"]] {
        let cold = (0..7).map(|_| (long[1].ok(&["stop"]), run(&long[1], command)).1);
        println!("The first `{}` after a cold start takes {:.0} ms", command[1], median(cold.collect()));
    }

    add_locks(&long[0]);
    settle(&long);
    println!("{:24} {:>7} {:>7} {:>7} {:>12}", "With the lock history too", "empty", "long", "ratio", "p99 / median");
    for ((label, on_empty), (_, on_long)) in work(&empty).into_iter().zip(work(&long)) {
        let [empty, long] = in_turn([&on_empty, &on_long]);
        let (tail, [empty, long]) = (percentile(long.clone(), 99), [empty, long].map(median));
        println!("{label:24} {empty:7.2} {long:7.2} {:6.2}x {:11.1}x", long / empty, tail / long);
    }
}

fn main() {
    timing::chosen([("speed", speed as fn()), ("history", history)]).for_each(|(_, part)| part());
}
