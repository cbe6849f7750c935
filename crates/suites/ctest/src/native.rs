//! Runs cases in the host compiler's build, through `c/server.c`.

use crate::engine::{BatchOutcomes, Engine};
use crate::outcome::{EXCERPT, Ending, Limits, Outcome};
use crate::{Batch, Error, Result};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Converts the limit on steps to a time: a case gets a second for each this many steps, and one
/// second more.
const STEPS_A_SECOND: u64 = 200_000_000;

/// The native build, with a server process for each thread.
pub(crate) struct Native {
    servers: Vec<Server>,
    limits: Limits,
}

struct Server {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Native {
    /// Starts the servers. Cases run in the program's folder, with no environment.
    pub fn start(program: &Path, threads: usize, limits: Limits) -> Result<Native> {
        let start = |_| {
            let mut command = Command::new(program);
            command.current_dir(program.parent().unwrap_or(program)).env_clear();
            let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            Ok(Server {
                answers: BufReader::new(process.stdout.take().expect("it is piped")),
                process,
            })
        };
        let servers = (0..threads).map(start).collect::<io::Result<_>>().map_err(failed)?;
        Ok(Native { servers, limits })
    }

    pub fn outcomes(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        let (next, limits) = (&AtomicUsize::new(0), &self.limits);
        let work = |server: &mut Server| {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let cases = indices.map_while(|at| Some((at, batch.cases.get(at)?)));
            cases.map(|(at, case)| Ok((at, server.run(batch.input(case), limits)?))).collect()
        };
        let parts: io::Result<Vec<Vec<_>>> = std::thread::scope(|scope| {
            let workers: Vec<_> =
                self.servers.iter_mut().map(|server| scope.spawn(|| work(server))).collect();
            workers.into_iter().map(|worker| worker.join().expect("it doesn't panic")).collect()
        });
        let mut all: Vec<_> = parts.map_err(failed)?.into_iter().flatten().collect();
        all.sort_unstable_by_key(|(at, _)| *at);
        Ok(all.into_iter().map(|(_, outcome)| outcome).collect())
    }
}

fn failed(cause: io::Error) -> Error {
    Error::Target(format!("the process that runs native cases has failed: {cause}"))
}

impl Engine for Native {
    fn batch_size(&self) -> usize {
        256.max(8 * self.servers.len())
    }

    fn run(
        &mut self,
        batches: &mut dyn Iterator<Item = Batch>,
        _: &AtomicUsize,
        sink: &mut dyn FnMut(BatchOutcomes) -> Result<()>,
    ) -> Result<()> {
        for batch in batches {
            let outcomes = self.outcomes(&batch)?;
            sink(BatchOutcomes { batch: batch.into(), first: 0, outcomes })?;
        }
        Ok(())
    }
}

impl Server {
    fn run(&mut self, (args, stdin): (&[u8], &[u8]), limits: &Limits) -> io::Result<Outcome> {
        let millis = (1000 + limits.steps / (STEPS_A_SECOND / 1000)).min(u32::MAX.into()) as u32;
        let words =
            [args.len() as u32, stdin.len() as u32, limits.output, millis].map(u32::to_le_bytes);
        let requests = self.process.stdin.as_mut().expect("it is piped");
        requests.write_all(&[words.as_flattened(), args, stdin].concat())?;
        let status = ExitStatus::from_raw(self.word()? as i32);
        let (mut stdout, mut stderr, results) = (self.bytes()?, self.bytes()?, self.bytes()?);
        let crashed = |reason: &str| Ending::Crashed(reason.into());
        let ending = match status.signal() {
            None => Ending::Exited(status.code().unwrap_or_default() as u8),
            Some(libc::SIGPROF | libc::SIGALRM) => Ending::TimedOut(format!(
                "still running after {millis} ms; if it does end, raise --max-steps"
            )),
            Some(libc::SIGXFSZ) => limits.too_much_output(),
            Some(libc::SIGABRT) => crashed("abort"),
            Some(libc::SIGFPE) => crashed("division by zero, or of the lowest integer by -1"),
            Some(libc::SIGSEGV | libc::SIGBUS) => crashed("a bad access, or stack overflow"),
            Some(_) => crashed(&status.to_string()),
        };
        if matches!(status.signal(), Some(libc::SIGPROF | libc::SIGALRM | libc::SIGXFSZ)) {
            [stdout, stderr] =
                [stdout, stderr].map(|stream| stream[..stream.len().min(EXCERPT)].to_vec());
        }
        Ok(Outcome { ending, stdout, stderr, results })
    }

    fn word(&mut self) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.answers.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.word()? as usize];
        self.answers.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
