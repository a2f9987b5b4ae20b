//! Expands a shell's words, as far as that can be done without running anything.

use tree_sitter::Node;

use super::{Shell, children};

/// Stands for what only the run would show. Being a character, it survives into a nested script.
const UNKNOWN: char = char::REPLACEMENT_CHARACTER;
/// A variable that is doubled in a loop stops growing here.
const VARIABLE_BYTES: usize = 64 << 10;
const ALTERNATIVES: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Word {
    pub text: String,
    /// It has a wildcard outside quotes.
    pub is_glob: bool,
}

impl Word {
    pub fn literal(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_glob: false }
    }

    pub fn unknown() -> Self {
        Self::literal(UNKNOWN)
    }

    pub fn is_known(&self) -> bool {
        !self.text.contains(UNKNOWN)
    }

    pub fn with_text(&self, text: impl Into<String>) -> Self {
        Self { text: text.into(), is_glob: self.is_glob }
    }

    pub fn base_name(&self) -> &str {
        self.text.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
    }
}

fn unquoted(text: &str) -> Word {
    // To `shlex`, a `#` in front would start a comment.
    shlex::split(&format!("''{text}")).map_or_else(Word::unknown, |parts| Word::literal(parts.concat()))
}

impl Shell {
    /// Also follows the commands that are substituted into them.
    pub(super) fn words(&mut self, nodes: Vec<Node>, source: &str) -> Vec<Word> {
        let mut words = Vec::new();
        for node in nodes {
            self.walk(node, source);
            let word = self.word(node, source);
            match node.kind() {
                "simple_expansion" | "expansion" => {
                    words.extend(word.text.split_whitespace().map(|part| word.with_text(part)))
                }
                "concatenation" if children(node).iter().any(|part| &source[part.byte_range()] == "{") => {
                    let (Ok(texts) | Err(texts)) = crate::braces::expand(&word.text, ALTERNATIVES);
                    words.extend(texts.into_iter().map(|text| word.with_text(text)));
                }
                _ => words.push(word),
            }
        }
        words
    }

    pub(super) fn word(&self, node: Node, source: &str) -> Word {
        let Word { text, is_glob } = self.part(node, source);
        match text.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) if source[node.byte_range()].starts_with('~') => {
                Word { text: self.variable("HOME").text + rest, is_glob }
            }
            _ => Word { text, is_glob },
        }
    }

    fn part(&self, node: Node, source: &str) -> Word {
        let text = &source[node.byte_range()];
        match node.kind() {
            "word" | "number" => Word { is_glob: text.contains(['*', '?', '[']), ..unquoted(text) },
            "raw_string" => unquoted(text),
            "ansi_c_string" if !text.contains('\\') => unquoted(&text[1..]),
            "simple_expansion" | "expansion" => self.variable(text.trim_matches(['$', '{', '}', ' '])),
            "command_substitution" if text == "$(pwd)" => self.variable("PWD"),
            "string" => self.double_quoted(node, source),
            "concatenation" | "command_name" => children(node).into_iter().fold(Word::default(), |word, part| {
                let part = self.part(part, source);
                Word { text: word.text + &part.text, is_glob: word.is_glob || part.is_glob }
            }),
            _ => Word::unknown(),
        }
    }

    fn double_quoted(&self, node: Node, source: &str) -> Word {
        let plain = |text: Option<&str>| unquoted(&format!("\"{}\"", text.unwrap_or_default())).text;
        let (mut word, mut at) = (Word::default(), node.start_byte() + 1);
        for expansion in children(node).into_iter().filter(|child| child.kind() != "string_content") {
            // The grammar may count the spaces before an expansion as part of it.
            let start = expansion.end_byte() - source[expansion.byte_range()].trim_start().len();
            let value = self.part(expansion, source);
            word.text.extend([plain(source.get(at..start)), value.text]);
            // A loop's variable stands for each of the files that its glob matches.
            (word.is_glob, at) = (word.is_glob || value.is_glob, expansion.end_byte());
        }
        word.text += &plain(source.get(at..node.end_byte() - 1));
        word
    }

    pub(super) fn variable(&self, name: &str) -> Word {
        let cwd = self.scope.cwd.as_ref().filter(|_| name == "PWD").map(|cwd| Word::literal(cwd.to_string_lossy()));
        let set = || self.scope.variables.get(name).filter(|value| value.text.len() < VARIABLE_BYTES).cloned();
        cwd.or_else(set).unwrap_or_else(Word::unknown)
    }
}
