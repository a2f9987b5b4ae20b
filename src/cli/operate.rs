//! The commands for people who run a bus: the page, the demo and services.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::args::{Cli, Command};
use super::printer::Printer;
use super::render::{Serving, Told};
use super::tasks::Which;
use crate::api::BusView;
use crate::delegate::{self, managed};
use crate::demo::{self, Beat};
use crate::service::{Kind, Manager, Service};
use crate::store::StoreDir;
use crate::{Client, Error, ErrorKind, Result, relay};

/// After each command of the demo, for someone who reads along.
const DEMO_PAUSE: Duration = Duration::from_millis(700);

#[derive(Subcommand)]
pub enum ServiceAction {
    /// Install and start it
    Install(ServiceArguments),
    /// Stop and remove it
    Uninstall {
        /// By the name that `status` lists, as for a clone that is gone
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        arguments: ServiceArguments,
    },
    /// Say whether it is installed and running; exits 1 if not
    Status(ServiceArguments),
    /// Run as the service, in the place of one that was started on demand
    #[command(hide = true)]
    Run(ServiceArguments),
}

#[derive(Args)]
pub struct ServiceArguments {
    /// This clone's node, a relay, or the roster's managed server
    #[arg(default_value = "node", ignore_case = true)]
    kind: Kind,
    /// [default: launchd on macOS, else systemd]
    #[arg(long, ignore_case = true)]
    manager: Option<Manager>,
    #[arg(long, hide = true)]
    store: Option<PathBuf>,
    #[command(flatten)]
    which: Which,
    /// For a relay, the options of `bus relay`
    #[arg(last = true, value_name = "OPTION")]
    options: Vec<String>,
}

fn describe(bus: &Client, ServiceArguments { kind, manager, which, options, .. }: ServiceArguments) -> Result<Service> {
    let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect::<Vec<_>>();
    let (subject, arguments) = match kind {
        Kind::Relay => {
            let line = [words(&["bus", "relay"]), options].concat();
            let wrong = |usage| {
                Error::new(ErrorKind::Usage, super::usage_message(&usage), "`bus help relay` shows the options")
            };
            let Command::Relay { port, dir, .. } = Cli::try_parse_from(&line).map_err(wrong)?.command else {
                unreachable!("that is the command")
            };
            if dir.is_some_and(|dir| dir.is_relative()) {
                return Err(Error::invalid(
                    "a service does not start in this directory",
                    "give --dir as an absolute path",
                ));
            }
            (format!("port {}", port.unwrap_or(relay::DEFAULT_PORT)), line[1..].to_vec())
        }
        _ if !options.is_empty() => {
            return Err(Error::new(
                ErrorKind::Usage,
                "only a relay takes options here",
                "a node remembers those of `bus serve`, and a server has its roster",
            ));
        }
        Kind::Node => {
            // By its store, since the work tree that this is typed in may be removed.
            let store = bus.store().path().to_string_lossy().into_owned();
            (store.clone(), words(&["service", "run", "node", "--store", &store]))
        }
        Kind::Server => {
            let roster = which.lookup(bus).required()?.roster.to_string_lossy().into_owned();
            (roster.clone(), words(&["service", "run", "server", "--config", &roster]))
        }
    };
    Service::new(manager.unwrap_or_default(), kind, &subject, arguments)
}

pub fn service(bus: &mut Client, action: ServiceAction, out: &mut Printer) -> Result<bool> {
    match action {
        ServiceAction::Install(arguments) => {
            match arguments.kind {
                Kind::Node => drop(bus.call(crate::api::GetNetwork {})?),
                Kind::Server => drop(managed::status(&arguments.which.clone().lookup(bus).required()?)?),
                Kind::Relay => {}
            }
            out.show(&describe(bus, arguments)?.install()?)
        }
        ServiceAction::Uninstall { name: Some(name), arguments } => {
            out.show(&Service::named(arguments.manager.unwrap_or_default(), &name)?.uninstall()?)
        }
        ServiceAction::Uninstall { arguments, .. } => out.show(&describe(bus, arguments)?.uninstall()?),
        ServiceAction::Status(arguments) => {
            let status = describe(bus, arguments)?.status()?;
            out.exit_code = u8::from(!status.running);
            out.show(&status)
        }
        ServiceAction::Run(ServiceArguments { kind: Kind::Server, which, .. }) => {
            let context = which.lookup(bus).required()?;
            managed::stop(&context)
                .and_then(|_| delegate::supervise(&context, |status| drop(out.show(&status))))
                .map(|()| true)
        }
        ServiceAction::Run(ServiceArguments { store, .. }) => {
            let store = store.map_or_else(|| bus.store().clone(), StoreDir::new);
            // With its clone gone it must neither found a bus nor fail, or it would be started again and again.
            if !store.is_joined() {
                return Ok(true);
            }
            Client::of_store(store.clone()).stop()?;
            let ready =
                |id, node| drop(out.show(&Serving { bus: BusView { id }, node, founded: false, relays: Vec::new() }));
            crate::node::process::run_foreground(store, ready).map(|()| true)
        }
    }
}

/// As JSON it is one object, which comes at the end or when the page is ready.
pub fn demo(keeps_page: bool, out: &mut Printer) -> Result<bool> {
    let pause = if std::io::stdout().is_terminal() && !out.json { DEMO_PAUSE } else { Duration::ZERO };
    let mut told = Some(Told::default());
    demo::play(keeps_page, pause, &mut |beat| match (beat, &mut told) {
        (beat, _) if !out.json => drop(out.show(&beat)),
        (Beat::Page { url }, told) => drop(told.take().map(|told| out.show(&Told { url: Some(url), ..told }))),
        (beat, told) => told.iter_mut().zip([beat]).for_each(|(told, beat)| told.story.push(beat)),
    })?;
    told.filter(|_| out.json).map_or(Ok(true), |told| out.show(&told))
}
