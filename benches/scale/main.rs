//! Tries `bus` at its largest: many nodes, a slow link, a year of history, a long run, and each limit.
//! It needs Linux, root, `faketime`, and what the fault tests need: `cargo bench --bench scale [-- PART…]`.

mod clock;
mod distance;
mod limits;
mod size;
mod soak;
#[allow(dead_code)]
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "../timing/mod.rs"]
mod timing;
mod year;

use support::namespaces;

fn main() {
    let parts: [(&str, fn()); 5] = [
        ("size", size::run),
        ("distance", distance::run),
        ("limits", limits::run),
        ("year", year::run),
        ("soak", soak::run),
    ];
    let is_inside = namespaces::enter();
    for (name, part) in timing::chosen(parts) {
        if is_inside { part() } else { assert!(namespaces::again().arg(name).status().unwrap().success(), "{name}") }
    }
}
