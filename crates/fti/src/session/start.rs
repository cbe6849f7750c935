//! `FTI_Init`: the configuration, the ranks' places, and the checkpoint to resume from.

use super::{Execution, Restart, Session};
use crate::config::Config;
use crate::heads::{self, Heads, Line};
use crate::mpi::Mpi;
use crate::say;
use crate::schedule::{KINDS, Schedule};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use warpguard_checkpoint::{Error, PLACES, Places, Result, Store, Team, Topology, utc};

/// The node of each rank, counted in the order of their first ranks.
fn nodes(config: &Config, everyone: &dyn Team) -> Vec<usize> {
    if let Some(size) = config.pretended_node {
        return (0..everyone.size()).map(|rank| rank / size).collect();
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let mut numbers = std::collections::HashMap::new();
    let number = |host| {
        let next = numbers.len();
        *numbers.entry(host).or_insert(next)
    };
    everyone.gather(&host).into_iter().map(number).collect()
}

fn places(config: &Config, node: usize, execution: &str) -> Places {
    let mut folders = config.folders.clone();
    folders[0].extend(config.pretended_node.map(|_| format!("node{node}")));
    let [local, global, meta] =
        std::array::from_fn(|at| folders[at].join(execution).join(PLACES[at]));
    Places { local, global, meta }
}

fn new_execution() -> String {
    let now = utc(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    format!("{}_{}", now.replace(' ', "_").replace(':', "-"), std::process::id())
}

impl Session {
    /// It doesn't return on a head.
    pub fn start(path: &Path, mpi: Mpi) -> Result<Session> {
        let everyone = mpi.everyone();
        let read = || -> Result<(PathBuf, String, String)> {
            let (file, bytes) = path
                .canonicalize()
                .and_then(|own| Ok((own, warpguard_files::read(path, crate::config::MAX_SIZE)?)))
                .map_err(Error::io(path))?;
            file.to_str()
                .ok_or_else(|| Error(format!("{}: its path must be UTF-8", path.display())))?;
            Ok((file, String::from_utf8_lossy(&bytes).into(), new_execution()))
        };
        let (file, text, fresh) = everyone.share(0, read)?;
        let config = Config::parse(&path.to_string_lossy(), &text)?;
        let whole = Topology { nodes: nodes(&config, &*everyone), group_size: config.group_size };
        let (me, all, ranks) = (everyone.rank(), &whole.nodes, whole.ranks_by_node());
        if config.head && ranks.iter().any(|own| own.len() < 2) {
            return Err(Error("`head = 1` takes a rank of each node, and one has no other; start more ranks, or set it to 0".into()));
        }
        let is_head = |rank: usize| config.head && ranks[all[rank]][0] == rank;
        let order: Vec<usize> =
            (0..all.len()).filter(|rank| !is_head(*rank)).map(|rank| all[rank]).collect();
        let topology = Topology { nodes: order, ..whole };
        let name = config.restart.as_ref().map_or(fresh, |own| own.0.clone());
        let places = places(&config, all[me], &name);
        let mut execution = Execution {
            file,
            name,
            places: places.clone(),
            lock: None,
            failure: config.restart.as_ref().map_or(0, |own| own.1),
        };

        let mut levels = KINDS.iter().zip(config.intervals).filter(|own| own.1.is_some());
        levels.try_for_each(|((level, _), _)| topology.require(*level))?;
        everyone.agree(execution.check(Some(me) == (0..all.len()).find(|rank| !is_head(*rank))))?;
        let (team, neighbours) = (mpi.split(is_head(me)), &ranks[all[me]]);
        let make = if is_head(me) { Store::of_nodes } else { Store::new };
        let mut store = make(team, places, topology);
        store.keeps_global = config.keep_global;
        if is_head(me) {
            warpguard_job::note_head();
            heads::serve(store, &Line { everyone, peer: neighbours[1] });
            mpi.end(0);
        }
        let mut session = Session {
            heads: config.head.then(|| Heads::new(Line { everyone, peer: neighbours[0] })),
            schedule: Schedule::new(config.intervals, config.longest_stride),
            variables: Default::default(),
            slices: Default::default(),
            restart: Restart::None,
            latest: None,
            image: None,
            incremental: None,
            not_begun: false,
            config,
            execution,
            store,
            mpi,
        };
        session.config.warnings.iter().for_each(|own| session.warn(own));
        if let Some(size) = session.store.topology().short_group() {
            session.tell(format!("the nodes have different numbers of ranks, so level 3 has a group of only {size}, and survives the loss of {} of those nodes", (size / 2).max(1)));
        }
        if session.execution.failure != 0 {
            session.restart = session.find().unwrap_or_else(|error| {
                let file = session.execution.file.display();
                session.warn(format!("error: {error}. Nothing is saved in this run; to start afresh, set `failure = 0` in {file}"));
                Restart::Refused
            });
        }
        Ok(session)
    }

    fn find(&mut self) -> Result<Restart> {
        let leads = self.store.team().rank() == 0;
        let found = self.store.recover(|own| {
            if leads {
                say(own)
            }
        })?;
        let name = &self.execution.name;
        let manifest = found.ok_or_else(|| {
            Error(format!("the folders hold no checkpoint of the execution {name}"))
        })?;
        let image = self.store.team().agree(self.store.open(&manifest))?;
        self.tell(format!(
            "resuming from checkpoint {} of level {}",
            manifest.id, manifest.level as u8
        ));
        warpguard_job::note_restart();
        self.variables.learn_names(&image);
        let progress = serde_json::from_value(image.state().clone()).ok();
        (self.latest, self.image) = (Some(manifest), Some(image));
        Ok(progress
            .map_or(Restart::Pending, |progress| Restart::InKernel { progress, recovered: false }))
    }
}
