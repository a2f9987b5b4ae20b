//! Runs and stops the clone's node, with the settings and relays that the user gives.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use meshbus_net::{RelayAddress, RelayList};

use super::{Client, launch};
use crate::api::{GetStatus, Settings, Status};
use crate::error::Context;
use crate::project::mesh_file::MeshFile;
use crate::store::{Identity, Remembered, StoreDir};
use crate::{Error, ErrorKind, Result, text};

/// Longer than a dial takes to fail.
const RELAY_PATIENCE: Duration = Duration::from_secs(8);

impl Client {
    /// Runs the node with `settings`, which are remembered; if there is no bus, founds one and
    /// returns true. With `dir`, a new store is kept there.
    pub fn serve(&mut self, settings: Settings, dir: Option<&Path>) -> Result<(Status, bool)> {
        let deadline = Instant::now() + if settings.relays.is_empty() { Duration::ZERO } else { RELAY_PATIENCE };
        self.with_settings(settings, dir, |client, founded| {
            loop {
                let status = client.call(GetStatus::default())?;
                let is_known = status.peers.relays.iter().all(|relay| relay.online || !relay.problems.is_empty());
                if is_known || Instant::now() >= deadline {
                    return Ok((status, founded));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        })
    }

    /// [`serve`](Self::serve), with `start` to run the node.
    pub(crate) fn with_settings<T>(
        &mut self,
        given: Settings,
        dir: Option<&Path>,
        start: impl FnOnce(&mut Self, bool) -> Result<T>,
    ) -> Result<T> {
        let hint = "copy the whole line that `bus relay` prints";
        let parse =
            |text: &String| text.parse::<RelayAddress>().map_err(|error| Error::invalid(error.to_string(), hint));
        let added = given.relays.iter().map(parse).collect::<Result<Vec<_>>>()?;
        given.over(&Settings::default()).announced()?;
        if !given.drop_relays.is_empty() {
            self.identity()?;
        }
        dir.map(|dir| self.keep_store_in(dir)).transpose()?;
        let before = Remembered::read(self.project.store())?;
        let settings = given.over(&before.settings);
        let founded = self.enrol_if_needed(&settings)?;
        let remembered =
            Remembered { settings, relays: self.change_relays(&before.relays, added, &given.drop_relays)? };
        if remembered != before {
            remembered.write(self.project.store())?;
            self.stop()?;
        }
        let started = start(self, founded);
        // A port that cannot be had must not keep every later command from starting the node.
        if started.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict) {
            Remembered { settings: before.settings, ..remembered }.write(self.project.store())?;
        }
        started
    }

    /// Returns the list to remember, and brings `.bus/mesh.json` up to date. A change that is new
    /// there counts as given, which is how a member that was out of reach hears of it.
    fn change_relays(&self, given: &RelayList, added: Vec<RelayAddress>, dropped: &[String]) -> Result<RelayList> {
        let (mut known, now) = (self.identity()?.book.relays, meshbus_net::unix_millis());
        known.merge(given);
        let (before, is_asked) = (known.clone(), !added.is_empty() || !dropped.is_empty());
        let file = match self.own_mesh_file() {
            Err(error) if is_asked => return Err(error),
            file => file.ok(),
        };
        file.iter().for_each(|file| known.merge(&RelayList::from_parts(&file.relays, &file.relay_changes)));
        for text in dropped {
            let (key, id) = (text.parse::<RelayAddress>().ok().map(|relay| relay.key), text::trim(text));
            let is_meant = |relay: &RelayAddress| {
                let has_id = relay.key.id().to_string().starts_with(&text::fold(id))
                    || relay.to_string().ends_with(&format!("/p2p/{id}"));
                Some(relay.key) == key || (id.len() >= 4 && has_id)
            };
            let missing = || Error::not_found(format!("this bus has no relay {text:?}"), "`bus net status` lists them");
            let relay = known.iter().find(is_meant).ok_or_else(missing)?;
            known.set(relay, true, now);
        }
        added.into_iter().for_each(|relay| known.set(relay, false, now));
        let relays: Vec<RelayAddress> = known.iter().collect();
        if let Some(file) = file.filter(|file| file.relays != relays && (is_asked || MeshFile::exists(&self.project))) {
            MeshFile { relays, relay_changes: known.changes(), ..file }.write(&self.project)?;
        }
        Ok(if known == before { given.clone() } else { known })
    }

    fn identity(&self) -> Result<Identity> {
        Identity::read(self.project.store())?.ok_or_else(launch::not_joined)
    }

    /// `.bus/mesh.json`, or a new one if there is none. It is an error if it names another bus.
    pub(super) fn own_mesh_file(&self) -> Result<MeshFile> {
        let Identity { bus, roster, key, .. } = self.identity()?;
        let founder = roster.chain(key.public().id()).last().map_or(key.public(), |first| first.key);
        let file = MeshFile::read(&self.project)?.unwrap_or_else(|| MeshFile::new(founder));
        file.require_bus(bus).map(|()| file)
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
}
