//! Changes files that users also edit. All are read and checked before any is written.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jsonc_parser::cst::CstInputValue;
use serde::Serialize;
use serde_json::Value;

use crate::error::Context;
use crate::{Error, Result};

const BOM: &str = "\u{feff}";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Update,
    Remove,
    Keep,
}

struct File {
    path: PathBuf,
    /// Empty for a file that does not exist.
    before: String,
    after: String,
    /// It is made executable.
    is_script: bool,
}

#[derive(Default)]
pub struct Plan {
    files: Vec<File>,
    /// These are done first.
    renames: Vec<(PathBuf, PathBuf)>,
}

fn refusal(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    let message = format!("cannot change {}: {}", path.display(), crate::text::shorten(&cause.to_string(), 300));
    Error::invalid(message, "mend or move that file, then run the command again; nothing was changed")
}

impl Plan {
    /// `change` sees the text without a byte order mark or CRLF, which are put back. An empty result removes the file.
    pub fn edit(&mut self, path: &Path, change: impl FnOnce(&str) -> Result<String, String>) -> Result<()> {
        if self.files.iter().all(|file| file.path != path) {
            let before = match fs::read_to_string(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
                read => read.map_err(|cause| refusal(path, &cause))?,
            };
            self.files.push(File { path: path.into(), after: before.clone(), before, is_script: false });
        }
        let file = self.files.iter_mut().find(|file| file.path == path).expect("it was just added");
        let (mark, text) = file.after.strip_prefix(BOM).map_or(("", file.after.as_str()), |text| (BOM, text));
        let has_crlf = text.contains('\n') && text.matches('\n').count() == text.matches("\r\n").count();
        let plain = if has_crlf { text.replace("\r\n", "\n") } else { text.into() };
        let changed = change(&plain).map_err(|cause| refusal(path, &cause))?;
        if changed != plain {
            let mark = if changed.is_empty() { "" } else { mark };
            file.after = format!("{mark}{}", if has_crlf { changed.replace('\n', "\r\n") } else { changed });
        }
        Ok(())
    }

    pub fn add_script(&mut self, path: &Path, script: String) {
        self.files.push(File { path: path.into(), before: String::new(), after: script, is_script: true });
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.renames.push((from.into(), to.into()));
    }

    pub fn actions(&self) -> Vec<(PathBuf, Action)> {
        let renamed = self.renames.iter().flat_map(|(from, to)| {
            let is_replaced = self.files.iter().any(|file| file.path == *from);
            let gone = (!is_replaced).then(|| (from.clone(), Action::Remove));
            gone.into_iter().chain([(to.clone(), if to.exists() { Action::Update } else { Action::Create })])
        });
        let edited = self.files.iter().filter(|file| !(file.before.is_empty() && file.after.is_empty()));
        renamed.chain(edited.map(|file| (file.path.clone(), file.action()))).collect()
    }

    pub fn carry_out(self) -> Result<()> {
        for (from, to) in &self.renames {
            fs::rename(from, to).context(format_args!("move {}", from.display()))?;
        }
        self.files.iter().try_for_each(|file| file.save().context(format_args!("write {}", file.path.display())))
    }
}

impl File {
    fn action(&self) -> Action {
        match (self.before.is_empty(), self.after.is_empty()) {
            _ if self.before == self.after => Action::Keep,
            (true, _) if !self.path.exists() => Action::Create,
            (_, true) => Action::Remove,
            _ => Action::Update,
        }
    }

    fn save(&self) -> io::Result<()> {
        // A link into someone's dotfiles stays a link.
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let dir = path.parent().unwrap_or(Path::new("."));
        match self.action() {
            Action::Keep => Ok(()),
            Action::Remove if !self.path.is_symlink() => {
                fs::remove_file(&path).map(|()| drop(dir.ends_with("skills/bus").then(|| fs::remove_dir(dir))))
            }
            action => {
                let is_json = path.extension().is_some_and(|extension| extension == "json" || extension == "jsonc");
                let contents = if action == Action::Remove && is_json { "{}\n" } else { &self.after };
                fs::create_dir_all(dir)?;
                let fresh = Permissions::from_mode(if self.is_script { 0o777 } else { 0o666 });
                let mut file = tempfile::Builder::new().permissions(fresh).tempfile_in(dir)?;
                if let Ok(metadata) = fs::metadata(&path) {
                    file.as_file().set_permissions(metadata.permissions())?;
                }
                file.write_all(contents.as_bytes())?;
                file.as_file().sync_all()?;
                Ok(file.persist(&path).map(drop)?)
            }
        }
    }
}

pub fn json_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => (*value).into(),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.iter().map(json_input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(name, value)| (name.clone(), json_input(value))).collect())
        }
    }
}
