//! Finds and hashes the files that a program and its check have used.

use super::Program;
use super::first_run::is_input;
use super::judge::run_check;
use super::private::PrivateRun;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_results::{InputRole, Inputs, Judge, STANDARD_INPUT, hash_file};

fn is_elf(path: &Path) -> bool {
    let mut start = [0; 4];
    File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
        && start == *b"\x7fELF"
}

/// The files that `check` reads when it judges the first run, and any others that it names.
fn files_of_check(check: &str, stdout: &Path, scratch: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut run = PrivateRun::new(scratch, &BTreeSet::new())?;
    for name in ["stdout", "stderr"] {
        let (from, to) = (stdout.with_file_name(name), run.folder().join(name));
        std::fs::copy(from, &to).map_err(Error::io(&to))?;
    }
    let mut files = run_check(check, &mut run)?.read;
    let words =
        check.split(|letter: char| letter.is_whitespace() || "'\";|&<>()=".contains(letter));
    files.extend(words.filter_map(|word| Path::new(word).canonicalize().ok()));
    files.retain(|path| is_input(path));
    Ok(files)
}

impl Program {
    /// The files that the recorded run and its check used, with their hashes. Later calls return
    /// the first call's answer.
    pub fn inputs(&self, judge: &Judge, scratch: &Path) -> Result<Inputs> {
        self.inputs.get_or_init(|| self.hash_inputs(judge, scratch)).clone()
    }

    fn hash_inputs(&self, judge: &Judge, scratch: &Path) -> Result<Inputs> {
        let first = self.first_run();
        let (accesses, mut roles) = (&first.accesses, BTreeMap::new());
        if let Judge::Program { check: Some(check), .. } = judge {
            let files = files_of_check(check, &first.stdout, scratch)?;
            roles.extend(files.into_iter().map(|path| (path, InputRole::Check)));
        }
        let kind = |path: &Path| if is_elf(path) { InputRole::Library } else { InputRole::Data };
        roles.extend(accesses.read.iter().map(|path| (path.clone(), kind(path))));
        roles.extend(accesses.executed.iter().map(|path| (path.clone(), InputRole::Program)));
        let files = accesses.written.iter().filter(|path| path.is_file());
        roles.extend(files.map(|path| (path.clone(), InputRole::Output)));

        let here = std::env::current_dir().map_err(Error::input(Path::new(".")))?;
        let mut inputs = BTreeMap::new();
        for (path, role) in roles {
            let role = if first.wrote(&path) { InputRole::Output } else { role };
            let name = path.strip_prefix(&here).unwrap_or(&path).to_string_lossy().into_owned();
            // If a file can't be hashed, the program couldn't read it either, or could only execute
            // it.
            inputs.insert(name, (role, hash_file(&path).unwrap_or(0)));
        }
        let is_given = |path: &&PathBuf| path.metadata().is_ok_and(|data| data.len() > 0);
        if let Some(path) = self.input.as_ref().filter(is_given)
            && accesses.read_standard_input
        {
            inputs.insert(
                STANDARD_INPUT.into(),
                (InputRole::Data, hash_file(path).map_err(Error::io(path))?),
            );
        }
        Ok(Inputs(inputs))
    }
}
