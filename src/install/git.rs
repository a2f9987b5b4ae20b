//! Adds the commit guard to git's pre-commit hook, and keeps what that hook did.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::Installer;
use crate::text::quote;
use crate::{Error, Result};

const MARK: &str = "# added by `bus install-hooks git`";
const SHEBANG: &str = "#!/bin/sh\n";
const SET_ASIDE: &str = "pre-commit.before-bus";
const CHAIN: &str = r#"hooks=$(cd "$(dirname "$0")" && pwd)
[ -x "$hooks/pre-commit.before-bus" ] || exit 0
# A hook may go by its own name and neighbours, so it runs as `pre-commit` in a mirror of this directory.
mirror=$(mktemp -d "$hooks.XXXXXX") || exit 1
trap 'rm -rf "$mirror"' EXIT
ln -s "$hooks"/* "$mirror" && ln -sf "$hooks/pre-commit.before-bus" "$mirror/pre-commit" && "$mirror/pre-commit" "$@"
"#;

fn without_guard(script: &str) -> String {
    script.split_inclusive('\n').filter(|line| !line.trim_end().ends_with(MARK)).collect()
}

fn is_shell_script(script: &str) -> bool {
    let shebang = script.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    shebang.split(['/', ' ']).any(|word| ["sh", "bash", "dash", "zsh", "ksh"].contains(&word))
}

impl Installer<'_> {
    pub(super) fn git(&mut self) -> Result<()> {
        let outside = || Error::invalid("this directory is not in a git repository", "run the command in a clone");
        let git = self.project.git().ok_or_else(outside)?;
        let dir = git.root().join(git.text(&["rev-parse", "--git-path", "hooks"])?);
        let (hook, set_aside) = (dir.join("pre-commit"), dir.join(SET_ASIDE));
        // Hooks in the work tree are committed, and another machine has its `bus` elsewhere.
        let is_shared = dir.starts_with(git.root()) && !dir.starts_with(git.common_dir());
        let program = if is_shared { "bus".into() } else { quote(&super::this_program()?) };
        let guard = format!("if command -v {program} > /dev/null; then {program} hook git || exit 1; fi {MARK}\n");
        let chain = format!("{SHEBANG}{CHAIN}");
        let guarded = |script: &str| {
            let (shebang, rest) = script.split_once('\n').unwrap_or((script, ""));
            format!("{shebang}\n{guard}{}", without_guard(rest))
        };
        let present = fs::symlink_metadata(&hook).ok();
        let is_own_program =
            present.as_ref().is_some_and(|file| file.is_file() && file.permissions().mode() & 0o100 != 0);
        let script = fs::read_to_string(&hook).ok().filter(|script| is_own_program && is_shell_script(script));
        match (self.removes, script) {
            (true, Some(script)) if without_guard(&script) == chain && set_aside.symlink_metadata().is_ok() => {
                self.plan.rename(&set_aside, &hook);
            }
            (true, Some(script)) if script.contains(MARK) => {
                self.plan.edit(&hook, |script| {
                    Ok(Some(without_guard(script)).filter(|rest| rest != SHEBANG).unwrap_or_default())
                })?;
            }
            (true, _) => {}
            // A script may go by its own name and place, so where it can it stays there.
            (false, Some(_)) => self.plan.edit(&hook, |script| Ok(guarded(script)))?,
            (false, None) if present.is_none() => self.plan.add_script(&hook, guarded(SHEBANG)),
            (false, None) if set_aside.symlink_metadata().is_ok() => {
                let message = format!("{} is in the way of keeping the present hook", set_aside.display());
                return Err(Error::invalid(message, "move or delete it, then run the command again"));
            }
            (false, None) => {
                self.plan.rename(&hook, &set_aside);
                self.plan.add_script(&hook, guarded(&chain));
            }
        }
        Ok(())
    }
}
