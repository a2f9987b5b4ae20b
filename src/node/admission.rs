//! Lets new nodes in: by a ticket, or when a member approves the code of one that has asked.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use meshbus_crdt::Uid;
use meshbus_net::codec::decode;
use meshbus_net::{Admission, BusId, Crowd, JoinAttempt, Pass, PublicKey, Refusal, Welcome, random};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use tracing::{debug, info};

use super::Node;
use crate::api::{Approve, JoinRequest, PeerChanged};
use crate::ledger::{Op, Profile};
use crate::store::{get_state, put_state};
use crate::{Error, ErrorKind, Result, text};

const STATE: &str = "knocks";
const REQUESTS_KEPT: usize = 16;
/// In milliseconds. Asking again renews a request.
const REQUEST_LIFE: u64 = 3600 * 1000;
/// Members are told of a new request at once, but a flood of them waits for the next watch.
const TELL_EVERY: u64 = 100;

/// A stranger's request to be approved. Nothing in it but the key is proved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Knock {
    key: PublicKey,
    profile: Profile,
    from: Option<IpAddr>,
}

/// Each request with the Unix time at which it came.
pub struct Knocks(Crowd<(Knock, u64)>);

impl Knocks {
    pub fn load(db: &Connection) -> Result<Self> {
        let mut knocks = Crowd::new(REQUESTS_KEPT);
        for (knock, at) in get_state::<Vec<(Knock, u64)>>(db, STATE)? {
            knocks.enter(knock.from, (knock, at));
        }
        Ok(Self(knocks))
    }
}

/// What a newcomer reads out to a member. Finding another key with the same code takes 2^48 tries.
pub fn approval_code(bus: BusId, key: PublicKey) -> String {
    let digits = Uid::derived(&[b"approval", &bus.0, &key.0]).to_string();
    [&digits[..4], &digits[4..8], &digits[8..12]].join("-")
}

impl Node {
    pub(super) async fn answer_join(self: Arc<Self>, JoinAttempt { key, secret, profile, from, reply }: JoinAttempt) {
        let answer = async {
            let malformed = || Refusal::Other("the request is malformed".into());
            let profile: Profile = decode(&profile).map_err(|_| malformed())?;
            // Agents read a stranger's name, so it is one word.
            let name = text::agent_name(&profile.name).map_err(|_| malformed())?;
            let knock = Knock { key, profile: Profile { name, ..profile }, from };
            match secret {
                _ if self.removed.load(Relaxed) => return Err(Refusal::Unknown),
                Some(secret) => self.redeem(Pass::of(&secret), knock).await?,
                None if self.replica.view().roster().is_member(&key) => {}
                None if from.is_some_and(super::machine::is_on_lan) => return Err(self.note_knock(knock)),
                None => return Err(Refusal::Other("only a machine on a member's LAN may ask for approval".into())),
            }
            Ok(self.welcome())
        };
        let answer = answer.await;
        answer.as_ref().err().inspect(|refusal| debug!(node = %key.id(), %refusal, "refused a node"));
        reply.send(answer).ok();
    }

    async fn redeem(&self, pass: Pass, Knock { key, profile, .. }: Knock) -> Result<(), Refusal> {
        let failed = |error: Error| Refusal::Other(format!("the inviter could not admit this node: {error}"));
        if self.replica.confirmed().honours(pass, self.wall()) != Err(Refusal::Unknown) {
            // So that a revocation on another node has arrived.
            self.commit(Uid(random()), Op::Tick).await.map_err(failed)?;
            self.replica.confirmed().honours(pass, self.wall())?;
            return self.admit(Uid(random()), key, profile).await.map_err(failed);
        }
        self.tickets.lock().redeem(pass, key, self.wall())?;
        let admitted = async {
            self.save_tickets().await?;
            self.admit(Uid(random()), key, profile).await
        };
        let Err(error) = admitted.await else { return Ok(()) };
        if error.kind != ErrorKind::Unknown && self.replica.view().member(key.id()).is_none() {
            self.tickets.lock().refund(&key);
            self.save_tickets().await.ok();
        }
        Err(failed(error))
    }

    async fn admit(&self, id: Uid, key: PublicKey, profile: Profile) -> Result<()> {
        let admission = Admission::issue(self.identity.bus, &self.identity.key, key);
        self.commit(id, Op::Admit { admission, profile, replaces: None }).await?;
        info!(node = %key.id(), "admitted a node");
        Ok(())
    }

    fn welcome(&self) -> Welcome {
        let (roster, survey) = (self.replica.confirmed().roster().clone(), self.transport.survey());
        self.transport.extend_roster(roster.clone());
        let mut book = survey.book;
        book.suggest(self.id, survey.addresses);
        Welcome { roster, book }
    }

    fn note_knock(&self, knock: Knock) -> Refusal {
        let now = self.wall();
        let is_calm = {
            let Knocks(knocks) = &mut *self.knocks.lock();
            let is_calm = knocks.iter().all(|(_, at)| now.abs_diff(*at) >= TELL_EVERY);
            knocks.retain(|(other, _)| other.key != knock.key);
            knocks.enter(knock.from, (knock, now));
            is_calm
        };
        if is_calm {
            self.tell_presence(self.transport.links().into_keys(), false);
            let knocks: Vec<_> = self.knocks.lock().0.iter().cloned().collect();
            drop(self.history.transact(move |db| put_state(db, STATE, &knocks)));
        }
        Refusal::Unapproved
    }

    /// The requests that were made to this node.
    pub(super) fn own_knocks(&self) -> Vec<Knock> {
        let now = self.wall();
        let Knocks(knocks) = &mut *self.knocks.lock();
        knocks.retain(|(_, at)| now < at + REQUEST_LIFE);
        knocks.iter().map(|(knock, _)| knock.clone()).collect()
    }

    /// Those made to any member in reach, each with its code.
    fn knocks(&self) -> Vec<(String, Knock)> {
        let all = self.own_knocks().into_iter().chain(self.presence.knocks());
        let mut coded: Vec<_> = all.map(|knock| (approval_code(self.identity.bus, knock.key), knock)).collect();
        coded.sort_by_key(|(_, knock)| knock.key);
        coded.dedup_by_key(|(_, knock)| knock.key);
        coded
    }

    pub(super) fn join_requests(&self) -> Vec<JoinRequest> {
        let mut knocks = self.knocks();
        knocks.retain(|(_, knock)| !self.replica.view().roster().admitted.contains_key(&knock.key.id()));
        let view = |(code, Knock { profile, from, .. })| JoinRequest { code, name: profile.name, from };
        knocks.into_iter().take(REQUESTS_KEPT).map(view).collect()
    }

    pub(super) async fn approve(&self, id: Uid, Approve { code }: Approve) -> Result<PeerChanged> {
        let digits = |code: &str| text::fold(code).replace(|c: char| !c.is_alphanumeric(), "");
        let mut knocks = self.knocks();
        knocks.retain(|(other, _)| digits(other) == digits(&code));
        let Ok([(_, Knock { key, profile, .. })]) = <[_; 1]>::try_from(knocks) else {
            let hint = "`bus peers` lists the requests; the newcomer can make one again with `bus join`";
            return Err(Error::not_found(format!("no single request to join has the code {code:?}"), hint));
        };
        let name = profile.name.clone();
        self.admit(id, key, profile).await?;
        Ok(PeerChanged { name, node: Some(key.id()), ..PeerChanged::default() })
    }
}
