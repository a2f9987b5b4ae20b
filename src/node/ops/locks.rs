//! Locks: taking, waiting, releasing and listing.

use std::collections::BTreeMap;
use std::time::Duration;

use meshbus_net::random;

use super::{Context, Interrupted, Node, unexpected};
use crate::api::{
    self, Change, Event, FindChanges, ListLocks, LockView, Locked, Locks, Log, Release, Released, Target, Uid, Unlock,
    WaiterView,
};
use crate::ledger::{Act, Agent, DEFAULT_TTL, Ledger, Lock, LockRequest, Outcome, TTL_RANGE, check_path_count};
use crate::node::commit::Submitted;
use crate::store::{mail, query};
use crate::{Error, ErrorKind, Result, text};

/// The latest changes that are checked for one grant.
const CHANGES_CHECKED: usize = 500;

pub(super) fn released(outcome: Outcome) -> Result<Released> {
    let Outcome::Released { locks, withdrawn } = outcome else { return Err(unexpected(outcome)) };
    Ok(Released { released: locks.into_iter().map(|(owner, lock)| Release { lock, owner }).collect(), withdrawn })
}

fn without_repeats(targets: Vec<Target>) -> Vec<Target> {
    let mut seen = std::collections::BTreeSet::new();
    targets
        .into_iter()
        .filter(|target| seen.insert((text::fold(target.path().trim_end_matches('/')), target.region())))
        .collect()
}

impl Node {
    pub(super) fn lock_view(&self, ledger: &Ledger, lock: &Lock) -> LockView {
        LockView {
            lock: lock.target.reference(),
            glob: lock.target.is_glob(),
            owner: lock.owner.clone(),
            token: lock.token,
            provisional: lock.token == 0,
            shared: lock.shared,
            automatic: lock.automatic,
            note: lock.note.clone(),
            claim: lock.claim.clone(),
            handoff: lock.pending.clone(),
            seconds_left: ledger.expiry(lock).saturating_sub(self.now()).div_ceil(1000),
        }
    }

    pub(super) async fn lock(&self, cx: &Context, request: api::Lock) -> Result<Locked> {
        let api::Lock { targets, shared, note, ttl, claim, wait, checkout } = request;
        let agent = self.identify(&cx.caller)?;
        check_path_count(targets.len())?;
        text::within("note", &note, text::NOTE_BYTES)?;
        if targets.is_empty() {
            return Err(Error::new(ErrorKind::Usage, "there is nothing to lock", "name a file, a directory or a glob"));
        }
        let targets = without_repeats(targets);
        let ttl =
            ttl.filter(|ttl| !ttl.is_zero()).map_or(DEFAULT_TTL, |ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX));
        let ttl = ttl.clamp(*TTL_RANGE.start(), *TTL_RANGE.end());
        let request = LockRequest {
            targets: targets.clone(),
            shared,
            note,
            ttl,
            wait: wait.is_some(),
            claim,
            scopes: self.scopes(&agent.name)?,
        };
        let Submitted { outcome, provisional } = self.act(cx.id, &agent.name, Act::Lock(request)).await?;
        self.place_locks(&agent.name, &targets, &cx.caller.work_tree).await?;
        let provisional = provisional && outcome == Outcome::Granted;
        match outcome {
            Outcome::Granted => {}
            Outcome::Queued(place) => self.wait_in_queue(cx, &agent, place, wait.unwrap_or_default()).await?,
            other => return Err(unexpected(other)),
        }
        let locks: Option<Vec<LockView>> = {
            let ledger = self.replica.view();
            let held = |target| ledger.held(&agent.name, target).filter(|_| ledger.holds(&agent.name, target, shared));
            targets.iter().map(|target| Some(self.lock_view(&ledger, held(target)?.1))).collect()
        };
        let lost = || {
            Error::conflict(
                "the lock is not yours: it, or your place in the queue, was taken away",
                "`bus sync` says why",
            )
        };
        let locks = locks.ok_or_else(lost)?;
        let provisional = provisional || locks.iter().any(|lock| lock.provisional);
        let unchecked_changes = !self.untold_changes((&agent.name, &checkout), &targets)?.is_empty();
        Ok(Locked { locks, provisional, stale: Vec::new(), unchecked_changes })
    }

    /// Returns when the place is gone, by a grant or otherwise.
    async fn wait_in_queue(&self, cx: &Context, agent: &Agent, place: Uid, patience: Duration) -> Result<()> {
        let gone = || Ok(self.replica.view().queue().iter().all(|waiter| waiter.id != place).then_some(()));
        self.queued_clients.lock().push(place);
        let waited = self.wait_for(cx, (Some(&agent.name), patience), self.replica.changes(), gone).await;
        let others_wait = {
            let mut clients = self.queued_clients.lock();
            clients.iter().position(|other| *other == place).map(|own| clients.swap_remove(own));
            clients.contains(&place)
        };
        let Err(why) = waited? else {
            return self.forget_grant_notices(agent).await;
        };
        if why == Interrupted::HungUp && !others_wait {
            self.act(Uid(random()), &agent.name, Act::Withdraw(place)).await?;
        }
        let ledger = self.replica.view();
        let Some((index, waiter)) = ledger.queue().iter().enumerate().find(|(_, waiter)| waiter.id == place) else {
            return Ok(());
        };
        let holder =
            ledger.locks_against(waiter).next().map(|(target, lock)| (target, format!("held by {}", lock.owner)));
        let ahead = || {
            ledger
                .waiters_against(waiter, index)
                .next()
                .map(|(target, other)| (target, format!("promised to {}", other.owner)))
        };
        let Some((target, state)) = holder.or_else(ahead) else { return Ok(()) };
        let ended = if why == Interrupted::Stopping {
            "the node was stopped".into()
        } else {
            format!("waited {}", text::span(patience.as_millis() as u64))
        };
        let position = 1 + ledger.waiters_against(waiter, index).count();
        let hint =
            format!("`bus wait` returns when it is granted; `bus unlock {}` gives up the place", target.arguments());
        Err(Error::new(
            ErrorKind::Timeout,
            format!("{ended}, and {target} is still {state}; you keep place {position} in its queue"),
            hint,
        ))
    }

    /// The waiting command is about to say it, so the inbox need not.
    async fn forget_grant_notices(&self, agent: &Agent) -> Result<()> {
        self.history.mail_settled().await?;
        let (name, joined) = (agent.name.clone(), agent.joined);
        let forget = move |db: &rusqlite::Connection| {
            let inbox = mail::Reader { agent: &name, joined }.inbox(db, usize::MAX >> 1)?;
            let grants = inbox.into_iter().filter_map(|((seq, record), _)| match *record.event.unwrapped() {
                Event::LockAcquired { token, .. } => Some((token, seq)),
                _ => None,
            });
            let grants: Vec<(u64, u64)> = grants.collect();
            let latest = grants.last().map(|(token, _)| *token);
            let seqs: Vec<u64> =
                grants.iter().filter(|(token, _)| Some(*token) == latest).map(|(_, seq)| *seq).collect();
            mail::remove(db, &name, &seqs)
        };
        self.history.transact(forget).await
    }

    pub(super) fn find_changes(&self, cx: &Context, FindChanges { locks, checkout }: FindChanges) -> Result<Log> {
        let agent = self.identify(&cx.caller)?.name;
        let targets: Vec<Target> = locks.into_iter().filter_map(|lock| Target::referred_to(lock).ok()).collect();
        Ok(Log { changes: self.untold_changes((&agent, &checkout), &targets)?, earlier: None })
    }

    /// Newest first, each with only the files that are among the targets.
    pub(super) fn untold_changes(&self, reader: (&str, &str), targets: &[Target]) -> Result<Vec<Change>> {
        let mut found = BTreeMap::new();
        self.database.read(|db| {
            for target in targets {
                let near = query::untold_changes(db, reader, target, CHANGES_CHECKED)?;
                for (seq, mut change) in near.into_iter().filter_map(|(seq, record)| Some((seq, Change::of(record)?))) {
                    change.files.retain(|file| {
                        Target::literal_path(file).is_ok_and(|file| targets.iter().any(|target| target.overlaps(&file)))
                    });
                    found.extend((!change.files.is_empty()).then_some((seq, Change { detail: None, ..change })));
                }
            }
            Ok(())
        })?;
        Ok(found.into_values().rev().take(CHANGES_CHECKED).collect())
    }

    pub(super) async fn unlock(&self, cx: &Context, Unlock { targets, all, force, owner }: Unlock) -> Result<Released> {
        check_path_count(targets.len())?;
        if targets.is_empty() != all {
            return Err(Error::new(
                ErrorKind::Usage,
                "say what to unlock",
                "give paths, or --all for everything that you hold",
            ));
        }
        released(
            self.act(cx.id, &self.identify(&cx.caller)?.name, Act::Unlock { targets, force, owner }).await?.outcome,
        )
    }

    pub(super) fn list_locks(&self, ListLocks { under, limit }: ListLocks) -> Locks {
        let (unconfirmed, limit) = (self.replica.is_cut_off(), limit.unwrap_or(usize::MAX));
        let ledger = self.replica.view();
        let (locks, total): (Vec<&Lock>, usize) = if under.is_empty() {
            (ledger.locks().iter().take(limit).collect(), ledger.locks().len())
        } else {
            let found = under.iter().flat_map(|target| ledger.locks().overlapping(target));
            let found: BTreeMap<_, _> = found.map(|(id, lock)| ((lock.target.anchor(), id), lock)).collect();
            (found.values().copied().take(limit).collect(), found.len())
        };
        let mut waiting = Vec::new();
        for (place, waiter) in ledger.queue().iter().enumerate() {
            for target in
                waiter.targets().filter(|target| under.is_empty() || under.iter().any(|path| path.overlaps(target)))
            {
                let position = 1 + ledger.queue()[..place]
                    .iter()
                    .filter(|earlier| earlier.contends(target, waiter.shared))
                    .count();
                waiting.push(WaiterView { lock: target.reference(), owner: waiter.owner.clone(), position });
            }
        }
        Locks {
            unconfirmed,
            more_locks: total - locks.len(),
            locks: locks.into_iter().map(|lock| self.lock_view(&ledger, lock)).collect(),
            waiting,
        }
    }
}
