//! Ends a client's call from another thread.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// Makes a client hang up, which ends a wait and gives up its place in a queue. The client then refuses further calls.
#[derive(Clone, Default)]
pub struct Interrupter(Arc<Mutex<(bool, Option<UnixStream>)>>);

impl Interrupter {
    pub fn interrupt(&self) {
        let (interrupted, connection) = &mut *self.0.lock();
        *interrupted = true;
        connection.take().map(|stream| stream.shutdown(Shutdown::Both));
    }

    pub fn has_interrupted(&self) -> bool {
        self.0.lock().0
    }

    /// Notes the connection that is about to be used.
    pub(super) fn watch(&self, stream: &UnixStream) -> Result<()> {
        let (interrupted, connection) = &mut *self.0.lock();
        *connection = stream.try_clone().ok().filter(|_| !*interrupted);
        let hint = "it may have taken effect; `bus status` shows";
        if *interrupted { Err(Error::new(ErrorKind::Timeout, "the call was cancelled", hint)) } else { Ok(()) }
    }
}
