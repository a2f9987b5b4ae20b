//! A three-node etcd with default settings.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::support::{World, eventually};

/// etcd drops a request that it forwarded to a dead leader, so each attempt gets only this long.
const ATTEMPT: Duration = Duration::from_millis(50);
pub const PUT: &str = r#"{"key":"aw==","value":"dg=="}"#;

pub struct Etcd {
    pub members: Vec<Child>,
    ports: [u16; 6],
    _world: World,
}

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

impl Etcd {
    pub fn start() -> Self {
        let world = World::new();
        let ports = [(); 6]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|listener| listener.local_addr().unwrap().port());
        let cluster: Vec<String> = (0..3).map(|member| format!("m{member}={}", url(ports[member + 3]))).collect();
        let start = |member: usize| {
            let (name, client, peer) = (format!("m{member}"), url(ports[member]), url(ports[member + 3]));
            let mut etcd = world.site("home").program("etcd");
            etcd.args(["--name", &name, "--initial-cluster", &cluster.join(",")]);
            etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            etcd.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            etcd.stderr(Stdio::null()).spawn().expect("etcd on the PATH")
        };
        let etcd = Self { members: (0..3).map(start).collect(), ports, _world: world };
        eventually("etcd is up", || (0..3).all(|member| etcd.put(member)));
        etcd
    }

    pub fn url(&self, member: usize) -> String {
        url(self.ports[member % 3])
    }

    fn post(&self, member: usize, path: &str, body: &str) -> Option<serde_json::Value> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.ports[member % 3])).ok()?;
        stream.set_read_timeout(Some(ATTEMPT)).ok()?;
        write!(stream, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).ok()?;
        serde_json::from_str(answer.strip_prefix("HTTP/1.0 200")?.split_once("\r\n\r\n")?.1).ok()
    }

    pub fn put(&self, member: usize) -> bool {
        self.post(member, "/v3/kv/put", PUT).is_some()
    }

    pub fn leader(&self) -> usize {
        let leads = |member: &usize| {
            self.post(*member, "/v3/maintenance/status", "{}")
                .is_some_and(|status| status["leader"] == status["header"]["member_id"])
        };
        (0..3).cycle().take(300).find(leads).unwrap()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.members.iter_mut().for_each(|member| drop(member.kill().and_then(|()| member.wait())));
    }
}
