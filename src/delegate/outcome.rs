//! What a session has done: its status, messages, result and diff.

use std::collections::BTreeMap;
use std::time::Duration;

use super::endpoint::escape;
use super::wire::{Message, Summary};
use super::{Located, Workspace};
use crate::api::*;
use crate::{Error, Result};

const PAGE: usize = 200;
/// No more messages than these are read of one session.
const MESSAGES: usize = 5000;
/// In milliseconds. The server works out a turn's diff after the turn has ended.
const DIFF_SETTLES: u64 = 300;
const DIFF_PATIENCE: u64 = 3000;

fn turn_diffs(messages: &[Message]) -> Vec<FileDiff> {
    let turns =
        messages.iter().filter_map(|message| serde_json::from_value::<Summary>(message.info.summary.clone()).ok());
    turns
        .flat_map(|turn| turn.diffs)
        .map(|diff| (diff.file.clone(), diff))
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .collect()
}

fn last_turn(messages: &[Message]) -> &[Message] {
    &messages[messages.iter().rposition(Message::is_prompt).unwrap_or(0)..]
}

impl Workspace {
    /// Oldest first.
    fn read_messages(&self, Located { session, .. }: &Located, limit: usize) -> Result<Vec<Message>> {
        let (mut messages, mut before) = (Vec::new(), String::new());
        while messages.len() < limit {
            let route = format!("/session/{}/message?limit={}{before}", session.id, PAGE.min(limit - messages.len()));
            let (page, cursor): (Vec<Message>, _) = self.endpoint()?.page(&session.directory, &route)?;
            let cursor = cursor.filter(|_| !page.is_empty());
            messages.splice(..0, page);
            let Some(cursor) = cursor else { break };
            before = format!("&before={}", escape(cursor.as_bytes()));
        }
        Ok(messages.split_off(messages.len().saturating_sub(limit)))
    }

    /// The latest `limit` messages, oldest first; at most 5,000.
    pub fn messages(&self, session: &str, limit: usize) -> Result<Vec<TaskMessage>> {
        let messages = self.read_messages(&self.require(session)?, limit.min(MESSAGES))?;
        let view = |message: Message| TaskMessage {
            text: message.text(),
            id: message.info.id,
            role: message.info.role,
            time: message.info.time.created,
        };
        Ok(messages.into_iter().map(view).collect())
    }

    fn diff(&self, Located { session, .. }: &Located, messages: &[Message], with_patches: bool) -> Result<Diff> {
        let summed = session.summary.iter().flat_map(|summary| &summary.diffs).cloned().collect();
        let recorded = [(DiffSource::Session, summed), (DiffSource::Turns, turn_diffs(messages))];
        let (source, mut files) = match recorded.into_iter().find(|(_, files)| !files.is_empty()) {
            Some(found) => found,
            None => {
                let route = if with_patches { "/vcs/diff?mode=git" } else { "/vcs/status" };
                (DiffSource::WorkingTree, self.endpoint()?.find(Some(&session.directory), route)?.unwrap_or_default())
            }
        };
        files.iter_mut().filter(|_| !with_patches).for_each(|file| file.patch = None);
        Ok(Diff { source, files })
    }

    /// An unknown session is a state, and no error.
    pub fn status(&self, session: &str) -> Result<TaskStatus> {
        let located = match self.locate(session)? {
            Ok(located) => located,
            Err(why) => return Ok(TaskStatus::not_found(session, why)),
        };
        let status = self.judge(&located)?;
        let todos = self.endpoint()?.find(Some(&located.session.directory), &format!("/session/{session}/todo"))?;
        let diff = self.diff(&located, &self.read_messages(&located, MESSAGES)?, false)?;
        Ok(TaskStatus { todos: todos.unwrap_or_default(), diff: Some(diff), ..status })
    }

    /// An error while the session runs or is blocked.
    pub fn result(&self, session: &str) -> Result<TaskResult> {
        let located = self.require(session)?;
        let status = self.judge(&located)?;
        if matches!(status.state, TaskState::Running | TaskState::Blocked) {
            let next = if status.state == TaskState::Running { "wait" } else { "status" };
            return Err(Error::conflict(
                format!("{session} has no result yet: it is still {}", status.state),
                format!("run `bus {next} {session}`"),
            ));
        }
        loop {
            let (asked, messages) = (meshbus_net::unix_millis(), self.read_messages(&located, MESSAGES)?);
            let turn = last_turn(&messages);
            let has_edited = turn.iter().any(|message| message.has("patch"));
            let patience = if turn_diffs(turn).is_empty() { DIFF_PATIENCE } else { DIFF_SETTLES };
            let ended = turn.last().and_then(|reply| reply.info.time.completed).unwrap_or_default();
            if !has_edited || !(ended..ended + patience).contains(&asked) {
                let said = turn
                    .iter()
                    .filter(|message| !message.is_prompt())
                    .map(Message::text)
                    .rfind(|text| !text.is_empty());
                let diff = Some(self.diff(&located, &messages, true)?);
                return Ok(TaskResult { status: TaskStatus { diff, ..status }, text: said.unwrap_or_default() });
            }
            std::thread::sleep(Duration::from_millis(DIFF_SETTLES / 3));
        }
    }
}
