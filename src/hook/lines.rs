//! Works out which lines of a file an edit touches.

use std::ops::Range;
use std::time::Duration;

use similar::{DiffTag, TextDiff};

use crate::api::Region;

/// Past this, the edit counts as one of the whole file.
const REGIONS: usize = 200;
/// After this, a diff takes the rest as changed.
const DIFF_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// The file's new contents.
    Rewrite(String),
    /// Each old text, wherever it occurs, with its new one.
    Replace(Vec<(String, String)>),
    Patch(Vec<Hunk>),
    Unknown,
}

/// It applies at the first place after the hunk before, and after the line that `anchor` is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hunk {
    pub anchor: String,
    pub old: String,
    pub new: String,
}

/// The bytes of `old` that differ from `new`, leaving out whole lines that both begin or end with.
fn difference(old: &str, new: &str) -> Range<usize> {
    let same = |(one, other): (&str, &str)| (one == other).then_some(one.len());
    let head: usize = old.split_inclusive('\n').zip(new.split_inclusive('\n')).map_while(same).sum();
    let from_the_end = old[head..].split_inclusive('\n').rev().zip(new[head..].split_inclusive('\n').rev());
    head..old.len() - from_the_end.map_while(same).sum::<usize>()
}

impl Edit {
    /// Empty for the whole file, which is also the answer when the edit does not fit these contents.
    pub fn lines_in(&self, contents: &str) -> Vec<Region> {
        let plain = |text: &str| text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let ended = |text: String| if text.ends_with('\n') { text } else { text + "\n" };
        let contents = ended(plain(contents));
        let ends: Vec<usize> = contents.match_indices('\n').map(|(at, _)| at).collect();
        let line = |at: usize| ends.partition_point(|end| *end < at) as u32 + 1;
        // Inserted lines count as a change to the line before them, or with none in the old text, the one after.
        let region = |at: usize, Range { start, end }: Range<usize>| {
            let last = end.max(1) - 1;
            Region::between(line(at + last.min(start)), line(at + last))
        };
        let places = |(old, new): &(String, String)| -> Option<Vec<Region>> {
            let (old, new) = (plain(old), plain(new));
            let changed = difference(&old, &new);
            let places = contents.match_indices(&old).take(REGIONS + 1).map(|(at, _)| region(at, changed.clone()));
            Some(places.collect::<Vec<_>>()).filter(|places| !places.is_empty())
        };
        let regions = match self {
            Self::Rewrite(new) => {
                let new = ended(plain(new));
                let diff = TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(&contents, &new);
                let changed = diff.ops().iter().filter(|op| op.tag() != DiffTag::Equal).map(|op| op.old_range());
                changed
                    .map(|lines| {
                        Region::between((lines.start + 1).min(lines.end).max(1) as u32, lines.end.max(1) as u32)
                    })
                    .collect()
            }
            Self::Patch(hunks) => {
                let mut from = 0;
                let mut place = |Hunk { anchor, old, new }: &Hunk| {
                    from += contents[from..].find(anchor.trim())?;
                    if old.is_empty() && !new.is_empty() {
                        return Some(Some(region(0, contents.len()..contents.len())));
                    }
                    let at = from + contents[from..].find(old)?;
                    from = at + old.len();
                    Some((old != new).then(|| region(at, difference(old, new))))
                };
                hunks
                    .iter()
                    .map(&mut place)
                    .collect::<Option<Vec<_>>>()
                    .unwrap_or_default()
                    .into_iter()
                    .flatten()
                    .collect()
            }
            Self::Replace(pairs) if pairs.len() <= REGIONS => {
                pairs.iter().map(places).collect::<Option<Vec<_>>>().unwrap_or_default().concat()
            }
            _ => Vec::new(),
        };
        if regions.len() > REGIONS { Vec::new() } else { regions }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(edit: Edit, contents: &str) -> String {
        edit.lines_in(contents).iter().map(|region| String::from(*region)).collect::<Vec<_>>().join(" ")
    }

    fn replace(old: &str, new: &str) -> Edit {
        Edit::Replace(vec![(old.into(), new.into())])
    }

    #[test]
    fn context_that_stays_the_same_is_not_touched() {
        for contents in ["a\nb\nc\nd\n", "a\nb\nc\nd", "\u{feff}a\r\nb\r\nc\r\nd\r\n"] {
            assert_eq!(lines(replace("a\nb\nc\nd\n", "a\nB\nC\nd\n"), contents), "2:3");
            assert_eq!(lines(replace("d", "D"), contents), "4:4");
            assert_eq!(lines(Edit::Rewrite("a\nb\nC\nd\n".into()), contents), "3:3");
        }
    }

    #[test]
    fn an_insertion_belongs_to_the_line_that_anchors_it() {
        assert_eq!(lines(replace("b\n", "b\nnew\n"), "a\nb\nc\n"), "2:2");
        assert_eq!(lines(replace("b\n", "new\nb\n"), "a\nb\nc\n"), "2:2");
    }

    #[test]
    fn a_hunk_goes_by_its_anchor_and_a_rewrite_by_its_diff() {
        let hunk = |anchor: &str, old: &str| Hunk { anchor: anchor.into(), old: old.into(), new: "new\n".into() };
        assert_eq!(lines(Edit::Patch(vec![hunk("fn b", "x\n"), hunk("", "")]), "fn a\nx\nfn b\nx\nend\n"), "4:4 5:5");
        assert_eq!(lines(Edit::Rewrite("A\nb\nc\nnew\nd\n".into()), "a\nb\nc\nd\n"), "1:1 3:3");
    }

    #[test]
    fn every_occurrence_counts_and_a_misfit_is_the_whole_file() {
        assert_eq!(lines(replace("x", "y"), "x\n名\nx\n"), "1:1 3:3");
        assert_eq!(lines(replace("absent", "y"), "x\n"), "");
        assert_eq!(lines(replace("x", "y"), &"x\n".repeat(REGIONS + 1)), "");
    }
}
