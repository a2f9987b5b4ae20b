//! Decides whether two patterns could ever name the same file, whether or not it exists.
//!
//! Glob libraries match a pattern against a path; none compares a pattern with a pattern.

use crate::braces;

/// Alternatives that braces and brackets may expand to.
const ALTERNATIVES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Char(char),
    /// Any character in one of the ranges, or with `negated` in none of them. `?` is the negation of nothing.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    Star,
}

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    Name(Vec<Token>),
    /// `**`: any number of segments, or none.
    Deep,
}

/// A set of paths.
#[derive(Clone, Debug, Default)]
pub struct Pattern(Vec<Vec<Segment>>);

impl Pattern {
    /// One path, and with `directory` everything beneath it.
    pub fn literal(path: &str, directory: bool) -> Self {
        let names = path.split('/').filter(|name| !name.is_empty());
        let segments = names.map(|name| Segment::Name(name.chars().map(Token::Char).collect()));
        Self(vec![segments.chain(directory.then_some(Segment::Deep)).collect()])
    }

    /// None if it has too many alternatives, or one that is not a plain path.
    pub fn glob(glob: &str) -> Option<Self> {
        let mut alternatives = Vec::new();
        for text in braces::expand(glob, ALTERNATIVES).ok()? {
            // `app/[id]/*.tsx` is as likely to mean the name `[id]` as a class, so it means both.
            for classes in [true, false].into_iter().take(if text.contains('[') { 2 } else { 1 }) {
                let names: Vec<&str> = text.split('/').filter(|name| !name.is_empty()).collect();
                if names.iter().any(|name| matches!(*name, "." | "..")) {
                    return None;
                }
                let parse =
                    |name: &&str| if *name == "**" { Segment::Deep } else { Segment::Name(tokens(name, classes)) };
                // Without an extension the last name may be a directory, which brings its contents.
                let directory = text.ends_with('/') || names.last().is_none_or(|name| !name.contains('.'));
                alternatives.push(names.iter().map(parse).chain(directory.then_some(Segment::Deep)).collect());
            }
        }
        Some(Self(alternatives))
    }

    pub fn intersects(&self, other: &Self) -> bool {
        let names_meet = |a: &Segment, b: &Segment| match (a, b) {
            (Segment::Name(a), Segment::Name(b)) => sequences_meet(a, b, &Token::Star, tokens_meet),
            _ => true,
        };
        self.0.iter().any(|a| other.0.iter().any(|b| sequences_meet(a, b, &Segment::Deep, names_meet)))
    }
}

/// Whether text is a pattern. Brackets alone do not make one, since frameworks use them in file names.
pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?']) || braces::first_group(text).is_some()
}

fn tokens(name: &str, classes: bool) -> Vec<Token> {
    let (mut tokens, mut rest) = (Vec::new(), name);
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        tokens.push(match (c, rest.split_once(']')) {
            ('*', _) => Token::Star,
            ('?', _) => Token::Class { negated: true, ranges: Vec::new() },
            ('[', Some((inside, after))) if classes && !inside.is_empty() => {
                rest = after;
                class(inside)
            }
            _ => Token::Char(c),
        });
    }
    tokens
}

fn class(inside: &str) -> Token {
    let members = inside.strip_prefix(['!', '^']);
    let chars: Vec<char> = members.unwrap_or(inside).chars().collect();
    let (mut ranges, mut rest) = (Vec::new(), chars.as_slice());
    while let [low, '-', high, tail @ ..] | [low @ high, tail @ ..] = rest {
        ranges.push((*low, *high));
        rest = tail;
    }
    Token::Class { negated: members.is_some(), ranges }
}

fn tokens_meet(a: &Token, b: &Token) -> bool {
    match (a, b) {
        (Token::Char(a), Token::Char(b)) => a == b,
        (Token::Char(c), Token::Class { negated, ranges }) | (Token::Class { negated, ranges }, Token::Char(c)) => {
            // Case is folded, so a letter that a class leaves out may stand for its other case.
            (*negated && c.is_alphabetic()) || ranges.iter().any(|(low, high)| (low..=high).contains(&c)) != *negated
        }
        (Token::Class { negated: false, ranges: a }, Token::Class { negated: false, ranges: b }) => {
            a.iter().any(|a| b.iter().any(|b| a.0 <= b.1 && b.0 <= a.1))
        }
        _ => true,
    }
}

/// Whether some sequence fits both `a` and `b`, where `wild` stands for any run of items.
fn sequences_meet<T: PartialEq>(a: &[T], b: &[T], wild: &T, meet: impl Fn(&T, &T) -> bool) -> bool {
    // `reached[j]`: the part of `a` seen so far and the first j items of `b` can describe the same start.
    let mut reached = vec![false; b.len() + 1];
    reached[0] = true;
    for i in 0..=a.len() {
        let a_wild = a.get(i) == Some(wild);
        let mut next = vec![false; b.len() + 1];
        for j in 0..=b.len() {
            if !reached[j] {
                continue;
            }
            if a_wild || b.get(j) == Some(wild) {
                next[j] = true;
                if j < b.len() {
                    reached[j + 1] = true;
                }
            } else if let (Some(x), Some(y)) = (a.get(i), b.get(j)) {
                next[j + 1] |= meet(x, y);
            }
        }
        if i == a.len() || !next.contains(&true) {
            return i == a.len() && reached[b.len()];
        }
        reached = next;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meet(a: &str, b: &str) -> bool {
        let pattern = |text: &str| {
            if is_glob(text) { Pattern::glob(text).unwrap() } else { Pattern::literal(text, text.ends_with('/')) }
        };
        assert_eq!(pattern(a).intersects(&pattern(b)), pattern(b).intersects(&pattern(a)), "{a} and {b}");
        pattern(a).intersects(&pattern(b))
    }

    #[test]
    fn patterns_that_share_a_possible_file_meet() {
        for (a, b) in [
            ("src/**", "src/app.rs"),
            ("src/*.rs", "src/a*"),
            ("**/*.rs", "src/"),
            ("**/*.rs", "a.rs"),
            ("src/*", "src/auth/login.rs"),
            ("src/**/b.rs", "src/a/**"),
            ("文档/?.md", "文档/甲.md"),
            ("src/{a,b}.rs", "src/b.rs"),
            ("app/[id]/*.tsx", "app/[id]/page.tsx"),
            ("v[0-9]*.txt", "v2.txt"),
            ("[!a-z]*.rs", "foo.rs"),
        ] {
            assert!(meet(a, b), "{a} and {b}");
        }
    }

    #[test]
    fn patterns_that_share_none_do_not() {
        for (a, b) in [
            ("**/*.rs", "**/*.md"),
            ("**/*.rs", "README.md"),
            ("src/*.rs", "src/auth/login.rs"),
            ("src/**", "src2/a.rs"),
            ("a*.rs", "b*.rs"),
            ("src/{a,b}.rs", "src/c.rs"),
            ("v[!0-9]*.txt", "v2.txt"),
            ("[a-c]*.txt", "[x-z]?.md"),
        ] {
            assert!(!meet(a, b), "{a} and {b}");
        }
    }

    #[test]
    fn brackets_alone_are_a_name_and_braces_are_bounded() {
        assert!(!is_glob("app/[id]/page.tsx") && !is_glob("{{project}}/a.py"));
        assert!(Pattern::glob(&"{a,b}".repeat(6)).is_some());
        assert!(Pattern::glob(&"{a,b}".repeat(30)).is_none() && Pattern::glob("{./a,b}").is_none());
    }
}
