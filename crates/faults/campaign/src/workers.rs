//! Runs batches of trials on all machines, while the calling thread stores the results.

mod passes;

use crate::runner::TrialRunner;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use warpguard_error::Result;
use warpguard_fault::{BlockReplay, Views};
use warpguard_replay::Machine;
use warpguard_results::{Draw, Trial};

/// Results wait at most this long before they are stored.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// The most results in one message from a worker.
const TRIALS_PER_MESSAGE: usize = 2048;
/// The most messages that may be on their way. Their results are stored together.
const QUEUED_MESSAGES: usize = 32;
/// More threads than this would only wait for the one that stores the results.
const MOST_HOST_THREADS: usize = 8;

/// A machine that runs trials on a thread of its own.
pub struct Worker<'s> {
    pub machine: Machine<'s>,
    /// `None` if this worker replays only whole launches.
    pub block_replay: Option<BlockReplay>,
    /// The views, and for each launch whether its trials are to use them.
    views: Option<(Views, Vec<bool>)>,
    /// The most trials that it takes for its next sweep.
    sweep_size: usize,
}

impl<'s> Worker<'s> {
    /// `workers` is the number of them all.
    pub fn new(runner: &TrialRunner<'s>, mut machine: Machine<'s>, workers: usize) -> Result<Self> {
        let views =
            runner.set_up_views(&machine, workers).zip(Some(runner.launches_for_views(&machine)));
        let views = views.filter(|(_, launches)| launches.contains(&true));
        let threads = host_threads(runner, workers);
        let block_replay = runner.set_up_block_replay(&mut machine, views.is_some(), threads)?;
        Ok(Worker { machine, block_replay, views, sweep_size: TRIALS_PER_MESSAGE })
    }

    fn has_view_for(&self, launch: usize) -> bool {
        self.views.as_ref().is_some_and(|(_, launches)| launches[launch])
    }
}

/// The threads on which each worker does the host's work. With two, one works while the other waits for the device.
fn host_threads(runner: &TrialRunner, workers: usize) -> usize {
    (runner.threads / workers).clamp(runner.threads.min(2), MOST_HOST_THREADS)
}

/// A finished trial, with its number.
pub type NumberedTrial = (u64, Trial);

/// What the workers tell the calling thread.
enum Message {
    Done(Vec<NumberedTrial>),
    /// A batch has begun, so the next can be drawn.
    Begun,
}

/// What the threads of the workers share.
struct WorkerPool<'a, 's> {
    runner: &'a TrialRunner<'s>,
    results: mpsc::SyncSender<Message>,
    /// Set when the calling thread takes no more results.
    stopped: &'a AtomicBool,
    host_threads: usize,
}

/// Runs each batch of draws, and passes the finished trials to `keep`. What was finished before an
/// error is kept too.
pub fn run<'s>(
    runner: &TrialRunner<'s>,
    workers: &mut [Worker<'s>],
    mut batches: impl Iterator<Item = Result<Vec<Draw>>>,
    mut keep: impl FnMut(Vec<Vec<NumberedTrial>>) -> Result<()>,
) -> Result<()> {
    let ((results, finished), (batch_sender, batch_receiver)) =
        (mpsc::sync_channel(QUEUED_MESSAGES), mpsc::channel());
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let pool = WorkerPool {
            runner,
            results,
            stopped,
            host_threads: host_threads(runner, workers.len()),
        };
        let work = scope.spawn(move || {
            batch_receiver.into_iter().try_for_each(|draws| pool.batch(workers, draws))
        });
        let mut batch_sender = Some(batch_sender);
        let send_batch = || {
            match batches.next().transpose()? {
                Some(batch) => _ = batch_sender.as_ref().map(|sender| sender.send(batch)),
                None => batch_sender = None,
            }
            Ok(())
        };
        let kept = gather(finished, send_batch, &mut keep);
        stopped.store(true, Relaxed);
        drop(batch_sender);
        kept.and(work.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Receives results and passes them to `keep` in groups, until the workers are done. `send_batch`
/// hands them the next batch.
fn gather(
    finished: mpsc::Receiver<Message>,
    mut send_batch: impl FnMut() -> Result<()>,
    keep: &mut impl FnMut(Vec<Vec<NumberedTrial>>) -> Result<()>,
) -> Result<()> {
    send_batch()?;
    loop {
        let (deadline, mut pending, mut trials) = (Instant::now() + FLUSH_EVERY, Vec::new(), 0);
        let last = loop {
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.filter(|_| trials < QUEUED_MESSAGES * TRIALS_PER_MESSAGE);
            match left
                .map_or(Err(mpsc::RecvTimeoutError::Timeout), |time| finished.recv_timeout(time))
            {
                Ok(Message::Done(group)) => {
                    trials += group.len();
                    pending.push(group)
                }
                other => break other,
            }
        };
        if matches!(last, Ok(Message::Begun)) {
            send_batch()?;
        }
        if !pending.is_empty() {
            keep(pending)?;
        }
        if matches!(last, Err(mpsc::RecvTimeoutError::Disconnected)) {
            return Ok(());
        }
    }
}
