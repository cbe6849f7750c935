//! Finds this process's rank and job array task in the environment that Open MPI, MPICH or Slurm
//! has set. It never communicates with other ranks.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_results::Shard;

/// The variables with the rank, the number of ranks, and the rank on this node. `mpirun` comes first,
/// since inside a job its ranks inherit the variables of the step that started its daemons. A batch
/// script has `SLURM_PROCID` and `SLURM_NTASKS` too, but it is no step and runs once.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// Where this process is in a parallel job. Outside of one, it is rank 0 of 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobPosition {
    /// The rank among those of one launch.
    pub rank: Shard,
    /// The rank among those on this node.
    local: u32,
    /// The task of a job array: its number, the first and the last, the step, and how many there are.
    array: Option<[u32; 5]>,
}

impl JobPosition {
    pub fn of_this_process() -> JobPosition {
        JobPosition::from_variables(|name| std::env::var(name).ok()?.trim().parse().ok())
    }

    fn from_variables(number: impl Fn(&str) -> Option<u32>) -> JobPosition {
        let launched = LAUNCHERS.iter().find_map(|[rank, size, local]| {
            let rank = Shard { index: number(rank)?, count: number(size)? };
            let local = number(local).or(number("SLURM_LOCALID")).unwrap_or(0);
            (rank.index < rank.count).then_some((rank, local))
        });
        let array = ["ID", "MIN", "MAX", "STEP", "COUNT"]
            .map(|suffix| number(&format!("SLURM_ARRAY_TASK_{suffix}")));
        let (rank, local) = launched.unwrap_or((Shard::WHOLE, 0));
        JobPosition { rank, local, array: array[0].map(|_| array.map(Option::unwrap_or_default)) }
    }

    /// This process's shard of a campaign. Each rank of each task of a job array has its own.
    pub fn shard(&self) -> Result<Shard> {
        let Some([id, first, last, step, count]) = self.array else { return Ok(self.rank) };
        let nth = |task: u32| {
            task.checked_sub(first)
                .filter(|offset| offset.is_multiple_of(step.max(1)))
                .map(|offset| offset / step.max(1))
        };
        let shard = || {
            let index = nth(id).filter(|index| *index < count && nth(last) == Some(count - 1))?;
            let count = count.checked_mul(self.rank.count)?;
            Some(Shard { index: index * self.rank.count + self.rank.index, count })
        };
        shard().ok_or(Error::Input(
            "the job array has gaps, so its tasks can't be counted off as shards; give --shard K/N"
                .into(),
        ))
    }

    /// The name and value of `CUDA_VISIBLE_DEVICES` that leave this rank one of the node's GPUs. It
    /// is `None` for a single rank or a single GPU.
    pub fn assigned_gpu(&self) -> Option<(&'static str, String)> {
        let visible = match std::env::var(VISIBLE) {
            _ if self.rank.count == 1 => return None,
            Ok(list) => list.split(',').map(str::to_owned).collect(),
            Err(_) => warpguard_profile::gpu_ids(),
        };
        self.pick(visible).map(|gpu| (VISIBLE, gpu))
    }

    fn pick(&self, mut gpus: Vec<String>) -> Option<String> {
        // CUDA ignores all entries after one that names no GPU.
        let end = gpus.iter().position(|gpu| gpu.trim().is_empty() || gpu.starts_with('-'));
        gpus.truncate(end.unwrap_or(gpus.len()));
        (gpus.len() > 1).then(|| gpus.swap_remove(self.local as usize % gpus.len()))
    }
}

/// Whether the path has the placeholder `%r`.
pub fn has_rank(path: &Path) -> bool {
    path.as_os_str().as_bytes().windows(2).any(|pair| pair == b"%r")
}

/// The path with `rank` in place of each `%r`.
pub fn with_rank(path: &Path, rank: impl ToString) -> PathBuf {
    let pattern = regex::bytes::Regex::new("%r").expect("it is plain text");
    let bytes = pattern.replace_all(path.as_os_str().as_bytes(), rank.to_string().as_bytes());
    OsString::from_vec(bytes.into_owned()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(variables: &str) -> JobPosition {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        JobPosition::from_variables(|name| {
            pairs().find(|pair| name.ends_with(pair.0))?.1.parse().ok()
        })
    }

    #[test]
    fn each_launcher_gives_its_shard() {
        for (variables, expected) in [
            ("", Some("0/1")),
            ("SLURM_PROCID=0 SLURM_NTASKS=8", Some("0/1")),
            ("SLURM_PROCID=3 STEP_NUM_TASKS=8", Some("3/8")),
            ("SLURM_PROCID=1 STEP_NUM_TASKS=2 WORLD_RANK=5 WORLD_SIZE=6", Some("5/6")),
            ("PMI_RANK=1 PMI_SIZE=4", Some("1/4")),
            ("TASK_ID=7 TASK_MIN=1 TASK_MAX=10 TASK_STEP=3 TASK_COUNT=4", Some("2/4")),
            (
                "TASK_ID=1 TASK_MIN=0 TASK_MAX=2 TASK_STEP=1 TASK_COUNT=3 SLURM_PROCID=1 STEP_NUM_TASKS=2",
                Some("3/6"),
            ),
            ("TASK_ID=7 TASK_MIN=1 TASK_MAX=7 TASK_STEP=1 TASK_COUNT=3", None),
        ] {
            assert_eq!(
                position(variables).shard().ok(),
                expected.map(|shard| shard.parse().unwrap()),
                "{variables}"
            );
        }
    }

    #[test]
    fn the_ranks_of_a_node_take_its_gpus_in_turn() {
        let gpu = |local, gpus: &[&str]| {
            position(&format!("WORLD_RANK=9 WORLD_SIZE=16 LOCAL_RANK={local}"))
                .pick(gpus.iter().map(|gpu| gpu.to_string()).collect())
        };
        assert_eq!([1, 2].map(|local| gpu(local, &["4", "6"]).unwrap()), ["6", "4"]);
        assert_eq!(gpu(1, &["4"]), None);
        assert_eq!(gpu(2, &["4", "6", "-1", "7"]).unwrap(), "4");
    }
}
