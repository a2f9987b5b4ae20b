//! A leader stamps proposals with the time, and appends them in batches.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::WriteOption;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::types::{Raft, Stamped};
use super::{Log, Shared};

/// Proposals that come while a batch is being committed wait for that, and then share their frames and
/// fsyncs. They wait no longer than this, so that batches overlap on a slow link.
const LONGEST_HOLD: Duration = Duration::from_millis(2);

/// None unless this node leads. Log time goes on from the last stamp, so a new leader first applies all earlier terms.
async fn leading_term(raft: &Raft) -> Option<u64> {
    let mut metrics = raft.metrics();
    loop {
        {
            let seen = metrics.borrow_watched();
            if seen.state != ServerState::Leader {
                return None;
            }
            if seen.last_applied.is_some_and(|id| id.leader_id.term == seen.current_term) {
                return Some(seen.current_term);
            }
        }
        metrics.changed().await.ok()?;
    }
}

/// Proposals that reach a node which does not lead are dropped.
pub(super) async fn append(shared: Arc<Shared>, log: Log, mut proposed: mpsc::UnboundedReceiver<Vec<u8>>) {
    let mut term_anchor = None;
    loop {
        let mut commands = Vec::new();
        if proposed.recv_many(&mut commands, usize::MAX).await == 0 {
            return;
        }
        let Some(term) = leading_term(&shared.raft).await else { continue };
        let (_, anchor) =
            *term_anchor.insert(term_anchor.filter(|(of, _)| *of == term).unwrap_or((term, log.clock.anchor())));
        let at = log.clock.since(anchor);
        let batch = commands.into_iter().map(move |command| Stamped { at, command });
        if let Ok(applied) = shared.raft.client_write_many(batch, WriteOption::default()).await {
            timeout(LONGEST_HOLD, applied.count()).await.ok();
        }
    }
}
