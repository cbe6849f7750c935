//! Assigns each rank a partner and a parity group on other nodes.

use crate::{Error, Level, Result};

/// How the ranks are spread over nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// The node of each rank, counted from 0 with no gap.
    pub nodes: Vec<usize>,
    /// The least number of nodes in a parity group, where there are that many.
    pub group_size: usize,
}

impl Topology {
    fn node_count(&self) -> usize {
        self.nodes.iter().max().map_or(0, |last| last + 1)
    }

    /// Fails if there are too few nodes for this level.
    pub fn require(&self, level: Level) -> Result<()> {
        if matches!(level, Level::Partner | Level::Parity) && self.node_count() < 2 {
            let level = level as u8;
            return Err(Error(format!(
                "level {level} needs two nodes or more, and all ranks are on one; use level 1 or 4"
            )));
        }
        Ok(())
    }

    pub fn ranks_by_node(&self) -> Vec<Vec<usize>> {
        let mut ranks = vec![Vec::new(); self.node_count()];
        self.nodes.iter().enumerate().for_each(|(rank, node)| ranks[*node].push(rank));
        ranks
    }

    /// The parity groups. Consecutive nodes form sectors of at least `group_size`, where there are
    /// that many. A sector's ranks are assigned to its groups in turn, so no group has two ranks of
    /// one node. If one node has most of the ranks, some groups have a single rank.
    pub(crate) fn groups(&self) -> Vec<Vec<usize>> {
        let (nodes, mut groups) = (self.ranks_by_node(), Vec::new());
        let sectors = (nodes.len() / self.group_size.max(2)).max(1);
        for sector in 0..sectors {
            let sector_nodes =
                &nodes[sector * nodes.len() / sectors..(sector + 1) * nodes.len() / sectors];
            let (count, ranks) =
                (sector_nodes.iter().map(Vec::len).max().unwrap_or(0), sector_nodes.concat());
            groups.extend(
                (0..count).map(|first| ranks.iter().copied().skip(first).step_by(count).collect()),
            );
        }
        groups
    }

    /// The size of the smallest group, if nodes have different numbers of ranks. Otherwise `None`.
    pub fn short_group(&self) -> Option<usize> {
        let counts: Vec<_> = self.ranks_by_node().iter().map(Vec::len).collect();
        self.groups()
            .iter()
            .map(Vec::len)
            .min()
            .filter(|_| counts.iter().min() != counts.iter().max())
    }

    /// The rank that holds each rank's copy: the next of its group, or a rank of the next node if
    /// it is alone in its group.
    pub(crate) fn partners(&self) -> Vec<usize> {
        let (nodes, mut partners) = (self.ranks_by_node(), vec![0; self.nodes.len()]);
        for group in self.groups() {
            for (at, &rank) in group.iter().enumerate() {
                let next = &nodes[(self.nodes[rank] + 1) % nodes.len()];
                partners[rank] = if group.len() > 1 {
                    group[(at + 1) % group.len()]
                } else {
                    next[rank % next.len()]
                };
            }
        }
        partners
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]
        #[test]
        fn no_rank_relies_on_its_own_node(counts in prop::collection::vec(1..5usize, 2..14), group_size in 2..9usize) {
            let nodes: Vec<_> = counts.iter().enumerate().flat_map(|(node, count)| vec![node; *count]).collect();
            let topology = Topology { nodes: nodes.clone(), group_size };
            let mut all = topology.groups().concat();
            all.sort_unstable();
            prop_assert!(all.into_iter().eq(0..nodes.len()));
            for group in topology.groups() {
                prop_assert!(group.windows(2).all(|pair| nodes[pair[0]] < nodes[pair[1]]));
            }
            prop_assert!(topology.partners().iter().enumerate().all(|(rank, partner)| nodes[rank] != nodes[*partner]));
        }
    }
}
