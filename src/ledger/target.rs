//! What a lock is on: a file, some of its lines, a directory or a glob.

use std::fmt;
use std::str::FromStr;

use meshbus_crdt::LockRef;
use serde::{Deserialize, Serialize};

use super::glob::{Pattern, is_glob};
use crate::text::{fold, quote, trim};
use crate::{Error, Result};

const PATH_BYTES: usize = 4096;
/// Comparing two globs takes time in proportion to the product of their lengths.
const GLOB_BYTES: usize = 512;

/// Lines `first` to `last`, inclusive, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Region {
    first: u32,
    last: u32,
}

impl Region {
    /// The lines from one of these to the other.
    pub fn between(one: u32, other: u32) -> Self {
        Self { first: one.min(other), last: one.max(other) }
    }

    pub fn contains(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

impl FromStr for Region {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once([':', '-']).unwrap_or((text, text));
        let (Ok(first), Ok(last)) = (trim(first).parse(), trim(last).parse()) else {
            return Err(Error::invalid(
                format!("{text:?} is not a range of lines"),
                "give it as FIRST:LAST, such as -r 10:50",
            ));
        };
        if first > last {
            return Err(Error::invalid(
                format!("the region {first}:{last} is reversed"),
                format!("use -r {last}:{first}"),
            ));
        }
        Ok(Self { first, last })
    }
}

impl TryFrom<String> for Region {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Region> for String {
    fn from(region: Region) -> Self {
        format!("{}:{}", region.first, region.last)
    }
}

/// A lock's subject as it is stored and sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TargetSpec {
    /// Relative to the project's root, with `/` after a directory. The root itself is `./`.
    pub path: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub glob: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<Region>,
}

/// A file, directory or glob, perhaps with a range of lines, checked and ready for comparison.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "TargetSpec", into = "TargetSpec")]
pub struct Target {
    spec: TargetSpec,
    /// The folded path, with no trailing slash; empty for the root.
    key: String,
    /// How much of the key is free of wildcards, in whole segments.
    anchor: usize,
    glob: Option<Pattern>,
}

impl TryFrom<TargetSpec> for Target {
    type Error = Error;

    fn try_from(spec: TargetSpec) -> Result<Self> {
        let limit = if spec.glob { GLOB_BYTES } else { PATH_BYTES };
        if spec.path.len() > limit {
            return Err(Error::invalid(format!("a path is longer than {limit} bytes"), "lock a directory above it"));
        }
        let bare = spec.path.strip_suffix('/').unwrap_or(&spec.path);
        if spec.path != "./" && bare.split('/').any(|name| matches!(name, "" | "." | "..")) {
            let hint = "give a path from the project's root, with no `.` or `..` in it";
            return Err(Error::invalid(format!("{:?} is not a plain path", spec.path), hint));
        }
        if spec.region.is_some() && (spec.glob || bare != spec.path) {
            return Err(Error::invalid(
                format!("{} is not one file, so it has no lines", spec.path),
                "leave out --region",
            ));
        }
        let key = if bare == "." { String::new() } else { fold(bare) };
        let too_many = || {
            Error::invalid(
                format!("{} has too many alternatives, or `.` or `..` among them", spec.path),
                "split it into several patterns",
            )
        };
        let glob = spec.glob.then(|| Pattern::glob(&fold(&spec.path)).ok_or_else(too_many)).transpose()?;
        let wildcard = key.find(['*', '?', '[', '{']).filter(|_| spec.glob);
        let anchor = wildcard.map_or(key.len(), |at| key[..at].rfind('/').unwrap_or(0));
        Ok(Self { spec, key, anchor, glob })
    }
}

impl From<Target> for TargetSpec {
    fn from(target: Target) -> Self {
        target.spec
    }
}

/// Two targets are equal when they are spellings of one thing.
impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        self.same_path(other) && self.spec.region == other.spec.region
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reference().fmt(f)
    }
}

impl FromStr for Target {
    type Err = Error;

    /// Reads a path or glob from the project's root, without looking at any disk.
    fn from_str(text: &str) -> Result<Self> {
        let path = trim(text).trim_start_matches("./").trim_start_matches('/');
        let path = if matches!(path, "" | ".") { "./" } else { path };
        TargetSpec { path: path.into(), glob: is_glob(path), region: None }.try_into()
    }
}

/// Whether `path` is `ancestor` or lies beneath it.
fn is_under(path: &str, ancestor: &str) -> bool {
    ancestor.is_empty() || path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Target {
    /// A file or directory from the project's root, whatever characters its name has.
    pub fn literal_path(path: &str) -> Result<Self> {
        TargetSpec { path: path.into(), glob: false, region: None }.try_into()
    }

    /// The target that an event names.
    pub fn referred_to(LockRef { path, region }: LockRef) -> Result<Self> {
        TargetSpec { glob: is_glob(&path), path, region: region.map(Region::try_from).transpose()? }.try_into()
    }

    pub fn path(&self) -> &str {
        &self.spec.path
    }

    pub fn region(&self) -> Option<Region> {
        self.spec.region
    }

    pub fn with_region(&self, region: Region) -> Result<Self> {
        TargetSpec { region: Some(region), ..self.spec.clone() }.try_into()
    }

    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }

    pub fn is_one_file(&self) -> bool {
        !self.spec.glob && !self.spec.path.ends_with('/')
    }

    pub fn reference(&self) -> LockRef {
        LockRef { path: self.spec.path.clone(), region: self.spec.region.map(String::from) }
    }

    /// As arguments to `bus lock` at the project's root.
    pub fn arguments(&self) -> String {
        let region = self.spec.region.map(|region| format!(" -r {}", String::from(region)));
        quote(&self.spec.path) + &region.unwrap_or_default()
    }

    /// The folded directory or file that holds everything which this can name.
    pub fn anchor(&self) -> &str {
        &self.key[..self.anchor]
    }

    pub fn same_path(&self, other: &Self) -> bool {
        self.key == other.key
    }

    /// Whether this covers all that `twin`, an equal target, does. A name may have become a directory since it was locked.
    pub fn spans(&self, twin: &Self) -> bool {
        self.spec.glob == twin.spec.glob && (self.path().ends_with('/') || !twin.path().ends_with('/'))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        match (&self.glob, &other.glob) {
            (Some(a), Some(b)) => a.intersects(b),
            (Some(glob), None) => is_under(self.anchor(), &other.key) || glob.intersects(&other.literal()),
            (None, Some(_)) => other.overlaps(self),
            (None, None) => match self.spec.region.zip(other.spec.region).filter(|_| self.key == other.key) {
                Some((a, b)) => a.first <= b.last && b.first <= a.last,
                // A bare name may be a directory that exists only in another clone.
                None => is_under(&self.key, &other.key) || is_under(&other.key, &self.key),
            },
        }
    }

    fn literal(&self) -> Pattern {
        Pattern::literal(&self.key, self.spec.path.ends_with('/'))
    }
}

/// The paths in a claim's scope, which is free text: a list with commas, or of words that look like paths.
pub fn scope_targets(scope: &str) -> Vec<Target> {
    let mut depth = 0;
    let is_separator = move |c: char| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth <= 0 && matches!(c, ',' | '，' | ';' | '\n')
    };
    let mut targets = Vec::new();
    for item in scope.split(is_separator).map(trim).filter(|item| !item.is_empty()) {
        let words = item.split_whitespace().filter(|word| *word != item && word.contains(['/', '.', '*']));
        targets.extend(std::iter::once(item).chain(words).filter_map(|path| path.parse().ok()));
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(path: &str, region: &str) -> Target {
        TargetSpec { path: path.into(), glob: false, region: Some(region.parse().unwrap()) }.try_into().unwrap()
    }

    fn overlap(a: &str, b: &str) -> bool {
        a.parse::<Target>().unwrap().overlaps(&b.parse().unwrap())
    }

    #[test]
    fn a_directory_covers_what_is_beneath_with_or_without_its_slash() {
        for (a, b) in [("src", "src/x.rs"), ("src/", "SRC"), (".", "a/b"), ("src/*.rs", "src"), ("*", "./")] {
            assert!(overlap(a, b) && overlap(b, a), "{a} and {b}");
        }
        assert!(!overlap("src/", "src2/") && !overlap("app/[id]/page.tsx", "app/i/page.tsx"));
    }

    #[test]
    fn regions_are_inclusive_and_never_reversed() {
        assert!(lines("f", "1:10").overlaps(&lines("F", "10:20")));
        assert!(!lines("f", "1:10").overlaps(&lines("f", "11:20")));
        assert!(lines("f", "1:10").overlaps(&"f".parse().unwrap()));
        assert_eq!("50:10".parse::<Region>().unwrap_err().hint, "use -r 10:50");
    }

    #[test]
    fn a_scope_is_read_for_its_paths() {
        let paths = |scope| scope_targets(scope).iter().map(|target| target.path().to_owned()).collect::<Vec<_>>();
        assert_eq!(paths("src/auth/, docs/*.{md,txt}"), ["src/auth/", "docs/*.{md,txt}"]);
        assert_eq!(paths("the form in web/login.tsx"), ["the form in web/login.tsx", "web/login.tsx"]);
        assert!(paths(" ").is_empty());
    }
}
