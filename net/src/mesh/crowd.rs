//! A bounded set of strangers. A flood pushes out its own oldest, so a member always finds room.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};

pub struct Crowd<T> {
    limit: usize,
    /// Oldest first.
    places: VecDeque<(Option<IpAddr>, T)>,
}

impl<T> Crowd<T> {
    pub const fn new(limit: usize) -> Self {
        Self { limit, places: VecDeque::new() }
    }

    /// Returns the one that had to go: the oldest from the source that has the most.
    pub fn enter(&mut self, from: Option<IpAddr>, newcomer: T) -> Option<T> {
        // One IPv6 machine has a whole /64 to choose from.
        let network = |ip| match ip {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        };
        self.places.push_back((from.map(network), newcomer));
        if self.places.len() <= self.limit {
            return None;
        }
        let company = |at: &usize| self.places.iter().filter(|(from, _)| *from == self.places[*at].0).count();
        let unlucky = (0..self.places.len()).rev().max_by_key(company)?;
        self.places.remove(unlucky).map(|(_, one)| one)
    }

    pub fn retain(&mut self, mut stays: impl FnMut(&T) -> bool) {
        self.places.retain(|(_, one)| stays(one));
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.places.iter().map(|(_, one)| one)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_displaces_only_itself() {
        let mut crowd = Crowd::new(4);
        assert_eq!(crowd.enter("192.0.2.1".parse().ok(), 0), None);
        let displaced: Vec<u32> =
            (1..9).filter_map(|nth| crowd.enter(format!("2001:db8::{nth}").parse().ok(), nth)).collect();
        assert_eq!(displaced, [1, 2, 3, 4, 5]);
        assert_eq!(crowd.iter().copied().collect::<Vec<_>>(), [0, 6, 7, 8]);
    }
}
