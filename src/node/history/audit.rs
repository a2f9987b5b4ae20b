//! Checks every signature, and the index against the signed records. That takes long, so it is not the worker's job.

use std::collections::BTreeSet;

use meshbus_crdt::{Document, Uid, open};
use meshbus_net::random;
use rusqlite::Connection;

use crate::api::Verified;
use crate::store::{documents, query};
use crate::{Error, Result};

const PROBLEMS_LISTED: usize = 100;

pub struct Audit {
    pub bus: [u8; 16],
    pub view: Connection,
}

impl Audit {
    /// `authors` are the keys that were ever members.
    pub fn run(self, authors: &[[u8; 32]]) -> Result<Verified> {
        let (mut signed, mut problems) = (BTreeSet::new(), Vec::new());
        for (name, _) in documents::list(&self.view)? {
            let documents::Stored { saved, changes } = documents::load(&self.view, &name)?;
            let document = Document::load(random(), saved, changes).map_err(Error::damaged)?;
            for value in document.values() {
                problems.extend(self.check((&name, &value), authors, &mut signed)?);
                problems.truncate(PROBLEMS_LISTED);
            }
        }
        let (shared, pending) = query::totals(&self.view)?;
        let unsigned = shared.into_iter().filter(|uid| !signed.contains(uid)).take(PROBLEMS_LISTED - problems.len());
        problems.extend(unsigned.map(|uid| format!("record {uid} in the index matches no signed record")));
        Ok(Verified { verified: signed.len() as u64, pending, problems })
    }

    /// Adds the records of a document's value that the index agrees with to `signed`, and returns what is wrong.
    fn check(
        &self,
        (name, value): (&str, &[u8]),
        authors: &[[u8; 32]],
        signed: &mut BTreeSet<Uid>,
    ) -> Result<Vec<String>> {
        let records = match open(&self.bus, value) {
            Ok(opened) if authors.contains(&opened.author) => opened.records,
            Ok(_) => return Ok(vec![format!("a record in {name} is signed by a key that was never a member")]),
            Err(error) => return Ok(vec![format!("in {name}: {error}")]),
        };
        let mut problems = Vec::new();
        for record in records {
            match query::by_uid(&self.view, record.uid)? {
                Some((_, indexed)) => signed.extend((indexed == record).then_some(record.uid)),
                None => problems.push(format!("record {} is signed but missing from the index", record.uid)),
            }
        }
        Ok(problems)
    }
}
