//! Decides whether a write may go ahead, and takes the automatic locks for it.

use meshbus_net::random;
use tokio::time::timeout_at;

use super::{Context, Node};
use crate::api::{Care, Guard, Guarded, Target, Uid, Write};
use crate::ledger::{Act, Ledger, Lock, Op, check_path_count};
use crate::{Error, ErrorKind, Result};

/// In milliseconds. With less of its lease left, a lock is confirmed again before the write.
const LEASE_MARGIN: u64 = 10_000;
/// An automatic lock is renewed at most this often.
const RENEW_AFTER: u64 = 10_000;

/// What the writes need, going by this node's ledger.
#[derive(Default)]
struct Plan {
    needs_lines: bool,
    /// With whether it holds even for a file that git ignores.
    refusal: Option<(Error, bool)>,
    to_lock: Vec<Target>,
    to_renew: Vec<Target>,
    is_provisional: bool,
}

fn unconfirmed() -> Error {
    let hint =
        "wait until `bus peers` shows a quorum; without BUS_HOOK_ENFORCE=1 the edit would go ahead provisionally";
    Error::new(ErrorKind::NoQuorum, "there is no quorum to confirm a lock for this edit", hint)
}

impl Node {
    pub(super) async fn guard(
        &self,
        cx: &Context,
        Guard { writes, confirmed_only, checkout }: Guard,
    ) -> Result<Guarded> {
        // One that has no agent, having been removed, must still keep off what others hold.
        let agent = self.identify(&cx.caller).ok();
        let name = agent.as_ref().map(|agent| agent.name.as_str());
        let mut plan = self.plan(name, &cx.caller.work_tree, &writes)?;
        // The holder may have let go a moment ago, on another node.
        if plan.refusal.is_some() && !self.replica.is_cut_off() {
            timeout_at(cx.halfway(), self.commit(Uid(random()), Op::Tick)).await.ok();
            plan = self.plan(name, &cx.caller.work_tree, &writes)?;
        }
        let Plan { needs_lines, refusal, to_lock, to_renew, is_provisional } = plan;
        if let Some((refusal, is_firm)) = refusal {
            return if is_firm {
                Err(refusal)
            } else {
                Ok(Guarded { unless_ignored: Some(refusal), ..Guarded::default() })
            };
        }
        let mut guarded = Guarded { needs_lines, ..Guarded::default() };
        let Some(agent) = agent.filter(|_| !needs_lines) else {
            return match self.identify(&cx.caller) {
                Err(error) if confirmed_only && !to_lock.is_empty() && !needs_lines => Err(error),
                _ => Ok(Guarded { has_news: true, ..guarded }),
            };
        };
        if confirmed_only && is_provisional {
            return Err(unconfirmed());
        }
        if to_lock.is_empty() {
            self.touch(&agent).await;
        } else {
            check_path_count(to_lock.len())?;
            let act = Act::Edit { targets: to_lock.clone(), scopes: self.scopes(&agent.name)? };
            let op = Op::Act { agent: agent.name.clone(), act };
            if confirmed_only {
                self.confirm_by(cx.id, op, cx.deadline).await.ok_or_else(unconfirmed)??;
            } else {
                self.submit_by(cx.id, op, Some(cx.deadline)).await?;
            }
            self.place_locks(&agent.name, &to_lock, &cx.caller.work_tree).await?;
            if !self.untold_changes((&agent.name, &checkout), &to_lock)?.is_empty() {
                guarded.to_check = to_lock.iter().map(Target::reference).collect();
            }
        }
        self.activity.note_edits(&agent.name, to_renew);
        if cx.caller.attendance.as_ref().is_some_and(|attendance| !attendance.is_subagent) {
            self.note_busy(&agent.name);
        }
        Ok(Guarded { has_news: self.has_news(&agent)?, ..guarded })
    }

    fn plan(&self, agent: Option<&str>, work_tree: &String, writes: &[Write]) -> Result<Plan> {
        let (ledger, now, mut plan) = (self.replica.view(), self.now(), Plan::default());
        let shares_tree = |lock: &Lock| {
            ledger.resident(self.id, &lock.owner).is_ok() && self.residents.lock().work_tree_of(lock) == Some(work_tree)
        };
        for Write { target, care, lines } in writes {
            let counts = |lock: &Lock| match care {
                _ if Some(lock.owner.as_str()) == agent || ledger.expiry(lock) <= now => false,
                Care::Lock | Care::Check => true,
                Care::Explicit => !lock.automatic,
                Care::SameTree => shares_tree(lock),
                Care::OtherTrees => !shares_tree(lock),
            };
            let is_divided = ledger.locks().at(target).any(|(_, lock)| lock.target.region().is_some());
            let parts = match lines {
                None if is_divided => return Ok(Plan { needs_lines: true, ..Plan::default() }),
                Some(lines) if is_divided && !lines.is_empty() => {
                    lines.iter().map(|lines| target.with_region(*lines)).collect::<Result<_>>()?
                }
                _ => vec![target.clone()],
            };
            for part in &parts {
                if let Some((_, lock)) = ledger.locks().overlapping(part).find(|(_, lock)| counts(lock)) {
                    return Ok(Plan {
                        refusal: Some((ledger.in_the_way(part, lock, now), !lock.automatic)),
                        ..Plan::default()
                    });
                }
            }
            if *care == Care::Lock {
                let is_shared_out = ledger.locks().at(target).any(|(_, lock)| counts(lock));
                plan.add(&ledger, (agent.unwrap_or_default(), now), parts, (!is_shared_out).then_some(target));
            }
        }
        Ok(plan)
    }
}

impl Plan {
    /// What the agent does not hold is locked as `whole`, or if others have some of its lines, by parts.
    fn add(&mut self, ledger: &Ledger, (agent, now): (&str, u64), parts: Vec<Target>, whole: Option<&Target>) {
        for part in parts {
            let wanted = match ledger.cover(agent, &part).map(|(_, lock)| lock) {
                Some(lock) if now + LEASE_MARGIN < ledger.expiry(lock) => {
                    self.is_provisional |= lock.token == 0;
                    self.to_renew.extend((lock.automatic && lock.since + RENEW_AFTER <= now).then(|| part.clone()));
                    continue;
                }
                Some(_) => &part,
                None => whole.unwrap_or(&part),
            };
            if !self.to_lock.contains(wanted) {
                self.to_lock.push(wanted.clone());
            }
        }
    }
}
