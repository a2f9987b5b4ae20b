//! Puts a clone on a bus: by founding one, or by redeeming a ticket.

use std::fs;
use std::path::{Path, PathBuf};

use meshbus_net::codec::{decode, encode};
use meshbus_net::{AddressBook, Admission, BusId, JoinError, NodeKey, Refusal, Roster, Ticket, TicketError, random};

use super::{Client, launch};
use crate::api::{GetStatus, Join, Joined, Settings, Status};
use crate::error::Context;
use crate::node::machine;
use crate::project::mesh_file::MeshFile;
use crate::store::{Identity, StoreDir};
use crate::{Error, ErrorKind, Result, text};

const ASK_AGAIN: &str = "ask a member to run `bus invite`, and copy the whole ticket";

pub(crate) fn parse_ticket(text: &str) -> Result<Ticket> {
    if ["http://", "https://"].iter().any(|scheme| text::fold(text::trim(text)).starts_with(scheme)) {
        return Err(Error::new(
            ErrorKind::Ticket,
            "this is the address of an agent-bus hub, and bus has no hub",
            "on the hub's machine run `bus join --name NAME`, `bus import .bus` and `bus invite`; then here, `bus join TICKET`",
        ));
    }
    text.parse().map_err(|error: TicketError| {
        let hint = match error {
            TicketError::Newer => "upgrade bus",
            TicketError::NotATicket => "to choose a name, use --name; for a ticket, ask a member to run `bus invite`",
            TicketError::Damaged => ASK_AGAIN,
        };
        Error::new(ErrorKind::Ticket, error.to_string(), hint)
    })
}

impl Client {
    /// Joins as an agent. A clone that is on no bus first joins the ticket's, or else founds one.
    /// A ticket for another bus switches to it, and sets the old store aside.
    pub fn join(&mut self, ticket: Option<&str>, join: Join) -> Result<Joined> {
        let ticket = ticket.map(parse_ticket).transpose()?;
        let caller = &self.caller;
        join.name
            .as_ref()
            .or(caller.named.as_ref())
            .or(caller.configured.as_ref())
            .map(|name| text::agent_name(name))
            .transpose()?;
        crate::node::check_person(&join, caller)?;
        let (founded, set_aside) = match ticket {
            Some(ticket) => (false, self.redeem(&ticket)?),
            None => (self.found_if_needed()?, None),
        };
        self.caller.default_name = Some(self.project.default_name());
        let joined = self.call(join);
        self.caller.default_name = None;
        let joined = Joined { founded, set_aside: set_aside.map(|path| path.display().to_string()), ..joined? };
        self.write_peer_file(&joined.agent.name)?;
        self.caller.named = Some(joined.agent.name.clone());
        Ok(joined)
    }

    /// Runs the node with `settings`, which are remembered; if there is no bus, founds one and
    /// returns true. With `dir`, a new store is kept there.
    pub fn serve(&mut self, settings: Settings, dir: Option<&Path>) -> Result<(Status, bool)> {
        self.with_settings(settings, dir, |client, founded| Ok((client.call(GetStatus {})?, founded)))
    }

    /// [`serve`](Self::serve), with `start` to run the node.
    pub(crate) fn with_settings<T>(
        &mut self,
        settings: Settings,
        dir: Option<&Path>,
        start: impl FnOnce(&mut Self, bool) -> Result<T>,
    ) -> Result<T> {
        if let Some(host) = settings.host.as_ref().filter(|host| host.parse::<std::net::IpAddr>().is_err())
            && !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        {
            return Err(Error::invalid(
                format!("{host:?} is not a host name or an address"),
                "give it bare, and the port with --port",
            ));
        }
        dir.map(|dir| self.keep_store_in(dir)).transpose()?;
        let founded = self.found_if_needed()?;
        let before = Settings::read(self.project.store())?;
        let settings = settings.over(&before);
        if settings != before {
            settings.write(self.project.store())?;
            self.stop()?;
        }
        let started = start(self, founded);
        // A port that cannot be had must not keep every later command from starting the node.
        if started.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict) {
            before.write(self.project.store())?;
        }
        started
    }

    /// Stops the clone's node; the next call starts it again. False if it was not running.
    pub fn stop(&mut self) -> Result<bool> {
        self.connection = None;
        if !self.project.store().is_joined() {
            return Err(launch::not_joined());
        }
        launch::stop(self.project.store())
    }

    pub(crate) fn store(&self) -> &StoreDir {
        self.project.store()
    }

    /// The usual place of the store becomes a link, so that later commands need no option.
    fn keep_store_in(&self, dir: &Path) -> Result<()> {
        let (usual, chosen) = (self.project.store().path(), StoreDir::new(self.project.cwd().join(dir).join("local")));
        if chosen.path() == usual
            || fs::canonicalize(usual).is_ok_and(|now| fs::canonicalize(chosen.path()).is_ok_and(|new| new == now))
        {
            return Ok(());
        }
        if self.project.store().is_joined() {
            let message = format!("this clone already keeps its state in {}", usual.display());
            return Err(Error::invalid(message, "leave out --dir"));
        }
        chosen.create()?;
        fs::remove_dir_all(usual).ok();
        let linked = fs::create_dir_all(usual.parent().unwrap_or(usual))
            .and_then(|()| std::os::unix::fs::symlink(chosen.path(), usual));
        linked.context(format_args!("link {}", usual.display()))
    }

    fn found_if_needed(&self) -> Result<bool> {
        let store = self.project.store();
        if store.is_joined() {
            return Ok(false);
        }
        store.create()?;
        let _setup = store.lock_for_setup()?;
        if store.is_joined() {
            return Ok(false);
        }
        if let Some(MeshFile { bus, .. }) = MeshFile::read(&self.project)? {
            return Err(Error::new(
                ErrorKind::NotJoined,
                format!("this repository has a bus already ({bus}, in .bus/mesh.json), and this clone is not a member"),
                "ask a member to run `bus invite`, then run `bus join TICKET`; to found a new bus instead, delete .bus/mesh.json",
            ));
        }
        let (bus, key, mut roster) = (BusId(random()), NodeKey::generate(), Roster::default());
        roster.admit(Admission::issue(bus, &key, key.public()));
        let mesh_file = MeshFile::new(bus, key.public());
        Identity::new(bus, key, machine::profile(self.project.default_name())?, roster, AddressBook::default())
            .write(store)?;
        mesh_file.write(&self.project)?;
        Ok(true)
    }

    /// Returns where the old store went, if there was one.
    fn redeem(&mut self, ticket: &Ticket) -> Result<Option<PathBuf>> {
        let store = self.project.store().clone();
        if Identity::read(&store)?.is_some_and(|identity| identity.bus == ticket.bus) && !self.was_removed() {
            return Ok(None);
        }
        let old = Identity::read(&store)?;
        let before = old.as_ref().map(|identity| identity.key.public());
        store.create()?;
        let _setup = store.lock_for_setup()?;
        if Identity::read(&store)?.map(|identity| identity.key.public()) != before {
            // A racing command has just done it.
            return Ok(None);
        }
        let (key, profile) =
            (Identity::joining_key(&store, ticket.bus)?, machine::profile(self.project.default_name())?);
        let roster: Roster =
            decode(&present(ticket, &key, &encode(&profile))?).context("read the inviter's welcome")?;
        let mut book = AddressBook::default();
        book.suggest(ticket.issuer.id(), ticket.addresses.clone());
        let set_aside = match old {
            Some(old) if old.bus == ticket.bus => {
                self.stop().and_then(|_| crate::node::forget_membership(&store)).map(|()| None)?
            }
            old => old.map(|_| self.set_store_aside()).transpose()?,
        };
        Identity::new(ticket.bus, key, profile, roster, book).write(&store)?;
        fs::remove_file(store.joining_key()).ok();
        Ok(set_aside)
    }

    fn was_removed(&mut self) -> bool {
        self.call(GetStatus {}).is_err_and(|error| error.kind == ErrorKind::NotJoined)
    }

    fn set_store_aside(&mut self) -> Result<PathBuf> {
        self.stop()?;
        let (store, settings) = (self.project.store(), Settings::read(self.project.store())?);
        let aside = store.path().with_extension(format!("old-{}", chrono::Utc::now().timestamp_millis()));
        fs::rename(store.path(), &aside).context(format_args!("move {} aside", store.path().display()))?;
        store.create()?;
        settings.write(store)?;
        Ok(aside)
    }
}

/// Runs the join protocol on a thread of its own, since the caller may be inside an async runtime.
fn present(ticket: &Ticket, key: &NodeKey, profile: &[u8]) -> Result<Vec<u8>> {
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map(|runtime| runtime.block_on(meshbus_net::redeem(key, ticket, profile)))
    };
    let outcome =
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    outcome.context("start the network")?.map_err(|error| {
        let (kind, hint) = match &error {
            JoinError::Refused(Refusal::Other(_)) => {
                (ErrorKind::Ticket, "check `bus peers` in the inviter's clone, then use the same ticket again")
            }
            JoinError::Refused(_) => (ErrorKind::Ticket, ASK_AGAIN),
            JoinError::Unreachable(_) => (
                ErrorKind::Unreachable,
                "run `bus serve` in the inviter's clone, check that its port is open, then use the same ticket again",
            ),
            JoinError::Unanswered(_) => (ErrorKind::Unknown, "run the same command again"),
            JoinError::Setup(_) => (ErrorKind::Failed, "check that this process may use the network"),
        };
        Error::new(kind, error.to_string(), hint)
    })
}
