//! Gives each session of an agent CLI its own agent, and knows where each is in its turn.

use std::collections::{BTreeMap, VecDeque};

use meshbus_crdt::Uid;
use meshbus_net::random;
use tokio::time::Instant;

use super::Node;
use super::caller::Session;
use crate::api::Shown;
use crate::api::wire::{Attendance, Caller};
use crate::ledger::{Act, Ledger, Op};
use crate::{Result, text};

/// Tool calls that a hook has seen and the MCP server may yet ask about.
const CALLS_KEPT: usize = 256;
/// In milliseconds: how soon after a cleared session ends its successor starts.
const CLEARED_WITHIN: u64 = 10_000;
/// These run many sessions in one process, with one environment.
const SHARED_PROCESS: [&str; 2] = ["codex", "opencode"];
/// These tell an MCP server nothing of the session, so only their process does.
const KNOWN_BY_PROCESS: [&str; 3] = ["gemini", "kimi", "pi"];

/// What a restart may forget about an agent's session. Times are uptime.
#[derive(Default)]
pub struct Turn {
    pub busy_until: u64,
    pub has_ended: bool,
    pub cleared_at: Option<u64>,
    pub needs_introduction: bool,
    /// The one waiter that may wake it.
    pub waiter: Option<Uid>,
    /// The last mail that it was woken for, and whether that began the present turn.
    pub woken_for: u64,
    pub was_woken: bool,
    /// How often its turn was held for each thread or offer.
    pub holds: BTreeMap<String, u32>,
    pub told_provisional: bool,
    /// What was shown as the session started, which no model reads until a turn begins.
    pub shown_at_start: Option<Shown>,
    /// Until then another hook is showing its news.
    pub showing_until: u64,
}

#[derive(Default)]
pub struct Turns {
    by_agent: BTreeMap<String, Turn>,
    /// A tool call's id and its session, newest first.
    calls: VecDeque<(String, String)>,
    /// Sessions that were told why they have no agent.
    pub told_outcast: VecDeque<Option<String>>,
}

impl Turns {
    pub fn of(&mut self, agent: &str) -> &mut Turn {
        self.by_agent.entry(agent.into()).or_default()
    }

    fn has_ended(&self, agent: &str) -> bool {
        self.by_agent.get(agent).is_some_and(|turn| turn.has_ended)
    }
}

impl Node {
    /// Settles which session a hook or an MCP server calls for, and joins it if it is new.
    pub(super) async fn attend(&self, caller: &mut Caller, deadline: Instant) -> Result<()> {
        let Some(attendance) = caller.attendance.clone() else { return Ok(()) };
        if attendance.is_hook {
            let calls = &mut self.turns.lock().calls;
            attendance.call.clone().zip(caller.session.clone()).into_iter().for_each(|call| calls.push_front(call));
            calls.truncate(CALLS_KEPT);
        } else if let Some(session) = self.session_behind(&attendance) {
            caller.session = Some(session);
            return Ok(());
        }
        let Some(id) = caller.session.clone().filter(|_| attendance.joins && caller.named.is_none()) else {
            return Ok(());
        };
        if self.is_settled(caller, &attendance) {
            return Ok(());
        }
        // A session's first hooks may run side by side.
        let _one_at_a_time = self.arriving.lock().await;
        if self.is_settled(caller, &attendance) {
            return Ok(());
        }
        let known = self.residents.lock().bound(caller).map(|session| session.agent.clone());
        let chosen = known
            .clone()
            .or_else(|| self.predecessor(caller, &attendance))
            .or_else(|| self.configured(caller, &attendance));
        let automatic = chosen.is_none() || (known.is_some() && known != caller.configured);
        let mut name =
            chosen.map_or_else(|| Ok(self.name_for_session(&attendance.cli, &id)), |name| text::agent_name(&name))?;
        if self.may_join(&self.replica.view(), &name) {
            let join = Op::Join { name, cli: text::label("CLI's name", &attendance.cli)?, person: false, automatic };
            name = self.join_as(Uid(random()), join, Some(deadline)).await?.0;
        }
        self.turns.lock().of(&name).needs_introduction |= known.is_none();
        let Attendance { cli, process, is_hook, .. } = attendance;
        self.bind(Session { id, agent: name, cli: is_hook.then_some(cli), process }, &caller.work_tree).await
    }

    /// Not an agent that is here already, nor one that was removed or has moved, which must be told so.
    fn may_join(&self, ledger: &Ledger, name: &str) -> bool {
        ledger.resident(self.id, name).is_err() && ledger.find_agent(name).is_err() && !ledger.was_removed(name)
    }

    fn is_settled(&self, caller: &Caller, attendance: &Attendance) -> bool {
        let (ledger, residents) = (self.replica.view(), self.residents.lock());
        residents.bound(caller).is_some_and(|session| {
            let is_current = session.process == attendance.process && session.cli.is_some() && !attendance.starts;
            (is_current || !attendance.is_hook) && !self.may_join(&ledger, &session.agent)
        })
    }

    /// The session on whose behalf an MCP server or a command calls, where a hook has given that away.
    fn session_behind(&self, Attendance { call, process, ancestors, .. }: &Attendance) -> Option<String> {
        let (residents, turns) = (self.residents.lock(), self.turns.lock());
        let by_call = turns.calls.iter().find(|(seen, _)| Some(seen) == call.as_ref()).map(|(_, session)| session);
        let by_process = residents.sessions().find(|session| {
            let is_alone = session.cli.as_deref().is_some_and(|cli| KNOWN_BY_PROCESS.contains(&cli));
            is_alone
                && session.process.is_some_and(|own| Some(own) == *process || ancestors.contains(&own))
                && !turns.has_ended(&session.agent)
        });
        by_call.or(by_process.map(|session| &session.id)).cloned()
    }

    /// Clearing a conversation gives it a new id, and it stays the same agent.
    fn predecessor(&self, caller: &Caller, Attendance { cli, process, cleared, .. }: &Attendance) -> Option<String> {
        let (residents, turns, now) = (self.residents.lock(), self.turns.lock(), (self.clock.uptime)());
        let likeness = |session: &Session| {
            let cleared_at = turns.by_agent.get(&session.agent).and_then(|turn| turn.cleared_at);
            let was_cleared = cleared_at.is_some_and(|at| now < at + CLEARED_WITHIN)
                && residents.work_tree(&session.agent) == Some(&caller.work_tree);
            let is_same_process =
                process.is_some() && session.process == *process && !SHARED_PROCESS.contains(&cli.as_str());
            (is_same_process, was_cleared)
        };
        let same_cli = residents.sessions().filter(|session| *cleared && session.cli.as_ref() == Some(cli));
        let likeliest = same_cli.min_by_key(|session| std::cmp::Reverse(likeness(session)));
        likeliest.filter(|session| likeness(session) != (false, false)).map(|session| session.agent.clone())
    }

    /// `BUS_AGENT`, unless it only leaks from another session's terminal or names a person.
    fn configured(&self, caller: &Caller, Attendance { cli, .. }: &Attendance) -> Option<String> {
        let name = caller.configured.as_ref()?;
        let (ledger, residents, turns) = (self.replica.view(), self.residents.lock(), self.turns.lock());
        let Ok(agent) = ledger.find_agent(name) else { return Some(name.clone()) };
        let is_in_use = SHARED_PROCESS.contains(&cli.as_str())
            && agent.is_online(self.now())
            && !turns.has_ended(&agent.name)
            && residents.sessions().any(|session| session.agent == agent.name && session.cli.as_ref() == Some(cli));
        (!is_in_use && !agent.person).then(|| agent.name.clone())
    }

    fn name_for_session(&self, cli: &str, session: &str) -> String {
        let (digits, ledger) = (Uid::derived(&[session.as_bytes()]).to_string(), self.replica.view());
        let name = |length: usize| format!("{cli}-{}", &digits[..length]);
        (4..12).map(name).find(|name| self.may_join(&ledger, name)).unwrap_or_else(|| name(12))
    }

    /// Records whose session it is. An automatic agent that it had before is retired, or its locks would be in the way.
    pub(super) async fn bind(&self, session: Session, work_tree: &str) -> Result<()> {
        {
            let mut turns = self.turns.lock();
            let turn = turns.of(&session.agent);
            (turn.has_ended, turn.cleared_at) = (false, None);
        }
        let agent = session.agent.clone();
        let displaced = self.residents.lock().bind(session, work_tree).filter(|before| *before != agent);
        let is_automatic = |name: &String| self.replica.view().agent(name).is_some_and(|agent| agent.automatic);
        if let Some(before) = displaced.filter(is_automatic) {
            self.act(Uid(random()), &before, Act::EndEdits { rests: true }).await.ok();
        }
        {
            let ledger = self.replica.view();
            self.turns.lock().by_agent.retain(|name, _| *name == agent || ledger.agent(name).is_some());
        }
        self.save_residents().await
    }
}
