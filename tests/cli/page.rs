//! The page's server, without a browser.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::{Value, json};

use crate::support::{Site, World};

struct Page {
    server: Child,
    host: String,
    token: String,
    person: String,
}

impl Page {
    fn open(site: &Site, options: &[&str]) -> Self {
        let mut server = site.spawn(&[&["ui", "--json"], options].concat());
        let ready: Value =
            BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        let (host, token) =
            ready["url"].as_str().unwrap().strip_prefix("http://").unwrap().split_once("/?token=").unwrap();
        Self { server, host: host.into(), token: token.into(), person: ready["person"].as_str().unwrap().into() }
    }

    fn send(&self, request: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.host).unwrap();
        let head = format!("{request} HTTP/1.1\r\n{headers}\r\nConnection: close")
            .replace("HOST", &self.host)
            .replace("TOKEN", &self.token);
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    fn answer(&self, request: &str, headers: &str, body: &str) -> String {
        std::io::read_to_string(self.send(request, headers, body)).unwrap()
    }

    fn call(&self, operation: &str, request: Value) -> Value {
        let answer = self.answer(
            &format!("POST /api/{operation}"),
            "Host: HOST\r\nAuthorization: Bearer TOKEN",
            &request.to_string(),
        );
        answer.split_once("\r\n\r\n").unwrap().1.parse().unwrap()
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).ok();
    }
}

#[test]
fn only_the_token_from_this_machine_and_origin_gets_in() {
    let world = World::new();
    let [alice] = world.agents(["alice"]);
    let page = Page::open(&alice, &["--allow-origin", "HTTP://localhost:5173/"]);
    assert!(page.host.starts_with("127.0.0.1:"));
    let cases = [
        ("GET /?token=TOKEN", "Host: HOST", "200"),
        ("GET /?token=TOKEN", "Host: localhost:9999", "200"),
        ("GET /", "Host: HOST", "401"),
        ("GET /api/stream?token=", "Host: HOST", "401"),
        ("POST /api/say?token=TOKENx", "Host: HOST", "401"),
        ("GET /?token=TOKEN", "Host: 127.0.0.1.example.org", "403"),
        ("GET /main.js", "Host: example.org", "403"),
        ("POST /api/say?token=TOKEN", "Host: HOST\r\nOrigin: http://example.org", "403"),
        ("POST /api/say?token=TOKEN", "Host: HOST\r\nOrigin: null", "403"),
        ("POST /api/get_chat?token=TOKEN", "Host: HOST\r\nOrigin: http://HOST", "200"),
        ("POST /api/invite?token=TOKEN", "Host: HOST", "404"),
    ];
    for (request, headers, status) in cases {
        assert_eq!(&page.answer(request, headers, r#"{"body": "hello"}"#)[9..12], status, "{request} {headers}");
    }
    assert!(alice.column(&["chat"], "messages", "body").is_empty());
    assert!(
        page.answer("OPTIONS /api/say", "Host: HOST\r\nOrigin: http://localhost:5173", "")
            .contains("allow-origin: http://localhost:5173")
    );
    assert!(page.answer("GET /?token=TOKEN", "Host: HOST", "").contains("script-src 'self'"));
}

#[test]
fn it_acts_as_a_person_and_leaves_the_terminals_agent_alone() {
    let world = World::new();
    world.agents(["alice"]);
    let site = world.site("shared").with("USER", "alice");
    site.fails(1, &["ui", "--name", "alice"], "is an agent");
    site.with("BUS_SESSION", "one").fails(1, &["ui"], "an agent's session");
    let page = Page::open(&site, &[]);
    assert_eq!([&page.person, &Page::open(&site, &[]).person], ["alice-2"; 2]);
    site.with("BUS_SESSION", "one").fails(1, &["ui"], "an agent's session");
    site.ok(&["lock", "README.md"]);
    assert_eq!(
        page.call("unlock", json!({ "targets": [{ "path": "README.md" }], "force": true }))["released"][0]["owner"],
        "alice"
    );
    assert_eq!(page.call("say", json!({ "body": 7 }))["error"]["kind"], "invalid");

    let mut pushed =
        BufReader::new(page.send("GET /api/stream?token=TOKEN", "Host: HOST", "")).lines().map(Result::unwrap);
    assert!(pushed.any(|line| line == "event: events"));
    site.ok(&["say", "all", "pushed"]);
    assert!(pushed.any(|line| line.contains(r#""body":"pushed""#)));
    site.ok(&["stop"]);
    assert!(pushed.any(|line| line == "event: problem"));
    pushed.for_each(drop);
    assert_eq!(site.running_pid(), None);
}

#[test]
fn every_operation_in_the_schema_is_served() {
    let world = World::new();
    let [alice] = world.agents(["alice"]);
    let (page, schema) = (Page::open(&alice, &[]), alice.json(&["schema"]));
    for name in schema["properties"]["operations"]["properties"].as_object().unwrap().keys() {
        let answer = page.call(name, json!({})).to_string();
        assert!(!answer.contains("no operation") && !answer.contains("cannot read the request"), "{name}: {answer}");
    }
}
