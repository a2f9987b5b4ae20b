//! Hosts in network namespaces on one bridge, inside a namespace that nothing can leave.

use std::process::Command;

use super::{BUS, Site, World, eventually};

const INSIDE: &str = "BUS_TEST_IN_NAMESPACE";

pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Whether this process is one that [`again`] started, in which case it sets up the bridge.
pub fn enter() -> bool {
    let bridge = "mkdir -p /run/netns; mount -t tmpfs none /run/netns; ip link set lo up; ip link add lan type bridge; ip link set lan up";
    std::env::var_os(INSIDE).inspect(|_| shell(bridge)).is_some()
}

/// This program, in fresh network, mount and process namespaces, which end with it.
pub fn again() -> Command {
    let mut again = Command::new("unshare");
    again.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]).env(INSIDE, "1");
    // The shell is process 1, so that the nodes, which are orphans, are reaped.
    again.args(["sh", "-c", "\"$@\"; exit $?", "sh"]).arg(std::env::current_exe().unwrap());
    again
}

/// Runs the calling test again in namespaces.
pub fn in_namespaces(test: impl FnOnce()) {
    if enter() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output = again().args(["--ignored", "--exact", "--nocapture", &name]).output().unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"));
}

/// A clone on a machine of its own, which is the network namespace `name`.
pub fn machine(world: &World, name: &str) -> Site {
    shell(&format!("ip netns add {name}; ip -n {name} link set lo up"));
    let mut site = world.stranger(name).with("BUS_BIND", "0.0.0.0");
    site.program = world.root.join(format!("bus-{name}"));
    // Written by a shell, so that no other thread's child can inherit it open for writing.
    shell(&format!(
        "printf '#!/bin/sh\\nexec nsenter --net=/run/netns/{name} {BUS} \"$@\"\\n' > {0}; chmod +x {0}",
        site.program.display()
    ));
    site
}

/// Gives the namespace `name` an interface `eth0` on the bridge, with `address`.
pub fn plug_in(name: &str, address: &str) {
    shell(&format!(
        "ip link add v{name} type veth peer name eth0 netns {name}; ip link set v{name} master lan up
         ip -n {name} addr add {address}/24 dev eth0; ip -n {name} link set eth0 up"
    ));
}

/// One clone on each of `N` machines, joined into a bus, with agents `agent0` and on.
pub fn hosts<const N: usize>(world: &World) -> [Site; N] {
    let sites: [Site; N] = std::array::from_fn(|host| {
        let site = machine(world, &format!("h{host}"));
        plug_in(&format!("h{host}"), &format!("10.77.0.{}", host + 1));
        shell(&format!(
            "ip netns exec h{host} nft 'add table ip cuts; add chain ip cuts input {{ type filter hook input priority 0; }}'"
        ));
        site
    });
    sites[0].ok(&["join", "--name", "agent0"]);
    for (host, site) in sites.iter().enumerate().skip(1) {
        site.ok(&["join", &sites[0].ticket(), "--name", &format!("agent{host}")]);
    }
    eventually("all vote", || !sites[0].column(&["peers"], "nodes", "role").contains(&"learner".into()));
    sites
}

/// Drops what `to` receives from `from`.
pub fn cut(from: usize, to: usize) {
    shell(&format!("ip netns exec h{to} nft add rule ip cuts input ip saddr 10.77.0.{} drop", from + 1));
}

pub fn heal(hosts: usize) {
    (0..hosts).for_each(|host| shell(&format!("ip netns exec h{host} nft flush chain ip cuts input")));
}

/// Puts a wire with `options` for vde's wirefilter, in each direction, between a host and the bridge.
pub fn impair(world: &World, host: usize, options: &str) {
    let dir = world.root.join(format!("vde{host}")).display().to_string();
    shell(&format!(
        "ip tuntap add a{host} mode tap; ip tuntap add b{host} mode tap; ip link add own{host} type bridge
         ip link set own{host} up; ip link set a{host} master own{host} up; ip link set b{host} master lan up
         vde_switch --daemon --hub --tap a{host} --sock {dir} </dev/null >{dir}.log 2>&1
         setsid -f sh -c 'sleep infinity | wirefilter -v {dir}:tap://b{host} {options}' </dev/null >>{dir}.log 2>&1
         ip link set vh{host} master own{host}"
    ));
}
