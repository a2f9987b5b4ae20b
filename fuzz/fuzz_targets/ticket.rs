//! Whatever parses as a ticket or an address must print as something that parses the same.

#![no_main]

use data_encoding::BASE32_NOPAD;
use meshbus_net::{Host, RelayAddress, Ticket};
use sha2::{Digest, Sha256};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let typed = String::from_utf8_lossy(bytes);
    // With a true checksum, or the fuzzer would never get past it.
    let summed = format!("bus1{}", BASE32_NOPAD.encode(&[bytes, &Sha256::digest(bytes)[..4]].concat()));
    for ticket in [&*typed, &summed].into_iter().filter_map(|text| text.parse::<Ticket>().ok()) {
        assert!(ticket.to_string().parse::<Ticket>().unwrap() == ticket);
    }
    if let Ok(relay) = typed.parse::<RelayAddress>() {
        assert_eq!(relay.to_string().parse::<RelayAddress>().unwrap(), relay);
    }
    if let Ok(host) = typed.parse::<Host>() {
        assert_eq!(host.address(1).to_string().parse().ok(), Some(host.address(1)));
    }
});
