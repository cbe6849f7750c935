//! Adapts a command's arguments when warpguard runs as one of several ranks under MPI or Slurm.

use crate::args::{Command, Simulate};
use crate::campaign_args::Inject;
use std::path::PathBuf;
use warpguard_results::Shard;
use warpguard_workflow::cluster::{JobPosition, has_rank, with_rank};
use warpguard_workflow::{Board, Error, Result};

/// Puts the rank into file names, and gives a campaign its shard and its GPU. No other thread may run yet.
pub fn adapt(command: &mut Command) -> Result<()> {
    let position = JobPosition::of_this_process();
    // The ranks find each other's checkpoints by this name, so it keeps its `%r`.
    let mut checkpoint =
        if let Command::Run(args) = command { args.checkpointing.checkpoint.clone() } else { None };
    if checkpoint.is_some() {
        Board::hold_signals();
    }
    let (inputs, outputs): (Vec<Option<&mut PathBuf>>, Vec<Option<&mut PathBuf>>) = match command {
        Command::Inject(args) => return adapt_campaign(args, &position),
        Command::Harden(args) if args.campaign.shard.is_some() => {
            return Err(Error::Input("harden doesn't run in shards; leave out --shard".into()));
        }
        Command::Harden(args) => {
            (vec![args.campaign.target.file.as_mut()], vec![args.campaign.out.as_mut()])
        }
        Command::Run(args) => (
            vec![args.target.file.as_mut(), args.protection.plan.as_mut()],
            vec![
                args.summary.as_mut(),
                args.out.as_mut(),
                args.protection.audit_log.as_mut(),
                checkpoint.as_mut(),
            ],
        ),
        Command::Profile(args) | Command::Simulate(Simulate { profile: args, .. }) => {
            (vec![args.target.file.as_mut()], vec![args.out.as_mut()])
        }
        Command::Test(args) => (
            vec![args.cases.as_mut(), args.expected.as_mut()],
            vec![args.results.as_mut(), args.junit.as_mut()],
        ),
        Command::Demo(args) => (Vec::new(), vec![Some(&mut args.out)]),
        Command::Record(args) => (Vec::new(), vec![Some(&mut args.out)]),
        Command::Doctor(args) => (vec![args.target.file.as_mut()], Vec::new()),
        Command::Merge(_)
        | Command::Report(_)
        | Command::Ptx(_)
        | Command::Follow
        | Command::Completions { .. }
        | Command::Checkpoint(_)
        | Command::FtiConfig(_) => return Ok(()),
    };
    if let Some(shared) =
        outputs.iter().flatten().find(|path| position.rank.count > 1 && !has_rank(path))
    {
        let (count, shared) = (position.rank.count, shared.display());
        return Err(Error::Input(format!(
            "all {count} ranks would write {shared}; put %r in its name for the rank"
        )));
    }
    inputs
        .into_iter()
        .chain(outputs)
        .flatten()
        .for_each(|path| *path = with_rank(path, position.rank.index));
    Ok(())
}

/// Gives this rank's campaign its shard, its output folder and its GPU.
fn adapt_campaign(args: &mut Inject, position: &JobPosition) -> Result<()> {
    // If each rank has its own recording, each runs a whole campaign and not a shard.
    let is_per_rank = args.target.file.as_deref().is_some_and(has_rank);
    let (shard, folder) = match args.shard {
        Some(shard) => (shard, None),
        None if is_per_rank => (
            Shard::WHOLE,
            (position.rank.count > 1).then(|| format!("rank-{}", position.rank.index)),
        ),
        None => position
            .shard()
            .map(|shard| (shard, (shard.count > 1).then(|| format!("shard-{}", shard.index))))?,
    };
    if position.rank.count > 1 && shard.count > 1 && args.max_sdc.is_some() {
        return Err(Error::Input(
            "a rank sees only its shard, and its exit code would end the others; give --max-sdc to `merge`".into(),
        ));
    }
    args.shard = Some(shard).filter(|shard| shard.count > 1);
    for path in args.target.file.iter_mut().chain(&mut args.protection.plan) {
        *path = with_rank(path, position.rank.index);
    }
    if let Some(out) = &mut args.out {
        *out = match folder.filter(|_| !has_rank(out)) {
            Some(inner) => out.join(inner),
            None => with_rank(out, if is_per_rank { position.rank.index } else { shard.index }),
        };
    }
    if let Some((name, value)) = position.assigned_gpu() {
        // SAFETY: no other thread runs yet.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}
