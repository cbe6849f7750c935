//! The place that Open MPI, MPICH or Slurm has given this process. Nothing is asked of other ranks.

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Among the ranks of one launch.
    pub rank: Shard,
    local: u32,
    /// The task of a job array: its number, the first and the last, the step, and how many there are.
    array: Option<[u32; 5]>,
}

impl Place {
    pub fn of_this_process() -> Place {
        Place::from(|name| std::env::var(name).ok()?.trim().parse().ok())
    }

    fn from(number: impl Fn(&str) -> Option<u32>) -> Place {
        let launched = LAUNCHERS.iter().find_map(|[rank, size, local]| {
            let rank = Shard { index: number(rank)?, count: number(size)? };
            let local = number(local).or(number("SLURM_LOCALID")).unwrap_or(0);
            (rank.index < rank.count).then_some((rank, local))
        });
        let array = ["ID", "MIN", "MAX", "STEP", "COUNT"]
            .map(|own| number(&format!("SLURM_ARRAY_TASK_{own}")));
        let (rank, local) = launched.unwrap_or((Shard::WHOLE, 0));
        Place { rank, local, array: array[0].map(|_| array.map(Option::unwrap_or_default)) }
    }

    /// Each rank of each task of an array has one.
    pub fn shard(&self) -> Result<Shard> {
        let Some([id, first, last, step, count]) = self.array else { return Ok(self.rank) };
        let nth = |own: u32| {
            own.checked_sub(first)
                .filter(|own| own.is_multiple_of(step.max(1)))
                .map(|own| own / step.max(1))
        };
        let shard = || {
            let index = nth(id).filter(|own| *own < count && nth(last) == Some(count - 1))?;
            let count = count.checked_mul(self.rank.count)?;
            Some(Shard { index: index * self.rank.count + self.rank.index, count })
        };
        shard().ok_or(Error::Input(
            "the job array has gaps, so its tasks can't be counted off as shards; give --shard K/N"
                .into(),
        ))
    }

    /// The value of `CUDA_VISIBLE_DEVICES` that leaves this rank one of the node's GPUs, if it has several.
    pub fn own_gpu(&self) -> Option<(&'static str, String)> {
        let visible = match std::env::var(VISIBLE) {
            _ if self.rank.count == 1 => return None,
            Ok(list) => list.split(',').map(str::to_owned).collect(),
            Err(_) => warpguard_profile::gpu_ids(),
        };
        self.pick(visible).map(|own| (VISIBLE, own))
    }

    fn pick(&self, mut gpus: Vec<String>) -> Option<String> {
        // CUDA sees none after an entry that names no GPU.
        let end = gpus.iter().position(|own| own.trim().is_empty() || own.starts_with('-'));
        gpus.truncate(end.unwrap_or(gpus.len()));
        (gpus.len() > 1).then(|| gpus.swap_remove(self.local as usize % gpus.len()))
    }
}

pub fn has_rank(path: &Path) -> bool {
    path.as_os_str().as_bytes().windows(2).any(|own| own == b"%r")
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

    fn place(variables: &str) -> Place {
        let pairs = || variables.split(' ').filter_map(|own| own.split_once('='));
        Place::from(|name| pairs().find(|own| name.ends_with(own.0))?.1.parse().ok())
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
                place(variables).shard().ok(),
                expected.map(|own| own.parse().unwrap()),
                "{variables}"
            );
        }
    }

    #[test]
    fn the_ranks_of_a_node_take_its_gpus_in_turn() {
        let gpu = |local, gpus: &[&str]| {
            place(&format!("WORLD_RANK=9 WORLD_SIZE=16 LOCAL_RANK={local}"))
                .pick(gpus.iter().map(|own| own.to_string()).collect())
        };
        assert_eq!([1, 2].map(|local| gpu(local, &["4", "6"]).unwrap()), ["6", "4"]);
        assert_eq!(gpu(1, &["4"]), None);
        assert_eq!(gpu(2, &["4", "6", "-1", "7"]).unwrap(), "4");
    }
}
