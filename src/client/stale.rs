//! Grants that warn of stale copies: others' recorded changes, in commits that this checkout lacks.

use super::Client;
use crate::Result;
use crate::api::{self, Change, Digest, FindChanges, Lock, LockRef, Locked, Moved, Shown, Takeover};
use crate::text::shorten;

/// Warnings with one grant, and in one digest, which has little room. The rest come with the next grant.
const WITH_A_GRANT: usize = 10;
const IN_A_DIGEST: usize = 2;

impl Client {
    /// Takes locks. Git runs only if there are changes to them that were not checked before.
    pub fn lock(&mut self, lock: Lock) -> Result<Locked> {
        let mut locked = self.call(Lock { checkout: self.project.checkout(), ..lock })?;
        if std::mem::take(&mut locked.unchecked_changes) {
            locked.stale = self.warn_once(locked.locks.iter().map(|view| view.lock.clone()).collect());
        }
        Ok(locked)
    }

    /// Takes a claim over.
    pub fn take_over(&mut self, takeover: Takeover) -> Result<Moved> {
        self.call(takeover).map(|moved| self.with_stale(moved))
    }

    /// Reads what is new. Pass its `shown` to [`mark_read`](Self::mark_read) once it has been shown.
    pub fn sync(&mut self, sync: api::Sync) -> Result<Digest> {
        self.call(sync).map(|digest| self.with_stale_grants(digest))
    }

    pub(crate) fn with_stale_grants(&mut self, mut digest: Digest) -> Digest {
        let (stale, checked) = self.check(digest.granted.clone(), IN_A_DIGEST).unwrap_or_default();
        let brief = |change: Change| {
            let (files, branch) = (
                change.files.iter().take(1).map(|file| shorten(file, 100)).collect(),
                change.branch.as_ref().map(|branch| shorten(branch, 60)),
            );
            Change { summary: String::new(), files, branch, ..change }
        };
        (digest.stale, digest.shown.changes) = (stale.into_iter().map(brief).collect(), checked.changes);
        digest
    }

    pub(super) fn with_stale(&mut self, moved: Moved) -> Moved {
        // A label is a path, with `(A:B)` after it for a region.
        let path = |label: &String| {
            let with_region = label
                .strip_suffix(')')
                .and_then(|rest| rest.rsplit_once('('))
                .filter(|(_, region)| region.parse::<api::Region>().is_ok());
            LockRef { path: with_region.map_or(label.as_str(), |(path, _)| path).into(), region: None }
        };
        let carried = moved.handoff.capsule.wip_patch.is_some();
        let mut stale = self.warn_once(moved.handoff.capsule.locks.iter().map(path).collect());
        // The sender's own commits came with the work.
        stale.retain(|change| !carried || change.author != moved.handoff.from);
        Moved { stale, ..moved }
    }

    /// The grant stands whatever happens here, so a failure only means that the warning comes next time.
    pub(super) fn warn_once(&mut self, locks: Vec<LockRef>) -> Vec<Change> {
        let (stale, checked) = self.check(locks, WITH_A_GRANT).unwrap_or_default();
        self.mark_read(checked).ok();
        stale
    }

    /// Returns up to `limit` stale changes, and what to mark so that nothing is checked twice.
    fn check(&mut self, locks: Vec<LockRef>, limit: usize) -> Result<(Vec<Change>, Shown)> {
        if locks.is_empty() {
            return Ok(Default::default());
        }
        let checkout = self.project.checkout();
        let changes = self.call(FindChanges { locks, checkout: checkout.clone() })?.changes;
        let commits: Vec<&str> = changes.iter().map(|change| change.commit.as_deref().unwrap_or_default()).collect();
        let here = self
            .project
            .git()
            .filter(|_| !commits.is_empty())
            .map_or(Ok(vec![true; commits.len()]), |git| git.has_each(&commits))?;
        let (present, lacking): (Vec<_>, Vec<_>) = changes.into_iter().zip(here).partition(|(_, here)| *here);
        let stale: Vec<Change> = lacking.into_iter().map(|(change, _)| change).take(limit).collect();
        let told = stale.iter().map(|change| (change.id.clone(), String::new()));
        let checked = told.chain(present.into_iter().map(|(change, _)| (change.id, checkout.clone()))).collect();
        Ok((stale, Shown { changes: checked, ..Shown::default() }))
    }
}
