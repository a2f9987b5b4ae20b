//! What nodes tell each other outside the ledger and the documents: who is active, and how many
//! intents to expect. None of it is history.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use meshbus_net::codec::{decode, encode};
use meshbus_net::{Channel, NodeId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Node;
use super::admission::Knock;
use super::machine::Clock;
use super::recovery::{Applicant, STANDBY};
use super::replica::State;
use crate::ledger::{Ledger, Stream};
use crate::store::put_state;

pub const STATE: &str = "active";
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// A watch that comes this many milliseconds after the last means that the node was suspended.
const SLEPT: u64 = 3000;
/// How long, after a start or a sleep, a sole voter listens for what others did meanwhile.
const LISTEN: u64 = 2000;
const LISTEN_EVERY: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
struct Frame {
    /// Each of the sender's agents, with the milliseconds since it was active.
    active: Vec<(String, u64)>,
    /// The last unmerged intent of each of its streams.
    intents: BTreeMap<Stream, u64>,
    progress: u64,
    cut_off: bool,
    wants_answer: bool,
    /// Set while the sender is not in the ledger.
    applicant: Option<Applicant>,
    /// Strangers that have asked the sender for approval.
    knocks: Vec<Knock>,
    /// Its wall clock, and how many records it has.
    time: u64,
    records: u64,
}

#[derive(Clone)]
pub struct Heard {
    intents: BTreeMap<Stream, u64>,
    /// How far its ledger has come.
    pub progress: u64,
    pub cut_off: bool,
    pub applicant: Option<Applicant>,
    knocks: Vec<Knock>,
    /// In milliseconds, leaving out the time on the way.
    pub clock_ahead: i64,
    pub records: u64,
}

pub struct Presence {
    heard: Mutex<BTreeMap<NodeId, Heard>>,
    /// Uptime at the last watch, and until which a sole voter listens.
    awake: Mutex<(u64, u64)>,
    /// There has been activity that the ledger cannot be told of.
    stirred: AtomicBool,
}

impl Presence {
    pub fn new(clock: &Clock) -> Self {
        let now = (clock.uptime)();
        Self { heard: Mutex::default(), awake: Mutex::new((now, now + LISTEN)), stirred: AtomicBool::new(false) }
    }

    pub fn forget(&self, node: NodeId) {
        self.heard.lock().remove(&node);
    }

    pub fn heard(&self) -> BTreeMap<NodeId, Heard> {
        self.heard.lock().clone()
    }

    pub fn knocks(&self) -> Vec<Knock> {
        self.heard.lock().values().flat_map(|heard| heard.knocks.clone()).collect()
    }

    pub fn note_activity(&self) {
        self.stirred.store(true, Relaxed);
    }

    pub fn is_cut_off_too(&self, node: NodeId) -> bool {
        self.heard.lock().get(&node).is_some_and(|heard| heard.cut_off)
    }

    /// Whether a linked member has made intents that are not here yet.
    pub fn expects_intents(&self, state: &State) -> bool {
        self.heard
            .lock()
            .values()
            .flat_map(|heard| &heard.intents)
            .any(|(stream, last)| *last > state.last_intent(*stream))
    }
}

impl Node {
    pub(super) fn tell_presence(&self, to: impl IntoIterator<Item = NodeId>, wants_answer: bool) {
        let (now, applicant, cut_off) = (self.now(), self.application(), self.replica.is_cut_off());
        let mut state = self.replica.state();
        let intents = state.intents_of(self.id).map(|intent| (intent.stream, intent.seq)).collect();
        let (progress, active) = (state.base().progress(), state.active.clone());
        let view = if state.intents_of(self.id).next().is_some() { &state.supposed().ledger } else { state.base() };
        let own = active.into_iter().filter(|(name, _)| view.resident(self.id, name).is_ok());
        let active = own.map(|(name, at)| (name, now.saturating_sub(at))).collect();
        let (time, records) = (self.wall(), self.database.read(crate::store::query::last_seq).unwrap_or_default());
        let frame = encode(&Frame {
            active,
            intents,
            progress,
            cut_off,
            wants_answer,
            applicant,
            knocks: self.own_knocks(),
            time,
            records,
        });
        for node in to {
            self.transport.send(node, Channel::Presence, frame.clone());
        }
    }

    /// Returns the sender's request to be admitted, if it made one.
    pub(super) fn handle_presence(&self, from: NodeId, bytes: &[u8]) -> io::Result<Option<Applicant>> {
        let Frame { active, intents, progress, cut_off, wants_answer, applicant, knocks, time, records } =
            decode(bytes)?;
        let clock_ahead = time.wrapping_sub(self.wall()).cast_signed();
        let applicant = applicant.filter(|applicant| applicant.admission.key.id() == from);
        self.presence.heard.lock().insert(
            from,
            Heard { intents, progress, cut_off, applicant: applicant.clone(), knocks, clock_ahead, records },
        );
        active.iter().for_each(|(agent, age)| self.replica.note_active(agent, self.now().saturating_sub(*age)));
        if wants_answer {
            self.tell_presence([from], false);
        }
        self.replica.announce_change();
        Ok(applicant)
    }

    /// Notices a sleep, and returns the uptime until which a sole voter should listen.
    fn stay_awake(&self) -> u64 {
        let now = (self.clock.uptime)();
        let slept = std::mem::replace(&mut self.presence.awake.lock().0, now) + SLEPT < now;
        if slept {
            self.presence.awake.lock().1 = now + LISTEN;
            self.presence.heard.lock().clear();
            self.tell_presence(self.transport.links().into_keys(), true);
        }
        self.presence.awake.lock().1
    }

    pub(super) fn has_just_woken(&self) -> bool {
        self.stay_awake() > (self.clock.uptime)()
    }

    /// A sole voter needs nobody to commit, so without this it would confirm a lock that another
    /// node took provisionally while it was away, a moment before hearing of it.
    pub(super) async fn listen_before_granting(&self) {
        let left = self.stay_awake().saturating_sub((self.clock.uptime)());
        if left > 0 && self.consensus.standing().borrow().voters.iter().eq([&self.id]) {
            let heard_all = async {
                while !self.has_heard_everyone() {
                    sleep(LISTEN_EVERY).await;
                }
            };
            timeout(Duration::from_millis(left), heard_all).await.ok();
        }
    }

    fn has_heard_everyone(&self) -> bool {
        let (heard, ledger) = (self.presence.heard(), self.replica.confirmed());
        let is_merged = |heard: &Heard| heard.intents.iter().all(|(stream, last)| *last <= ledger.watermark(*stream));
        let is_heard = |node: NodeId| self.consensus.agrees_with(node) && heard.get(&node).is_some_and(is_merged);
        ledger.ranked_members().iter().all(|member| member.id == self.id || is_heard(member.id))
    }

    pub(super) async fn keep_watch(self: Arc<Self>) {
        let mut stood_by = self
            .database
            .read(|db| crate::store::get_state::<Option<serde::de::IgnoredAny>>(db, STANDBY))
            .is_ok_and(|stored| stored.is_some());
        let (mut stuck_watches, mut had_knocks) = (0, false);
        loop {
            sleep(WATCH_EVERY).await;
            self.stay_awake();
            self.note_sightings();
            self.recover_if_stuck(&mut stuck_watches).await;
            let (stirred, standing_by) = (self.presence.stirred.swap(false, Relaxed), self.replica.is_standing_by());
            // Repeated while there are any, which is also how members hear that one has lapsed.
            let has_knocks = !self.own_knocks().is_empty();
            if stirred || standing_by || std::mem::replace(&mut had_knocks, has_knocks) {
                self.tell_presence(self.transport.links().into_keys(), false);
            }
            if stirred {
                // So that a restart does not end the leases of agents who were at work a moment ago.
                let active = self.replica.state().active.clone();
                self.history.transact(move |db| put_state(db, STATE, &active)).await.ok();
            }
            if stood_by && !standing_by && self.restart.0.try_lock().is_ok() {
                stood_by = self.history.transact(|db| put_state(db, STANDBY, &None::<Ledger>)).await.is_err();
            }
        }
    }
}
