//! Takes the bytes that a job has appended out of a file, and keeps what others have written.

use super::appended::{Located, Range, divide, locate};
use super::other_writers::open_alone;
use super::undo::Undoing;
use crate::inherited;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// What all ranks have appended to one file.
#[derive(Default)]
pub struct Appended {
    /// The ranges of each rank.
    pub ranges: Vec<Vec<Range>>,
    /// Whether the job created the file.
    pub is_new: bool,
    /// Whether a launcher wrote the ranges, so that others' bytes may be among them.
    pub is_shared: bool,
}

impl Appended {
    pub fn locate(&self, file: &File) -> io::Result<Located> {
        let mut all = Located::default();
        for ranges in &self.ranges {
            let Located { found, unsure_from, is_replaced, is_edited } = locate(ranges, file)?;
            all.found.extend(found);
            all.unsure_from = all.unsure_from.into_iter().chain(unsure_from).min();
            all.is_replaced |= is_replaced;
            all.is_edited |= is_edited;
        }
        Ok(all)
    }
}

fn append_parts(mut from: &File, parts: &[ops::Range<u64>], to: &mut impl Write) -> io::Result<()> {
    parts.iter().try_for_each(|part| {
        from.seek(SeekFrom::Start(part.start))?;
        io::copy(&mut from.take(part.end - part.start), to).map(drop)
    })
}

/// Replaces the bytes from `start` to `len` by `bytes`, and moves up what has been added meanwhile.
fn shorten(mut file: &File, mut start: u64, mut len: u64, mut bytes: Vec<u8>) -> io::Result<()> {
    loop {
        file.write_all_at(&bytes, start)?;
        start += bytes.len() as u64;
        bytes.clear();
        file.seek(SeekFrom::Start(len))?;
        match file.read_to_end(&mut bytes)? {
            0 => return file.set_len(start).and_then(|()| file.sync_data()),
            added => len += added as u64,
        }
    }
}

impl Undoing<'_> {
    /// Removes the job's bytes from `path` and sets them aside. A file that the job created is
    /// removed if that leaves it empty.
    pub(super) fn cut(&mut self, path: &Path, appended: &Appended) -> io::Result<()> {
        let file = open_alone(path)?;
        let len = file.metadata()?.len();
        let Located { mut found, unsure_from, is_replaced, is_edited } = appended.locate(&file)?;
        if is_replaced || is_edited {
            self.done.notes.push(format!(
                "{} no longer has what the job wrote, so that is written again",
                path.display()
            ));
        }
        if let Some(unsure) = unsure_from.map(|from| from..len).filter(|unsure| !unsure.is_empty())
        {
            let mut copy = File::create(self.place_for(path, true)?)?;
            append_parts(&file, std::slice::from_ref(&unsure), &mut copy)?;
            found.push(unsure);
        }
        let [removed, kept] = divide(found, len);
        if let Some(first) = removed.first() {
            let (place, mut others) = (self.place_for(path, appended.is_shared)?, Vec::new());
            append_parts(&file, &removed, &mut File::create(&place)?)?;
            append_parts(&file, &kept, &mut others)?;
            shorten(&file, first.start, len, others)?;
            inherited::follow_end(path, len);
            self.done.cuts.push((path.to_owned(), place));
        }
        if appended.is_new && !inherited::is_output(path) && file.metadata()?.len() == 0 {
            self.done
                .cuts
                .extend(removed.is_empty().then(|| (path.to_owned(), "/dev/null".into())));
            fs::remove_file(path)?;
        }
        Ok(())
    }
}
