//! Turns each command into its operation.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::args::{BoardAction, Cli, Command, InviteAction, NetAction, PeersAction};
use super::printer::{Printer, complain, write_out};
use super::progress::{Watched, showing};
use super::render::{Changed, Drawing, Listed, Opened, Patch, Relaying, Serving, Stopped};
use super::values::list;
use super::{help, operate, tasks};
use crate::api::{self, *};
use crate::error::Context;
use crate::guide::Guide;
use crate::node::process;
use crate::store::StoreDir;
use crate::text::{fold, trim};
use crate::{Client, Error, ErrorKind, Result, delegate, doctor, hook, install, mcp, relay, ui};

const LOCKS_SHOWN: usize = 100;
/// How long a person at a terminal waits for approval, and how often the members are asked.
const APPROVAL_PATIENCE: Duration = Duration::from_secs(600);
const ASK_EVERY: Duration = Duration::from_secs(1);

pub fn run(Cli { directory, agent, command, .. }: Cli, printer: &mut Printer) -> Result<ExitCode> {
    let directory: PathBuf = std::iter::once(".".into()).chain(directory).collect();
    match command {
        Command::Hook { cli, wake } => {
            return std::env::set_current_dir(&directory)
                .context("enter the directory")
                .map(|()| hook::main(cli, wake));
        }
        Command::Mcp => return mcp::serve(directory, agent).map(|()| ExitCode::SUCCESS),
        _ => {}
    }
    let mut client = Client::from_env(directory)?.started_by_this_program().traced_to_its_session();
    if let Some(agent) = agent {
        client = client.acting_as(agent);
    }
    let outcome = perform(&mut client, command, printer);
    client.mesh_file_warning().iter().for_each(|warning| complain("warning", warning));
    outcome.map(|_| printer.exit_code.into())
}

/// None for the word that means everybody.
fn addressee(name: String, everybody: &str) -> Option<String> {
    (fold(trim(&name)).trim_start_matches('@') != everybody).then_some(name)
}

pub fn perform(bus: &mut Client, command: Command, out: &mut Printer) -> Result<bool> {
    match command {
        Command::Join { ticket, name, person, cli, hub, timeout } => {
            let (ticket, join) = (ticket.or(hub), Join { name, cli, person });
            out.show(&until_approved(timeout, || {
                showing(Watched::FirstSync, bus, |bus| bus.join(ticket.as_deref(), join.clone()))
            })?)
        }
        Command::Invite { action: Some(InviteAction::Revoke { ticket }), .. } => {
            out.show(&bus.revoke(Revoke { ticket })?)
        }
        Command::Invite { uses, ttl, commit, action: None } => {
            out.show(&bus.invite(Invite { uses, ttl, standing: commit })?)
        }
        Command::Leave => out.show(&Changed("Left the bus; your claims stay yours", bus.call(Leave {})?)),
        Command::Peers { action: None, dot: false, all } => out.show(&bus.call(ListPeers { links: false, all })?),
        Command::Peers { action: None, dot: true, all } => {
            out.show(&Drawing(bus.call(ListPeers { links: true, all })?))
        }
        Command::Peers { action: Some(PeersAction::Approve { code }), .. } => {
            out.show(&Changed("Admitted", bus.call(Approve { code })?))
        }
        Command::Peers { action: Some(PeersAction::Rm { name, force }), .. } => {
            out.show(&Changed("Removed", bus.call(RemovePeer { name, force })?))
        }
        Command::Peers { action: Some(PeersAction::Promote { node }), .. } => {
            out.show(&Changed("Promoted", bus.call(Promote { node })?))
        }
        Command::Status { session: None, .. } => out.show(&bus.call(GetStatus::default())?),
        Command::Status { session: Some(session), which } => tasks::ask(bus, which, Errand::Status(session), out),
        Command::Sync { peek, wait, timeout, skip } => {
            sync(bus, api::Sync { wait: wait.then_some(timeout), skip }, peek, out)
        }
        Command::Wait { sessions, which, timeout } if !sessions.is_empty() => {
            tasks::ask(bus, which, Errand::Wait { sessions, timeout }, out)
        }
        Command::Wait { timeout, .. } => sync(bus, api::Sync { wait: Some(timeout), skip: false }, false, out),

        Command::Claim { name, note, scope, status, waiting_on } => {
            out.show(&bus.call(Claim { name, note, scope, status, waiting_on })?)
        }
        Command::Claims { all } => out.show(&bus.call(ListClaims { all })?),
        Command::Unclaim { name, abandoned } => out.show(&bus.call(Unclaim { name, abandoned })?),
        Command::Lock { paths, region, shared, note, ttl, claim, wait, timeout } => {
            let targets = bus.targets(&paths, region.map(|region| region.parse()).transpose()?)?;
            out.show(&bus.lock(Lock {
                targets,
                shared,
                note: note.unwrap_or_default(),
                ttl,
                claim,
                wait: wait.then_some(timeout),
                ..Lock::default()
            })?)
        }
        Command::Unlock { paths, region, all, force } => {
            let targets = bus.targets(&paths, region.map(|region| region.parse()).transpose()?)?;
            out.show(&bus.call(Unlock { targets, all, force, owner: None })?)
        }
        Command::Locks { paths, all } => {
            let (under, limit) = (bus.targets(&paths, None)?, (!all && !out.json).then_some(LOCKS_SHOWN));
            out.show(&bus.call(ListLocks { under, limit })?)
        }

        Command::Say { to, words, blocking, rounds, deadline, topic } => out.show(&bus.call(Say {
            to: addressee(to, "all"),
            body: out.body(&words)?,
            blocking,
            rounds,
            deadline,
            topic,
        })?),
        Command::Reply { thread, words } => out.show(&bus.call(Reply { thread, body: out.body(&words)? })?),
        Command::Resolve { thread, words } => out
            .show(&Changed("Resolved", bus.call(FinishThread { thread, summary: out.body(&words)?, decide: false })?)),
        Command::Decide { thread, words } => {
            out.show(&Changed("Decided", bus.call(FinishThread { thread, summary: out.body(&words)?, decide: true })?))
        }
        Command::Thread { id } => {
            let view = bus.call(GetThread { id })?;
            Ok(out.show(&view)? && bus.mark_read(view.shown).is_ok())
        }
        Command::Chat { n } => out.show(&bus.chat(n)?),
        Command::Board { action: None } => out.show(&bus.call(GetBoard {})?),
        Command::Board { action: Some(BoardAction::Add { section, words }) } => {
            out.show(&bus.call(AddToBoard { section, text: out.body(&words)? })?)
        }
        Command::Board { action: Some(BoardAction::Reset) } => out.show(&bus.call(ResetBoard {})?),

        Command::Handoff { to, claim, next, goal, state, blockers, patch } => {
            let (goal, current_state) = (goal.unwrap_or_default(), state.unwrap_or_default());
            let capsule =
                Capsule { goal, current_state, blockers: list(&blockers), next_action: next, ..Capsule::default() };
            out.show(&showing(Watched::Transfer, bus, |bus| {
                bus.handoff(Offer { to: addressee(to, "anyone"), claim, capsule }, patch)
            })?)
        }
        Command::Capsule { id, patch: true, .. } if out.json => {
            write_out(&mut io::stdout().lock(), &wire::line(&Patch::new(bus.carried_patch(&id)?)))
        }
        Command::Capsule { id, patch: true, .. } => {
            let patch = showing(Watched::Transfer, bus, |bus| bus.carried_patch(&id))?;
            write_out(&mut io::stdout().lock(), &patch)
        }
        Command::Capsule { id, apply: true, .. } => {
            out.show(&showing(Watched::Transfer, bus, |bus| bus.apply_carried(&id))?)
        }
        Command::Capsule { id, .. } => out.show(&bus.call(GetHandoff { id, fetch: false })?),
        Command::Accept { id, apply } => out.show(&showing(Watched::Transfer, bus, |bus| bus.accept(&id, apply))?),
        Command::Reject { id, words } => {
            out.show(&Changed("Turned down", bus.call(Reject { id, reason: out.body(&words)? })?))
        }
        Command::Takeover { claim, reason } => {
            out.show(&bus.take_over(Takeover { claim, reason: reason.unwrap_or_default() })?)
        }

        Command::Done { summary, files, commit, detail } => {
            let detail = detail.map(|detail| out.body(&[detail])).transpose()?;
            out.show(&bus.done(Done {
                summary: out.body(&summary)?,
                files: list(&files),
                commit,
                branch: None,
                detail,
            })?)
        }
        Command::Log { id: None, n } => out.show(&Listed(bus.log(n)?)),
        Command::Log { id, .. } => out.show(&bus.call(GetLog { id, ..GetLog::default() })?),
        Command::Events { verify: true, .. } => {
            let verified = bus.call(Verify {})?;
            out.exit_code = u8::from(!verified.problems.is_empty());
            out.show(&verified)
        }
        Command::Events { n, all, prefix, follow, .. } => {
            events(bus, prefix.unwrap_or_default(), if all { usize::MAX } else { n }, follow, out)
        }
        Command::Search { words, n } => out.show(&bus.call(Search { words: words.join(" "), limit: Some(n) })?),
        Command::Archive { dir } => out.show(&bus.archive(dir)?),
        Command::Import { dir } => out.show(&bus.import(dir)?),

        Command::Roster { which, action } => tasks::roster(bus, which, action, out),
        Command::Task { arguments, which } => tasks::task(bus, which, arguments, out),
        Command::Result { session, which } => tasks::ask(bus, which, Errand::Result(session), out),
        Command::Registry(arguments) => tasks::registry(bus, arguments, out),
        Command::Server { which, action } => tasks::server(bus, which, action, out),

        Command::InstallHooks { cli, scope, lang, dry_run } => {
            let options = install::Options { cli: cli.0, scope, language: lang, removes: false, dry_run };
            out.show(&install::run(bus.project(), options)?)
        }
        Command::UninstallHooks { cli, scope, dry_run } => {
            let options = install::Options { cli: cli.0, scope, language: Default::default(), removes: true, dry_run };
            out.show(&install::run(bus.project(), options)?)
        }
        Command::Guide { lang } => out.show(&Guide::new(lang)),
        Command::Hook { .. } | Command::Mcp => unreachable!("they make their own clients"),

        Command::Demo { ui } => operate::demo(ui, out),
        Command::Ui { port, name, allow_origin } => {
            let options =
                ui::Options { port: port.unwrap_or(0), name: name.or(bus.named_agent()), origins: allow_origin };
            ui::serve(bus, options, |url, person| drop(out.show(&Opened { url, person }))).map(|()| true)
        }
        Command::Doctor => {
            let diagnosis = doctor::examine(bus);
            out.exit_code = u8::from(!diagnosis.ok);
            out.show(&diagnosis)
        }
        Command::Service { action } => operate::service(bus, action, out),
        Command::Schema => write_out(&mut io::stdout().lock(), format!("{:#}\n", ui::schema()).as_bytes()),
        Command::Completions { shell } => write_out(&mut io::stdout().lock(), &help::completions(shell)),
        Command::Man => write_out(&mut io::stdout().lock(), &help::man_page()),

        Command::Serve { foreground, port, host, relay, drop_relay, bind, dir, no_mdns, mdns } => {
            let settings = Settings {
                port,
                host,
                bind,
                mdns: (mdns || no_mdns).then_some(mdns),
                relays: relay,
                drop_relays: drop_relay,
            };
            if !foreground {
                let (status, founded) = bus.serve(settings, dir.as_deref())?;
                return out.show(&Serving { bus: status.bus, node: status.node, founded, relays: status.peers.relays });
            }
            let start = |bus: &mut Client, founded| {
                let ready =
                    |id, node| drop(out.show(&Serving { bus: BusView { id }, node, founded, relays: Vec::new() }));
                process::run_foreground(bus.store().clone(), ready).map(|()| true)
            };
            bus.with_settings(settings, dir.as_deref(), start)
        }
        Command::Stop => out.show(&Stopped { what: "node", stopped: bus.stop()? }),
        Command::Relay { host, port, allow, bind, dir } => {
            let options = relay::Options {
                settings: Settings { port, host, bind, ..Settings::default() },
                allow: list(&allow),
                dir,
            };
            relay::run(options, |address| drop(out.show(&Relaying { address: address.clone() }))).map(|()| true)
        }
        Command::Net { action: None | Some(NetAction::Status) } => out.show(&bus.call(GetNetwork {})?),
        Command::Net { action: Some(NetAction::Setup) } => out.show(&bus.network_setup()?),
        Command::Supervise { roster, home, state_dir, umask } => {
            let context = delegate::Context { roster, home, state_dir, ..Default::default() };
            delegate::supervise_detached(&context, umask).map(|()| true)
        }
        Command::Node { store } => process::run_detached(StoreDir::new(store)).map(|()| true),
    }
}

/// A program sees output only when the command ends, so unless it says otherwise it gets the code at once.
fn until_approved(timeout: Option<Duration>, mut join: impl FnMut() -> Result<Joined>) -> Result<Joined> {
    let patience = timeout.unwrap_or(if io::stderr().is_terminal() { APPROVAL_PATIENCE } else { Duration::ZERO });
    let (started, mut has_told) = (Instant::now(), false);
    loop {
        match join() {
            Err(error) if error.kind == ErrorKind::Unapproved && started.elapsed() < patience => {
                if !std::mem::replace(&mut has_told, true) {
                    let hint = error.hint.split(',').next().unwrap_or_default().into();
                    complain("waiting", &Error { hint, ..error });
                }
                std::thread::sleep(ASK_EVERY);
            }
            outcome => return outcome,
        }
    }
}

fn sync(bus: &mut Client, request: api::Sync, peek: bool, out: &mut Printer) -> Result<bool> {
    let digest = bus.sync(request)?;
    if out.show(&digest)? && !peek {
        // The result is out, so a failure here can only mean that it will be shown again.
        bus.mark_read(digest.shown).err().iter().for_each(|error| complain("warning", error));
    }
    Ok(true)
}

fn events(bus: &mut Client, prefix: String, limit: usize, follow: bool, out: &mut Printer) -> Result<bool> {
    let mut page = bus.events(&prefix, limit)?;
    if !follow {
        return out.show(&page);
    }
    loop {
        for event in &page.events {
            if !out.show(event)? {
                return Ok(false);
            }
        }
        page = bus.call(FollowEvents { prefix: prefix.clone(), cursor: page.cursor })?;
    }
}
