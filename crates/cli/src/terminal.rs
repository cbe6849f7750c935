//! Messages and progress on standard error, and the summary's way to standard output.

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use warpguard_campaign::Progress;
use warpguard_workflow::{Error, Observer, Result};

/// Where no one watches a bar, a line says this often how far a campaign is.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// A message on standard error. If that is closed, there is no one to tell.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Names and output of programs must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && !matches!(c, '\n' | '\t') { '\u{fffd}' } else { c })
        .collect()
}

#[derive(Default)]
pub struct Terminal {
    bar: RefCell<Option<ProgressBar>>,
    /// When the first trial began, and when progress was last logged.
    times: Cell<Option<(Instant, Instant)>>,
}

impl Terminal {
    pub fn clear(&self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }

    /// Moves the bar. `describe` is given the seconds since it first moved.
    pub fn advance(&self, done: u64, total: u64, describe: impl FnOnce(f64) -> String) {
        let now = Instant::now();
        let (started, mut logged) = self.times.get().unwrap_or_else(|| {
            self.show("[{bar:30}] {msg}");
            (now, now)
        });
        let text = describe((now - started).as_secs_f64());
        if !io::stderr().is_terminal() && now - logged >= LOG_EVERY {
            say(&text);
            logged = now;
        }
        self.times.set(Some((started, logged)));
        if let Some(bar) = &*self.bar.borrow() {
            bar.set_length(total);
            bar.set_position(done);
            bar.set_message(text);
        }
    }

    fn show(&self, template: &str) -> ProgressBar {
        self.clear();
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(0).with_style(style.progress_chars("=> "));
        bar.enable_steady_tick(Duration::from_millis(200));
        self.bar.replace(Some(bar.clone()));
        bar
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Observer for Terminal {
    fn stage(&self, text: &str) {
        self.times.set(None);
        if text.is_empty() {
            self.clear()
        } else {
            self.show("{spinner} {msg}").set_message(text.to_owned())
        }
    }

    fn note(&self, text: &str) {
        self.bar
            .borrow()
            .clone()
            .unwrap_or_else(ProgressBar::hidden)
            .suspend(|| say(&format!("note: {text}")));
    }

    fn resumable(&self) {
        crate::ending::say_on_interrupt(
            "The results so far are kept, and the same command resumes.",
        );
    }

    fn progress(&self, Progress { done, total, resumed }: Progress) {
        self.advance(done, total, |seconds| {
            let mut text = format!("{done} of {total} trials");
            if done > resumed {
                let rate = (done - resumed) as f64 / seconds;
                text +=
                    &format!(", {rate:.0} a second, {} left", span((total - done) as f64 / rate));
            }
            text
        });
    }
}

pub fn span(seconds: f64) -> HumanDuration {
    let span = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    HumanDuration(span.min(Duration::from_secs(1 << 40)))
}

/// Standard output, for results.
pub struct Results(File);

impl Results {
    /// With `alone`, all else that we or a program write to standard output goes to standard error.
    pub fn take(alone: bool) -> Result<Results> {
        let own = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::io("standard output".as_ref()))?;
        if alone {
            // SAFETY: both descriptors stay open, so nothing that refers to them is left dangling.
            unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
        }
        Ok(Results(own.into()))
    }

    pub fn write(&self, text: &str) -> Result<()> {
        match (&self.0).write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::io("standard output".as_ref())(error))
            }
            _ => Ok(()),
        }
    }
}
