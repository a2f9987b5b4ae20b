//! Twenty minutes of locks and messages, while nodes join, are killed and are removed, and waiting clients are killed.
//! One node is spared, and watched. A month passes after each report, since memory follows the month's history.

use std::collections::HashSet;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::clock;
use crate::support::{Site, World};
use crate::timing::nodes::{Memory, records};
use crate::timing::{sentence, word};

const LASTS: Duration = Duration::from_secs(20 * 60);
const REPORT_EVERY: Duration = Duration::from_secs(2 * 60);
const MONTHS: usize = 12;
const FAULT_EVERY: Duration = Duration::from_secs(3);
const PACE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Tally {
    done: AtomicUsize,
    said: parking_lot::Mutex<Vec<String>>,
    /// Provisional, or of unknown outcome, as a command may be during a fault.
    unconfirmed: AtomicUsize,
}

fn work(site: &Site, tally: &Tally, is_over: &AtomicBool) {
    let mut random = fastrand::Rng::new();
    while !is_over.load(Relaxed) {
        let (path, text) = (format!("src/{}.rs", word(&mut random)), sentence(&mut random));
        for command in [&["lock", &path][..], &["say", "all", &text], &["unlock", &path], &["sync", "--skip"]] {
            let ran = site.run(command);
            assert!([0, 3, 5].contains(&ran.code), "{command:?}: {ran:?}");
            tally.said.lock().extend((command[0] == "say" && ran.code == 0).then(|| text.clone()));
            (if ran.code == 0 { &tally.done } else { &tally.unconfirmed }).fetch_add(1, Relaxed);
        }
        sleep(PACE);
    }
}

fn kill_waiting_clients(site: &Site) {
    let commands: [&[&str]; 3] = [&["lock", "README.md", "--wait"], &["wait"], &["events", "--follow"]];
    let waiting: Vec<_> = commands.iter().cycle().take(12).map(|command| site.spawn(command)).collect();
    sleep(PACE);
    waiting.into_iter().for_each(|mut client| drop(client.kill().and_then(|()| client.wait())));
}

fn join_and_go(world: &World, host: &Site, name: &str) {
    let guest = clock::clone_repo(world, name);
    guest.ok(&["join", &host.ticket(), "--name", name]);
    let node = guest.node_id();
    guest.end_node(Signal::KILL);
    crate::support::eventually("the guest is removed", || host.run(&["peers", "rm", &node]).code == 0);
    fs::remove_dir_all(&guest.dir).unwrap();
}

fn report(site: &Site, elapsed: Duration) {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", site.running_pid().unwrap())).unwrap().count();
    let database =
        rusqlite::Connection::open_with_flags(site.store().join("bus.db"), rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY);
    let sql = "SELECT total(length(entry)) FROM raft_log";
    let raft: f64 = database.unwrap().query_row(sql, [], |row| row.get(0)).unwrap();
    let [wal, text] = ["bus.db-wal", "node.log"].map(|file| site.store().join(file).metadata().unwrap().len() / 1000);
    let (minute, private) = (elapsed.as_secs() / 60, Memory::of(site).private);
    println!("{minute:6} {:8} {private:11.1} {descriptors:12} {:12.0} {wal:7} {text:12}", records(site), raft / 1000.0);
}

pub fn run() {
    let (world, tally, is_over) = (World::new(), Tally::default(), AtomicBool::new(false));
    clock::set(&world, MONTHS);
    let sites = clock::mesh(&world, ["alice", "bob", "carol"]);
    let ([alice, bob, carol], started, watched) = (&sites, Instant::now(), sites[1].running_pid());
    alice.ok(&["lock", "README.md"]);
    println!("Minute  Records  Private MB  Descriptors  Raft log kB  WAL kB  node.log kB");
    std::thread::scope(|scope| {
        sites.iter().for_each(|site| drop(scope.spawn(|| work(site, &tally, &is_over))));
        let faults = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut reports = 0;
            for round in (0..).take_while(|_| started.elapsed() < LASTS + FAULT_EVERY * 2) {
                match round % 6 {
                    0 => alice.end_node(Signal::KILL),
                    2 => carol.end_node(Signal::KILL),
                    4 => join_and_go(&world, alice, &format!("guest{round}")),
                    _ => kill_waiting_clients(bob),
                }
                sleep(FAULT_EVERY);
                if started.elapsed() >= REPORT_EVERY * reports {
                    report(bob, started.elapsed());
                    clock::set(&world, MONTHS.saturating_sub(reports as usize));
                    sleep(FAULT_EVERY);
                    reports += 1;
                }
            }
        }));
        is_over.store(true, Relaxed);
        faults.unwrap();
    });
    assert_eq!(bob.running_pid(), watched);
    assert_eq!(bob.column(&["locks"], "waiting", "owner"), [""; 0]);
    sites.iter().for_each(|site| drop(site.ok(&["events", "--verify"])));
    for site in &sites {
        crate::support::eventually("every acknowledged message arrives", || {
            let chat: HashSet<String> =
                site.column(&["chat", "-n", "1000000"], "messages", "body").into_iter().collect();
            tally.said.lock().iter().all(|text| chat.contains(text))
        });
    }
    println!("{:?} commands were done, and {:?} unconfirmed", tally.done, tally.unconfirmed);
}
