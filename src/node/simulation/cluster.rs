//! A set of nodes, with small verbs to start, crash, cut off and call them.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use meshbus_net::codec::encode;
use meshbus_net::{AddressBook, Admission, BusId, Incoming, JoinAttempt, NodeKey, Roster, Ticket, random};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::network::{Network, Place};
use crate::api::wire::{Call, Caller};
use crate::api::{self, NodeId, Operation, Role, Uid};
use crate::ledger::Profile;
use crate::node::machine::Clock;
use crate::node::{Host, Node, succession};
use crate::store::{Identity, StoreDir};
use crate::{Error, ErrorKind, Result};

const BUS: BusId = BusId([7; 16]);
/// Shortly before midnight at the end of a month, so that longer runs cross into a new volume.
const FIRST_WALL: i64 = 1_801_439_980_000;

thread_local! {
    /// The workers of the node that is starting.
    static WORKERS: RefCell<Vec<BoxFuture<'static, ()>>> = const { RefCell::new(Vec::new()) };
}

/// A worker whose every step takes a moment, as a disk's does, so that a crash can come between a write being asked for and done.
async fn slowly(mut worker: BoxFuture<'static, ()>) {
    while std::future::poll_fn(|context| Poll::Ready(worker.poll_unpin(context))).await.is_pending() {
        let mut woken = false;
        std::future::poll_fn(|_| if std::mem::replace(&mut woken, true) { Poll::Ready(()) } else { Poll::Pending })
            .await;
        sleep(Duration::from_millis(u64::from(random::<1>()[0] % 3))).await;
    }
}

struct Running {
    node: Arc<Node>,
    /// Dropping these is the crash: every task of the node, and every request, stops where it is.
    _duties: JoinSet<()>,
    tasks: JoinSet<()>,
}

struct Site {
    store: StoreDir,
    skew: Arc<AtomicI64>,
    running: Mutex<Option<Running>>,
    starting: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
pub struct Cluster {
    pub network: Network,
    sites: Arc<Vec<Site>>,
    began: Instant,
    _dir: Arc<tempfile::TempDir>,
}

/// The agent that joins at each place.
pub fn agent(place: Place) -> String {
    format!("agent{place}")
}

pub fn lock(path: &str) -> api::Lock {
    api::Lock { targets: vec![path.parse().unwrap()], ..Default::default() }
}

impl Cluster {
    /// One node and agent for each machine number given. A negative one has a battery.
    pub async fn new(seed: u64, machines: &[i8]) -> Self {
        // In memory where there is such a place, since the real disk is not what is being tested.
        let dir = if Path::new("/dev/shm").is_dir() { tempfile::tempdir_in("/dev/shm") } else { tempfile::tempdir() }
            .unwrap();
        let site = |place: Place| Site {
            store: StoreDir::new(dir.path().join(place.to_string())),
            skew: Arc::default(),
            running: Mutex::default(),
            starting: Default::default(),
        };
        let cluster = Self {
            network: Network::start(seed),
            sites: Arc::new((0..machines.len()).map(site).collect()),
            began: Instant::now(),
            _dir: Arc::new(dir),
        };
        for (place, machine) in machines.iter().enumerate() {
            let (key, profile) = (
                NodeKey::generate(),
                Profile { name: format!("node{place}"), machine: machine.unsigned_abs().into(), battery: *machine < 0 },
            );
            let mut roster = Roster::default();
            match place {
                0 => roster.admit(Admission::issue(BUS, &key, key.public())),
                _ => roster = cluster.admit(&key, &profile).await,
            }
            cluster.sites[place].store.create().unwrap();
            Identity::new(BUS, key, profile, roster, AddressBook::default())
                .write(&cluster.sites[place].store)
                .unwrap();
            cluster.start(place).await;
            cluster.call(place, api::Join { name: Some(agent(place)), ..Default::default() }).await.unwrap();
        }
        sleep(Duration::from_secs(2)).await;
        cluster
    }

    async fn admit(&self, key: &NodeKey, profile: &Profile) -> Roster {
        let ticket: Ticket = self.call(0, api::Invite::default()).await.unwrap().ticket.parse().unwrap();
        let (reply, welcome) = oneshot::channel();
        self.network.inject(
            0,
            Incoming::Join(JoinAttempt {
                key: key.public(),
                secret: Some(ticket.secret),
                profile: encode(profile),
                from: None,
                reply,
            }),
        );
        welcome.await.unwrap().unwrap().roster
    }

    pub fn places(&self) -> std::ops::Range<Place> {
        0..self.sites.len()
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn node(&self, place: Place) -> Option<Arc<Node>> {
        self.sites[place].running.lock().as_ref().map(|running| running.node.clone())
    }

    pub fn id(&self, place: Place) -> NodeId {
        Identity::read(&self.sites[place].store).unwrap().unwrap().key.public().id()
    }

    pub fn start(&self, place: Place) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let site = &self.sites[place];
            let _alone = site.starting.lock().await;
            if self.node(place).is_some() {
                return;
            }
            let (began, skew) = (self.began, site.skew.clone());
            let uptime = move || began.elapsed().as_millis() as u64 + 1000 * place as u64;
            let clock = Clock {
                uptime: Arc::new(uptime),
                wall: Arc::new(move || (FIRST_WALL + uptime() as i64 + skew.load(Relaxed)) as u64),
            };
            let (identity, database) = succession::open_store(&site.store, &clock, None).await.unwrap();
            let (socket, incoming) = self.network.plug(place, identity.key.public().id());
            meshbus_net::Transport::extend_roster(&socket, identity.roster.clone());
            let spawn_worker = |_, worker| WORKERS.with_borrow_mut(|workers| workers.push(worker));
            let host = Host {
                store: site.store.clone(),
                database,
                identity,
                clock,
                transport: Arc::new(socket),
                incoming,
                spawn_worker,
            };
            let (mut starting, mut tasks) = (std::pin::pin!(Node::start(host)), JoinSet::new());
            let first = futures::poll!(&mut starting);
            WORKERS.take().into_iter().for_each(|worker| drop(tasks.spawn(slowly(worker))));
            let (node, duties) = if let Poll::Ready(started) = first { started } else { starting.await }.unwrap();
            let (cluster, watched) = (self.clone(), node.clone());
            tasks.spawn(async move {
                watched.needs_restart().await.unwrap();
                assert!(
                    *watched.restart.1.borrow(),
                    "consensus failed: {:?}",
                    watched.consensus.standing().borrow().failure
                );
                tokio::spawn(async move {
                    sleep(Duration::from_millis(50)).await;
                    cluster.crash(place);
                    cluster.start(place).await;
                });
            });
            *site.running.lock() = Some(Running { node, _duties: duties, tasks });
        })
    }

    pub fn crash(&self, place: Place) {
        if self.sites[place].running.lock().take().is_some() {
            self.network.unplug(place);
        }
    }

    pub async fn stop(&self, place: Place) {
        if let Some(node) = self.node(place) {
            node.begin_stopping(Duration::from_secs(3)).await;
            node.finish_stopping().await;
            self.crash(place);
        }
    }

    /// Cuts every link between `side` and the rest.
    pub fn split(&self, side: &[Place]) {
        let rest = self.places().filter(|place| !side.contains(place));
        self.network
            .change(|wires| wires.cuts.extend(rest.flat_map(|other| side.iter().map(move |place| (*place, other)))));
    }

    pub fn heal(&self) {
        self.network.change(|wires| wires.cuts.clear());
    }

    pub fn set_wall_skew(&self, place: Place, milliseconds: i64) {
        self.sites[place].skew.store(milliseconds, Relaxed);
    }

    pub async fn call<O: Operation>(&self, place: Place, operation: O) -> Result<O::Output> {
        self.call_as(place, &agent(place), operation).await
    }

    /// A node that is down, or crashes before it answers, gives an error of kind `Unknown`.
    pub async fn call_as<O: Operation>(&self, place: Place, name: &str, operation: O) -> Result<O::Output> {
        let call = Call {
            id: Uid(random()),
            again: false,
            caller: Caller { named: Some(name.into()), ..Caller::default() },
            request: operation.into(),
        };
        let (answer, answered) = oneshot::channel();
        if let Some(Running { node, tasks, .. }) = &mut *self.sites[place].running.lock() {
            let node = node.clone();
            while tasks.try_join_next().transpose().unwrap().is_some() {}
            tasks.spawn(async move { drop(answer.send(node.handle(call, watch::channel(false).1).await)) });
        } else {
            drop(answer);
        }
        let response = answered.await.map_err(|_| Error::new(ErrorKind::Unknown, "the node is down", ""))?;
        Ok(O::output(response?).unwrap())
    }

    /// The leader's place and the voters' places, as `place` sees them.
    pub async fn roles(&self, place: Place) -> (Option<Place>, Vec<Place>) {
        let nodes = self.call(place, api::ListPeers::default()).await.unwrap().nodes;
        let role = |place: &Place| {
            nodes.iter().find(|node| node.id == self.id(*place)).map_or(Role::Learner, |node| node.role)
        };
        (
            self.places().find(|place| role(place) == Role::Leader),
            self.places().filter(|place| role(place) != Role::Learner).collect(),
        )
    }

    /// Each lock as `path owner`, with `?` if it is provisional.
    pub async fn locks(&self, place: Place) -> Vec<String> {
        let locks = self.call(place, api::ListLocks::default()).await.unwrap().locks;
        locks
            .iter()
            .map(|lock| format!("{} {}{}", lock.lock, lock.owner, if lock.provisional { "?" } else { "" }))
            .collect()
    }

    /// Reads an agent's mail.
    pub async fn mail(&self, place: Place) -> Vec<api::Mail> {
        let digest = self.call(place, api::Sync::default()).await.unwrap();
        self.call(place, api::MarkRead { shown: digest.shown }).await.unwrap();
        digest.mail
    }

    /// Breaks the cycle between the nodes and their supervisors, so that the files go.
    pub fn shut_down(&self) {
        self.places().for_each(|place| self.crash(place));
    }
}
