//! The client: finds the clone's node, starts it if need be, and calls it.
//!
//! An ordinary call uses no async runtime, database or git; it is a few `stat`s and one round trip.

mod archive;
mod delegator;
mod enrol;
mod environment;
mod guard;
mod import;
mod interrupt;
mod launch;
mod serve;
mod setup;
mod stale;
mod tickets;
mod unsure;
mod work;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::value::RawValue;

pub use delegator::Delegator;
pub(crate) use environment::IDENTITY_VARIABLES;
pub(crate) use guard::Intended;
pub use interrupt::Interrupter;
pub(crate) use tickets::parse_ticket;

use crate::api::wire::{self, Answer, Call, Caller, Envelope};
use crate::api::{BusId, MarkRead, Operation, Region, Request, Response, Shown, Target, Uid};
use crate::project::Project;
use crate::project::mesh_file::MeshFile;
use crate::{Error, ErrorKind, Result};

/// Longer than the node takes to give up on anything by itself.
const PATIENCE: Duration = Duration::from_secs(20);
/// For requests whose time grows with the history or the carried work.
const LONG_PATIENCE: Duration = Duration::from_secs(600);
const ATTEMPTS: u32 = 3;

/// A connection to one clone's node, as one agent. Its calls block.
pub struct Client {
    project: Project,
    caller: Caller,
    peer_file: Option<PathBuf>,
    /// None for the running one.
    program: Option<PathBuf>,
    connection: Option<BufReader<UnixStream>>,
    bus: Option<BusId>,
    interrupter: Option<Interrupter>,
}

impl Client {
    /// Finds the project around `dir`. It reads no environment variable, and contacts nothing yet.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Project::discover(dir.as_ref()).map(Self::at)
    }

    /// Good only for calling that store's node.
    pub(crate) fn of_store(store: crate::store::StoreDir) -> Self {
        Self::at(Project::of_store(store))
    }

    fn at(project: Project) -> Self {
        let caller = Caller { work_tree: project.work_tree(), ..Caller::default() };
        Self {
            project,
            caller,
            peer_file: None,
            program: Some("bus".into()),
            connection: None,
            bus: None,
            interrupter: None,
        }
    }

    /// Acts as this agent, like `--as`. Otherwise it is the only one that joined from this work tree.
    pub fn acting_as(mut self, agent: impl Into<String>) -> Self {
        self.caller.named = Some(agent.into());
        self
    }

    /// The `bus` executable that runs the node. By default it is looked for on `PATH`.
    pub fn node_program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = Some(program.into());
        self
    }

    pub(crate) fn started_by_this_program(mut self) -> Self {
        self.program = None;
        self
    }

    /// Lets another thread end this client's calls.
    pub fn interrupted_by(mut self, interrupter: Interrupter) -> Self {
        self.interrupter = Some(interrupter);
        self
    }

    fn was_interrupted(&self) -> bool {
        self.interrupter.as_ref().is_some_and(Interrupter::has_interrupted)
    }

    /// The same caller, for another thread.
    pub(crate) fn twin(&self) -> Self {
        Self { caller: self.caller.clone(), program: self.program.clone(), ..Self::at(self.project.clone()) }
    }

    /// Whoever joins through this is not the default agent of any work tree. No work tree's name has a slash.
    pub(crate) fn in_no_work_tree(mut self) -> Self {
        self.caller.work_tree = "/".into();
        self
    }

    /// Whether the clone is on a bus.
    pub fn is_joined(&self) -> bool {
        self.project.store().is_joined()
    }

    /// Whether the clone's node is listening. It starts none.
    pub fn is_node_running(&self) -> bool {
        self.project.store().socket().and_then(UnixStream::connect).is_ok()
    }

    /// Turns paths and globs, relative to the directory that was opened, into lock targets.
    pub fn targets(&self, paths: &[impl AsRef<str>], region: Option<Region>) -> Result<Vec<Target>> {
        crate::ledger::check_path_count(paths.len())?;
        paths.iter().map(|path| self.project.target(path.as_ref(), region)).collect()
    }

    /// Sends one operation, and starts the node if it is not running.
    ///
    /// If the node dies meanwhile, the request is sent again and still takes effect once. An error
    /// of kind [`Unknown`](ErrorKind::Unknown) means that even this failed; repeating the call is safe.
    pub fn call<O: Operation>(&mut self, operation: O) -> Result<O::Output> {
        let response = self.request(operation.into())?;
        O::output(response).ok_or_else(|| garbled(&"it answered another request"))
    }

    /// [`call`](Self::call), for an operation that is chosen at run time.
    pub fn request(&mut self, request: Request) -> Result<Response> {
        let earlier = request.writes().then(|| unsure::recall(self.project.store(), &self.caller, &request)).flatten();
        let id = earlier.unwrap_or_else(|| Uid(meshbus_net::random()));
        let mut call = Call { id, again: earlier.is_some(), caller: self.caller.clone(), request };
        let outcome = self.deliver(&mut call);
        if call.request.writes() && outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Unknown) {
            unsure::remember(self.project.store(), &call.caller, &call.request, id);
        }
        outcome
    }

    /// Marks as read what a result showed. Call it after the result has reached its reader.
    pub fn mark_read(&mut self, shown: Shown) -> Result<()> {
        if shown == Shown::default() { Ok(()) } else { self.call(MarkRead { shown }) }
    }

    /// After a call: a warning if `.bus/mesh.json` does not name the bus that answered.
    pub fn mesh_file_warning(&self) -> Option<Error> {
        let bus = self.bus?;
        MeshFile::read(&self.project).map_or_else(Some, |file| file?.require_bus(bus).err())
    }

    fn deliver(&mut self, call: &mut Call<Request>) -> Result<Response> {
        let mut lost = None;
        for _ in 0..ATTEMPTS {
            if self.connection.is_none() {
                match launch::connect_or_start(self.project.store(), self.program.as_deref()) {
                    Ok(stream) => self.connection = Some(BufReader::new(stream)),
                    Err(error) if lost.is_none() => return Err(error),
                    Err(error) => return Err(no_answer(&call.request, &error.message)),
                }
            }
            if let Some((interrupter, connection)) = self.interrupter.as_ref().zip(self.connection.as_ref()) {
                interrupter.watch(connection.get_ref())?;
            }
            match self.exchange(call) {
                Ok(line) => match self.read_answer(&line)? {
                    Some(outcome) => return outcome,
                    None => self.connection = None,
                },
                Err(error) => {
                    self.connection = None;
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) {
                        return Err(no_answer(&call.request, "it is running but does not respond"));
                    }
                    (call.again, lost) = (true, Some(error));
                }
            }
        }
        Err(no_answer(&call.request, &lost.map_or("it keeps changing version".into(), |error| error.to_string())))
    }

    fn exchange(&mut self, call: &Call<Request>) -> io::Result<Vec<u8>> {
        let connection = self.connection.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        connection.get_ref().set_read_timeout(Some(patience(&call.request)))?;
        connection.get_mut().write_all(&wire::line(&Envelope {
            version: wire::version().into(),
            stop: false,
            body: Some(call),
        }))?;
        let mut line = Vec::new();
        connection.read_until(b'\n', &mut line)?;
        if line.ends_with(b"\n") { Ok(line) } else { Err(io::Error::other("it closed the connection")) }
    }

    /// None if the node was of an older version, and has been stopped to make way for this one.
    fn read_answer(&mut self, line: &[u8]) -> Result<Option<Result<Response>>> {
        let answer: Answer<&RawValue> = serde_json::from_slice(line).map_err(|error| garbled(&error))?;
        if answer.version != wire::version() {
            return launch::replace_older(self.project.store(), &answer.version).map(|()| None);
        }
        self.bus = Some(answer.bus);
        serde_json::from_str(answer.body.map_or("null", RawValue::get)).map(Some).map_err(|error| garbled(&error))
    }
}

fn patience(request: &Request) -> Duration {
    let wait = match request {
        Request::Lock(lock) => lock.wait,
        Request::Sync(sync) => sync.wait,
        Request::Verify(_)
        | Request::Search(_)
        | Request::Import(_)
        | Request::GetHandoff(_)
        | Request::AwaitWake(_)
        | Request::SendTask(_)
        | Request::AskOwner(_)
        | Request::FollowEvents(_) => Some(LONG_PATIENCE),
        _ => None,
    };
    PATIENCE.saturating_add(wait.unwrap_or_default())
}

fn no_answer(request: &Request, cause: &str) -> Error {
    let message = format!("this clone's node gave no answer: {cause}");
    if request.writes() {
        let hint = "run the same command again; it will not take effect twice";
        return Error::new(
            ErrorKind::Unknown,
            format!("{message}, so the command may or may not have taken effect"),
            hint,
        );
    }
    Error::new(ErrorKind::Unreachable, message, "run `bus stop`, then the command again")
}

fn garbled(cause: &dyn std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Version,
        format!("cannot understand this clone's node: {cause}"),
        "run `bus stop`, then the command again",
    )
}
