//! Spreads the roster, addresses, relays and links, and takes in what others spread.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Driver;
use crate::mesh::news::News;
use crate::{AddressBook, Incoming, NodeId, PublicKey, Removal};

/// Changes come in bursts, as when a node starts, and one burst is told once.
const GATHER: Duration = Duration::from_millis(30);
const RETRY_RESERVATIONS: Duration = Duration::from_millis(200);

/// What has changed since the linked members and relays were last told.
#[derive(Default)]
pub(super) struct Untold {
    pub due: Option<Instant>,
    pub roster: bool,
    pub book: bool,
    pub links: bool,
    pub passes: bool,
}

impl Untold {
    const EVERYTHING: Self = Self { due: None, roster: true, book: true, links: true, passes: true };

    pub fn note(&mut self) -> &mut Self {
        self.by(GATHER)
    }

    pub fn retry_reservations(&mut self) {
        self.by(RETRY_RESERVATIONS);
    }

    fn by(&mut self, delay: Duration) -> &mut Self {
        self.due = self.due.into_iter().chain([Instant::now() + delay]).min();
        self
    }
}

impl Driver {
    fn news_for_members(&self, untold: &Untold) -> News {
        let book = || {
            let mut book = self.book.clone();
            book.forget(self.board.me);
            book.suggest(self.board.me, self.board.addresses());
            book
        };
        let links = || self.board.members.describe().into_iter().map(|(node, link)| (node, link.route.via)).collect();
        News {
            roster: untold.roster.then(|| self.confirmed.clone()),
            removals: Vec::new(),
            book: untold.book.then(book),
            links: untold.links.then(links),
            passes: untold.passes.then(|| self.passes.clone()),
        }
    }

    fn news_for_relays(&self, untold: &Untold) -> News {
        let removed = self.confirmed.removed.iter().filter(|_| untold.roster);
        let removals = removed.map(|node| Removal::attest(self.bus, &self.key, *node)).collect();
        News { removals, ..self.news_for_members(&Untold { due: None, book: false, links: false, ..*untold }) }
    }

    /// Tells one member or relay everything.
    pub(super) fn greet(&self, node: NodeId) {
        if self.board.members.contains(node) {
            self.board.members.tell(node, &self.news_for_members(&Untold::EVERYTHING));
        } else {
            self.board.relays.tell(node, &self.news_for_relays(&Untold::EVERYTHING));
        }
    }

    pub(super) fn tell_due(&mut self) {
        if self.untold.due.is_none_or(|due| due > Instant::now()) {
            return;
        }
        let untold = std::mem::take(&mut self.untold);
        self.reserve_circuits();
        if untold.roster || untold.passes || untold.book || untold.links {
            let news = self.news_for_members(&untold);
            self.board.members.nodes().into_iter().for_each(|node| self.board.members.tell(node, &news));
        }
        if untold.roster || untold.passes {
            let news = self.news_for_relays(&untold);
            self.board.relays.nodes().into_iter().for_each(|node| self.board.relays.tell(node, &news));
        }
    }

    /// Of a relay, nothing is believed but whom it can reach.
    pub(super) fn hear(&mut self, from: PublicKey, is_member: bool, News { roster, book, links, passes, .. }: News) {
        if is_member {
            if roster.is_some_and(|roster| self.extend_roster(roster)) {
                self.report(Incoming::Roster(self.confirmed.clone()));
            }
            book.into_iter().for_each(|book| self.hear_addresses(from.id(), &book));
            self.board.gate.lock().passes.extend(passes.map(|passes| (from, passes)));
        }
        let Some(links) = links else { return };
        self.survey.lock().neighbours.insert(from.id(), links.clone());
        let reach: BTreeSet<NodeId> =
            links.into_iter().filter(|(_, via)| via.is_none()).map(|(node, _)| node).collect();
        let before = self.reach.insert(from, reach.clone()).unwrap_or_default();
        for (key, redial) in &mut self.redials {
            // The lower id goes first, so that the two seldom both dial.
            if reach.contains(&key.id()) && !before.contains(&key.id()) && self.board.me < key.id() {
                redial.due = redial.due.min(Instant::now() + GATHER);
            }
        }
    }

    fn hear_addresses(&mut self, from: NodeId, theirs: &AddressBook) {
        let before = self.book.clone();
        self.book.relays.merge(&theirs.relays);
        // What a member says of itself replaces what was known, but for an address that works.
        let working = self.board.members.sound_route(from).filter(|route| route.dialled && route.via.is_none());
        self.book.forget(from);
        self.book.suggest(from, theirs.of(from).iter().cloned().chain(working.map(|route| route.address)));
        if self.book != before {
            self.untold.note().book = true;
            self.review_peers(Duration::ZERO);
        }
        // Hearsay matters only for a member that is not linked, and is not passed on until it works.
        let unlinked: Vec<PublicKey> = self.redials.keys().copied().collect();
        for key in unlinked {
            let known = if key.id() == from { before.of(from) } else { self.book.of(key.id()) };
            let is_new = theirs.of(key.id()).iter().any(|address| !known.contains(address));
            if is_new && (key.id() == from || !self.board.members.contains(key.id())) {
                self.book.suggest(key.id(), theirs.of(key.id()).to_vec());
                self.dial_soon(key, Duration::ZERO);
            }
        }
        if self.book != before {
            self.survey.lock().book = self.book.clone();
            self.report(Incoming::Addresses(self.book.clone()));
        }
    }
}
