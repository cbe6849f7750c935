//! Copies files between the members of a team.

use crate::disk::{NewFile, SourceFile};
use crate::{Checksum, Result, Team};
use std::path::PathBuf;

/// Roughly how many bytes a member sends and receives in one round.
pub const WINDOW: usize = 8 << 20;

/// A file to copy. Each end is a member of the team, and a path on that member's node.
pub struct Transfer {
    pub from: (usize, PathBuf),
    pub to: (usize, PathBuf),
    pub sum: Checksum,
}

/// Does the transfers. Every member must call this with the same list. The result covers only this
/// member's files, and an error is returned at the end, so that no member is left waiting.
pub fn copy_files(team: &dyn Team, transfers: &[Transfer]) -> Result<()> {
    let mut load = vec![0; team.size()];
    transfers
        .iter()
        .flat_map(|transfer| [transfer.from.0, transfer.to.0])
        .for_each(|member| load[member] += 1);
    let chunk = (WINDOW / load.into_iter().fold(4, usize::max)).max(4096) as u64;
    let me = team.rank();
    let mut sends: Vec<_> = (transfers.iter().filter(|transfer| transfer.from.0 == me))
        .map(|transfer| {
            (transfer, SourceFile::open(&transfer.from.1, transfer.sum.len), Vec::new())
        })
        .collect();
    let mut receives: Vec<_> = (transfers.iter().filter(|transfer| transfer.to.0 == me))
        .map(|transfer| (transfer, NewFile::create(&transfer.to.1, me).uncached(), Vec::new()))
        .collect();
    let lens = sends
        .iter()
        .map(|(transfer, _, _)| transfer)
        .chain(receives.iter().map(|(transfer, _, _)| transfer))
        .map(|transfer| transfer.sum.len);
    for at in (0..lens.max().unwrap_or(0)).step_by(chunk as usize) {
        let size = |transfer: &Transfer| transfer.sum.len.saturating_sub(at).min(chunk) as usize;
        let (mut out, mut into) = (Vec::new(), Vec::new());
        for (transfer, file, buffer) in
            sends.iter_mut().filter(|(transfer, _, _)| size(transfer) > 0)
        {
            buffer.resize(size(transfer), 0);
            file.read(at, buffer);
            out.push((transfer.to.0, &buffer[..]));
        }
        for (transfer, _, buffer) in
            receives.iter_mut().filter(|(transfer, _, _)| size(transfer) > 0)
        {
            buffer.resize(size(transfer), 0);
            into.push((transfer.from.0, &mut buffer[..]));
        }
        team.exchange(&out, &mut into);
        receives
            .iter_mut()
            .filter(|(transfer, _, _)| size(transfer) > 0)
            .for_each(|(_, file, buffer)| file.write(buffer));
    }
    let sent = sends.into_iter().try_for_each(|(_, file, _)| file.finish());
    sent.and(
        receives
            .into_iter()
            .try_for_each(|(transfer, file, _)| file.finish(Some(transfer.sum)).map(drop)),
    )
}
