//! The one protocol open to strangers: redeem a ticket, or show a chain of admissions.

use std::io;
use std::time::Duration;

use futures::{AsyncWriteExt, StreamExt};
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{DialError, SwarmEvent};
use libp2p::{Stream, Swarm};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::MeshError;
use super::gate::Gate;
use super::streams::{Outcome, Protocol};
use super::swarm::{self, Behaviour, BehaviourEvent};
use crate::codec::{read_value, write_value};
use crate::{Admission, BusId, Incoming, JoinAttempt, NodeKey, PublicKey, Secret, Ticket};

/// Room for a chain through the largest mesh.
const REQUEST_LIMIT: usize = 32 << 10;
const REPLY_LIMIT: usize = 1 << 20;
const REQUEST_PATIENCE: Duration = Duration::from_secs(3);
/// An admission waits for a commit, perhaps through a change of leader.
const REPLY_PATIENCE: Duration = Duration::from_secs(15);
const REDEEM_ATTEMPTS: usize = 3;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Redeem { secret: Secret, profile: ByteBuf },
    Introduce { chain: Vec<Admission> },
}

type Reply = Result<ByteBuf, Refusal>;

/// Why a member did not let a node in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the inviter does not know this ticket, or has revoked it")]
    Unknown,
    #[error("the ticket has expired")]
    Expired,
    #[error("the ticket has been used")]
    Used,
    #[error("this node was removed from the bus")]
    Removed,
    #[error("{0}")]
    Other(String),
}

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Refused(Refusal),
    #[error("the inviter cannot be reached ({0})")]
    Unreachable(String),
    #[error("the inviter did not answer ({0})")]
    Unanswered(io::Error),
    #[error(transparent)]
    Setup(#[from] MeshError),
}

/// Answers one stranger.
pub(super) async fn serve(
    mut stream: Stream,
    (bus, key): (BusId, PublicKey),
    gate: Gate,
    incoming: mpsc::UnboundedSender<Incoming>,
) -> io::Result<()> {
    let request = timeout(REQUEST_PATIENCE, read_value(&mut stream, REQUEST_LIMIT)).await??;
    let reply: Reply = match request {
        _ if gate.0.lock().removed.contains(&key.id()) => Err(Refusal::Removed),
        Request::Introduce { chain } => vouch(&gate, bus, key, chain).map(|()| ByteBuf::new()),
        Request::Redeem { secret, profile } => {
            let (reply, replied) = oneshot::channel();
            incoming.send(Incoming::Join(JoinAttempt { key, secret, profile: profile.into_vec(), reply })).ok();
            timeout(REPLY_PATIENCE, replied).await?.map_err(io::Error::other)?.map(ByteBuf::from)
        }
    };
    timeout(REQUEST_PATIENCE, async {
        write_value(&mut stream, &reply).await?;
        stream.close().await
    })
    .await?
}

fn vouch(gate: &Gate, bus: BusId, key: PublicKey, chain: Vec<Admission>) -> Result<(), Refusal> {
    let mut roster = gate.0.lock();
    if !roster.is_member(&key) && !roster.vouches(bus, key, &chain) {
        return Err(Refusal::Unknown);
    }
    chain.into_iter().take(1).filter(|admission| admission.key == key).for_each(|admission| roster.admit(admission));
    Ok(())
}

pub(super) async fn ask(mut stream: Stream, request: Request) -> io::Result<Reply> {
    timeout(REPLY_PATIENCE, async {
        write_value(&mut stream, &request).await?;
        read_value(&mut stream, REPLY_LIMIT).await
    })
    .await?
}

/// Presents a ticket to its issuer as `key`, and returns the issuer's welcome. Asking again with
/// the same key is safe, so a lost reply does not waste the ticket.
pub async fn redeem(key: &NodeKey, ticket: &Ticket, profile: &[u8]) -> Result<Vec<u8>, JoinError> {
    let mut attempts = 1;
    loop {
        match redeem_once(swarm::build(key, Gate::default(), false)?, ticket, profile).await {
            Err(JoinError::Unanswered(error))
                if attempts < REDEEM_ATTEMPTS && error.kind() != io::ErrorKind::TimedOut =>
            {
                attempts += 1;
            }
            outcome => return outcome,
        }
    }
}

async fn redeem_once(mut swarm: Swarm<Behaviour>, ticket: &Ticket, profile: &[u8]) -> Result<Vec<u8>, JoinError> {
    let addresses = futures::future::join_all(ticket.addresses.iter().cloned().map(swarm::resolve)).await.concat();
    let issuer = ticket.issuer.peer().ok_or(JoinError::Refused(Refusal::Unknown))?;
    let unreachable = |error: DialError| {
        let tried = ticket.addresses.iter().filter(|address| !super::book::is_quic(address)).map(ToString::to_string);
        let cause = if matches!(error, DialError::WrongPeerId { .. }) { "another node answers" } else { "no answer" };
        JoinError::Unreachable(format!("{cause} at {}", tried.collect::<Vec<_>>().join(", ")))
    };
    let all_at_once = std::num::NonZeroU8::MAX;
    let dial = DialOpts::peer_id(issuer).addresses(addresses).override_dial_concurrency_factor(all_at_once);
    swarm.dial(dial.build()).map_err(unreachable)?;
    let broken = || JoinError::Unanswered(io::ErrorKind::ConnectionAborted.into());
    let stream = loop {
        match swarm.select_next_some().await {
            SwarmEvent::ConnectionEstablished { connection_id, .. } => {
                swarm.behaviour_mut().streams.open(issuer, connection_id, Protocol::Join);
            }
            SwarmEvent::Behaviour(BehaviourEvent::Streams(event)) => match event.outcome {
                Outcome::Opened(_, stream) => break stream,
                Outcome::Failed(_) => return Err(broken()),
                Outcome::Accepted(..) => {}
            },
            SwarmEvent::OutgoingConnectionError { error, .. } => return Err(unreachable(error)),
            SwarmEvent::ConnectionClosed { .. } => return Err(broken()),
            _ => {}
        }
    };
    let request = Request::Redeem { secret: ticket.secret, profile: ByteBuf::from(profile) };
    tokio::select! {
        reply = ask(stream, request) => reply.map_err(JoinError::Unanswered)?.map(ByteBuf::into_vec).map_err(JoinError::Refused),
        () = swarm.for_each(|_| async {}) => Err(broken()),
    }
}
