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
            "rm" => plain.operands.iter().for_each(|path| self.write(&pathspec(path))),
            "mv" => self.copy(&plain, true),
            "apply" if !plain.has("check stat numstat summary cached") => {
                let arguments = split("p directory");
                self.apply_diff(&arguments, arguments.operands.first(), given);
            }
            "restore" => {
                let arguments = split("s source");
                if arguments.has("W worktree") || !arguments.has("S staged") {
                    arguments.operands.iter().for_each(|path| self.discard(path));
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
                paths.iter().for_each(|(_, path)| self.discard(path));
                if paths.is_empty() && arguments.has("f force discard-changes") {
                    self.discard_all();
                }
            }
            "reset" if plain.has("hard") => self.discard_all(),
            "clean" => {
                let paths = split("e exclude").operands;
                let here = paths.is_empty().then(|| Word::literal("."));
                paths.iter().chain(&here).for_each(|path| self.intend(&pathspec(path), Care::SameTree));
            }
            "stash" => {
                let arguments = split("m message");
                let verb = arguments.operands.first().filter(|_| arguments.before_dashes != Some(0));
                match (verb.map(|verb| verb.text.as_str()), &arguments.operands[usize::from(verb.is_some())..]) {
                    (None | Some("push"), []) | (Some("save"), _) => self.discard_all(),
                    (None | Some("push"), paths) => paths.iter().for_each(|path| self.discard(path)),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// Putting a whole directory back changes only what was edited in this work tree.
    fn discard(&mut self, path: &Word) {
        let path = pathspec(path);
        self.intend(&path, if path.is_glob || self.is_directory(&path) { Care::SameTree } else { Care::Lock });
    }

    fn discard_all(&mut self) {
        if let Some(project) = self.scope.cwd.as_ref().and_then(|cwd| Project::discover(cwd).ok()) {
            self.intend(&Word::literal(project.root().to_string_lossy()), Care::SameTree);
        }
    }
}

/// Git expands wildcards itself, so quotes do not make them plain.
fn pathspec(word: &Word) -> Word {
    Word { is_glob: word.is_glob || word.text.contains(['*', '?']), ..word.clone() }
}
