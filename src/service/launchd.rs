//! Launch agents, as launchd.plist(5) and launchctl(1) describe them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Map, json};

use super::{Service, require, run};
use crate::Result;

/// `bootout` returns before the job has gone, and `bootstrap` fails until it has.
const GONE_WITHIN: Duration = Duration::from_secs(10);

pub fn file(home: &Path, name: &str) -> PathBuf {
    home.join(format!("Library/LaunchAgents/{name}.plist"))
}

fn domain() -> String {
    format!("gui/{}", rustix::process::getuid().as_raw())
}

fn describe(Service { name, .. }: &Service) -> Result<Option<String>> {
    let output = run(&["launchctl", "print", &format!("{}/{name}", domain())])?;
    Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into()))
}

pub fn agent(Service { name, command, environment, file, .. }: &Service) -> String {
    let environment: Map<_, _> = environment.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    let log = file.ancestors().nth(2).unwrap_or(file).join(format!("Logs/{name}.log"));
    let job = json!({
        "Label": name,
        "ProgramArguments": command,
        "EnvironmentVariables": environment,
        "RunAtLoad": true,
        "KeepAlive": { "SuccessfulExit": false },
        "StandardErrorPath": log.to_string_lossy(),
    });
    let mut xml = Vec::new();
    plist::to_writer_xml(&mut xml, &job).expect("plain data");
    String::from_utf8_lossy(&xml).into_owned() + "\n"
}

pub fn start(service: &Service) -> Result<()> {
    stop(service).and_then(|()| require(&["launchctl", "bootstrap", &domain(), &service.file.to_string_lossy()]))
}

pub fn stop(service: &Service) -> Result<()> {
    if describe(service)?.is_some() {
        require(&["launchctl", "bootout", &format!("{}/{}", domain(), service.name)])?;
    }
    let asked = std::time::Instant::now();
    while describe(service)?.is_some() && asked.elapsed() < GONE_WITHIN {
        std::thread::sleep(GONE_WITHIN / 100);
    }
    Ok(())
}

pub fn is_running(service: &Service) -> Result<bool> {
    Ok(describe(service)?.is_some_and(|job| job.contains("state = running")))
}
