//! Joining, leaving and removal, and the whole picture.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Context, Node, unexpected};
use crate::api::*;
use crate::ledger::{Act, Agent, Arrival, Ledger, Op, Outcome};
use crate::node::caller::{self, Session};
use crate::store::{mail, query};
use crate::{Error, Result, text};

/// How many of each finished kind `status` lists, and how many locks.
const STATUS_HISTORY: usize = 10;
const STATUS_LOCKS: usize = 100;
/// How long a node that was just admitted waits to hear from the leader.
const FIRST_CONTACT: Duration = Duration::from_secs(8);

impl Node {
    pub(super) async fn join(&self, cx: &Context, join: Join) -> Result<Joined> {
        caller::check_person(&join, &cx.caller)?;
        let mut changes = self.replica.changes();
        let admitted =
            async { while self.replica.view().member(self.id).is_none() && changes.changed().await.is_ok() {} };
        timeout(FIRST_CONTACT, admitted).await.ok();
        let name = text::agent_name(&join.name.unwrap_or_else(|| self.name_for(cx)))?;
        self.replica.view().find_agent(&name).map_or(Ok(()), |known| caller::check_may_act_as(known, &cx.caller))?;
        self.check_leaves_nothing(cx, &name)?;
        let cli = text::label("CLI's name", join.cli.as_deref().filter(|cli| !cli.is_empty()).unwrap_or("?"))?;
        let (name, arrival) =
            self.join_as(cx.id, Op::Join { name, cli, person: join.person, automatic: false }, None).await?;
        let known = self.residents.lock().bound(&cx.caller).cloned();
        let fresh = || Some(Session { id: cx.caller.session.clone()?, agent: String::new(), cli: None, process: None });
        if let Some(session) = known.or_else(fresh) {
            self.bind(Session { agent: name.clone(), ..session }, &cx.caller.work_tree).await?;
        } else {
            self.residents.lock().settle(&name, &cx.caller.work_tree);
            self.save_residents().await?;
        }
        let ledger = self.replica.view();
        let agent = self.agent_view(&ledger, ledger.resident(self.id, &name)?);
        Ok(Joined { agent, bus: self.identity.bus, resumed: arrival != Arrival::New, founded: false, set_aside: None })
    }

    /// A session that took another name would be locked out by what its automatic agent holds.
    fn check_leaves_nothing(&self, cx: &Context, name: &str) -> Result<()> {
        let (ledger, residents) = (self.replica.view(), self.residents.lock());
        let present = residents.bound(&cx.caller).and_then(|session| ledger.agent(&session.agent));
        let Some(Agent { name: present, .. }) =
            present.filter(|agent| agent.automatic && text::fold(&agent.name) != text::fold(name))
        else {
            return Ok(());
        };
        if ledger.locks().owned_by(present).any(|(_, lock)| !lock.automatic)
            || ledger.open_claims().any(|claim| claim.owner == *present)
        {
            let hint = "keep that name; or run `bus unlock --all` and `bus unclaim`, join, and take them again";
            return Err(Error::conflict(
                format!("this session is {present}, whose locks or claims would stay behind"),
                hint,
            ));
        }
        Ok(())
    }

    /// Gets an [`Op::Join`] into the ledger, and sets up the agent's mail.
    pub(in crate::node) async fn join_as(
        &self,
        id: Uid,
        join: Op,
        deadline: Option<Instant>,
    ) -> Result<(String, Arrival)> {
        let feed_end = self.database.read(query::last_seq)?;
        let (name, arrival) = match self.submit_by(id, join, deadline).await?.outcome {
            Outcome::Joined { name, arrival } => (name, arrival),
            other => return Err(unexpected(other)),
        };
        let agent = name.clone();
        let settle_in = move |db: &rusqlite::Connection| {
            mail::advance_cursor(db, &agent, feed_end)?;
            if arrival == Arrival::Moved { mail::keep_only_direct(db, &agent) } else { Ok(()) }
        };
        if arrival != Arrival::Resumed {
            self.history.transact(settle_in).await?;
        }
        Ok((name, arrival))
    }

    /// The caller's own name if it has one. A second session in one directory must not become the first one's agent.
    fn name_for(&self, cx: &Context) -> String {
        let (ledger, residents) = (self.replica.view(), self.residents.lock());
        let base = cx.caller.default_name.as_ref().unwrap_or(&self.identity.profile.name);
        let is_free = |name: &String| {
            ledger.find_agent(name).map_or(true, |known| {
                known.node == self.id && (cx.caller.session.is_none() || !residents.has_session(&known.name))
            })
        };
        let mut candidates = std::iter::once(base.clone()).chain((2..).map(|nth| format!("{base}-{nth}")));
        residents.stated(&cx.caller).cloned().or_else(|| candidates.find(is_free)).unwrap_or_default()
    }

    pub(super) async fn leave(&self, cx: &Context) -> Result<Released> {
        super::locks::released(self.act(cx.id, &self.identify(&cx.caller)?.name, Act::Leave).await?.outcome)
    }

    pub(super) async fn remove_peer(
        &self,
        cx: &Context,
        RemovePeer { name, force }: RemovePeer,
    ) -> Result<PeerChanged> {
        let actor = self.identify(&cx.caller)?;
        let (act, removed) = {
            let ledger = self.replica.view();
            match (ledger.find_agent(&name), ledger.find_member(&name)) {
                (Ok(agent), Ok(member)) => {
                    let (agent, node) = (agent.id(), member.id.short());
                    let hint = format!(
                        "`bus peers rm {node}` ends the node's access, and `bus peers rm {agent}` removes only the agent"
                    );
                    return Err(Error::invalid(format!("{name:?} is both a node and an agent"), hint));
                }
                (Ok(agent), _) => (
                    Act::RemoveAgent(agent.name.clone()),
                    PeerChanged { name: agent.name.clone(), ..PeerChanged::default() },
                ),
                (_, Ok(member)) => (
                    Act::RemoveNode(member.id),
                    PeerChanged { name: member.profile.name.clone(), node: Some(member.id), ..PeerChanged::default() },
                ),
                // The first attempt may be why it is gone; the ledger has that outcome.
                (_, Err(_)) if cx.again => {
                    (Act::RemoveAgent(name.clone()), PeerChanged { name, ..PeerChanged::default() })
                }
                (_, Err(error)) => return Err(error),
            }
        };
        let ticket_stands =
            removed.node.is_some_and(|node| self.replica.view().standing_ticket().is_some_and(|(_, by)| by != node));
        let removed = PeerChanged { ticket_stands, ..removed };
        match (self.act(cx.id, &actor.name, act).await, removed.node) {
            (Err(error), Some(node)) if force && error.kind == crate::ErrorKind::NoQuorum => self
                .force_recovery(&actor, node)
                .await
                .map(|generation| PeerChanged { generation: Some(generation), ..removed }),
            (outcome, _) => outcome.map(|_| removed),
        }
    }

    pub(super) async fn promote(&self, cx: &Context, Promote { node }: Promote) -> Result<PeerChanged> {
        let actor = self.identify(&cx.caller)?;
        let not_a_node = |error: Error| Error { message: format!("no single node is called {node:?}"), ..error };
        let member = self.replica.view().find_member(&node).map_err(not_a_node)?.clone();
        self.act(cx.id, &actor.name, Act::Promote(member.id)).await?;
        Ok(PeerChanged { name: member.profile.name, node: Some(member.id), ..PeerChanged::default() })
    }

    pub(super) fn agent_view(&self, ledger: &Ledger, agent: &Agent) -> AgentView {
        let now = self.now();
        AgentView {
            name: agent.name.clone(),
            id: agent.id(),
            rank: agent.rank,
            node: agent.node,
            cli: agent.cli.clone(),
            online: agent.is_online(now),
            host: ledger.host(now).is_some_and(|host| host.rank == agent.rank),
            person: agent.person,
            quiet_seconds: now.saturating_sub(agent.last_seen) / 1000,
        }
    }

    pub(in crate::node) fn describe(&self) -> ThisNode {
        ThisNode {
            id: self.id,
            pid: std::process::id(),
            version: wire::version().into(),
            addresses: self.transport.survey().addresses,
            set_aside: self.store.set_aside(),
        }
    }

    pub(super) async fn status(&self, cx: &Context, GetStatus { links, locks }: GetStatus) -> Result<Status> {
        self.history.mail_settled().await?;
        let latest_closed = |ledger: &Ledger| {
            let mut closed: Vec<_> = ledger.closed_claims().collect();
            closed.sort_by_key(|claim| std::cmp::Reverse(claim.token));
            ledger.open_claims().chain(closed.into_iter().take(STATUS_HISTORY)).cloned().collect()
        };
        let mut threads: Vec<ThreadSummary> = self.open_threads(None)?.iter().map(ThreadSummary::from).collect();
        let others: Vec<_> = self
            .latest_threads(STATUS_HISTORY)?
            .into_iter()
            .filter(|other| threads.iter().all(|open| open.id != other.id))
            .collect();
        threads.extend(others);
        Ok(Status {
            bus: BusView { id: self.identity.bus },
            node: self.describe(),
            agent: self.identify(&cx.caller).ok().map(|agent| agent.name),
            peers: self.peers(ListPeers { links, all: false }),
            claims: self.claim_views(latest_closed)?,
            locks: self.list_locks(ListLocks { under: Vec::new(), limit: locks.or(Some(STATUS_LOCKS)) }),
            handoffs: self.latest_handoffs(STATUS_HISTORY)?,
            threads,
            tasks: self.latest_tasks(STATUS_HISTORY)?,
        })
    }
}
