//! When to dial a member or relay next, over what, and why it did not work.

use std::error::Error;
use std::io;
use std::time::Duration;

use libp2p::swarm::DialError;
use libp2p::{Multiaddr, TransportError};
use tokio::time::Instant;

use crate::Carrier;
use crate::address::without_peer;

const FIRST_RETRY: Duration = Duration::from_millis(100);
/// A node that starts dials at once, so this only bounds how long a healed network goes unnoticed.
const SLOWEST_RETRY: Duration = Duration::from_millis(1500);
/// The same for a member that has a link, though not a direct one.
const SLOWEST_UPGRADE: Duration = Duration::from_secs(10);

pub(super) struct Redial {
    pub due: Instant,
    attempts: u32,
}

/// What to try this time.
pub(super) struct Attempt {
    pub direct: Vec<Multiaddr>,
    /// Which of the ways through others to take, counting round. None at first, as a direct link is better.
    pub detour: Option<usize>,
}

impl Redial {
    pub fn after(delay: Duration) -> Self {
        Self { due: Instant::now() + delay, attempts: 0 }
    }

    /// Schedules the next attempt. The addresses as given take turns with QUIC, which from the
    /// second time has WebSocket beside it.
    pub fn attempt(&mut self, known: &[Multiaddr], is_relayed: bool) -> Attempt {
        let (nth, slowest) = (self.attempts, if is_relayed { SLOWEST_UPGRADE } else { SLOWEST_RETRY });
        self.due = Instant::now() + (FIRST_RETRY * 2u32.pow(nth.min(8))).min(slowest);
        self.attempts += 1;
        let direct = match nth {
            _ if nth.is_multiple_of(2) => known.to_vec(),
            1 => over(&[Carrier::Quic], known),
            _ => over(&[Carrier::Quic, Carrier::Ws], known),
        };
        Attempt { direct, detour: (nth > 0 && !is_relayed).then_some(nth as usize) }
    }
}

pub(super) fn over(carriers: &[Carrier], addresses: &[Multiaddr]) -> Vec<Multiaddr> {
    carriers.iter().flat_map(|carrier| addresses.iter().filter_map(|address| carrier.applied_to(address))).collect()
}

/// Each address that a dial tried, and in a few words, how it failed.
pub(super) fn failures(error: DialError) -> Vec<(Multiaddr, String)> {
    let describe = |(address, error): (Multiaddr, TransportError<io::Error>)| {
        let cause = match error {
            TransportError::MultiaddrNotSupported(_) => "the name was not found".into(),
            TransportError::Other(error) => plainly(&error),
        };
        (without_peer(address), cause)
    };
    match error {
        DialError::Transport(errors) => errors.into_iter().map(describe).collect(),
        DialError::WrongPeerId { address, .. } | DialError::LocalPeerId { address } => {
            vec![(without_peer(address), "another node answers".into())]
        }
        _ => Vec::new(),
    }
}

/// The layers of a transport hide the kind of an error, but not its words.
fn plainly(error: &(dyn Error + 'static)) -> String {
    let text = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string();
    let known = [
        ("refused", "nothing listens there"),
        ("time", "no answer"),
        ("unreachable", "no route"),
        ("no route", "no route"),
        ("lookup address", "the name was not found"),
    ];
    known.iter().find(|(sign, _)| text.to_lowercase().contains(sign)).map_or(text, |(_, words)| (*words).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn tcp_comes_first_and_the_rest_in_turn() {
        let (known, mut redial) = (["/ip4/192.0.2.1/tcp/1".parse().unwrap()], Redial::after(Duration::ZERO));
        let mut next = |is_relayed| {
            let Attempt { direct, detour } = redial.attempt(&known, is_relayed);
            (direct.iter().map(Carrier::of).collect::<Vec<_>>(), detour.is_some())
        };
        assert_eq!(next(false), (vec![Carrier::Tcp], false));
        assert_eq!(next(false), (vec![Carrier::Quic], true));
        assert_eq!(next(true), (vec![Carrier::Tcp], false));
        assert_eq!(next(false), (vec![Carrier::Quic, Carrier::Ws], true));
        (0..99).for_each(|_| drop(next(false)));
        assert_eq!(redial.due - Instant::now(), SLOWEST_RETRY);
    }
}
