//! The one protocol open to strangers: ask to join, show a chain of admissions, or show a ticket's pass.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::AsyncWriteExt;
use libp2p::Stream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::gate::Gate;
use crate::codec::{read_value, write_value};
use crate::{AddressBook, Admission, BusId, Incoming, JoinAttempt, NodeId, Pass, PublicKey, Removal, Roster, Secret};

/// Room for a chain through the largest mesh.
const REQUEST_LIMIT: usize = 32 << 10;
const REPLY_LIMIT: usize = 1 << 20;
const REQUEST_PATIENCE: Duration = Duration::from_secs(3);
/// An admission waits for a commit, perhaps through a change of leader.
pub(super) const REPLY_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with the member's own chain, so that no secret goes to an impostor. An
    /// [`Application`] follows, and is answered with a [`Welcome`].
    Enrol { bus: BusId },
    /// From a member that this node or relay has not heard of.
    Introduce { bus: BusId, chain: Vec<Admission> },
    /// Answered with the members to which the pass earns a circuit.
    Show { pass: Pass },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    pub secret: Option<Secret>,
    pub profile: ByteBuf,
}

/// What a new member starts from.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub roster: Roster,
    pub book: AddressBook,
}

/// Why a member or a relay did not let a node in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the inviter does not know this ticket, or has revoked it")]
    Unknown,
    #[error("the ticket has expired")]
    Expired,
    #[error("the ticket has been used")]
    Used,
    #[error("no member has approved this node yet")]
    Unapproved,
    #[error("it does not serve this bus")]
    OtherBus,
    #[error("it does not take this node for a member")]
    Stranger,
    #[error("this node was removed from the bus")]
    Removed(Option<Box<Removal>>),
    #[error("{0}")]
    Other(String),
}

/// A node that takes applications, which a relay does not.
pub(super) type Host = Option<(NodeId, mpsc::UnboundedSender<Incoming>)>;

async fn answer(stream: &mut Stream, reply: Result<impl Serialize, Refusal>) -> io::Result<()> {
    timeout(REQUEST_PATIENCE, write_value(stream, &reply)).await?
}

async fn listen<T: DeserializeOwned>(stream: &mut Stream) -> io::Result<T> {
    timeout(REQUEST_PATIENCE, read_value(stream, REQUEST_LIMIT)).await?
}

/// Answers one request of a stranger.
pub(super) async fn serve(
    mut stream: Stream,
    (key, from): (PublicKey, Option<IpAddr>),
    gate: Gate,
    host: Host,
) -> io::Result<()> {
    match (listen(&mut stream).await?, host) {
        (Request::Introduce { bus, chain }, _) => {
            let introduced = gate.lock().introduce(bus, key, chain);
            answer(&mut stream, introduced).await?;
        }
        (Request::Show { pass }, _) => {
            let hosts = gate.lock().hosts_for(&pass);
            gate.lock().guests.insert(key, pass);
            answer(&mut stream, Ok(hosts)).await?;
        }
        (Request::Enrol { .. }, None) => answer(&mut stream, Err::<(), _>(Refusal::OtherBus)).await?,
        (Request::Enrol { bus }, Some((me, incoming))) => {
            let chain = gate.lock().circle_for(bus, &key).map(|circle| circle.roster.chain(me));
            let goes_on = chain.is_ok();
            answer(&mut stream, chain).await?;
            if goes_on {
                let (Application { secret, profile }, (reply, replied)) =
                    (listen(&mut stream).await?, oneshot::channel());
                incoming
                    .send(Incoming::Join(JoinAttempt { key, secret, profile: profile.into_vec(), from, reply }))
                    .ok();
                answer(&mut stream, timeout(REPLY_PATIENCE, replied).await?.map_err(io::Error::other)?).await?;
            }
        }
    }
    timeout(REQUEST_PATIENCE, stream.close()).await?
}

pub(super) async fn ask<T: DeserializeOwned>(
    stream: &mut Stream,
    request: impl Serialize,
) -> io::Result<Result<T, Refusal>> {
    timeout(REPLY_PATIENCE, async {
        write_value(stream, &request).await?;
        read_value(stream, REPLY_LIMIT).await
    })
    .await?
}
