//! Copies files between the members of a team.

use crate::disk::{NewFile, OldFile};
use crate::{Result, Sum, Team};
use std::path::PathBuf;

/// About what a member sends and receives at once.
pub const WINDOW: usize = 8 << 20;

/// Each path has a meaning only for the member beside it.
pub struct Transfer {
    pub from: (usize, PathBuf),
    pub to: (usize, PathBuf),
    pub sum: Sum,
}

/// All members give the same transfers. The result is this member's alone.
pub fn ship(team: &dyn Team, transfers: &[Transfer]) -> Result<()> {
    let mut load = vec![0; team.size()];
    transfers.iter().flat_map(|own| [own.from.0, own.to.0]).for_each(|member| load[member] += 1);
    let chunk = (WINDOW / load.into_iter().fold(4, usize::max)).max(4096) as u64;
    let me = team.rank();
    let mut sends: Vec<_> = (transfers.iter().filter(|own| own.from.0 == me))
        .map(|own| (own, OldFile::open(&own.from.1, own.sum.len), Vec::new()))
        .collect();
    let mut receives: Vec<_> = (transfers.iter().filter(|own| own.to.0 == me))
        .map(|own| (own, NewFile::create(&own.to.1, me).uncached(), Vec::new()))
        .collect();
    let lens = sends
        .iter()
        .map(|own| own.0)
        .chain(receives.iter().map(|own| own.0))
        .map(|own| own.sum.len);
    for at in (0..lens.max().unwrap_or(0)).step_by(chunk as usize) {
        let size = |own: &Transfer| own.sum.len.saturating_sub(at).min(chunk) as usize;
        let (mut out, mut into) = (Vec::new(), Vec::new());
        for (own, file, buffer) in sends.iter_mut().filter(|own| size(own.0) > 0) {
            buffer.resize(size(own), 0);
            file.read(at, buffer);
            out.push((own.to.0, &buffer[..]));
        }
        for (own, _, buffer) in receives.iter_mut().filter(|own| size(own.0) > 0) {
            buffer.resize(size(own), 0);
            into.push((own.from.0, &mut buffer[..]));
        }
        team.exchange(&out, &mut into);
        receives
            .iter_mut()
            .filter(|own| size(own.0) > 0)
            .for_each(|(_, file, buffer)| file.write(buffer));
    }
    let sent = sends.into_iter().try_for_each(|own| own.1.finish());
    sent.and(
        receives.into_iter().try_for_each(|(own, file, _)| file.finish(Some(own.sum)).map(drop)),
    )
}
