//! Opens the store, and gives it a new key if it was copied, restored or damaged.
//!
//! Under its old key such a store could vote with a log that it has forgotten, or run twice. The
//! old key signs the new one's admission, so it needs no ticket, and comes back as a learner.

use std::fs;
use std::sync::Arc;

use meshbus_net::consensus::{Generation, Log, recall};
use meshbus_net::{Admission, NodeKey};
use tracing::warn;

use super::machine::Clock;
use super::recovery::{GENERATION, REMOVED, STANDBY, start_log_afresh};
use super::replica::Replica;
use crate::error::Context;
use crate::ledger::Ledger;
use crate::store::{Database, Fingerprint, Identity, StoreDir, Trouble, get_state, put_state};
use crate::{Error, ErrorKind, Result};

/// `machine` is the id of the machine that this runs on, if it can be known.
pub async fn open_store(store: &StoreDir, clock: &Clock, machine: Option<u64>) -> Result<(Identity, Arc<Database>)> {
    let before =
        Identity::read(store)?.ok_or("it has no identity").context(format_args!("use {}", store.path().display()))?;
    let mut identity = before.clone();
    let mut trouble = identity.trouble.take().or_else(|| diagnose(store, &identity, machine));
    let opened = async {
        if trouble == Some(Trouble::Damaged) {
            return Err(Error::damaged("as was found earlier"));
        }
        let database = Arc::new(Database::open(&store.database())?);
        let generation: Generation = database.read(|db| get_state(db, GENERATION))?;
        let known = if trouble.is_some() { last_known(&database, &identity, generation, clock).await? } else { None };
        Ok((database, generation, known))
    };
    let (database, generation, known) = match opened.await {
        Err(Error { kind: ErrorKind::Damaged, .. }) => {
            trouble = trouble.filter(|trouble| *trouble == Trouble::Copied).or(Some(Trouble::Damaged));
            set_aside(store, clock)?;
            (Arc::new(Database::open(&store.database())?), Generation::default(), None)
        }
        opened => opened?,
    };
    identity.generation = identity.generation.max(generation.number);
    if let Some(trouble) = trouble {
        identity.profile.machine = machine.unwrap_or(identity.profile.machine);
        take_new_key(&mut identity, &database, trouble, generation, known.unwrap_or_default())?;
    }
    identity.fingerprint = Fingerprint::of(store);
    if identity != before {
        identity.write(store)?;
    }
    Ok((identity, database))
}

/// Readies the store of a removed node for its new key. Its documents stay, so what it wrote reaches the others.
pub fn forget_membership(store: &StoreDir) -> Result<()> {
    Database::open(&store.database())?.write(|db| {
        start_log_afresh(db, Generation::default(), None)?;
        put_state(db, super::tickets::STATE, &super::tickets::Tickets::default())?;
        put_state(db, REMOVED, &false)
    })
}

fn diagnose(store: &StoreDir, identity: &Identity, machine: Option<u64>) -> Option<Trouble> {
    let (was, now) = (identity.fingerprint.as_ref()?, Fingerprint::of(store));
    let original = StoreDir::new(was.store.clone());
    let original_remains = || {
        fs::canonicalize(store.path()).is_ok_and(|here| here != was.store)
            && Identity::read(&original).is_ok_and(|other| other.is_some_and(|other| other.bus == identity.bus))
    };
    match now {
        Some(now) if now.file == was.file => None,
        // Whether the original is still in use on another machine cannot be seen from here.
        _ if machine.is_some_and(|machine| machine != identity.profile.machine) || original_remains() => {
            Some(Trouble::Copied)
        }
        // It may be from before others joined. They know only this key, and when one links it shows up the loss.
        Some(_) if identity.roster.members().count() == 1 => None,
        Some(_) => Some(Trouble::Restored),
        None => Some(Trouble::Damaged),
    }
}

/// Keeps the database for whoever wants to salvage it.
fn set_aside(store: &StoreDir, clock: &Clock) -> Result<()> {
    let aside = store.path().join(format!("damaged-{}", (clock.wall)()));
    warn!(to = %aside.display(), "setting a damaged database aside");
    let files = ["bus.db-wal", "bus.db-shm", "bus.db"].into_iter().filter(|name| store.path().join(name).exists());
    let moved = fs::create_dir_all(&aside)
        .and_then(|()| files.into_iter().try_for_each(|name| fs::rename(store.path().join(name), aside.join(name))));
    moved.context(format_args!("move the damaged database to {}", aside.display()))
}

/// The ledger as this store last had it.
async fn last_known(
    database: &Arc<Database>,
    identity: &Identity,
    generation: Generation,
    clock: &Clock,
) -> Result<Option<Ledger>> {
    let standby = database.read(|db| get_state(db, STANDBY))?;
    let replica = Arc::new(Replica::new(
        (identity.key.public().id(), generation.number),
        (standby, Default::default()),
        clock,
        None,
    ));
    let (log, _worker) = Log::open(database.clone(), clock.uptime.clone()).map_err(Error::damaged)?;
    recall(log.clone(), replica.clone()).await.map_err(Error::damaged)?;
    let now = replica.time(log.now());
    Ok(Some(replica.state().base().clone().carried_into(generation.number, now)))
}

fn take_new_key(
    identity: &mut Identity,
    database: &Database,
    trouble: Trouble,
    mut generation: Generation,
    mut standby: Ledger,
) -> Result<()> {
    let (old, key) = (identity.key.public().id(), NodeKey::generate());
    let (new, admission) = (key.public().id(), Admission::issue(identity.bus, &identity.key, key.public()));
    warn!(?trouble, %old, %new, "this store takes a new key");
    // One that was never admitted has no place to pass on but its predecessor's.
    let was_admitted = identity.replaces.is_none_or(|earlier| identity.roster.removed.contains(&earlier));
    let replaces = (trouble != Trouble::Copied).then(|| identity.replaces.filter(|_| !was_admitted).unwrap_or(old));
    standby.seat(old, admission.clone(), identity.profile.clone(), replaces.map(|_| old));
    let alone = replaces.is_some()
        && identity.roster.members().all(|member| member.id() == old || Some(member.id()) == replaces);
    if alone {
        generation = Generation { number: identity.generation + 1, founder: new };
        identity.roster.removed.extend([old].into_iter().chain(replaces));
    }
    database.write(|db| {
        start_log_afresh(db, generation, Some(standby.carried_into(generation.number, 0)))?;
        if trouble == Trouble::Copied {
            put_state(db, super::tickets::STATE, &super::tickets::Tickets::default())
        } else {
            Ok(())
        }?;
        put_state(db, REMOVED, &false)
    })?;
    identity.roster.admit(admission);
    identity.last_port = identity.last_port.filter(|_| trouble != Trouble::Copied);
    (identity.key, identity.founder, identity.replaces, identity.generation) =
        (key, false, replaces, identity.generation.max(generation.number));
    Ok(())
}
