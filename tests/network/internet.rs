//! The bridge as the internet, with servers on it and homes behind routers.

use crate::support::namespaces::{machine, plug_in, shell};
use crate::support::{Site, World};

pub enum Nat {
    /// Keeps a port's number, as most home routers do.
    Plain,
    /// Takes a new port for each destination, which defeats hole punching.
    Random,
}

/// A machine with the public address 203.0.113.`number`.
pub fn server(world: &World, name: &str, number: u8) -> Site {
    let site = machine(world, name);
    plug_in(name, &format!("203.0.113.{number}"));
    site
}

/// A machine at 192.168.`number`.2, behind the router `r{name}` at 203.0.113.`number`.
pub fn home(world: &World, name: &str, number: u8, nat: Nat) -> Site {
    let site = machine(world, name);
    shell(&format!("ip netns add r{name}"));
    plug_in(&format!("r{name}"), &format!("203.0.113.{number}"));
    let ports = if matches!(nat, Nat::Random) { "fully-random" } else { "" };
    shell(&format!(
        "ip -n r{name} link add inside type veth peer name eth0 netns {name}
         ip -n r{name} addr add 192.168.{number}.1/24 dev inside; ip -n r{name} link set inside up
         ip -n {name} addr add 192.168.{number}.2/24 dev eth0; ip -n {name} link set eth0 up
         ip -n {name} route add default via 192.168.{number}.1
         ip netns exec r{name} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
         ip netns exec r{name} nft 'add table ip router
           add chain ip router out {{ type nat hook postrouting priority 100; }}
           add rule ip router out oifname eth0 masquerade {ports}
           add chain ip router in {{ type filter hook input priority 0; }}
           add rule ip router in iifname eth0 drop'"
    ));
    site
}

/// Moves a home's machine to another address, as a change of Wi-Fi does.
pub fn move_inside(name: &str, number: u8) {
    shell(&format!(
        "ip -n {name} addr flush dev eth0; ip -n {name} addr add 192.168.{number}.77/24 dev eth0
         ip -n {name} route add default via 192.168.{number}.1"
    ));
}

pub fn readdress(name: &str, address: &str) {
    shell(&format!("ip -n {name} addr flush dev eth0; ip -n {name} addr add {address}/24 dev eth0"));
}

/// Serves `https://203.0.113.{number}/bus` from the server `name`, passing WebSocket on to a port on its
/// loopback. Returns the certificate to trust.
pub fn https_proxy(world: &World, name: &str, number: u8, port: u16) -> String {
    let dir = world.root.join(format!("proxy-{name}")).display().to_string();
    std::fs::create_dir(&dir).unwrap();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {dir};")).concat();
    let config = format!(
        "user root; pid {dir}/pid; events {{}} http {{ access_log off; {temporary} server {{
           listen 443 ssl; ssl_certificate {dir}/cert; ssl_certificate_key {dir}/key;
           location /bus {{ proxy_pass http://127.0.0.1:{port}; proxy_http_version 1.1;
             proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; }} }} }}"
    );
    std::fs::write(format!("{dir}/nginx.conf"), config).unwrap();
    shell(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy -keyout {dir}/key -out {dir}/cert \
           -addext subjectAltName=IP:203.0.113.{number} -addext basicConstraints=critical,CA:FALSE 2>/dev/null
         ip netns exec {name} nginx -e {dir}/log -c {dir}/nginx.conf"
    ));
    format!("{dir}/cert")
}
