//! Claims, locks and handoffs.

use serde::Serialize;

use super::{Changed, Page, Render, few, marks};
use crate::api::*;
use crate::text::{count, prefix, shorten, span};

const NOTE_CHARS: usize = 100;

pub fn claims(page: &mut Page, claims: &[ClaimView]) {
    let row = |ClaimView { name, owner, status, provisional, details, .. }| {
        let status = marks([(true, &status.to_string()), (provisional, "provisional")]);
        [
            name,
            owner,
            status,
            shorten(&details.scope, NOTE_CHARS),
            details.waiting_on.unwrap_or_default(),
            shorten(&details.note, NOTE_CHARS),
        ]
    };
    page.table(["CLAIM", "OWNER", "STATUS", "SCOPE", "WAITING ON", "NOTE"], claims.iter().cloned().map(row));
}

/// `shared`, `provisional` and the like.
pub fn lock_marks(lock: &LockView) -> String {
    let offer = format!("offered in {}", lock.handoff.as_deref().unwrap_or_default());
    marks([
        (lock.shared, "shared"),
        (lock.automatic, "automatic"),
        (lock.provisional, "provisional"),
        (lock.handoff.is_some(), &offer),
    ])
}

pub fn stale(page: &mut Page, changes: &[Change]) {
    for Change { id, author, files, commit, branch, .. } in changes {
        let (commit, branch) =
            (commit.as_deref().unwrap_or_default(), branch.as_ref().map(|branch| format!(" on branch {branch}")));
        page.alert(format_args!(
                "Stale copy: {author} changed {} in commit {commit}{}, which this checkout lacks. Merge it before you edit (`bus log {id}`).",
                few(files.iter()),
                branch.unwrap_or_default()
            ));
    }
}

impl Render for Claims {
    fn render(&self, page: &mut Page) {
        if self.claims.is_empty() {
            page.line("No claims.");
        }
        claims(page, &self.claims);
        page.unconfirmed(self.unconfirmed);
    }
}

impl Render for Claimed {
    fn render(&self, page: &mut Page) {
        let ClaimView { name, status, .. } = &self.claim;
        match status {
            _ if !status.is_open() => page.line(format_args!("Closed {name} as {status}.")),
            ClaimStatus::Claimed if self.created => page.line(format_args!("Claimed {name}.")),
            _ => page.line(format_args!("{} {name} ({status}).", if self.created { "Claimed" } else { "You hold" })),
        }
        for ClaimView { name, owner, details, .. } in self.overlaps.iter().take(10) {
            page.alert(format_args!("Its scope overlaps {name} of {owner} ({}).", shorten(&details.scope, NOTE_CHARS)));
        }
    }

    fn is_provisional(&self) -> bool {
        self.claim.provisional && self.claim.status.is_open()
    }
}

impl Render for Locks {
    fn render(&self, page: &mut Page) {
        if self.locks.is_empty() && self.waiting.is_empty() {
            page.line("No locks.");
        }
        let row = |lock: &LockView| {
            let (left, claim) = (span(lock.seconds_left * 1000), lock.claim.clone().unwrap_or_default());
            [lock.lock.to_string(), lock.owner.clone(), left, lock_marks(lock), claim, shorten(&lock.note, NOTE_CHARS)]
        };
        page.table(["LOCK", "OWNER", "LEFT", "STATE", "CLAIM", "NOTE"], self.locks.iter().map(row));
        if self.more_locks > 0 {
            page.line(format_args!(
                "and {} more: `bus locks PATH` narrows the list, and --all shows it whole",
                self.more_locks
            ));
        }
        if !self.waiting.is_empty() {
            page.line("");
        }
        let row = |waiter: &WaiterView| [waiter.lock.to_string(), waiter.owner.clone(), waiter.position.to_string()];
        page.table(["WAITING FOR", "AGENT", "PLACE"], self.waiting.iter().map(row));
        page.unconfirmed(self.unconfirmed);
    }
}

impl Render for Locked {
    fn render(&self, page: &mut Page) {
        if let Some(LockView { shared, claim, seconds_left, .. }) = self.locks.first() {
            let claim = claim.as_ref().filter(|_| self.locks.iter().all(|lock| lock.claim == *claim));
            let terms = marks([
                (*shared, "shared"),
                (true, &format!("{} lease", span(seconds_left * 1000))),
                (claim.is_some(), &format!("claim {}", claim.map_or("", String::as_str))),
            ]);
            page.line(format_args!("Locked {} ({terms}).", few(self.locks.iter().map(|lock| &lock.lock))));
        }
        stale(page, &self.stale);
    }

    fn is_provisional(&self) -> bool {
        self.provisional
    }
}

fn released(page: &mut Page, Released { released, withdrawn }: &Released) {
    if !released.is_empty() {
        page.line(format_args!("Unlocked {}.", few(released.iter().map(|release| &release.lock))));
    }
    if !withdrawn.is_empty() {
        page.line(format_args!("Left the queue for {}.", few(withdrawn.iter())));
    }
}

impl Render for Released {
    fn render(&self, page: &mut Page) {
        if self.released.is_empty() && self.withdrawn.is_empty() {
            page.line("Nothing to unlock.");
        }
        released(page, self);
    }
}

impl Render for Changed<Released> {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("{}.", self.0));
        released(page, &self.1);
    }
}

fn capsule(page: &mut Page, capsule: &Capsule) {
    let git = capsule.git.as_ref().map(|GitState { branch, head, dirty, unpushed }| {
        let at = format!(
            "{} at {}",
            if branch.is_empty() { "detached" } else { branch },
            if head.is_empty() { "no commit" } else { prefix(head, 12) }
        );
        marks([
            (true, &at),
            (*dirty, "uncommitted changes"),
            (*unpushed > 0, &format!("{} not pushed", count(*unpushed, "commit"))),
        ])
    });
    let work = capsule
        .wip_patch
        .as_ref()
        .map(|carried| format!("{}, {} KiB", count(carried.files, "uncommitted file"), carried.bytes.div_ceil(1024)));
    let fields = [
        ("goal", capsule.goal.clone()),
        ("state", capsule.current_state.clone()),
        ("blockers", capsule.blockers.join(", ")),
        ("locks", few(capsule.locks.iter())),
        ("threads", capsule.threads.join(", ")),
        ("changes", capsule.changes.join(", ")),
        ("git", git.unwrap_or_default()),
        ("carries", work.unwrap_or_default()),
        (
            "left behind",
            capsule.wip_patch.iter().flat_map(|carried| carried.left_behind.clone()).collect::<Vec<_>>().join(", "),
        ),
        ("next", capsule.next_action.clone()),
    ];
    fields.iter().filter(|(_, value)| !value.is_empty()).for_each(|(label, value)| page.said(label, value));
}

impl Render for Handoff {
    fn render(&self, page: &mut Page) {
        let Self { id, claim, from, to, status, .. } = self;
        let partial = if self.capsule.partial { "; rebuilt from the history" } else { "" };
        page.title(format_args!(
            "{id}: {claim}, from {from} to {} ({status}{partial})",
            to.as_deref().unwrap_or("anyone")
        ));
        capsule(page, &self.capsule);
    }
}

impl Render for Delivery {
    fn render(&self, page: &mut Page) {
        match self {
            Self::Saved(path) => page
                .line(format_args!("The carried work is saved, not applied: `git apply {}`", crate::text::quote(path))),
            Self::Applied { files, commits } => {
                page.line(format_args!("Applied the carried work to {}.", count(*files, "file")));
                if let Some(reference) = commits {
                    page.line(format_args!(
                        "The sender's commits came as uncommitted changes; the commits themselves are at {reference}."
                    ));
                }
            }
            Self::Failed(error) => page.problem("warning", error),
        }
    }
}

impl Render for Moved {
    fn render(&self, page: &mut Page) {
        let Handoff { id, claim, from, to, status, capsule: contents } = &self.handoff;
        let (to, locks) = (to.as_deref().unwrap_or("anyone"), count(contents.locks.len(), "lock"));
        if *status == HandoffStatus::Offered {
            page.line(format_args!("Offered {claim} with {locks} to {to} as {id}, for 30 minutes."));
            if self.provisional {
                page.alert("There is no quorum, so the offer is provisional, and only agents in reach see it for now.");
            }
            if self.away {
                page.alert(format_args!("{to} is away; `bus reject {id}` withdraws the offer."));
            }
            if let Some(carried) = contents.wip_patch.as_ref().filter(|carried| !carried.left_behind.is_empty()) {
                page.alert(format_args!(
                    "Not carried, being repositories of their own: {}.",
                    few(carried.left_behind.iter())
                ));
            }
            if self.copied == Some(false) {
                page.alert(
                    "No other node has the carried work yet. Keep this one running until the offer is accepted.",
                );
            }
            if let Some(GitState { unpushed: unpushed @ 1.., .. }) =
                contents.git.as_ref().filter(|_| contents.wip_patch.is_none())
            {
                page.alert(format_args!(
                    "{} not pushed and not carried: push now, or withdraw and offer again with --patch.",
                    count(*unpushed, "commit")
                ));
            }
            return;
        }
        let verb = if *status == HandoffStatus::TakenOver { "Took over" } else { "Accepted" };
        page.line(format_args!("{verb} {claim} with {locks} from {from} ({id})."));
        if self.away && *status == HandoffStatus::TakenOver {
            page.alert(format_args!("{from} is away and has not heard; it may still be editing these files."));
        }
        capsule(page, contents);
        self.delivery.iter().for_each(|delivery| delivery.render(page));
        stale(page, &self.stale);
        if let Some(commit) = &self.lacks {
            page.alert(format_args!(
                "This checkout lacks {from}'s commit {}; fetch and merge it before you edit.",
                prefix(commit, 12)
            ));
        }
    }

    fn is_provisional(&self) -> bool {
        self.provisional && self.handoff.status != HandoffStatus::Offered
    }
}

impl Render for Changed<Moved> {
    fn render(&self, page: &mut Page) {
        let Self(verb, Moved { handoff: Handoff { id, claim, from, status, .. }, .. }) = self;
        match status {
            HandoffStatus::Cancelled => page.line(format_args!("Withdrew {id}; {claim} is still yours.")),
            HandoffStatus::Offered => page.line(format_args!("{verb} {id}; it stays open to the others.")),
            _ => page.line(format_args!("{verb} {id}; {claim} stays with {from}.")),
        }
    }
}

/// Carried work, for `--json`. A patch of files in other encodings is not UTF-8.
#[derive(Serialize)]
pub struct Patch {
    patch: Option<String>,
    patch_base64: Option<String>,
}

impl Patch {
    pub fn new(bytes: Vec<u8>) -> Self {
        match String::from_utf8(bytes) {
            Ok(patch) => Self { patch: Some(patch), patch_base64: None },
            Err(raw) => Self { patch: None, patch_base64: Some(data_encoding::BASE64.encode(raw.as_bytes())) },
        }
    }
}
