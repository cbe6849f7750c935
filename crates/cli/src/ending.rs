//! What happens when a signal ends the process.

use libc::{SIG_DFL, SIG_IGN, SIGINT, c_int};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// Removes `folder` once this process has ended, however it ends. Doing so any sooner, as in a
/// signal handler, could give a running trial a wrong outcome.
pub fn remove_at_end(folder: &Path) {
    let mut sweeper = Command::new("sh");
    sweeper.args(["-c", r#"read -r _; rm -rf -- "$0""#]).arg(folder).process_group(0);
    // Its input ends when our end of the pipe closes, with us.
    std::mem::forget(
        sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn(),
    );
}

/// Ends this process by `signal`, which tells a shell to stop its script too.
pub fn die_of(signal: c_int) {
    // SAFETY: both calls are allowed anywhere, also in a handler.
    unsafe {
        libc::signal(signal, SIG_DFL);
        libc::raise(signal);
    }
}

static LAST_WORDS: OnceLock<String> = OnceLock::new();

extern "C" fn on_interrupt(signal: c_int) {
    let text = LAST_WORDS.get().map_or("", String::as_str);
    // SAFETY: `write` is allowed in a handler, and reads only the text.
    unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    die_of(signal);
}

/// From here on, Ctrl-C says what is `kept`. A command's first such text stands.
pub fn say_on_interrupt(kept: &str) {
    LAST_WORDS.get_or_init(|| format!("\nInterrupted. {kept}\n"));
    // SAFETY: the handler makes only calls that are allowed in one.
    unsafe {
        // A job in the background is not to be interrupted.
        if libc::signal(SIGINT, on_interrupt as *const () as usize) == SIG_IGN {
            libc::signal(SIGINT, SIG_IGN);
        }
    }
}
