-- Small values by name: consensus's vote and snapshot, tickets, sessions.
CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL);

CREATE TABLE raft_log (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);

-- A document is its last save plus the changes since.
CREATE TABLE documents (name TEXT PRIMARY KEY, heads BLOB NOT NULL, saved BLOB NOT NULL);
CREATE TABLE changes (seq INTEGER PRIMARY KEY, document TEXT NOT NULL, change BLOB NOT NULL);

-- The read index. Everything from here to `cursors` follows from the documents and the log.

-- `seq` is the order of arrival, and (clock, uid) the order that every node agrees on.
CREATE TABLE history (
    seq INTEGER PRIMARY KEY,
    uid BLOB NOT NULL UNIQUE,
    clock INTEGER NOT NULL,
    type TEXT,                   -- as the audit log names it; null if it is left out
    kind INTEGER,                -- index::Kind, for the records that commands list
    subject TEXT,                -- a thread, handoff or change id
    actor TEXT,
    feed INTEGER,                -- index::Feed, if every agent should hear of it
    unshared INTEGER,            -- 1 for a ledger event that is in no document yet
    record TEXT NOT NULL
);
CREATE INDEX history_order ON history (clock, uid, type) WHERE type IS NOT NULL;
CREATE INDEX history_kind ON history (kind, clock, uid) WHERE kind IS NOT NULL;
CREATE INDEX history_subject ON history (subject) WHERE subject IS NOT NULL;
CREATE INDEX history_feed ON history (seq, clock, feed, actor) WHERE feed IS NOT NULL;
CREATE INDEX history_unshared ON history (seq) WHERE unshared IS NOT NULL;

-- The highest number in the ids of each kind.
CREATE TABLE serials (kind TEXT PRIMARY KEY, number INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE intents (stream BLOB NOT NULL, number INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (stream, number)) WITHOUT ROWID;

-- Blocking threads that are not finished.
CREATE TABLE open_threads (id TEXT PRIMARY KEY, opener TEXT NOT NULL, addressee TEXT NOT NULL) WITHOUT ROWID;

-- One row for each entry; a thread has one, however many of its parties finished it.
CREATE TABLE board (entry BLOB PRIMARY KEY, seq INTEGER, clock INTEGER, uid BLOB, cleared INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
CREATE INDEX board_standing ON board (clock, uid) WHERE cleared = 0;

CREATE TABLE claim_details (opening BLOB PRIMARY KEY, clock INTEGER NOT NULL, uid BLOB NOT NULL, details TEXT NOT NULL) WITHOUT ROWID;

-- The files of change records that name a commit, by folded path.
CREATE TABLE changed_files (path TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (path, seq)) WITHOUT ROWID;

-- Folded text by history.seq. It is filled in behind the writes, up to `searched` in `state`.
CREATE VIRTUAL TABLE search USING fts5 (text, tokenize = 'trigram case_sensitive 1');

-- Unread mail. A row goes once it has been shown.
CREATE TABLE inbox (
    agent TEXT NOT NULL,
    seq INTEGER NOT NULL,
    clock INTEGER NOT NULL,
    blocking INTEGER NOT NULL,
    wakes INTEGER NOT NULL,
    PRIMARY KEY (agent, seq)
) WITHOUT ROWID;

-- How far each local agent has read the feed, and which changes it needs no warning of:
-- in one checkout, or where that is empty, in any.
CREATE TABLE cursors (agent TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE told (agent TEXT NOT NULL, change TEXT NOT NULL, checkout TEXT NOT NULL, PRIMARY KEY (agent, change, checkout)) WITHOUT ROWID;
