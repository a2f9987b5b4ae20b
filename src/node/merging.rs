//! A leader's part in work without a quorum: it commits the intents that reach it.

use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::Uid;
use meshbus_net::random;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::Node;
use super::replica::State;
use crate::Result;
use crate::ledger::{Intent, Merge, Op, Past, in_merge_order};
use crate::store::query;

/// Intents that arrive within this time of each other are merged together, so that rank decides between them.
const GATHER: Duration = Duration::from_millis(50);
/// How long a leader waits for intents that their nodes have said are coming.
const GATHER_AT_MOST: Duration = Duration::from_secs(1);
const INTENTS_PER_MERGE: usize = 4096;
/// How many ended locks and claims are looked through for overlaps.
const ENDINGS_RECALLED: usize = 50_000;

impl Node {
    pub(super) async fn merge_intents(self: Arc<Self>) {
        let (mut changes, mut standing) = (self.replica.changes(), self.consensus.standing());
        loop {
            let leading = standing.borrow_and_update().leader == Some(self.id) && standing.borrow().current;
            if leading && !self.replica.is_standing_by() && !mergeable(&self.replica.state()).is_empty() {
                let started = Instant::now();
                sleep(GATHER).await;
                while self.presence.expects_intents(&self.replica.state()) && started.elapsed() < GATHER_AT_MOST {
                    sleep(GATHER).await;
                }
                if let Err(error) = self.merge().await {
                    info!(%error, "a merge will be tried again");
                    sleep(GATHER_AT_MOST).await;
                }
                continue;
            }
            tokio::select! {
                biased;
                _ = changes.changed(), if leading => {}
                Ok(()) = standing.changed() => {}
                else => return,
            }
        }
    }

    async fn merge(&self) -> Result<()> {
        self.history.settled().await?;
        let mut merge = {
            let state = self.replica.state();
            Merge {
                intents: mergeable(&state).into_iter().take(INTENTS_PER_MERGE).cloned().collect(),
                active: state.active.clone(),
                past: Vec::new(),
            }
        };
        if let Some(parted) =
            merge.intents.iter().filter(|intent| !intent.gained.is_empty()).map(|intent| intent.base).min()
        {
            let endings = self.database.read(|db| query::endings_after(db, parted, ENDINGS_RECALLED))?;
            merge.recall(endings.into_iter().filter_map(|record| Past::of(record.clock, record.event)));
        }
        info!(intents = merge.intents.len(), "merging");
        self.commit(Uid(random()), Op::Merge(merge)).await.map(drop)
    }
}

fn mergeable(state: &State) -> Vec<&Intent> {
    if state.pending.is_empty() {
        return Vec::new();
    }
    in_merge_order(state.base(), state.pending.values().filter(|(_, stored)| *stored).map(|(intent, _)| intent))
}
