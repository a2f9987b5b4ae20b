//! The node as an operating system process: its lock, log, threads, signals and end.

mod socket;

use std::cell::RefCell;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use file_rotate::compression::Compression;
use file_rotate::suffix::AppendCount;
use file_rotate::{ContentLimit, FileRotate};
use futures::future::BoxFuture;
use meshbus_net::{Listen, Mesh, MeshConfig, Transport};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::SignalKind;
use tokio::task::JoinSet;
use tracing::{Level, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::machine::Clock;
use super::{Host, Node, succession};
use crate::api::{BusId, ThisNode, wire};
use crate::error::Context;
use crate::store::{Identity, Remembered, StoreDir, Trouble};
use crate::{Error, Result};

pub const DEFAULT_PORT: u16 = 8977;
/// The log and one older file are kept.
const LOG_BYTES: usize = 2 << 20;
/// How long a stopping node tries to hand on its vote, and then to finish its requests.
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const RESTART_PATIENCE: Duration = Duration::from_millis(200);
/// A node that was started on demand waits this long for the one before it to finish stopping.
const PREDECESSOR: Duration = Duration::from_secs(8);

thread_local! {
    static WORKERS: RefCell<Vec<thread::JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
}

#[derive(PartialEq)]
enum Ending {
    Stop,
    /// After a recovery, or a failure of the disk.
    Restart,
}

/// Runs as the background node of `store`. Its one word on stdout is how the start went.
pub fn run_detached(store: StoreDir) -> Result<()> {
    let report = crate::process::detach();
    let outcome = lock_store(&store, PREDECESSOR)
        .and_then(|lock| lock.map_or(Ok(()), |lock| run(store, lock, |_, _| report(Ok(())))));
    report(outcome.clone());
    outcome
}

/// Runs until it is stopped or signalled; `ready` is called once clients can connect.
pub fn run_foreground(store: StoreDir, ready: impl FnOnce(BusId, ThisNode)) -> Result<()> {
    let lock = lock_store(&store, Duration::ZERO)?.ok_or_else(|| running_already(&store))?;
    run(store, lock, ready)
}

fn run(store: StoreDir, lock: File, ready: impl FnOnce(BusId, ThisNode)) -> Result<()> {
    crate::process::keep_files_private();
    crate::process::keep_memory_lean();
    start_log(capped_log(store.log()));
    let mut ready = Some(ready);
    loop {
        let runtime = runtime().context("start the node's runtime")?;
        let ending =
            runtime.block_on(serve(&store, &lock, &mut ready)).inspect_err(|error| error!(%error, "the node failed"));
        // Closes the port before the lock lets the next node in, which will want the same one.
        runtime.shutdown_timeout(Duration::from_millis(100));
        let ending = ending?;
        // The next run, or whoever stopped this one, may move the database, so this one must have let go of it.
        WORKERS.take().into_iter().for_each(|worker| drop(worker.join()));
        if ending == Ending::Stop {
            return Ok(());
        }
    }
}

fn running_already(store: &StoreDir) -> Error {
    let pid = store.node_lock().ok().and_then(|lock| std::io::read_to_string(lock).ok()).unwrap_or_default();
    Error::conflict(format!("this clone's node is running already (process {})", pid.trim()), "stop it with `bus stop`")
}

/// None if another node holds the store and is serving it.
fn lock_store(store: &StoreDir, patience: Duration) -> Result<Option<File>> {
    let (mut lock, started) = (store.node_lock()?, Instant::now());
    while let Err(error) = lock.try_lock() {
        if !matches!(error, TryLockError::WouldBlock) {
            return Err(error).context(format_args!("lock {}", store.path().display()));
        }
        if store.socket().and_then(UnixStream::connect).is_ok() {
            return Ok(None);
        }
        if started.elapsed() >= patience {
            return Err(running_already(store));
        }
        thread::sleep(Duration::from_millis(2));
    }
    // Only for messages, so a full disk is no reason to stop here.
    lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id())).ok();
    Ok(Some(lock))
}

pub fn capped_log(path: std::path::PathBuf) -> impl Write + Send + 'static {
    FileRotate::new(path, AppendCount::new(1), ContentLimit::BytesSurpassed(LOG_BYTES), Compression::None, None)
}

/// `BUS_LOG` takes a filter such as `debug` or `info,openraft=debug`.
pub fn start_log(file: impl Write + Send + 'static) {
    let default = || Targets::new().with_target("meshbus", Level::INFO).with_target("meshbus_net", Level::INFO);
    let filter = env::var("BUS_LOG").ok().and_then(|filter| filter.parse().ok()).unwrap_or_else(default);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::sync::Mutex::new(file));
    tracing_subscriber::registry().with(lines).with(filter).try_init().ok();
    std::panic::set_hook(Box::new(|panic| {
        error!(%panic, "the node crashed");
        std::process::abort();
    }));
}

pub fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

fn spawn_worker(name: &'static str, worker: BoxFuture<'static, ()>) {
    let run =
        || Builder::new_current_thread().enable_time().build().expect("a runtime needs no resources").block_on(worker);
    let worker = thread::Builder::new().name(name.into()).spawn(run).expect("the node can start a thread");
    WORKERS.with_borrow_mut(|workers| workers.push(worker));
}

/// Not the port of another clone here whose node is stopped, since members will look for that one there.
fn first_port(identity: &Identity) -> u16 {
    let siblings = super::machine::clones_on(identity.bus);
    let is_spoken_for = siblings.iter().any(|store| {
        Identity::read(store).is_ok_and(|other| other.and_then(|other| other.last_port) == Some(DEFAULT_PORT))
    });
    if is_spoken_for { 0 } else { DEFAULT_PORT }
}

fn mesh_config(store: &StoreDir, identity: &Identity) -> Result<MeshConfig> {
    let Remembered { settings, relays } = Remembered::read(store)?;
    // The last port first, since members remember it. A free TCP port may be a busy UDP one, so several are tried.
    let any_port = || vec![identity.last_port.or(settings.port).unwrap_or_else(|| first_port(identity)), 0, 0, 0];
    let ports = settings.port.filter(|port| *port != 0).map_or_else(any_port, |port| vec![port]);
    let mut book = identity.book.clone();
    book.relays.merge(&relays);
    Ok(MeshConfig {
        bus: identity.bus,
        key: identity.key.clone(),
        version: wire::version().into(),
        listen: Listen { bind: settings.bind_address()?, ports, host: settings.announced()? },
        mdns: settings.uses_mdns()?,
        roster: identity.roster.clone(),
        book,
    })
}

/// None if the database turned out to be damaged, which the next start deals with.
async fn start(store: &StoreDir) -> Result<Option<(Arc<Node>, JoinSet<()>)>> {
    let clock = Clock::system();
    let (mut identity, database) = succession::open_store(store, &clock, super::machine::id().ok()).await?;
    let no_port = |error: meshbus_net::MeshError| {
        Error::conflict(
            error.to_string(),
            "check --bind, or choose another port with `bus serve --port N`, or any with --port 0",
        )
    };
    let (mesh, incoming) = Mesh::start(mesh_config(store, &identity)?).await.map_err(no_port)?;
    let (id, before) = (identity.key.public().id(), identity.clone());
    // Its own addresses too, which is where a copy of this store will look for it.
    identity.book.suggest(id, mesh.survey().addresses);
    identity.last_port = Some(mesh.port());
    if identity != before {
        identity.write(store).unwrap_or_else(|error| warn!(%error, "the port was not remembered"));
    }
    super::machine::note_clone(identity.bus, store)
        .unwrap_or_else(|error| warn!(%error, "later clones will not find this one"));
    info!(version = wire::version(), bus = %identity.bus, node = %id, port = mesh.port(), "starting");
    let (damage, mut marked) = (database.damage(), identity.clone());
    let started = Node::start(Host {
        store: store.clone(),
        database,
        identity,
        clock,
        transport: Arc::new(mesh),
        incoming,
        spawn_worker,
    })
    .await;
    if started.is_err() && *damage.borrow() {
        marked.trouble = Some(Trouble::Damaged);
        return marked.write(store).map(|()| None);
    }
    started.map(Some)
}

async fn serve(store: &StoreDir, lock: &File, ready: &mut Option<impl FnOnce(BusId, ThisNode)>) -> Result<Ending> {
    let signalled = crate::process::end_signal(&[])?;
    let Some((node, _tasks)) = start(store).await? else { return Ok(Ending::Restart) };
    let mut server = socket::Server::bind(node.clone(), store.clone())?;
    ready.take().into_iter().for_each(|ready| ready(node.identity.bus, node.describe()));
    let why = tokio::select! {
        why = server.run(lock) => why,
        signal = signalled => if signal == SignalKind::terminate() { "SIGTERM" } else { "SIGINT" },
        ended = node.needs_restart() => {
            // Clients whose requests are cut short send them again to the next node.
            server.close(RESTART_PATIENCE).await;
            return ended.map(|()| Ending::Restart);
        }
    };
    info!(why, "stopping");
    node.begin_stopping(STOP_PATIENCE).await;
    server.close(STOP_PATIENCE).await;
    node.finish_stopping().await;
    Ok(Ending::Stop)
}
