//! The shared board.

use super::{Context, Node};
use crate::api::{AddToBoard, Board, BoardEntry, Cleared, Event};
use crate::store::query;
use crate::{Result, text};

impl Node {
    pub(super) fn board(&self) -> Result<Board> {
        Ok(Board {
            entries: self
                .database
                .read(query::board)?
                .into_iter()
                .filter_map(|(_, record)| BoardEntry::of(record))
                .collect(),
        })
    }

    pub(super) async fn add_to_board(
        &self,
        cx: &Context,
        AddToBoard { section, text }: AddToBoard,
    ) -> Result<BoardEntry> {
        let section = text::label("section's name", &section)?;
        text::body("entry", &text)?;
        let author = self.active_agent(cx).await?.name;
        let event = Event::BoardAppended { actor: author.clone(), section: section.clone(), text: text.clone() };
        Ok(BoardEntry { section, text, author, time: self.write_once(cx, || Ok(event)).await?.time })
    }

    /// The reset names the entries that it clears, so one that is still on its way here survives.
    pub(super) async fn reset_board(&self, cx: &Context) -> Result<Cleared> {
        let actor = self.active_agent(cx).await?.name;
        let reset = || {
            self.replica.view().require_host_at(&actor, "reset the board", self.now())?;
            let cleared = self.database.read(query::board)?.into_iter().map(|(entry, _)| entry).collect();
            Ok(Event::BoardReset { actor: actor.clone(), cleared })
        };
        let Event::BoardReset { cleared, .. } = self.write_once(cx, reset).await?.event else {
            return Ok(Cleared { cleared: 0 });
        };
        Ok(Cleared { cleared: cleared.len() })
    }
}
