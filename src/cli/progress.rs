//! A bar on the terminal while the node fetches the history, or moves carried work.

use std::io::IsTerminal;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::api::{GetProgress, Progress, Share};
use crate::{Client, Result};

/// Work that is quicker than this shows no bar.
const LOOK_EVERY: Duration = Duration::from_millis(150);
/// A first sync that stands still this long is left to go on by itself.
const STALLED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Watched {
    FirstSync,
    Transfer,
}

fn bar(watched: Watched) -> ProgressBar {
    let template = match watched {
        Watched::FirstSync => "Fetching the history {wide_bar} {human_pos}/{human_len} records",
        Watched::Transfer => "Copying the work {wide_bar} {bytes}/{total_bytes} ({bytes_per_sec})",
    };
    ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_finish(ProgressFinish::AndClear)
}

/// Runs `work`. At a terminal, a first sync is then seen to its end, so that the next command has the whole history.
pub fn showing<T>(watched: Watched, bus: &mut Client, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
    if !std::io::stderr().is_terminal() {
        return work(bus);
    }
    let (mut observer, (finished, finishing)) = (bus.twin(), channel());
    let watch = move || {
        let (mut shown, mut moved, mut is_over) = (None::<ProgressBar>, Instant::now(), false);
        loop {
            match finishing.recv_timeout(LOOK_EVERY) {
                Ok(()) => is_over = true,
                Err(RecvTimeoutError::Disconnected) if !is_over || watched == Watched::Transfer => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(LOOK_EVERY),
                Err(RecvTimeoutError::Timeout) => {}
            }
            let progress = observer.is_node_running().then(|| observer.call(GetProgress {}).ok()).flatten();
            let share =
                progress.map(|Progress { history, work }| if watched == Watched::FirstSync { history } else { work });
            match share.filter(|share| share.done < share.total) {
                Some(Share { done, total }) if !is_over || moved.elapsed() < STALLED => {
                    let bar = shown.get_or_insert_with(|| bar(watched));
                    moved = if bar.position() == done { moved } else { Instant::now() };
                    bar.set_length(total);
                    bar.set_position(done);
                }
                _ if is_over => return,
                _ => {}
            }
        }
    };
    let watcher = std::thread::spawn(watch);
    let outcome = work(bus).inspect(|_| finished.send(()).unwrap_or_default());
    drop(finished);
    watcher.join().ok();
    outcome
}
