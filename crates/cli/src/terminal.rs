//! Messages and progress bars on standard error.

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};
use warpguard_campaign::Progress;
use warpguard_workflow::Observer;

/// How often a line of progress is logged when standard error is not a terminal.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Prints a message on standard error. A failure is ignored, since it can't be reported.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Replaces control characters, so that a program's names and output can't send escape sequences to
/// the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && !matches!(c, '\n' | '\t') { '\u{fffd}' } else { c })
        .collect()
}

/// Whether another program shows the progress, as the Python package does.
fn is_relayed() -> bool {
    std::env::var_os("WARPGUARD_PROGRESS").is_some()
}

/// Prints progress for that program, on a line that starts with a carriage return.
fn relay(text: &str) {
    _ = writeln!(io::stderr(), "\r{}", printable(text));
}

/// Shows a command's stage and progress on standard error.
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
        if is_relayed() {
            relay(&text);
        } else if !io::stderr().is_terminal() && now - logged >= LOG_EVERY {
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
        is_relayed().then(|| relay(text));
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
        crate::shutdown::say_on_interrupt(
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

/// A time for display, however large or invalid the estimate in `seconds` is.
pub fn span(seconds: f64) -> HumanDuration {
    let span = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    HumanDuration(span.min(Duration::from_secs(1 << 40)))
}
