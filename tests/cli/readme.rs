//! Runs the `bus` commands of both READMEs as they are written. `tests/install` runs the `cargo` ones.

use crate::support::{World, finish};

#[test]
fn the_readmes_commands_work() {
    for readme in [include_str!("../../README.md"), include_str!("../../README.zh.md")] {
        let world = World::new();
        let clones = ["first", "second"].map(|name| world.stranger(name));
        world.site("home").write(".claude/settings.json", "{}");
        let blocks = readme.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
        let (mut ticket, mut ran) = (String::new(), 0);
        // The first block of them is for the first machine, and the rest for the second.
        for (nth, block) in blocks.filter(|block| block.starts_with("bus ")).enumerate() {
            let clone = &clones[nth.min(1)];
            for line in block.lines() {
                let words = shlex::split(&line.replace("TICKET", &ticket)).unwrap();
                let mut child = clone.program(&clone.program).args(&words[1..]).spawn().unwrap();
                if words[1] == "ui" {
                    let link = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()))
                        .next()
                        .unwrap()
                        .unwrap();
                    assert_eq!(ureq::get(&link).call().unwrap().status(), 200);
                    child.kill().unwrap();
                }
                let done = finish(child);
                assert!(done.code == 0 || words[1] == "ui", "{line}: {done:?}");
                ticket = if words[1] == "invite" { done.out.trim().into() } else { ticket };
                ran += 1;
            }
        }
        assert!(ran >= 6 && clones[0].sees(&["locks"], "bob").contains("src/auth/"));
    }
}
