//! No bytes from the network may crash a node or admit their sender.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| meshbus_net::fuzz_frames(bytes));
