//! Puts a clone on a bus: by founding one, by a ticket, or by `.bus/mesh.json`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use meshbus_net::codec::encode;
use meshbus_net::{AddressBook, Admission, Approach, BusId, JoinError, NodeKey, Refusal, Roster, Ticket, Welcome};

use super::Client;
use super::tickets::{ASK_AGAIN, parse_ticket};
use crate::api::{GetStatus, Invite, Join, Joined, Settings};
use crate::error::Context;
use crate::node::{approval_code, machine};
use crate::project::mesh_file::MeshFile;
use crate::store::{Identity, Remembered, StoreDir};
use crate::{Error, ErrorKind, Result, text};

/// The life of the ticket that one of a user's clones makes for another.
const SIBLING_TICKET: Duration = Duration::from_secs(60);

impl Client {
    /// Joins as an agent. A clone that is on no bus first joins the ticket's, or else the one in
    /// `.bus/mesh.json`, or else founds one. A ticket for another bus switches to it, and sets the old store aside.
    ///
    /// An error of kind [`Unapproved`](ErrorKind::Unapproved) gives a code for a member to approve. Call again after that.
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
        let settings = Remembered::read(self.project.store())?.settings;
        let (founded, set_aside) = match ticket {
            Some(ticket) => (false, self.redeem(&ticket, &settings)?),
            None => (self.enrol_if_needed(&settings)?, None),
        };
        self.caller.default_name = Some(self.project.default_name());
        let joined = self.call(join);
        self.caller.default_name = None;
        let joined = Joined { founded, set_aside: set_aside.map(|path| path.display().to_string()), ..joined? };
        self.write_peer_file(&joined.agent.name)?;
        self.caller.named = Some(joined.agent.name.clone());
        Ok(joined)
    }

    /// True if it founded a bus.
    pub(super) fn enrol_if_needed(&self, settings: &Settings) -> Result<bool> {
        let store = self.project.store();
        if store.is_joined() {
            return Ok(false);
        }
        store.create()?;
        let _setup = store.lock_for_setup()?;
        if store.is_joined() {
            return Ok(false);
        }
        if let Some(file) = MeshFile::read(&self.project)? {
            let identity = self.find_bus(&file, settings)?;
            return self.settle_in(&identity).map(|()| false);
        }
        let (key, mut roster) = (NodeKey::generate(), Roster::default());
        let (bus, mesh_file) = (BusId::founded_by(key.public()), MeshFile::new(key.public()));
        roster.admit(Admission::issue(bus, &key, key.public()));
        Identity::new(bus, key, machine::profile(self.project.default_name())?, roster, AddressBook::default())
            .write(store)?;
        mesh_file.write(&self.project)?;
        Ok(true)
    }

    /// Tries the user's other clones on this machine, then a committed ticket, then the members on the LAN.
    fn find_bus(&self, file: &MeshFile, settings: &Settings) -> Result<Identity> {
        let mut refusal = None;
        for ticket in machine::clones_on(file.bus).into_iter().filter_map(|store| self.ticket_from(store).ok()) {
            match self.apply_to(file.bus, Some(&ticket), settings) {
                Ok(identity) => return Ok(identity),
                Err(error) => refusal = Some(error),
            }
        }
        if let Some(mut ticket) = file.ticket()? {
            ticket.relays.retain(|old| file.relays.iter().all(|relay| relay.key != old.key));
            ticket.relays.extend(file.relays.iter().cloned());
            match self.apply_to(file.bus, Some(&ticket), settings) {
                Err(error) if error.kind == ErrorKind::Ticket => {
                    let message = format!("the ticket in .bus/mesh.json was refused: {error}");
                    return self.apply_to(file.bus, None, settings).map_err(|knock| match knock.kind {
                        ErrorKind::Unapproved => Error { message: format!("{message}; so {knock}"), ..knock },
                        _ => Error { message, ..error },
                    });
                }
                outcome => return outcome,
            }
        }
        refusal.map_or_else(|| self.apply_to(file.bus, None, settings), Err)
    }

    /// Whoever can open a store can have its node make a ticket, so this proves nothing less than the same user.
    fn ticket_from(&self, store: StoreDir) -> Result<Ticket> {
        let mut sibling = Self { program: self.program.clone(), ..Self::of_store(store) };
        parse_ticket(&sibling.call(Invite { ttl: Some(SIBLING_TICKET), ..Invite::default() })?.ticket)
    }

    /// Returns where the old store went, if there was one.
    fn redeem(&mut self, ticket: &Ticket, settings: &Settings) -> Result<Option<PathBuf>> {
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
        let identity = self.apply_to(ticket.bus, Some(ticket), settings)?;
        let set_aside = match old {
            Some(old) if old.bus == ticket.bus => {
                self.stop().and_then(|_| crate::node::forget_membership(&store)).map(|()| None)?
            }
            old => old.map(|_| self.set_store_aside(settings)).transpose()?,
        };
        self.settle_in(&identity).map(|()| set_aside)
    }

    fn apply_to(&self, bus: BusId, ticket: Option<&Ticket>, settings: &Settings) -> Result<Identity> {
        let store = self.project.store();
        let (key, profile) = (Identity::joining_key(store, bus)?, machine::profile(self.project.default_name())?);
        let approach = Approach { bus, key: &key, profile: &encode(&profile), ticket, mdns: settings.uses_mdns()? };
        let Welcome { roster, book } = present(&approach)?.map_err(|error| {
            // That key can never be admitted again.
            if matches!(error, JoinError::Refused(Refusal::Removed(_))) {
                fs::remove_file(store.joining_key()).ok();
            }
            explain(&approach, &error)
        })?;
        Ok(Identity::new(bus, key, profile, roster, book))
    }

    fn settle_in(&self, identity: &Identity) -> Result<()> {
        identity.write(self.project.store())?;
        fs::remove_file(self.project.store().joining_key()).ok();
        Ok(())
    }

    fn was_removed(&mut self) -> bool {
        self.call(GetStatus::default()).is_err_and(|error| error.kind == ErrorKind::NotJoined)
    }

    /// The new store keeps the settings, but not the old bus's relays.
    fn set_store_aside(&mut self, settings: &Settings) -> Result<PathBuf> {
        self.stop()?;
        let store = self.project.store();
        let aside = store.path().with_extension(format!("old-{}", meshbus_net::unix_millis()));
        fs::rename(store.path(), &aside).context(format_args!("move {} aside", store.path().display()))?;
        store.create()?;
        Remembered { settings: settings.clone(), ..Remembered::default() }.write(store)?;
        Ok(aside)
    }
}

/// Runs the join protocol on a thread of its own, since the caller may be inside an async runtime.
fn present(approach: &Approach) -> Result<Result<Welcome, JoinError>> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(meshbus_net::enrol(approach));
        // A name that is still being looked up must not hold up the answer.
        runtime.shutdown_background();
        std::io::Result::Ok(outcome)
    };
    let outcome =
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    outcome.context("start the network")
}

fn explain(approach: &Approach, error: &JoinError) -> Error {
    let (kind, hint) = match error {
        JoinError::Refused(Refusal::Unapproved) => {
            let code = approval_code(approach.bus, approach.key.public());
            return Error::new(
                ErrorKind::Unapproved,
                format!("this clone has asked to join, and a member must approve its code: {code}"),
                format!("have a member run `bus peers approve {code}`, then run this command again"),
            );
        }
        JoinError::Unreachable(_) if approach.ticket.is_none() => {
            let why =
                if approach.mdns { "no member answers on this LAN" } else { "mDNS is off, so no member can be found" };
            return Error::new(
                ErrorKind::NotJoined,
                format!("this repository has a bus already ({}, in .bus/mesh.json), and {why}", approach.bus),
                "ask a member to run `bus invite`, then run `bus join TICKET`; to found a new bus instead, delete .bus/mesh.json",
            );
        }
        JoinError::Refused(Refusal::Other(_)) => {
            (ErrorKind::Ticket, "check `bus peers` in the inviter's clone, then run the same command again")
        }
        JoinError::Refused(Refusal::Removed(_)) => (ErrorKind::Ticket, "run the command again, to ask under a new key"),
        JoinError::Refused(_) => (ErrorKind::Ticket, ASK_AGAIN),
        JoinError::Unreachable(_) => (
            ErrorKind::Unreachable,
            "run `bus serve` in the inviter's clone and use the same ticket again; if it is on another network, `bus net setup` there shows the ways",
        ),
        JoinError::Unanswered(_) => (ErrorKind::Unknown, "run the same command again"),
        JoinError::Setup(_) => (ErrorKind::Failed, "check that this process may use the network"),
    };
    Error::new(kind, error.to_string(), hint)
}
