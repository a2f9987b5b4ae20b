//! Moves the wall clock of running nodes, with libfaketime.

use crate::support::{Site, World};
use crate::timing::time;

pub fn set(world: &World, months_ago: usize) {
    world.site("").write("clock.new", format!("-{}d", months_ago * 31));
    std::fs::rename(world.root.join("clock.new"), world.root.join("clock")).unwrap();
}

/// A clone whose node looks once a second at what [`set`] has said.
pub fn clone_repo(world: &World, name: &str) -> Site {
    let site = world.clone_repo(name);
    let library = time(site.program("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]), 0).1.stdout;
    site.with("LD_PRELOAD", String::from_utf8(library).unwrap().trim())
        .with("FAKETIME_TIMESTAMP_FILE", world.root.join("clock").to_str().unwrap())
        .with("FAKETIME_CACHE_DURATION", "1")
        .with("FAKETIME_DONT_FAKE_MONOTONIC", "1")
}

pub fn mesh<const N: usize>(world: &World, names: [&str; N]) -> [Site; N] {
    World::join_up(names.map(|name| clone_repo(world, name)), names)
}
