//! Builds a file once, however many tests and processes ask for it at the same time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::process::Command;

use twox_hash::XxHash3_64;

use crate::root;

/// Returns the file `name` as built from `sources` (relative to [`root`]) with `flags`.
///
/// Where it isn't cached, `command` is given the path to write and is run in [`root`]. `flags` must
/// hold everything else that changes the result. Headers included with quotes count as sources.
pub fn cached(
    name: &str,
    sources: &[&Path],
    flags: &[&str],
    command: impl FnOnce(&Path) -> Command,
) -> PathBuf {
    let root = root();
    let key = key(&root, sources, flags);
    let folder = root.join("target/test-programs").join(format!("{name}-{key:016x}"));
    let finished = folder.join(name);
    if finished.exists() {
        return finished;
    }

    let unfinished = folder.join("unfinished").join(name);
    let lock = fs::create_dir_all(folder.join("unfinished"))
        .and_then(|()| File::create(folder.join("lock")))
        .and_then(|file| file.lock().map(|()| file))
        .unwrap_or_else(|error| panic!("can't lock {}: {error}", folder.display()));
    if !finished.exists() {
        run(command(&unfinished).current_dir(&root));
        fs::rename(&unfinished, &finished)
            .unwrap_or_else(|error| panic!("{} wasn't built: {error}", unfinished.display()));
    }
    drop(lock);
    finished
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?} ended with {}:\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
}

/// A hash of the flags and of the contents of the sources and their headers.
fn key(root: &Path, sources: &[&Path], flags: &[&str]) -> u64 {
    let mut hasher = XxHash3_64::new();
    let mut add = |bytes: &[u8]| {
        hasher.write(&(bytes.len() as u64).to_le_bytes());
        hasher.write(bytes);
    };
    flags.iter().for_each(|flag| add(flag.as_bytes()));

    let mut pending: Vec<PathBuf> = sources.iter().map(|source| root.join(source)).collect();
    let mut seen = BTreeSet::new();
    while let Some(path) = pending.pop() {
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        if !seen.insert(path.canonicalize().expect("the file was just read")) {
            continue;
        }
        add(&bytes);
        let text = String::from_utf8_lossy(&bytes);
        let headers = text.lines().filter_map(quoted_include).map(|name| path.with_file_name(name));
        pending.extend(headers.filter(|header| header.is_file()));
    }
    hasher.finish()
}

fn quoted_include(line: &str) -> Option<&str> {
    line.trim_start().strip_prefix("#include")?.trim_start().strip_prefix('"')?.split('"').next()
}

#[cfg(test)]
mod tests {
    use super::key;
    use std::fs;
    use std::path::Path;

    fn key_of(header: &str, flags: &[&str]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("src")).unwrap();
        fs::write(root.path().join("src/a.cu"), "#include \"../a.h\"\n").unwrap();
        fs::write(root.path().join("a.h"), format!("#include \"a.h\"\n{header}")).unwrap();
        key(root.path(), &[Path::new("src/a.cu")], flags)
    }

    #[test]
    fn the_key_follows_headers_and_flags_but_not_the_root() {
        assert_eq!(key_of("int x;", &["-G"]), key_of("int x;", &["-G"]));
        assert_ne!(key_of("int x;", &["-G"]), key_of("int y;", &["-G"]));
        assert_ne!(key_of("int x;", &["-G"]), key_of("int x;", &["-", "G"]));
    }
}
