//! The Unix socket that the clone's clients call.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tracing::warn;

use crate::api::Response;
use crate::api::wire::{self, Answer, Envelope};
use crate::error::Context;
use crate::node::Node;
use crate::store::StoreDir;
use crate::{Error, Result};

/// What `sockaddr_un` holds on macOS, which has less room than Linux.
const SOCKET_PATH_BYTES: usize = 103;
/// How often the node looks whether its clone, or its socket, has been deleted.
const CHECK_EVERY: Duration = Duration::from_secs(2);

pub struct Server {
    node: Arc<Node>,
    store: StoreDir,
    listener: UnixListener,
    path: PathBuf,
    clients: JoinSet<()>,
    stop_asked: Arc<Notify>,
    closing: watch::Sender<bool>,
}

/// A directory that only this user can enter, or an error if someone else got there first.
fn private_dir(dir: PathBuf) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let metadata = fs::symlink_metadata(&dir)?;
    let private =
        metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0;
    if private { Ok(dir) } else { Err(io::Error::other(format!("{} is not private to this user", dir.display()))) }
}

fn listen(store: &StoreDir) -> io::Result<(UnixListener, PathBuf)> {
    let name = format!("{}{}", store.socket_prefix()?, std::process::id());
    let shared = format!("bus-{}", rustix::process::geteuid().as_raw());
    let runtime = env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute() && dir.is_dir())
        .map(|dir| dir.join("bus"));
    let candidates = runtime.into_iter().chain([env::temp_dir().join(&shared), PathBuf::from("/tmp").join(&shared)]);
    let mut fitting = candidates.filter(|dir| dir.join(&name).as_os_str().len() <= SOCKET_PATH_BYTES);
    let dir = fitting
        .find_map(|dir| private_dir(dir).ok())
        .ok_or_else(|| io::Error::other("no directory is private to this user; set XDG_RUNTIME_DIR to one"))?;
    let path = dir.join(name);
    for stale in store.socket().into_iter().chain([path.clone(), store.socket_link()]) {
        fs::remove_file(stale).ok();
    }
    let listener = UnixListener::bind(&path)?;
    symlink(&path, store.socket_link())?;
    Ok((listener, path))
}

impl Server {
    pub fn bind(node: Arc<Node>, store: StoreDir) -> Result<Self> {
        let (listener, path) = listen(&store).context("open the node's socket")?;
        Ok(Self {
            node,
            store,
            listener,
            path,
            clients: JoinSet::new(),
            stop_asked: Arc::default(),
            closing: watch::Sender::new(false),
        })
    }

    /// Serves until there is a reason to stop, and returns it.
    pub async fn run(&mut self, lock: &File) -> &'static str {
        let mut checks = interval(CHECK_EVERY);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                () = self.stop_asked.notified() => return "asked to",
                _ = checks.tick() => {
                    let at_path = fs::metadata(self.store.path().join("node.lock")).map(|file| file.ino());
                    if at_path.ok() != lock.metadata().map(|file| file.ino()).ok() {
                        return "the store was deleted or moved";
                    }
                    // Logging out empties the runtime directory.
                    if !self.store.socket().is_ok_and(|socket| socket.exists()) && let Ok(fresh) = listen(&self.store) {
                        (self.listener, self.path) = fresh;
                    }
                }
                accepted = self.listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        while self.clients.try_join_next().is_some() {}
                        self.clients.spawn(serve(stream, self.node.clone(), self.stop_asked.clone(), self.closing.subscribe()));
                    }
                    Err(error) => {
                        warn!(%error, "cannot accept a client");
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
    }

    /// Refuses new clients, and lets requests that have begun finish.
    pub async fn close(mut self, patience: Duration) {
        fs::remove_file(&self.path).ok();
        drop(self.listener);
        self.closing.send_replace(true);
        timeout(patience, async { while self.clients.join_next().await.is_some() {} }).await.ok();
    }
}

async fn serve(mut stream: UnixStream, node: Arc<Node>, stop_asked: Arc<Notify>, mut closing: watch::Receiver<bool>) {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader);
    loop {
        let (mut line, mut limited) = (Vec::new(), (&mut reader).take(wire::LINE_BYTES));
        tokio::select! {
            biased;
            read = limited.read_until(b'\n', &mut line) => if read.is_err() || line.is_empty() { return },
            true = async { closing.wait_for(|closing| *closing).await.is_ok() } => return,
        }
        let malformed = |cause: serde_json::Error| {
            let message =
                format!("the node cannot read the request: {}", crate::text::shorten(&cause.to_string(), 200));
            Error::invalid(
                message,
                format!("send one line of JSON of at most {} MiB, as the `bus` command does", wire::LINE_BYTES >> 20),
            )
        };
        let call = match serde_json::from_slice::<Envelope<&RawValue>>(&line).map_err(malformed) {
            Ok(Envelope { stop: true, .. }) => {
                stop_asked.notify_one();
                None
            }
            Ok(Envelope { version, .. }) if version != wire::version() => None,
            Ok(Envelope { body, .. }) => {
                Some(serde_json::from_str(body.map_or("null", RawValue::get)).map_err(malformed))
            }
            Err(error) => Some(Err(error)),
        };
        let goes_on = matches!(call, Some(Ok(_)));
        let body: Option<Result<Response>> = match call {
            Some(Ok(call)) => {
                let (hang_up, hung_up) = watch::channel(false);
                let mut handling = std::pin::pin!(node.handle(call, hung_up));
                // A request runs to its end whatever the client does; only a wait cares that it has gone.
                let gone = async { reader.fill_buf().await.map_or(true, <[u8]>::is_empty) };
                Some(tokio::select! {
                    biased;
                    outcome = &mut handling => outcome,
                    true = gone => {
                        hang_up.send_replace(true);
                        handling.await
                    }
                })
            }
            Some(Err(error)) => Some(Err(error)),
            None => None,
        };
        let answer = wire::line(&Answer { version: wire::version().into(), bus: node.identity.bus, body });
        if writer.write_all(&answer).await.is_err() || !goes_on {
            return;
        }
    }
}
