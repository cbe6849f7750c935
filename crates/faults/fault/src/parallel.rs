//! Spreads the host's work on many trials over its cores. This crate is part of the shim, which has no thread pool.

use std::sync::Mutex;

/// With fewer trials than this, a thread takes longer to start than to do their work.
pub const TRIALS_PER_THREAD: usize = 2048;

/// Gives `work` of each item, in their order, from at most this many threads. The caller's is one of them.
pub fn in_parallel<T: Send, R: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let items = Vec::from_iter(items);
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    let (threads, waiting) =
        (threads.min(items.len()), Mutex::new(items.into_iter().zip(&mut results)));
    let next = || waiting.lock().expect("no work is done under the lock").next();
    let run = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| drop(scope.spawn(run)));
        run()
    });
    results.into_iter().flatten().collect()
}
