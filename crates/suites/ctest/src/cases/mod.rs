//! Reads cases, in any of their formats.

mod csv;
mod json;
mod labels;
mod partecl;
mod quotes;

use crate::batch::{Batch, Expected, Labels, MAX_INPUT};
use crate::config::Interface;
use crate::lines::{Lines, MAX_LINE};
use crate::{Error, Result};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The format of a file of cases.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    JsonLines,
    Csv,
    /// Each record of this many bytes is a case's standard input.
    Records(usize),
    Partecl,
}

#[derive(Debug, Clone)]
pub struct CaseFile {
    pub path: PathBuf,
    pub format: Format,
}

impl CaseFile {
    /// Reads and checks every case, and runs none.
    pub fn count(&self, interface: Option<&Interface>) -> Result<u64> {
        let mut reader = Reader::open(self, interface)?;
        while reader.next()?.is_some() {}
        Ok(reader.count)
    }
}

/// The case that is being read. Its buffers are reused for the next case.
#[derive(Default)]
pub(crate) struct CaseDraft {
    /// `None` if the file gives no ID, in which case the case's number serves as one.
    pub id: Option<String>,
    pub line: u64,
    /// The arguments, each ended by a zero.
    pub args: Vec<u8>,
    pub stdin: Vec<u8>,
    pub expected: Expected,
    pub labels: Labels,
    /// Set if standard input starts with values for `watch.c`. It holds their length in bytes, and
    /// the columns that they were made from.
    values: Option<(usize, Vec<u8>)>,
}

/// What is wrong with a case.
type Problem = String;

impl CaseDraft {
    /// A hash of the case's input. Saved expectations hold it, so it must never change, and it
    /// depends only on what the user wrote.
    pub fn fingerprint(&self) -> u64 {
        use twox_hash::XxHash3_64 as Hash;
        let (skipped, words) =
            self.values.as_ref().map_or((0, &self.args), |values| (values.0, &values.1));
        Hash::oneshot_with_seed(Hash::oneshot(words), &self.stdin[skipped..])
    }

    fn argument(&mut self, text: &[u8]) -> std::result::Result<(), Problem> {
        if text.contains(&0) {
            return Err("an argument can't hold a zero byte".into());
        }
        self.args.extend(text.iter().chain(&[0]));
        Ok(())
    }
}

/// Refuses text that isn't UTF-8. Bytes of another encoding would be compared as they are, and the
/// case would fail for no visible reason.
fn require_utf8(bytes: &[u8]) -> std::result::Result<(), Problem> {
    let remedy =
        "save the file as UTF-8 (in Excel, \"CSV UTF-8\"), or give bytes in a `_hex` field";
    str::from_utf8(bytes).map(drop).map_err(|_| format!("it is not UTF-8 text; {remedy}"))
}

/// Reads the cases of one format.
trait Source: Send {
    /// Fills in the next case, or returns `false` at the end. It sets `draft.line` even on an
    /// error.
    fn read(&mut self, draft: &mut CaseDraft) -> std::result::Result<bool, Problem>;
}

/// Reads and checks the cases of a file, one at a time.
pub(crate) struct Reader<'a> {
    file: &'a CaseFile,
    interface: Option<&'a Interface>,
    source: Box<dyn Source + 'a>,
    draft: CaseDraft,
    count: u64,
    position: Arc<AtomicU64>,
}

/// Counts what has been read, for the progress bar.
struct Counted(File, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|len| _ = self.1.fetch_add(*len as u64, Ordering::Relaxed))
    }
}

struct Records {
    reader: BufReader<Counted>,
    size: usize,
}

impl Source for Records {
    fn read(&mut self, draft: &mut CaseDraft) -> std::result::Result<bool, Problem> {
        draft.line += 1;
        match self.reader.by_ref().take(self.size as u64).read_to_end(&mut draft.stdin) {
            Ok(len) if len == 0 || len == self.size => Ok(len > 0),
            Ok(len) => Err(format!(
                "this last record has {len} bytes, not {}; check --record-size",
                self.size
            )),
            Err(cause) => Err(cause.to_string()),
        }
    }
}

impl<'a> Reader<'a> {
    pub fn open(file: &'a CaseFile, interface: Option<&'a Interface>) -> Result<Reader<'a>> {
        let (path, position) = (&file.path, Arc::new(AtomicU64::new(0)));
        let bytes = Counted(File::open(path).map_err(Error::file(path))?, position.clone());
        let source: Box<dyn Source> = match (file.format, interface) {
            (Format::Partecl, Some(interface)) => {
                let folder = path.parent().unwrap_or(Path::new("")).to_owned();
                Box::new(partecl::Tests { lines: Lines::new(bytes), interface, folder })
            }
            (Format::Partecl, None) => {
                return Err(Error::Input("ParTeCL's test file needs its --config".into()));
            }
            (_, Some(interface)) if interface.has_values() => {
                return Err(Error::Input(
                    "the configuration has inputs that only ParTeCL's test file can give; add --format partecl".into(),
                ));
            }
            (Format::JsonLines, _) => Box::new(json::Objects(Lines::new(bytes))),
            (Format::Csv, _) => Box::new(
                csv::Rows::new(Lines::new(bytes))
                    .map_err(|(line, why)| Error::at(path, line, why))?,
            ),
            (Format::Records(size), _) => {
                Box::new(Records { reader: BufReader::with_capacity(1 << 18, bytes), size })
            }
        };
        Ok(Reader { file, interface, source, draft: CaseDraft::default(), count: 0, position })
    }

    /// The next case, with its ID.
    pub fn next(&mut self) -> Result<Option<(String, &mut CaseDraft)>> {
        let draft = &mut self.draft;
        draft.args.clear();
        draft.stdin.clear();
        draft.labels.clear();
        draft.expected = Expected::default();
        let read = self.source.read(draft).and_then(|more| {
            let names = || self.interface.map_or(Vec::new(), Interface::result_names);
            let mut wanted = draft.expected.results.iter().flat_map(|results| results.keys());
            if let Some(name) = wanted.find(|name| !names().contains(&name.as_str())) {
                let hint = self.interface.map_or("results need a --config".into(), |_| {
                    warpguard_input::suggest(name, &names())
                });
                return Err(format!("there is no result `{name}`; {hint}"));
            }
            match draft.args.len() + draft.stdin.len() > MAX_INPUT {
                true => Err(format!("a case can have {} MiB of input", MAX_INPUT >> 20)),
                false => Ok(more),
            }
        });
        if !read.map_err(|problem| Error::at(&self.file.path, draft.line, problem))? {
            return Ok(None);
        }
        self.count += 1;
        Ok(Some((draft.id.take().unwrap_or_else(|| self.count.to_string()), draft)))
    }

    /// Notes in the batch how much of the file has been read.
    pub fn mark(&self, batch: &mut Batch) {
        batch.position = self.position.load(Ordering::Relaxed);
    }
}

/// Data that is given either as text or in hexadecimal.
pub(crate) fn data(
    name: &str,
    text: Option<Vec<u8>>,
    hex: Option<&[u8]>,
) -> std::result::Result<Option<Vec<u8>>, Problem> {
    match (text, hex) {
        (Some(_), Some(_)) => Err(format!("it has both `{name}` and `{name}_hex`; keep one")),
        (_, Some(digits)) => hex::decode(digits)
            .map(Some)
            .map_err(|cause| format!("`{name}_hex` takes two hexadecimal digits a byte: {cause}")),
        (text, None) => Ok(text),
    }
}

/// Converts an expected exit code. A process has 8 bits for it, so -1 is 255.
fn exit_code(code: i64) -> std::result::Result<u8, Problem> {
    (-128..256)
        .contains(&code)
        .then_some(code as u8)
        .ok_or_else(|| format!("no program can exit with {code}; codes go up to 255"))
}
