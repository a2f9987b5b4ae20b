//! Follows a shell script, without running it, to the files that it writes, moves or deletes.
//! Every branch counts as taken. A path that only the run would show is left out.

mod git;
mod options;
mod programs;
#[cfg(test)]
mod tests;
mod words;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use tree_sitter::{Node, Parser};

use super::tools::Writes;
use crate::api::Care;
use crate::client::Intended;
use words::Word;

const DEPTH: usize = 400;
/// Nested loops multiply the work.
const STEPS: usize = 200_000;

/// What a subshell has its own copy of.
#[derive(Clone, Default)]
struct Scope {
    /// None after a change to an unknown directory.
    cwd: Option<PathBuf>,
    earlier_dirs: Vec<Option<PathBuf>>,
    variables: BTreeMap<String, Word>,
}

#[derive(Default)]
struct Shell {
    scope: Scope,
    writes: Writes,
    /// What `cat` has put into a pipe, and into files.
    piped: Given,
    written: BTreeMap<PathBuf, String>,
    depth: usize,
    steps: usize,
}

/// What a command's redirections give it.
#[derive(Clone, Default)]
struct Given {
    /// The grammar files arguments that follow a redirection under it.
    arguments: Vec<Word>,
    text: Option<String>,
    file: Option<Word>,
    output: Option<Word>,
}

pub fn writes(script: &str, cwd: &Path) -> Writes {
    let mut shell = Shell { scope: Scope { cwd: Some(cwd.into()), ..Scope::default() }, ..Shell::default() };
    let home = env::home_dir().map(|home| ("HOME".into(), Word::literal(home.to_string_lossy())));
    shell.scope.variables.extend(home);
    shell.run(script);
    shell.writes
}

fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).collect()
}

fn field<'tree>(node: Node<'tree>, name: &str) -> Vec<Node<'tree>> {
    node.children_by_field_name(name, &mut node.walk()).collect()
}

impl Shell {
    fn run(&mut self, script: &str) {
        let (script, mut parser) = (script.replace("\r\n", "\n"), Parser::new());
        parser.set_language(&tree_sitter_bash::LANGUAGE.into()).expect("the grammar fits the parser");
        if let Some(tree) = parser.parse(&script, None) {
            self.walk(tree.root_node(), &script);
        }
    }

    fn apart(&mut self, run: impl FnOnce(&mut Self)) {
        let outer = self.scope.clone();
        run(self);
        self.scope = outer;
    }

    /// Runs `step` unless the script is too deep or too long.
    fn within_limits(&mut self, step: impl FnOnce(&mut Self)) {
        (self.depth, self.steps) = (self.depth + 1, self.steps + 1);
        if self.depth < DEPTH && self.steps < STEPS {
            step(self);
        } else {
            self.writes.is_partial = true;
        }
        self.depth -= 1;
    }

    fn walk(&mut self, node: Node, source: &str) {
        self.within_limits(|shell| match node.kind() {
            "command" | "redirected_statement" => shell.redirected(node, Vec::new(), source),
            "file_redirect" => shell.redirect(node, source, &mut Given::default()),
            "pipeline" => children(node).into_iter().for_each(|part| shell.apart(|shell| shell.walk(part, source))),
            "subshell" | "command_substitution" | "process_substitution" | "function_definition" => {
                shell.apart(|shell| shell.walk_children(node, source));
            }
            "if_statement" => shell.branches(node, source),
            "list" if node.child(0).is_some_and(|first| first.kind() == "test_command") => shell.branches(node, source),
            "for_statement" => shell.each_round(node, source),
            "variable_assignment" => {
                shell.walk_children(node, source);
                let value =
                    node.child_by_field_name("value").map(|value| shell.word(value, source)).unwrap_or_default();
                let name = node.child_by_field_name("name").map(|name| source[name.byte_range()].into());
                shell.scope.variables.extend(name.zip(Some(value)));
            }
            _ => shell.walk_children(node, source),
        });
    }

    fn walk_children(&mut self, node: Node, source: &str) {
        children(node).into_iter().for_each(|child| self.walk(child, source));
    }

    /// Afterwards the directory is that of the first branch that could have entered its own.
    fn branches(&mut self, node: Node, source: &str) {
        let (before, mut ends) = (self.scope.cwd.clone(), Vec::new());
        for child in children(node) {
            if child.kind().ends_with("_clause") {
                ends.push(std::mem::replace(&mut self.scope.cwd, before.clone()));
            }
            self.walk(child, source);
        }
        ends.push(self.scope.cwd.take());
        self.scope.cwd = ends
            .into_iter()
            .find(|end| *end != before && end.as_ref().is_none_or(|dir| dir.is_dir()))
            .unwrap_or(before);
    }

    fn each_round(&mut self, node: Node, source: &str) {
        let name = node.child_by_field_name("variable").map_or("", |name| &source[name.byte_range()]);
        let values = self.words(field(node, "value"), source);
        for value in if values.is_empty() { vec![Word::unknown()] } else { values } {
            self.scope.variables.insert(name.into(), value);
            field(node, "body").into_iter().for_each(|body| self.walk(body, source));
        }
    }

    /// The grammar hangs a redirection on a whole list, where the shell gives it to the last command.
    fn redirected<'tree>(&mut self, node: Node<'tree>, mut redirects: Vec<Node<'tree>>, source: &str) {
        self.within_limits(|shell| {
            let (own, mut parts): (Vec<_>, Vec<_>) =
                children(node).into_iter().partition(|child| child.kind().ends_with("_redirect"));
            if ["command", "redirected_statement"].contains(&node.kind()) {
                redirects.splice(..0, own);
            }
            match (node.kind(), parts.pop()) {
                ("redirected_statement" | "negated_command" | "list", Some(last)) => {
                    parts.into_iter().for_each(|part| shell.walk(part, source));
                    shell.redirected(last, redirects, source);
                }
                ("pipeline", Some(last)) => {
                    parts.into_iter().for_each(|part| shell.apart(|shell| shell.walk(part, source)));
                    shell.apart(|shell| shell.redirected(last, redirects, source));
                }
                (kind, _) => {
                    let mut given = Given::default();
                    redirects.iter().for_each(|redirect| shell.redirect(*redirect, source, &mut given));
                    match kind {
                        "command" => shell.command(node, given, source),
                        "redirected_statement" => {}
                        _ => shell.walk(node, source),
                    }
                    // What follows a here-document's marker on its line is filed under it.
                    let rest = redirects
                        .into_iter()
                        .filter(|redirect| redirect.kind() == "heredoc_redirect")
                        .flat_map(children);
                    rest.filter(|part| part.kind() != "file_redirect").for_each(|part| shell.walk(part, source));
                }
            }
        });
    }

    fn redirect(&mut self, node: Node, source: &str, given: &mut Given) {
        match node.kind() {
            "heredoc_redirect" => {
                for part in children(node) {
                    match part.kind() {
                        "heredoc_body" => given.text = Some(source[part.byte_range()].into()),
                        "file_redirect" => self.redirect(part, source, given),
                        _ => {}
                    }
                }
                given.arguments.extend(self.words(field(node, "argument"), source));
            }
            "herestring_redirect" => given.text = self.words(children(node), source).pop().map(|word| word.text),
            _ => {
                let operator =
                    node.children(&mut node.walk()).find(|child| !child.is_named()).map_or("", |child| child.kind());
                let mut words = self.words(field(node, "destination"), source).into_iter();
                match (operator, words.next()) {
                    (">&", Some(word)) if word.text.chars().all(|c| c.is_ascii_digit() || c == '-') => {}
                    (">" | ">>" | ">|" | "&>" | "&>>" | ">&" | "<>", Some(word)) => {
                        self.write(&word);
                        given.output = Some(word);
                    }
                    ("<", word) => given.file = word,
                    _ => {}
                }
                given.arguments.extend(words);
            }
        }
    }

    fn command(&mut self, node: Node, mut given: Given, source: &str) {
        let assignments = children(node).into_iter().filter(|child| child.kind() == "variable_assignment");
        assignments.for_each(|assignment| self.walk_children(assignment, source));
        let mut words = self.words([field(node, "name"), field(node, "argument")].concat(), source);
        words.append(&mut given.arguments);
        let piped = std::mem::take(&mut self.piped);
        self.program(&words, &Given { text: given.text.or(piped.text), file: given.file.or(piped.file), ..given });
    }

    fn path(&self, word: &Word) -> Option<PathBuf> {
        let path = Some(Path::new(&word.text)).filter(|_| word.is_known() && !word.text.is_empty())?;
        if path.is_absolute() { Some(path.into()) } else { self.scope.cwd.as_ref().map(|cwd| cwd.join(path)) }
    }

    fn is_directory(&self, word: &Word) -> bool {
        word.text.ends_with('/') || self.path(word).is_some_and(|path| path.is_dir())
    }

    fn intend(&mut self, word: &Word, care: Care) {
        let path = self.path(word).filter(|path| path.parent() != Some(Path::new("/dev")));
        self.writes.intended.extend(path.map(|path| Intended { path, is_glob: word.is_glob, care }));
    }

    fn write(&mut self, word: &Word) {
        self.intend(word, Care::Lock);
    }

    fn change_directory(&mut self, to: &Word) {
        let to = self.path(to).filter(|_| !to.is_glob);
        self.scope.earlier_dirs.push(std::mem::replace(&mut self.scope.cwd, to));
    }
}
