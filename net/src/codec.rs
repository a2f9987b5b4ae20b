//! How values are written on the wire and in the Raft log: MessagePack with field names, so that
//! a later version can add fields.

use std::io;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("plain data always encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Appends a frame: the payload's length, a tag, then the payload.
pub(crate) fn put_frame(buffer: &mut Vec<u8>, tag: u8, payload: &[u8]) {
    buffer.extend_from_slice(&(payload.len() as u32).to_be_bytes());
    buffer.push(tag);
    buffer.extend_from_slice(payload);
}

/// Memory follows the bytes that really arrive, not the length that the sender claims.
pub(crate) async fn read_frame(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    stream.read_exact(&mut header).await?;
    let [a, b, c, d, tag] = header;
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if length > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {length} bytes is too large")));
    }
    let mut payload = Vec::with_capacity(length.min(1 << 16));
    if stream.take(length as u64).read_to_end(&mut payload).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((tag, payload))
}

pub(crate) async fn write_value(stream: &mut (impl AsyncWrite + Unpin), value: &impl Serialize) -> io::Result<()> {
    let mut buffer = Vec::new();
    put_frame(&mut buffer, 0, &encode(value));
    stream.write_all(&buffer).await?;
    stream.flush().await
}

pub(crate) async fn read_value<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    decode(&read_frame(stream, limit).await?.1)
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn frames_past_the_limit_or_cut_short_are_errors() {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, 7, b"hello");
        assert_eq!(block_on(read_frame(&mut &bytes[..], 5)).unwrap(), (7, b"hello".to_vec()));
        assert_eq!(block_on(read_frame(&mut &bytes[..], 4)).unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(block_on(read_frame(&mut &bytes[..8], 5)).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
