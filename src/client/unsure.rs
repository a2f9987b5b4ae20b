//! Remembers the id of a request whose outcome is unknown, so that running the same command again
//! repeats that request instead of making a second one.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::api::wire::{self, Caller};
use crate::api::{Request, Uid};
use crate::store::StoreDir;

/// Later than this, the same words are taken for a new message.
const KEPT_FOR: Duration = Duration::from_secs(30 * 60);

fn path(store: &StoreDir, caller: &Caller, request: &Request) -> PathBuf {
    // Process and call ids differ from one run to the next.
    let caller = Caller { attendance: None, ..caller.clone() };
    store.unsure().join(Uid::derived(&[&wire::line(&(caller, request))]).to_string())
}

pub fn remember(store: &StoreDir, caller: &Caller, request: &Request, id: Uid) {
    fs::create_dir_all(store.unsure()).and_then(|()| fs::write(path(store, caller, request), id.0)).ok();
}

pub fn recall(store: &StoreDir, caller: &Caller, request: &Request) -> Option<Uid> {
    let path = store.unsure().exists().then(|| path(store, caller, request))?;
    let (id, age) = (fs::read(&path).ok()?, crate::store::age(&path)?);
    fs::remove_file(&path).and_then(|()| fs::remove_dir(store.unsure())).ok();
    id.try_into().ok().map(Uid).filter(|_| age < KEPT_FOR)
}
