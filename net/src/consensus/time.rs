//! Log time: the last stamp in the log plus monotonic time since. It can run slow, across a
//! change of leader or a reboot, but never fast, so no lease is cut short.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Milliseconds since the machine booted, suspend included.
pub type Uptime = Arc<dyn Fn() -> u64 + Send + Sync>;

/// Entry `index` was stamped `at`, no later than this machine's `uptime`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Anchor {
    index: u64,
    at: u64,
    uptime: u64,
}

#[derive(Clone)]
pub(super) struct LogClock {
    uptime: Uptime,
    anchor: Arc<Mutex<Anchor>>,
}

impl LogClock {
    pub fn new(uptime: Uptime, mut anchor: Anchor) -> Self {
        // Less uptime than was recorded means a reboot, so at least all of it has passed since.
        if uptime() < anchor.uptime {
            anchor.uptime = 0;
        }
        Self { uptime, anchor: Arc::new(Mutex::new(anchor)) }
    }

    pub fn anchor(&self) -> Anchor {
        *self.anchor.lock()
    }

    /// An entry replayed after a restart keeps the anchor that it had before.
    pub fn applied(&self, index: u64, at: u64) {
        let mut anchor = self.anchor.lock();
        if index > anchor.index {
            *anchor = Anchor { index, at, uptime: (self.uptime)() };
        }
    }

    pub fn now(&self) -> u64 {
        self.since(self.anchor())
    }

    /// A leader counts from one anchor for its whole term, or each commit's delay would be lost.
    pub fn since(&self, anchor: Anchor) -> u64 {
        anchor.at + (self.uptime)().saturating_sub(anchor.uptime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock(uptime: u64, anchor: Anchor) -> LogClock {
        LogClock::new(Arc::new(move || uptime), anchor)
    }

    #[test]
    fn a_restart_or_reboot_never_makes_time_run_fast() {
        let before = clock(5_000, Anchor::default());
        before.applied(7, 100);
        let restarted = clock(8_000, before.anchor());
        restarted.applied(7, 100);
        assert_eq!(restarted.now(), 3_100);
        assert_eq!(clock(2_000, before.anchor()).now(), 2_100);
    }

    #[test]
    fn a_newer_entry_wins_even_when_its_leader_is_behind_this_clock() {
        let clock = clock(1_000_000, Anchor { index: 1, at: 0, uptime: 0 });
        clock.applied(2, 50);
        assert_eq!(clock.now(), 50);
    }
}
