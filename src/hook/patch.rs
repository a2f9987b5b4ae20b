//! Finds the files that a patch changes.

use super::lines::{Edit, Hunk};

/// For the format of `apply_patch`. Paths are as written, so they may be relative.
pub fn edits(patch: &str) -> Vec<(String, Edit)> {
    let mut edits: Vec<(String, Edit)> = Vec::new();
    for line in patch.lines() {
        // In a hunk, a leading space marks context, which may itself be a patch's header.
        let is_context =
            line.starts_with(' ') && matches!(edits.last(), Some((_, Edit::Patch(hunks))) if !hunks.is_empty());
        let header = Some(line.trim()).filter(|_| !is_context).and_then(|line| line.strip_prefix("*** "));
        match (header.and_then(|header| header.split_once(':')), edits.last_mut()) {
            (Some(("Update File", path)), _) => edits.push((path.trim().into(), Edit::Patch(Vec::new()))),
            (Some(("Add File" | "Delete File", path)), _) => edits.push((path.trim().into(), Edit::Unknown)),
            (Some(("Move to", path)), moved) => {
                moved.into_iter().for_each(|(_, edit)| *edit = Edit::Unknown);
                edits.push((path.trim().into(), Edit::Unknown));
            }
            (_, Some((_, Edit::Patch(hunks)))) if header.is_none() => add_line(hunks, line),
            _ => {}
        }
    }
    edits
}

fn add_line(hunks: &mut Vec<Hunk>, line: &str) {
    if line.starts_with("@@") || hunks.is_empty() {
        hunks.push(Hunk { anchor: line.strip_prefix("@@").unwrap_or_default().trim().into(), ..Hunk::default() });
    }
    let (Some(Hunk { old, new, .. }), (mark, text)) = (hunks.last_mut(), line.split_at_checked(1).unwrap_or((" ", "")))
    else {
        return;
    };
    for (side, own_mark) in [(old, "-"), (new, "+")] {
        if mark == " " || mark == own_mark {
            side.extend([text, "\n"]);
        }
    }
}

/// For a unified diff, with `strip` leading directories taken off as `patch -p` does.
pub fn files_of_diff(diff: &str, strip: usize) -> Vec<String> {
    let path = |header: &str| {
        let path = header.split('\t').next()?.trim_matches('"');
        path.splitn(strip + 1, '/').last().filter(|_| path != "/dev/null").map(String::from)
    };
    let mut files = Vec::new();
    for (line, next) in diff.lines().zip(diff.lines().skip(1).chain([""])) {
        if let (Some(old), Some(new)) = (line.strip_prefix("--- "), next.strip_prefix("+++ ")) {
            files.extend([old, new].into_iter().filter_map(path));
        }
        files.extend(line.strip_prefix("rename from ").or(line.strip_prefix("rename to ")).map(String::from));
    }
    files.dedup();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_a_patch_is_found_with_its_hunks() {
        let patch = "*** Begin Patch\r\n*** Add File: new file\r\n+*** Delete File: text\r\n*** Update File: a\n*** Move to: b\n@@\n-x\n+y\n\
            *** Update File: c\n@@ fn one\n keep\n *** Add File: quoted\n-old\n+new\n@@\n+end\n*** End of File\n*** Delete File: d\n*** End Patch";
        let context = "keep\n*** Add File: quoted\n";
        let first = Hunk { anchor: "fn one".into(), old: format!("{context}old\n"), new: format!("{context}new\n") };
        let hunks = vec![first, Hunk { new: "end\n".into(), ..Hunk::default() }];
        let whole = |path: &str| (path.to_owned(), Edit::Unknown);
        assert_eq!(
            edits(patch),
            [whole("new file"), whole("a"), whole("b"), ("c".into(), Edit::Patch(hunks)), whole("d")]
        );
    }

    #[test]
    fn a_unified_diff_names_its_files() {
        let diff = "--- a/src/x\t2027\n+++ b/src/x\n@@\n--- not a header\n--- /dev/null\n+++ b/new\nrename from p\nrename to q\n";
        assert_eq!(files_of_diff(diff, 1), ["src/x", "new", "p", "q"]);
    }
}
