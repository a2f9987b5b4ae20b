//! Tells a program's options from its operands.

use super::Word;

/// The options that take a value, by letter or long name, with spaces between. A letter with `?` after it
/// takes only what is attached to it.
#[derive(Clone, Copy)]
pub struct Valued(pub &'static str);

#[derive(Default)]
pub struct Arguments {
    options: Vec<(String, Word)>,
    pub operands: Vec<Word>,
    /// How many of the operands come before `--`.
    pub before_dashes: Option<usize>,
}

impl Valued {
    fn has(self, name: &str) -> bool {
        self.0.split(' ').any(|valued| valued == name)
    }

    /// Options may come anywhere.
    pub fn split(self, words: &[Word]) -> Arguments {
        self.read(words, false)
    }

    /// The first operand ends the options, as for a program that runs another.
    pub fn leading(self, words: &[Word]) -> Arguments {
        self.read(words, true)
    }

    fn read(self, words: &[Word], stops_at_operand: bool) -> Arguments {
        let (mut arguments, mut words) = (Arguments::default(), words.iter().cloned());
        while let Some(word) = words.next() {
            if word.text == "--" {
                arguments.before_dashes = Some(arguments.operands.len());
                break;
            } else if let Some(long) = word.text.strip_prefix("--") {
                let (name, attached) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(word.with_text(value))));
                let value = attached.or_else(|| self.has(name).then(|| words.next()).flatten());
                arguments.options.push((name.into(), value.unwrap_or_default()));
            } else if let Some(letters) = word.text.strip_prefix('-').filter(|letters| !letters.is_empty()) {
                for (at, letter) in letters.char_indices() {
                    let (name, rest) = (letter.to_string(), &letters[at + letter.len_utf8()..]);
                    let takes_rest = self.has(&name) || self.has(&format!("{name}?"));
                    let next = (self.has(&name) && rest.is_empty()).then(|| words.next()).flatten();
                    arguments
                        .options
                        .push((name, next.unwrap_or_else(|| word.with_text(if takes_rest { rest } else { "" }))));
                    if takes_rest {
                        break;
                    }
                }
            } else {
                arguments.operands.push(word);
                if stops_at_operand {
                    break;
                }
            }
        }
        arguments.operands.extend(words);
        arguments
    }
}

impl Arguments {
    /// The values of the options with any of these names, which have spaces between.
    pub fn values<'a>(&'a self, names: &'a str) -> impl Iterator<Item = &'a Word> {
        self.options.iter().filter(|(name, _)| names.split(' ').any(|wanted| wanted == name)).map(|(_, value)| value)
    }

    pub fn has(&self, names: &str) -> bool {
        self.values(names).next().is_some()
    }
}
