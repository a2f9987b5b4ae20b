//! A hybrid logical clock: near wall time, but never behind anything already seen.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Hands out the `clock` of new records. An answer sorts after its question whatever the wall
/// clocks say, because the node observed the question before it wrote the answer.
#[derive(Debug, Default)]
pub struct CausalClock(AtomicU64);

impl CausalClock {
    /// Notes a value written by any node.
    pub fn observe(&self, clock: u64) {
        self.0.fetch_max(clock, Relaxed);
    }

    /// The value for a record written at `wall_ms`, in Unix milliseconds.
    pub fn next(&self, wall_ms: u64) -> u64 {
        self.observe(wall_ms.saturating_mul(1000));
        self.0.fetch_add(1, Relaxed) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_wall_clock_still_orders_the_answer_last() {
        let question = CausalClock::default().next(9_000_000);
        let slow = CausalClock::default();
        slow.observe(question);
        let answer = slow.next(1);
        assert!(answer > question);
        assert!(slow.next(0) > answer);
    }
}
