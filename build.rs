//! Links `bus` so that it starts almost as fast as an empty program.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A position-independent executable must patch some 30,000 pointers in the node's code before
    // `main`, on every command, and that took longer than the command itself.
    if std::env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // With the unwinder linked in, the C library is the only one left to load.
        println!("cargo::rustc-link-arg-bins=-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state");
    }
}
