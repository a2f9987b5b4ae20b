//! Short ids for threads, handoffs and change records, such as `t7` or `h3b`.
//!
//! The number is one more than any that the node has seen. Letters name the node, so two nodes
//! that count at the same moment, or offline, never make the same id. The founder has none.

use std::fmt;

use crate::text::{fold, trim};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial {
    /// `t`, `h` or `c`.
    pub kind: char,
    pub number: u64,
    /// The node's place in the order of admission.
    pub node: u32,
}

impl Serial {
    pub fn parse(text: &str) -> Option<Self> {
        let kind = text.chars().next().filter(char::is_ascii_lowercase)?;
        let (number, letters) =
            text[1..].split_at(text[1..].find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len() - 1));
        let digit = |node: u32, c: char| node.checked_mul(26)?.checked_add(c.to_digit(36)?.checked_sub(10)?);
        Some(Self { kind, number: number.parse().ok()?, node: letters.chars().try_fold(0, digit)? })
    }

    /// An id as a user types it: in any case, after a `#`, or as a bare number.
    pub fn typed(kind: char, text: &str) -> String {
        let text = fold(trim(text).trim_start_matches('#'));
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            format!("{kind}{}", text.trim_start_matches('0'))
        } else {
            text
        }
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = std::iter::successors(Some(self.node), |rest| Some(rest / 26)).take_while(|rest| *rest > 0);
        let letters: Vec<char> = places.map(|rest| char::from(b'a' + (rest % 26) as u8)).collect();
        write!(f, "{}{}{}", self.kind, self.number, letters.iter().rev().collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_gets_its_own_spelling() {
        let id = |node| Serial { kind: 't', number: 12, node };
        assert_eq!([0, 1, 25, 26].map(|node| id(node).to_string()), ["t12", "t12b", "t12z", "t12ba"]);
        for node in 0..1000 {
            assert_eq!(Serial::parse(&id(node).to_string()), Some(id(node)));
        }
        assert_eq!([Serial::parse(""), Serial::parse("t"), Serial::parse("线1")], [None; 3]);
        assert_eq!([Serial::typed('c', "#0002"), Serial::typed('t', " T3B\r")], ["c2", "t3b"]);
    }
}
