//! What the device owns in one context: streams, events and a staging buffer.

use crate::driver::{Driver, Failure, Handle};
use crate::sets::Sets;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CUevent_flags, CUstream_flags};

/// The size of the staging buffer.
pub const STAGING: u64 = 4 << 20;
pub const NON_BLOCKING: u32 = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
pub const NO_TIMING: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

/// Makes a context current until it is dropped.
pub struct CurrentContext<'a>(Option<&'a Driver>);

impl<'a> CurrentContext<'a> {
    pub fn push(driver: &'a Driver, context: Handle) -> Result<CurrentContext<'a>, Failure> {
        if driver.current_context() == context {
            return Ok(CurrentContext(None));
        }
        // SAFETY: the device's owner keeps the context alive while the device is in it.
        unsafe { driver.cuCtxPushCurrent_v2(context) }.map(|()| CurrentContext(Some(driver)))
    }
}

impl Drop for CurrentContext<'_> {
    fn drop(&mut self) {
        // SAFETY: it undoes the push.
        self.0.map(|driver| unsafe { driver.cuCtxPopCurrent_v2(&mut 0) });
    }
}

/// The device's resources in one context. All methods need that context to be current.
#[derive(Default)]
pub struct Session {
    pub context: Handle,
    /// The main stream.
    pub stream: Handle,
    /// The start and the end of the timer.
    events: [Handle; 2],
    /// Streams that work beside the main one, each with an event that orders the two.
    side_streams: Vec<[Handle; 2]>,
    /// Pinned host memory, which the GPU sees at the same address.
    staging: u64,
    /// How many bytes of `staging` unfinished work may still use.
    staged: u64,
    /// Whether the device's latest call was a wait for all work.
    pub is_idle: bool,
    pub sets: Sets,
    /// The executable graphs, by their ID. One that has been freed is null.
    pub graphs: Vec<Handle>,
}

impl Session {
    pub fn open(driver: &Driver, context: Handle) -> Result<Session, Failure> {
        let mut session = Session { context, ..Session::default() };
        // SAFETY: these only write their results.
        let mut create = || unsafe {
            // A stream that doesn't block can work while the program captures a graph.
            driver.cuStreamCreate(&mut session.stream, NON_BLOCKING)?;
            session.events.iter_mut().try_for_each(|event| driver.cuEventCreate(event, 0))?;
            driver.cuMemHostAlloc(&mut session.staging, STAGING, CU_MEMHOSTALLOC_DEVICEMAP)
        };
        create().inspect_err(|_| session.close(driver))?;
        Ok(session)
    }

    /// Waits for the main stream, after which the whole staging buffer is free.
    pub fn wait(&mut self, driver: &Driver) -> Result<(), Failure> {
        // SAFETY: the stream is ours.
        unsafe { driver.cuStreamSynchronize(self.stream) }.map(|()| self.staged = 0)
    }

    /// Reserves `len` bytes of the staging buffer, at most [`STAGING`], and returns their address.
    /// They are for the one operation that is put on the stream next.
    pub fn stage(&mut self, driver: &Driver, len: u64) -> Result<u64, Failure> {
        if self.staged + len > STAGING {
            self.wait(driver)?;
        }
        let address = self.staging + self.staged;
        self.staged += len.next_multiple_of(64);
        Ok(address)
    }

    /// Waits for what `enqueue` puts on the stream, and gives its time on the GPU in nanoseconds.
    pub fn time<E: From<Failure>>(
        &mut self,
        driver: &Driver,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<u64, E> {
        self.start_timer(driver)?;
        enqueue()?;
        Ok(self.stop_timer(driver)?)
    }

    pub fn start_timer(&self, driver: &Driver) -> Result<(), Failure> {
        // SAFETY: the stream and the event are ours.
        unsafe { driver.cuEventRecord(self.events[0], self.stream) }
    }

    pub fn stop_timer(&mut self, driver: &Driver) -> Result<u64, Failure> {
        let ([start, end], mut millis) = (self.events, 0.0);
        // SAFETY: the stream and the events are ours.
        unsafe {
            driver.cuEventRecord(end, self.stream)?;
            self.wait(driver)?;
            driver.cuEventElapsedTime(&mut millis, start, end)?;
        }
        Ok((f64::from(millis) * 1e6) as u64)
    }

    /// Creates side streams until there are `count`.
    fn add_side_streams(&mut self, driver: &Driver, count: usize) -> Result<(), Failure> {
        while self.side_streams.len() < count {
            let [mut stream, mut event] = [0; 2];
            // SAFETY: these only write their results.
            unsafe {
                driver.cuStreamCreate(&mut stream, NON_BLOCKING)?;
                driver.cuEventCreate(&mut event, NO_TIMING)?;
            }
            self.side_streams.push([stream, event]);
        }
        Ok(())
    }

    /// Keeps up to `lanes` side streams busy. `enqueue` is given the number of busy streams and an
    /// idle one, and returns whether it has put work on that. If it hasn't, or if no stream is
    /// idle, this waits for the stream that has been busy longest. All work has ended on return,
    /// even if a call fails.
    pub fn launch_pipelined<E: From<Failure>>(
        &mut self,
        driver: &Driver,
        lanes: usize,
        mut enqueue: impl FnMut(usize, Handle) -> Result<bool, E>,
    ) -> Result<(), E> {
        self.add_side_streams(driver, lanes)?;
        self.wait(driver)?;
        let stream = |turn: usize| self.side_streams[turn % lanes][0];
        // SAFETY: the streams are ours.
        let wait = |turn| unsafe { driver.cuStreamSynchronize(stream(turn)) };
        let mut working = 0..0;
        let mut run = || loop {
            if working.len() < lanes && enqueue(working.len(), stream(working.end))? {
                working.end += 1;
            } else {
                let Some(oldest) = working.next() else { return Ok(()) };
                wait(oldest)?;
            }
        };
        let outcome = run();
        working.for_each(|turn| drop(wait(turn)));
        outcome
    }

    /// Calls `enqueue` with each index below `count` and a stream of its own. All of these streams
    /// start after the main one's work so far, and end before what it does next, even if a call
    /// fails.
    pub fn fork<E: From<Failure>>(
        &mut self,
        driver: &Driver,
        count: usize,
        mut enqueue: impl FnMut(usize, Handle) -> Result<(), E>,
    ) -> Result<(), E> {
        let streams = self.begin_fork(driver, count)?;
        let enqueued =
            streams.into_iter().enumerate().try_for_each(|(index, stream)| enqueue(index, stream));
        self.end_fork(driver, count)?;
        enqueued
    }

    /// Gives `count` streams that start after the main one's work so far. The first is the main one.
    pub fn begin_fork(&mut self, driver: &Driver, count: usize) -> Result<Vec<Handle>, Failure> {
        let others = count.saturating_sub(1);
        self.add_side_streams(driver, others)?;
        let side_streams = &self.side_streams[..others];
        for &[stream, event] in side_streams {
            // SAFETY: the streams and the events are ours.
            unsafe {
                driver.cuEventRecord(event, self.stream)?;
                driver.cuStreamWaitEvent(stream, event, 0)?;
            }
        }
        let side_streams = side_streams.iter().map(|&[stream, _]| stream);
        Ok([self.stream].into_iter().chain(side_streams).take(count).collect())
    }

    /// Makes the main stream wait for the others of [`begin_fork`](Self::begin_fork).
    pub fn end_fork(&mut self, driver: &Driver, count: usize) -> Result<(), Failure> {
        for &[stream, event] in &self.side_streams[..count.saturating_sub(1)] {
            // SAFETY: the streams and the events are ours.
            unsafe {
                driver.cuEventRecord(event, stream)?;
                driver.cuStreamWaitEvent(self.stream, event, 0)?;
            }
        }
        Ok(())
    }

    /// Frees the resources. Failures are ignored: after a kernel's fault every call fails, and the
    /// resources end with the context.
    pub fn close(&mut self, driver: &Driver) {
        // SAFETY: the handles are ours or null, and the wait ends all use of them.
        unsafe {
            if self.stream != 0 {
                let _ = self.sets.join(driver, self.stream);
                let _ = self.wait(driver);
                let graphs = self.graphs.drain(..).filter(|graph| *graph != 0);
                graphs.for_each(|graph| drop(driver.cuGraphExecDestroy(graph)));
                self.sets.close(driver);
                let _ = driver.cuStreamDestroy_v2(self.stream);
            }
            for [stream, event] in self.side_streams.drain(..) {
                let _ = driver.cuStreamDestroy_v2(stream);
                let _ = driver.cuEventDestroy_v2(event);
            }
            self.events.iter().for_each(|&event| drop(driver.cuEventDestroy_v2(event)));
            let _ = driver.cuMemFreeHost(self.staging);
        }
    }
}
