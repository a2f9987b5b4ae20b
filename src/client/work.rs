//! The operations that also need the caller's checkout, and so its git.

use std::fs::{self, File};
use std::io::Write;

use super::Client;
use crate::api::{Accept, Change, Delivery, Done, GetHandoff, Handoff, ListClaims, Moved, Offer};
use crate::error::Context;
use crate::project::carry::{self, Arrived};
use crate::project::git::{Git, together};
use crate::store::blobs;
use crate::text::quote;
use crate::{Error, Result};

/// Keeps saved patches out of `git status`, and so out of the next handoff.
const PATCH_PATTERN: &str = "h[0-9]*-wip.patch";

impl Client {
    /// Records a change. By default its commit is HEAD, and its files are the uncommitted ones and, if it was made here, that commit's.
    pub fn done(&mut self, mut done: Done) -> Result<Change> {
        let named = done.files.iter().filter(|file| !crate::text::trim(file).is_empty());
        done.files = named.map(|file| Ok(self.project.target(file, None)?.path().into())).collect::<Result<_>>()?;
        if let Some(git) = self.project.git() {
            let (branch, commit) =
                together(|| git.branch(), || git.short_commit(done.commit.as_deref().unwrap_or("HEAD")));
            if let Some(given) =
                done.commit.as_ref().filter(|given| commit.is_none() && !given.chars().all(|c| c.is_ascii_hexdigit()))
            {
                return Err(Error::not_found(
                    format!("git knows no commit {given:?}"),
                    "leave out --commit to record HEAD",
                ));
            }
            if done.files.is_empty() {
                let uncommitted = if done.commit.is_none() { git.uncommitted()? } else { Vec::new() };
                let made_here =
                    git.text(&["reflog", "-1", "--format=%gs"]).is_ok_and(|entry| entry.starts_with("commit"));
                let mut paths = commit
                    .as_ref()
                    .filter(|_| made_here || uncommitted.is_empty())
                    .map(|commit| git.files_of(commit))
                    .transpose()?
                    .unwrap_or_default();
                paths.extend(uncommitted.into_iter().map(|entry| entry.path));
                done.files = paths
                    .iter()
                    .filter(|path| !path.starts_with(".bus"))
                    .map(|path| path.to_string_lossy().into())
                    .collect();
            }
            (done.commit, done.branch) = (commit.or(done.commit), done.branch.or(branch));
        }
        self.call(done)
    }

    /// Offers a claim. With `patch` the uncommitted work and unpushed commits travel too; without it a dirty tree is refused.
    pub fn handoff(&mut self, mut offer: Offer, patch: bool) -> Result<Moved> {
        // Fails early, before any packing, in a clone that is on no bus.
        self.call(ListClaims::default())?;
        if patch || self.project.git().is_some() {
            let git = self.git()?;
            let state = git.state()?;
            if state.dirty && !patch {
                let message =
                    format!("this work tree has uncommitted changes, which would not go with {}", offer.claim);
                return Err(Error::conflict(message, "add --patch to carry them, or commit and push first"));
            }
            if patch {
                let (carried, pack) = carry::pack(&git)?;
                offer.capsule.wip_patch =
                    Some(meshbus_crdt::Carried { blob: blobs::put(self.store(), &pack)?, ..carried });
            }
            offer.capsule.git = Some(state);
        }
        self.call(offer)
    }

    /// Accepts an offer. Its carried work is saved as `ID-wip.patch`, or with `apply` put into the
    /// work tree. If applying would overwrite anything, the offer is not accepted.
    pub fn accept(&mut self, id: &str, apply: bool) -> Result<Moved> {
        let offered = self.call(GetHandoff { id: id.into(), fetch: apply })?;
        if apply && offered.capsule.wip_patch.is_some() && offered.status == crate::api::HandoffStatus::Offered {
            self.arrived(&offered)?.plan(branch(&offered))?;
        }
        let mut moved = self.call(Accept { id: offered.id })?;
        if moved.handoff.capsule.wip_patch.is_some() {
            let id = &moved.handoff.id;
            let delivery = if apply { self.apply_carried(id) } else { self.save_patch(id) };
            let hint =
                format!("the claim is yours, without its work; see to that, then run `bus capsule {id} --apply`");
            moved.delivery = Some(delivery.unwrap_or_else(|error| Delivery::Failed(Error { hint, ..error })));
        } else {
            let head =
                moved.handoff.capsule.git.as_ref().map(|state| state.head.clone()).filter(|head| !head.is_empty());
            moved.lacks = head.filter(|head| self.project.git().is_some_and(|git| !git.is_ancestor(head, "HEAD")));
        }
        Ok(self.with_stale(moved))
    }

    /// A handoff's carried work, as a patch against what this checkout shares with the sender.
    pub fn carried_patch(&mut self, id: &str) -> Result<Vec<u8>> {
        let handoff = self.call(GetHandoff { id: id.into(), fetch: true })?;
        self.arrived(&handoff)?.patch()
    }

    /// Puts a handoff's carried work into the work tree, unless that would overwrite anything.
    pub fn apply_carried(&mut self, id: &str) -> Result<Delivery> {
        let handoff = self.call(GetHandoff { id: id.into(), fetch: true })?;
        let (files, commits) =
            self.arrived(&handoff)?.plan(branch(&handoff))?.execute(&format!("refs/bus/{}", handoff.id))?;
        Ok(Delivery::Applied { files, commits })
    }

    fn save_patch(&mut self, id: &str) -> Result<Delivery> {
        let patch = self.carried_patch(id)?;
        let exclude = self.git()?.common_dir().join("info/exclude");
        if !fs::read_to_string(&exclude).is_ok_and(|patterns| patterns.contains(PATCH_PATTERN)) {
            fs::create_dir_all(exclude.with_file_name(""))
                .and_then(|()| File::options().create(true).append(true).open(&exclude))
                .and_then(|mut file| writeln!(file, "\n{PATCH_PATTERN}"))
                .context(format_args!("write {}", exclude.display()))?;
        }
        // At the root, since `git apply` in a subdirectory skips the files outside it.
        let path = self.project.root().join(format!("{id}-wip.patch"));
        File::create_new(&path)
            .and_then(|mut file| file.write_all(&patch))
            .context(format_args!("write {}", path.display()))?;
        Ok(Delivery::Saved(path.display().to_string()))
    }

    fn git(&self) -> Result<Git<'_>> {
        self.project.git().ok_or_else(|| {
            Error::invalid("carrying work needs git, and this project is no git repository", "run `git init`")
        })
    }

    fn arrived(&self, handoff: &Handoff) -> Result<Arrived<'_>> {
        let Some(carried) = &handoff.capsule.wip_patch else {
            let hint = format!("`bus capsule {}` shows what it has", quote(&handoff.id));
            return Err(Error::not_found(format!("{} carries no work", handoff.id), hint));
        };
        Arrived::unpack(self.git()?, carried, &blobs::get(self.store(), &carried.blob)?)
    }
}

fn branch(handoff: &Handoff) -> &str {
    handoff.capsule.git.as_ref().map_or("", |state| &state.branch)
}
