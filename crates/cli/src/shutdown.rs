//! What happens when the process ends, above all by a signal: cleaning up, and a last message.

use libc::{SIG_DFL, SIG_IGN, SIGINT, c_int};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// Removes `folder` once this process has ended, however it ends. Doing so any sooner, as in a
/// signal handler, could give a running trial a wrong outcome.
pub fn remove_at_end(folder: &Path) {
    let mut cleaner = Command::new("sh");
    cleaner.args(["-c", r#"read -r _; rm -rf -- "$0""#]).arg(folder).process_group(0);
    // The shell waits for the end of its input, which comes when this process exits and its end of
    // the pipe closes.
    std::mem::forget(
        cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn(),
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

static INTERRUPT_MESSAGE: OnceLock<String> = OnceLock::new();

extern "C" fn on_interrupt(signal: c_int) {
    let text = INTERRUPT_MESSAGE.get().map_or("", String::as_str);
    // SAFETY: `write` is allowed in a handler, and reads only the text.
    unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    die_of(signal);
}

/// From now on, Ctrl-C prints `kept`, a sentence that says what remains of the work. Only the first
/// call sets the text.
pub fn say_on_interrupt(kept: &str) {
    INTERRUPT_MESSAGE.get_or_init(|| format!("\nInterrupted. {kept}\n"));
    // SAFETY: the handler makes only calls that are allowed in one.
    unsafe {
        // A shell starts a background job with SIGINT ignored, and that must stay so.
        if libc::signal(SIGINT, on_interrupt as *const () as usize) == SIG_IGN {
            libc::signal(SIGINT, SIG_IGN);
        }
    }
}
