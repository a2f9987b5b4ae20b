//! User units, as systemd.service(5) and systemd.syntax(7) describe them.

use std::path::{Path, PathBuf};

use super::{Service, require, run};
use crate::Result;

pub fn file(home: &Path, name: &str) -> PathBuf {
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    config.unwrap_or_else(|| home.join(".config")).join(format!("systemd/user/{name}.service"))
}

fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' => "%%".into(),
        c if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
        c => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

pub fn unit(Service { about, command, environment, .. }: &Service) -> String {
    // The `:` keeps `$` in an argument from being expanded.
    let command =
        command.iter().enumerate().map(|(nth, word)| quoted(&format!("{}{word}", if nth == 0 { ":" } else { "" })));
    let environment: String = environment
        .iter()
        .map(|(name, value)| format!("Environment={}\n", quoted(&format!("{name}={value}"))))
        .collect();
    let (about, command) = (
        about.replace(|c: char| c.is_control() || c == '\\', " ").replace('%', "%%"),
        command.collect::<Vec<_>>().join(" "),
    );
    format!(
        "[Unit]\nDescription={about}\n\n[Service]\nExecStart={command}\n{environment}Restart=on-failure\nRestartSec=2\n\n[Install]\nWantedBy=default.target\n"
    )
}

pub fn start(Service { name, .. }: &Service) -> Result<()> {
    require(&["systemctl", "--user", "daemon-reload"])?;
    ["enable", "restart"].into_iter().try_for_each(|verb| require(&["systemctl", "--user", verb, name]))
}

pub fn stop(Service { name, .. }: &Service) -> Result<()> {
    require(&["systemctl", "--user", "disable", "--now", name])
}

pub fn is_running(Service { name, .. }: &Service) -> Result<bool> {
    Ok(run(&["systemctl", "--user", "is-active", "--quiet", name])?.status.success())
}
