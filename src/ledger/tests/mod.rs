//! The ledger's rules, on a clock that the tests move.

mod automatic;
mod merges;
mod model;
mod rules;

use meshbus_crdt::{Capsule, Event, Uid};
use meshbus_net::{Admission, BusId, NodeId, NodeKey};

use super::*;

const MINUTE: u64 = 60_000;

/// A ledger with one node, whose agents are ranked in the order given.
#[derive(Clone)]
struct Bench {
    ledger: Ledger,
    node: NodeId,
    index: u64,
    now: u64,
    /// Those of the last command.
    events: Vec<Event>,
}

fn target(text: &str) -> Target {
    let (path, region) =
        text.split_once('@').map_or((text, None), |(path, region)| (path, Some(region.parse().unwrap())));
    TargetSpec { path: path.into(), glob: is_glob(path), region }.try_into().unwrap()
}

fn request(paths: &str) -> LockRequest {
    LockRequest { targets: paths.split(' ').map(target).collect(), ttl: DEFAULT_TTL, ..LockRequest::default() }
}

fn waiting(paths: &str) -> Act {
    Act::Lock(LockRequest { wait: true, ..request(paths) })
}

fn claim(name: &str) -> Act {
    Act::Claim { name: name.into(), status: None, note: String::new(), scope: String::new() }
}

fn offer(id: &str, claim: &str, to: Option<&str>) -> Act {
    Act::Offer {
        id: id.into(),
        claim: claim.into(),
        to: to.map(Into::into),
        capsule: Box::<Capsule>::default(),
        scopes: Vec::new(),
    }
}

fn takeover(id: &str, claim: &str) -> Act {
    Act::Takeover {
        id: id.into(),
        claim: claim.into(),
        reason: String::new(),
        capsule: Box::<Capsule>::default(),
        scopes: Vec::new(),
    }
}

fn unlock(paths: &str, force: bool) -> Act {
    Act::Unlock { targets: paths.split_whitespace().map(target).collect(), force, owner: None }
}

impl Bench {
    fn new(agents: &[&str]) -> Self {
        let key = NodeKey([1; 32]);
        let mut bench =
            Self { ledger: Ledger::default(), node: key.public().id(), index: 0, now: 0, events: Vec::new() };
        bench
            .run(Op::Admit {
                admission: Admission::issue(BusId([0; 16]), &key, key.public()),
                profile: Profile::default(),
                replaces: None,
            })
            .unwrap();
        for name in agents {
            bench.run(Op::Join { name: (*name).into(), cli: "?".into(), person: false, automatic: false }).unwrap();
        }
        bench
    }

    fn run_as(&mut self, id: Uid, op: Op) -> Result<Outcome> {
        self.index += 1;
        let command = Command { id, node: self.node, clock: 0, time: 0, op };
        let applied = self.ledger.apply(Position { index: self.index, at: self.now }, command);
        self.events = applied.records.into_iter().map(|record| record.event).collect();
        applied.outcome
    }

    fn run(&mut self, op: Op) -> Result<Outcome> {
        self.run_as(Uid::derived(&[&self.index.to_le_bytes()]), op)
    }

    fn act(&mut self, agent: &str, act: Act) -> Result<Outcome> {
        self.run(Op::Act { agent: agent.into(), act })
    }

    fn lock(&mut self, agent: &str, paths: &str) -> Result<Outcome> {
        self.act(agent, Act::Lock(request(paths)))
    }

    fn pass(&mut self, time: u64) {
        self.now += time;
        self.run(Op::Tick).unwrap();
    }

    fn holders(&self) -> Vec<String> {
        self.ledger.locks().iter().map(|lock| format!("{} {}", lock.target, lock.owner)).collect()
    }
}
