//! What the device owns in one context: streams, events and a staging buffer.

use crate::driver::{Driver, Failure, Handle};

/// The size of the staging buffer.
pub const STAGING: u64 = 4 << 20;
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;
const MAPPED: u32 = 2;

/// Makes a context current until it is dropped.
pub struct Current<'a>(&'a Driver);

impl<'a> Current<'a> {
    pub fn push(driver: &'a Driver, context: Handle) -> Result<Current<'a>, Failure> {
        // SAFETY: the device's owner keeps the context alive while the device is in it.
        unsafe { driver.cuCtxPushCurrent_v2(context) }.map(|()| Current(driver))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: it undoes the push.
        let _ = unsafe { self.0.cuCtxPopCurrent_v2(&mut 0) };
    }
}

/// All methods need its context to be current.
#[derive(Default)]
pub struct Session {
    pub context: Handle,
    pub stream: Handle,
    events: [Handle; 2],
    /// Streams that work beside the main one, each with an event that orders the two.
    sides: Vec<[Handle; 2]>,
    /// Pinned host memory, which the GPU sees at the same address.
    staging: u64,
    /// How much of it work in flight may still use.
    staged: u64,
    /// The device's latest call was a wait for all work.
    pub is_idle: bool,
}

impl Session {
    pub fn open(driver: &Driver, context: Handle) -> Result<Session, Failure> {
        let mut session = Session { context, ..Session::default() };
        // SAFETY: these only write their results.
        let mut create = || unsafe {
            // A stream that doesn't block can work while the program captures a graph.
            driver.cuStreamCreate(&mut session.stream, NON_BLOCKING)?;
            session.events.iter_mut().try_for_each(|event| driver.cuEventCreate(event, 0))?;
            driver.cuMemHostAlloc(&mut session.staging, STAGING, MAPPED)
        };
        create().inspect_err(|_| session.close(driver))?;
        Ok(session)
    }

    pub fn wait(&mut self, driver: &Driver) -> Result<(), Failure> {
        // SAFETY: the stream is ours.
        unsafe { driver.cuStreamSynchronize(self.stream) }.map(|()| self.staged = 0)
    }

    /// Room for at most [`STAGING`] bytes, for one operation that is put on the stream next.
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

    /// Until there are `count`.
    fn add_sides(&mut self, driver: &Driver, count: usize) -> Result<(), Failure> {
        while self.sides.len() < count {
            let [mut stream, mut event] = [0; 2];
            // SAFETY: these only write their results.
            unsafe {
                driver.cuStreamCreate(&mut stream, NON_BLOCKING)?;
                driver.cuEventCreate(&mut event, NO_TIMING)?;
            }
            self.sides.push([stream, event]);
        }
        Ok(())
    }

    /// Offers `enqueue` an empty one of `lanes` streams, and tells it how many are at work. If it
    /// declines or none is empty, the one that has worked longest is waited for. All have ended at
    /// the return, even if a call fails.
    pub fn relay<E: From<Failure>>(
        &mut self,
        driver: &Driver,
        lanes: usize,
        mut enqueue: impl FnMut(usize, Handle) -> Result<bool, E>,
    ) -> Result<(), E> {
        self.add_sides(driver, lanes)?;
        self.wait(driver)?;
        let stream = |turn: usize| self.sides[turn % lanes][0];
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
        let Some(others) = count.checked_sub(1) else { return Ok(()) };
        self.add_sides(driver, others)?;
        // SAFETY: the streams and the events are ours.
        unsafe {
            let sides = &self.sides[..others];
            for &[stream, event] in sides {
                driver.cuEventRecord(event, self.stream)?;
                driver.cuStreamWaitEvent(stream, event, 0)?;
            }
            let streams = [self.stream].into_iter().chain(sides.iter().map(|&[stream, _]| stream));
            let enqueued =
                streams.enumerate().try_for_each(|(index, stream)| enqueue(index, stream));
            for &[stream, event] in sides {
                driver.cuEventRecord(event, stream)?;
                driver.cuStreamWaitEvent(self.stream, event, 0)?;
            }
            enqueued
        }
    }

    /// Failures are ignored: after a fault, everything fails and goes with the context.
    pub fn close(&mut self, driver: &Driver) {
        // SAFETY: the handles are ours or null, and the wait ends all use of them.
        unsafe {
            if self.stream != 0 {
                let _ = self.wait(driver);
                let _ = driver.cuStreamDestroy_v2(self.stream);
            }
            for [stream, event] in self.sides.drain(..) {
                let _ = driver.cuStreamDestroy_v2(stream);
                let _ = driver.cuEventDestroy_v2(event);
            }
            self.events.iter().for_each(|&event| drop(driver.cuEventDestroy_v2(event)));
            let _ = driver.cuMemFreeHost(self.staging);
        }
    }
}
