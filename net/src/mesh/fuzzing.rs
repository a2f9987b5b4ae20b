//! The fuzzer's way in to the frame parsers, which are private.

use futures::executor::block_on;

use super::gate::Access;
use super::join::{Application, Request};
use super::link::Hello;
use super::news::News;
use super::{Refusal, Welcome};
use crate::codec::{decode, read_frame};
use crate::{Admission, PublicKey};

/// Reads `bytes` as a stream of frames, and as the payload of every kind of frame.
pub fn fuzz_frames(bytes: &[u8]) {
    let mut stream = bytes;
    while let Ok((_, payload)) = block_on(read_frame(&mut stream, 1 << 20)) {
        assert!(payload.len() < bytes.len());
    }
    if let Ok(Request::Introduce { bus, chain }) = decode(bytes) {
        let mut relay = Access { takes_first: true, ..Access::default() };
        assert!(relay.introduce(bus, chain.first().map_or(PublicKey([0; 32]), |first| first.key), chain).is_err());
    }
    if let Ok(News { book: Some(mut book), .. }) = decode(bytes) {
        book.relays.merge(&book.relays.clone());
        book.relays.iter().for_each(|relay| drop(relay.to_string()));
    }
    decode::<Application>(bytes).ok();
    decode::<Hello>(bytes).ok();
    decode::<Result<Welcome, Refusal>>(bytes).ok();
    decode::<Result<Vec<Admission>, Refusal>>(bytes).ok();
    crate::consensus::fuzz_frame(bytes);
}
