//! The command line. These comments are the help text.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};

use super::operate::ServiceAction;
use super::tasks::{ROSTER_EXAMPLE, RegistryArguments, RosterAction, ServerAction, TaskArguments, Which};
use super::values::{Clis, clis, minutes, seconds, status};
use crate::api::ClaimStatus;
use crate::guide::Language;
use crate::hook;
use crate::install::Scope;

const EXIT_CODES: &str = "\
Exit codes: 0 done; 1 refused or failed; 2 bad usage; 3 provisional (no quorum);
4 timed out waiting; 5 outcome unknown (safe to run again).";

/// Claims, file locks, chat and handoffs for coding agents on many machines, with no hub
#[derive(Parser)]
#[command(name = "bus", version = crate::api::wire::version(), after_help = EXIT_CODES)]
pub struct Cli {
    /// Run as if started in DIR
    #[arg(short = 'C', global = true, value_name = "DIR", help_heading = "Global options")]
    pub directory: Vec<PathBuf>,
    /// Act as this agent
    #[arg(long = "as", global = true, value_name = "NAME", help_heading = "Global options")]
    pub agent: Option<String>,
    /// Print one JSON object
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

// Deferred, so that a run builds the arguments of one command and not of all.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Join as an agent: by ticket, else by .bus/mesh.json, else by founding a bus
    Join {
        /// From `bus invite` in a member's clone
        ticket: Option<String>,
        /// The agent's name [default: hostname-directory]
        #[arg(long)]
        name: Option<String>,
        /// Join as a person, with the host's powers at any rank
        #[arg(long)]
        person: bool,
        /// Which agent CLI this is
        #[arg(long, env = "BUS_CLI", hide_env_values = true)]
        cli: Option<String>,
        /// The same as TICKET
        #[arg(long, value_name = "TICKET", conflicts_with = "ticket")]
        hub: Option<String>,
        /// How long to wait for a member's approval; a bare number is seconds [default: 10m on a terminal, else 0]
        #[arg(long, value_parser = seconds, value_name = "TIME")]
        timeout: Option<Duration>,
    },
    /// Print a ticket that lets another clone join
    #[command(args_conflicts_with_subcommands = true)]
    Invite {
        /// How many clones may use it [default: 1]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
        /// How long it lasts; a bare number is minutes [default: 1d; with --commit, until revoked]
        #[arg(long, value_parser = minutes, value_name = "TIME")]
        ttl: Option<Duration>,
        /// Put a reusable one in .bus/mesh.json, so that whoever can read the repository can join
        #[arg(long, conflicts_with = "uses")]
        commit: bool,
        #[command(subcommand)]
        action: Option<InviteAction>,
    },
    /// Go offline, dropping your locks, queue places and offers; claims stay
    Leave,
    /// Show the nodes and agents
    #[command(args_conflicts_with_subcommands = true)]
    Peers {
        /// Draw who is linked to whom, for Graphviz
        #[arg(long)]
        dot: bool,
        /// Include the agents of sessions that are over
        #[arg(long)]
        all: bool,
        #[command(subcommand)]
        action: Option<PeersAction>,
    },
    /// Show the whole picture: mesh, claims, locks, handoffs and threads
    Status {
        /// Show this delegated task instead
        session: Option<String>,
        #[command(flatten)]
        which: Which,
    },
    /// Read what is new, most urgent first
    Sync {
        /// Leave it unread
        #[arg(long)]
        peek: bool,
        /// First wait until something needs you
        #[arg(long)]
        wait: bool,
        /// How long to wait; a bare number is seconds
        #[arg(long, value_parser = seconds, default_value = "90s", value_name = "TIME", requires = "wait")]
        timeout: Duration,
        /// Pass over the public news that does not fit
        #[arg(long)]
        skip: bool,
    },
    /// Wait until something needs you, then read it
    Wait {
        /// Wait instead until one of these delegated tasks ends or is blocked
        #[arg(value_name = "SESSION")]
        sessions: Vec<String>,
        #[command(flatten)]
        which: Which,
        /// How long to wait; a bare number is seconds
        #[arg(long, value_parser = seconds, default_value = "90s", value_name = "TIME")]
        timeout: Duration,
    },

    /// Take a piece of work, or update your claim on it
    Claim {
        name: String,
        /// What the work is
        #[arg(long)]
        note: Option<String>,
        /// Its paths or globs from the project's root, with commas between
        #[arg(long, value_name = "PATHS")]
        scope: Option<String>,
        /// claimed, working, blocked, review, done or abandoned
        #[arg(long, value_parser = status)]
        status: Option<ClaimStatus>,
        /// Be told when this other claim closes
        #[arg(long, value_name = "CLAIM")]
        waiting_on: Option<String>,
    },
    /// List the open claims
    Claims {
        /// Include closed ones
        #[arg(long)]
        all: bool,
    },
    /// Close a claim as done; its locks stay
    Unclaim {
        name: String,
        /// Close it as abandoned
        #[arg(long)]
        abandoned: bool,
    },
    /// Lock files, directories or globs, all or none
    Lock {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        /// Only these lines
        #[arg(short, long, value_name = "FIRST:LAST")]
        region: Option<String>,
        /// Keep out exclusive locks only
        #[arg(long)]
        shared: bool,
        /// Why you hold it
        #[arg(long)]
        note: Option<String>,
        /// The lease, which activity renews; a bare number is minutes, 1 to 480 [default: 15m]
        #[arg(long, value_parser = minutes, value_name = "TIME")]
        ttl: Option<Duration>,
        /// The claim that it belongs to
        #[arg(long)]
        claim: Option<String>,
        /// Queue, and block until granted
        #[arg(long)]
        wait: bool,
        /// Stop blocking after this long, keeping the place; a bare number is seconds
        #[arg(long, value_parser = seconds, default_value = "90s", value_name = "TIME", requires = "wait")]
        timeout: Duration,
    },
    /// Release locks, or give up places in the queue
    Unlock {
        #[arg(value_name = "PATH", required_unless_present = "all", conflicts_with = "all")]
        paths: Vec<String>,
        /// Only the lock on these lines
        #[arg(short, long, value_name = "FIRST:LAST", conflicts_with = "all")]
        region: Option<String>,
        /// Everything that you hold or wait for
        #[arg(long)]
        all: bool,
        /// Release a junior or offline agent's lock; it is told
        #[arg(long, conflicts_with = "all")]
        force: bool,
    },
    /// List the locks and who waits for them
    Locks {
        /// Only those that overlap these
        #[arg(value_name = "PATH")]
        paths: Vec<String>,
        /// List them all, not the first 100 (JSON always does)
        #[arg(long)]
        all: bool,
    },

    /// Post to everyone, or open a thread with one agent
    Say {
        /// An agent, or `all`
        to: String,
        /// The message; `-` reads it from stdin
        #[arg(required = true)]
        words: Vec<String>,
        /// You cannot go on without an answer
        #[arg(long)]
        blocking: bool,
        /// Replies before the senior party must decide [default: 6]
        #[arg(long, value_name = "N")]
        rounds: Option<u32>,
        /// Time before the senior party must decide; a bare number is minutes [default: 30m]
        #[arg(long, value_parser = minutes, value_name = "TIME")]
        deadline: Option<Duration>,
        /// The thread's title [default: the first 30 characters]
        #[arg(long)]
        topic: Option<String>,
    },
    /// Answer in a thread
    Reply {
        thread: String,
        /// The reply; `-` reads it from stdin
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// End a thread with its outcome, which goes on the board
    Resolve {
        thread: String,
        /// The outcome; `-` reads it from stdin
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// End a thread with a ruling, as its senior party or the host
    Decide {
        thread: String,
        /// The ruling; `-` reads it from stdin
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// Show a thread, and how far each message has come
    Thread { id: String },
    /// Show the public chat
    Chat {
        /// How many messages
        #[arg(short, default_value_t = 30)]
        n: usize,
    },
    /// Show the shared board
    Board {
        #[command(subcommand)]
        action: Option<BoardAction>,
    },

    /// Offer a claim, with its locks, to another agent
    Handoff {
        /// An agent, or `anyone`
        to: String,
        claim: String,
        /// What to do next
        #[arg(long, value_name = "TEXT")]
        next: String,
        /// What the work is for [default: the claim's note]
        #[arg(long, value_name = "TEXT")]
        goal: Option<String>,
        /// How far it has come
        #[arg(long, value_name = "TEXT")]
        state: Option<String>,
        /// What is in the way, with commas between
        #[arg(long, value_name = "A,B")]
        blockers: Vec<String>,
        /// Carry uncommitted work and unpushed commits
        #[arg(long)]
        patch: bool,
    },
    /// Show what a handoff holds
    Capsule {
        id: String,
        /// Print the carried work, for `git apply`
        #[arg(long)]
        patch: bool,
        /// Put the carried work into this work tree
        #[arg(long, conflicts_with = "patch")]
        apply: bool,
    },
    /// Take an offered claim; carried work is saved as ID-wip.patch
    Accept {
        id: String,
        /// Put the carried work into this work tree instead
        #[arg(long)]
        apply: bool,
    },
    /// Turn down an offer, or withdraw your own
    Reject {
        id: String,
        /// The reason
        words: Vec<String>,
    },
    /// Take a claim, with its locks, from an agent that is junior or gone
    Takeover {
        claim: String,
        /// Why; the owner is told
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },

    /// Record a change, so that others learn of it and are warned of stale copies
    Done {
        #[arg(required = true)]
        summary: Vec<String>,
        /// The files [default: the uncommitted ones, and those of the commit if you just made it]
        #[arg(long, value_name = "A,B")]
        files: Vec<String>,
        /// The commit [default: HEAD]
        #[arg(long)]
        commit: Option<String>,
        /// More about it; `-` reads it from stdin
        #[arg(long, value_name = "TEXT")]
        detail: Option<String>,
    },
    /// List the change records, or show one whole
    Log {
        id: Option<String>,
        /// How many records
        #[arg(short, default_value_t = 20)]
        n: usize,
    },
    /// Show the audit log
    Events {
        /// How many events
        #[arg(short, default_value_t = 30)]
        n: usize,
        /// Every event
        #[arg(long)]
        all: bool,
        /// Only types that start with this, such as `lock.`
        #[arg(long = "type", value_name = "PREFIX")]
        prefix: Option<String>,
        /// Go on printing events as they arrive
        #[arg(long)]
        follow: bool,
        /// Check every record's signature instead
        #[arg(long, conflicts_with_all = ["follow", "prefix"])]
        verify: bool,
    },
    /// Find words in the chat, threads, board and changes
    Search {
        #[arg(required = true)]
        words: Vec<String>,
        /// How many results
        #[arg(short, default_value_t = 20)]
        n: usize,
    },
    /// Write everything as Markdown
    Archive { dir: PathBuf },
    /// Bring over the history and claims of an agent-bus directory
    Import { dir: PathBuf },

    /// List the projects that tasks can go to, here and on other nodes
    #[command(after_help = ROSTER_EXAMPLE)]
    Roster {
        #[command(flatten)]
        which: Which,
        #[command(subcommand)]
        action: Option<RosterAction>,
    },
    /// Give a task to an OpenCode agent in another project, or steer its session
    Task {
        #[command(flatten)]
        arguments: TaskArguments,
        #[command(flatten)]
        which: Which,
    },
    /// Show a finished task's last message and diff
    Result {
        session: String,
        #[command(flatten)]
        which: Which,
    },
    /// List or change the named rosters and their projects
    Registry(RegistryArguments),
    /// Run the OpenCode server of a roster that has a managed one
    Server {
        #[command(flatten)]
        which: Which,
        #[command(subcommand)]
        action: ServerAction,
    },

    /// Give an agent CLI the hooks, the MCP server and the skill
    InstallHooks {
        /// claude, codex, opencode, pi, kimi, gemini, git, or all that are present
        #[arg(value_parser = clis)]
        cli: Clis,
        /// For all your projects, or in this one's own settings [default: global]
        #[arg(long, ignore_case = true)]
        scope: Option<Scope>,
        /// The skill's language
        #[arg(long, ignore_case = true, default_value = "en")]
        lang: Language,
        /// Only say which files would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Take out what `install-hooks` put in
    UninstallHooks {
        /// claude, codex, opencode, pi, kimi, gemini, git or all
        #[arg(value_parser = clis)]
        cli: Clis,
        /// Where it was installed [default: global]
        #[arg(long, ignore_case = true)]
        scope: Option<Scope>,
        /// Only say which files would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Answer an agent CLI's hook, whose JSON is on stdin; exit code 2 blocks
    Hook {
        #[arg(ignore_case = true)]
        cli: hook::Cli,
        /// Wait until the idle session is needed, and wake it
        #[arg(long)]
        wake: bool,
    },
    /// Serve the commands as MCP tools, over stdio
    Mcp,
    /// Print how an agent should work on a bus
    Guide {
        /// en or zh
        #[arg(long, ignore_case = true, default_value = "en", hide_possible_values = true)]
        lang: Language,
    },

    /// Watch three real nodes tell the story, in a temporary directory
    Demo {
        /// Then keep them running, with the page open on them
        #[arg(long)]
        ui: bool,
    },
    /// Serve a live page of the bus, on which you act as a person
    Ui {
        /// On 127.0.0.1 [default: a free one]
        #[arg(long)]
        port: Option<u16>,
        /// Your name on the bus [default: this node's person, else your user's name]
        #[arg(long)]
        name: Option<String>,
        /// Let pages of this origin call the API too
        #[arg(long, value_name = "URL")]
        allow_origin: Vec<String>,
    },
    /// Check the node, the mesh, the hooks and the roster; exits 1 on a problem
    Doctor,
    /// Have systemd or launchd keep a node, a relay or a managed server running
    Service {
        #[command(subcommand)]
        action: ServiceAction,
    },
    /// Print the JSON Schema of the page's API
    Schema,
    /// Print a shell's completions
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,

    /// Start this clone's node, founding a bus if there is none; settings are remembered
    Serve {
        /// Stay attached, as under a service manager
        #[arg(long)]
        foreground: bool,
        /// For TCP, QUIC and WebSocket [default: 8977, or a free one]
        #[arg(long)]
        port: Option<u16>,
        /// Where others reach this machine: NAME, NAME:PORT or a tunnel's URL
        #[arg(long)]
        host: Option<String>,
        /// Give the whole bus a relay, by the address that `bus relay` prints
        #[arg(long, value_name = "ADDRESS")]
        relay: Vec<String>,
        /// Take a relay from the whole bus
        #[arg(long, value_name = "ADDRESS|ID")]
        drop_relay: Vec<String>,
        /// Listen on this address only [default: all]
        #[arg(long, value_name = "IP")]
        bind: Option<IpAddr>,
        /// Keep a new bus's state under DIR
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Do not look for members on the LAN
        #[arg(long)]
        no_mdns: bool,
        /// Look for them again
        #[arg(long, conflicts_with = "no_mdns")]
        mdns: bool,
    },
    /// Stop this clone's node; any other command starts it again
    Stop,
    /// Run a relay, which joins members that cannot reach each other and holds no bus data
    Relay {
        /// Where members reach this machine: NAME, NAME:PORT or a tunnel's URL
        #[arg(long)]
        host: Option<String>,
        /// For TCP, QUIC and WebSocket [default: 8978]
        #[arg(long)]
        port: Option<u16>,
        /// The buses to serve [default: the first that comes; remembered]
        #[arg(long, value_name = "BUS_ID", num_args = 1..)]
        allow: Vec<String>,
        /// Listen on this address only [default: all]
        #[arg(long, value_name = "IP")]
        bind: Option<IpAddr>,
        /// Keep its key and the lists of members under DIR [default: the user's state directory]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Show how members are reached, or how to reach more
    Net {
        #[command(subcommand)]
        action: Option<NetAction>,
    },
    /// Run as the background node of a store
    #[command(hide = true)]
    Node { store: PathBuf },
    /// Run a roster's managed server in the background
    #[command(hide = true)]
    Supervise { roster: PathBuf, home: PathBuf, state_dir: PathBuf, umask: Option<u16> },
}

#[derive(Subcommand)]
pub enum InviteAction {
    /// Revoke a ticket, or with none, all of this node's and the committed one
    Revoke { ticket: Option<String> },
}

#[derive(Subcommand)]
pub enum NetAction {
    /// Say how each member is reached, and why one is not
    Status,
    /// Print the steps that fit this machine; it installs and changes nothing
    Setup,
}

#[derive(Subcommand)]
pub enum PeersAction {
    /// Admit a node that asked to join, by the code that its owner gave you
    Approve { code: String },
    /// Remove an agent or a node, as the host or a person
    Rm {
        #[arg(value_name = "AGENT|NODE")]
        name: String,
        /// As a person, remove a voter that is gone for good, even without a quorum
        #[arg(long)]
        force: bool,
    },
    /// Give a node the lowest rank, so that it leads
    Promote { node: String },
}

#[derive(Subcommand)]
pub enum BoardAction {
    /// Add an entry to the board
    Add {
        section: String,
        /// The entry; `-` reads it from stdin
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// Clear the board as this node has it, as the host or a person
    Reset,
}
