//! What git's commands do to the files of a work tree.

use super::options::Valued;
use super::{Given, Shell, Word};
use crate::api::Care;
use crate::project::Project;

impl Shell {
    pub(super) fn git(&mut self, words: &[Word], given: &Given) {
        let global = Valued("C c git-dir work-tree").leading(words);
        global.values("C").for_each(|dir| self.change_directory(dir));
        let Some((command, words)) = global.operands.split_first() else { return };
        let split = |valued| Valued(valued).split(words);
        let plain = split("");
        match command.text.as_str() {
            "rm" | "mv" | "clean" if plain.has("n dry-run cached") => {}
            "rm" => plain.operands.iter().for_each(|path| self.write(&self.pathspec(path))),
            "mv" => self.copy(&plain, true),
            "apply" if !plain.has("check stat numstat summary cached") => {
                let arguments = split("p directory");
                self.apply_diff(&arguments, arguments.operands.first(), given);
            }
            "restore" => {
                let arguments = split("s source");
                if arguments.has("W worktree") || !arguments.has("S staged") {
                    arguments.operands.iter().for_each(|path| self.discard(path, arguments.has("s source")));
                }
            }
            "checkout" | "switch" => {
                let arguments = split("b B c C orphan");
                // Without `--`, a word is a branch unless there is such a file.
                let is_path = |(nth, word): &(usize, &Word)| match arguments.before_dashes {
                    Some(before) => *nth >= before,
                    None => {
                        command.text == "checkout"
                            && (word.is_glob || self.path(word).is_some_and(|path| path.exists()))
                    }
                };
                let paths: Vec<(usize, &Word)> = arguments.operands.iter().enumerate().filter(is_path).collect();
                let names_commit = arguments.operands.first().is_some_and(|first| first.text != "HEAD")
                    && paths.len() < arguments.operands.len();
                paths.iter().for_each(|(_, path)| self.discard(path, names_commit));
                if paths.is_empty() && arguments.has("f force discard-changes") {
                    self.discard_all();
                }
            }
            "reset" if plain.has("hard") => self.discard_all(),
            "clean" => {
                let paths = split("e exclude").operands;
                let here = paths.is_empty().then(|| Word::literal("."));
                paths.iter().chain(&here).for_each(|path| self.intend(&self.pathspec(path), Care::SameTree));
            }
            "stash" => {
                let arguments = split("m message");
                let verb = arguments.operands.first().filter(|_| arguments.before_dashes != Some(0));
                match (verb.map(|verb| verb.text.as_str()), &arguments.operands[usize::from(verb.is_some())..]) {
                    (None | Some("push"), []) | (Some("save"), _) => self.discard_all(),
                    (None | Some("push"), paths) => paths.iter().for_each(|path| self.discard(path, false)),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// Putting a whole directory back changes only what was edited in this work tree, unless it is to another commit.
    fn discard(&mut self, path: &Word, names_commit: bool) {
        let path = self.pathspec(path);
        let is_local = !names_commit && (path.is_glob || self.is_directory(&path));
        self.intend(&path, if is_local { Care::SameTree } else { Care::Lock });
    }

    fn discard_all(&mut self) {
        self.intend(&self.pathspec(&Word::literal(":/")), Care::SameTree);
    }

    /// Git expands wildcards itself, so quotes do not make them plain, and `:/` is the top of the work tree.
    fn pathspec(&self, word: &Word) -> Word {
        let from_top =
            |rest| Some(Project::discover(self.scope.cwd.as_ref()?).ok()?.root().join(rest).to_string_lossy().into());
        let text = word.text.strip_prefix(":/").map_or(Some(word.text.clone()), from_top);
        text.map_or_else(Word::unknown, |text: String| Word {
            is_glob: word.is_glob || word.text.contains(['*', '?']),
            text,
        })
    }
}
