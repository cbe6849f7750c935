//! Puts a program's own changes into its listing of a real folder.
//!
//! The kernel lists the real folder in batches. We take the private names out of each, and add the
//! private files to the one that has `.`, which comes once in every listing.

use crate::tracee::Tracee;
use crate::view::View;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::{OsStr, OsString, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// The offsets of the length and of the name in a `linux_dirent64`.
const LENGTH: usize = 16;
const NAME: usize = 19;

/// One call of `getdents64` on a real folder.
pub struct Batch {
    pub descriptor: c_int,
    pub folder: PathBuf,
    /// The address of the program's buffer, which has `room` bytes.
    pub buffer: u64,
    pub room: usize,
}

/// The entries that didn't fit into their batch, for each listing in progress.
#[derive(Default)]
pub struct Listings(HashMap<(Tracee, c_int, PathBuf), VecDeque<Vec<u8>>>);

/// Encodes a `linux_dirent64`.
fn entry(inode: u64, mode: u32, name: &OsStr) -> Vec<u8> {
    let len = (NAME + name.len() + 1).next_multiple_of(8);
    let kind = (mode >> 12) as u8;
    let mut bytes =
        [&inode.to_ne_bytes()[..], &[0; 8], &(len as u16).to_ne_bytes(), &[kind], name.as_bytes()]
            .concat();
    bytes.resize(len, 0);
    bytes
}

fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u16::from_ne_bytes(bytes.get(LENGTH..LENGTH + 2)?.try_into().ok()?);
        bytes.split_off(..usize::from(len).max(NAME))
    })
}

fn name_of(entry: &[u8]) -> &OsStr {
    OsStr::from_bytes(entry[NAME..].split(|byte| *byte == 0).next().unwrap_or_default())
}

impl Listings {
    /// Fills the batch with entries that didn't fit into the last one, and returns the call's
    /// result. `None` if there are none, so the kernel must fill it.
    pub fn serve_waiting(&mut self, tracee: Tracee, batch: &Batch) -> io::Result<Option<i64>> {
        let waiting = self.0.remove(&(tracee, batch.descriptor, batch.folder.clone()));
        waiting.map(|entries| self.serve(tracee, batch, entries)).transpose()
    }

    /// Corrects the `len` bytes that the kernel has given, and gives their new length.
    pub fn correct(
        &mut self,
        view: &View,
        tracee: Tracee,
        batch: &Batch,
        len: usize,
    ) -> io::Result<i64> {
        let private: BTreeSet<OsString> = view.private_names(&batch.folder);
        if private.is_empty() {
            return Ok(len as i64);
        }
        let real = tracee.read(batch.buffer, len)?;
        let kept = split(&real).filter(|entry| !private.contains(name_of(entry)));
        let mut entries: VecDeque<Vec<u8>> = kept.map(Vec::from).collect();
        if entries.iter().any(|entry| name_of(entry) == ".") {
            entries.extend(private.iter().filter_map(|name| {
                let data = view.file(&batch.folder.join(name)).symlink_metadata().ok()?;
                Some(entry(data.ino(), data.mode(), name))
            }));
        } else if entries.is_empty() {
            // An empty batch would end the listing, and every program skips this entry.
            entries.push_back(entry(1, libc::S_IFDIR, ".".as_ref()));
        }
        self.serve(tracee, batch, entries)
    }

    /// Writes as many entries as fit into the program's buffer, keeps the rest for the next batch,
    /// and returns the call's result.
    fn serve(
        &mut self,
        tracee: Tracee,
        batch: &Batch,
        mut entries: VecDeque<Vec<u8>>,
    ) -> io::Result<i64> {
        let mut bytes = Vec::new();
        while let Some(entry) = entries.pop_front_if(|next| bytes.len() + next.len() <= batch.room)
        {
            bytes.extend(entry);
        }
        if !entries.is_empty() {
            self.0.insert((tracee, batch.descriptor, batch.folder.clone()), entries);
        }
        tracee.write(batch.buffer, &bytes)?;
        Ok(if bytes.is_empty() { -i64::from(libc::EINVAL) } else { bytes.len() as i64 })
    }
}
