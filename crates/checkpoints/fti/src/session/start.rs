//! `FTI_Init`: reads the configuration, assigns the ranks to nodes, and finds the checkpoint to
//! resume from.

use super::execution::{self, Execution, FRESH};
use super::{ConfigurationLock, Restart, Session, State};
use crate::config::Config;
use crate::heads::{self, HeadLink, Heads};
use crate::mpi::Mpi;
use crate::say;
use crate::schedule::{KINDS, Schedule};
use crate::variables::StoredImage;
use std::path::{Path, PathBuf};
use warpguard_store::{Error, Result, Store, Team, Topology};

/// The node of each rank, counted in the order of their first ranks.
fn nodes(config: &Config, everyone: &dyn Team) -> Vec<usize> {
    if let Some(size) = config.simulated_node_size {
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

impl Session {
    /// Starts a session. On a head, this serves the other ranks and never returns.
    pub fn start(path: &Path, mpi: Mpi) -> Result<Session> {
        let everyone = mpi.everyone();
        let mut configuration_lock = None;
        let read = || -> Result<(PathBuf, String, String)> {
            let file = path.canonicalize().map_err(Error::io(path))?;
            file.to_str()
                .ok_or_else(|| Error(format!("{}: its path must be UTF-8", path.display())))?;
            configuration_lock = Some(ConfigurationLock::take(&file)?);
            let bytes =
                warpguard_input::read(path, crate::config::MAX_SIZE).map_err(Error::io(path))?;
            Ok((file, String::from_utf8_lossy(&bytes).into(), execution::new_name()))
        };
        let (file, text, new_name) = everyone.broadcast(0, read)?;
        let config = Config::parse(&path.to_string_lossy(), &text)?;
        let is_restart = config.restart.is_some();
        everyone.agree(
            configuration_lock.as_ref().map_or(Ok(()), |lock| lock.become_owner(is_restart)),
        )?;
        let whole = Topology { nodes: nodes(&config, &*everyone), group_size: config.group_size };
        let (me, all, ranks) = (everyone.rank(), &whole.nodes, whole.ranks_by_node());
        if config.head && ranks.iter().any(|node| node.len() < 2) {
            return Err(Error("`head = 1` takes a rank of each node, and one has no other; start more ranks, or set it to 0".into()));
        }
        let is_head = |rank: usize| config.head && ranks[all[rank]][0] == rank;
        let order: Vec<usize> =
            (0..all.len()).filter(|rank| !is_head(*rank)).map(|rank| all[rank]).collect();
        let topology = Topology { nodes: order, ..whole };
        let (name, failure) = config.restart.clone().unwrap_or((new_name.clone(), FRESH));
        let mut execution = Execution::new(file, &config, all[me], name, failure);

        let mut levels =
            KINDS.iter().zip(config.intervals).filter(|(_, interval)| interval.is_some());
        levels.try_for_each(|((level, _), _)| topology.require(*level))?;
        let leads = Some(me) == (0..all.len()).find(|rank| !is_head(*rank));
        let is_writable = |execution: &Execution| {
            if leads && failure == FRESH { execution.mark(FRESH) } else { Ok(()) }
        };
        everyone.agree(execution.claim(leads).and_then(|()| is_writable(&execution)))?;
        let (team, neighbours) = (mpi.split(is_head(me)), &ranks[all[me]]);
        let make = if is_head(me) { Store::of_nodes } else { Store::new };
        let mut store = make(team, execution.places.clone(), topology);
        (store.keeps_global, store.keeps_layers) = (config.keep_global, true);
        if is_head(me) {
            warpguard_protocol::note_head();
            heads::serve(store, &HeadLink { everyone, peer: neighbours[1] });
            mpi.end(0);
        }
        let mut session = Session {
            heads: config.head.then(|| Heads::new(HeadLink { everyone, peer: neighbours[0] })),
            schedule: Schedule::new(config.intervals, config.longest_stride),
            variables: Default::default(),
            kernels: Default::default(),
            restart: None,
            awaits_first_snapshot: false,
            has_started_over: false,
            all_ranks: all.len(),
            configuration_lock,
            latest: None,
            stored: None,
            incremental: None,
            incremental_failed: false,
            config,
            execution,
            store,
            mpi,
        };
        session.config.warnings.iter().for_each(|warning| session.warn(warning));
        if let Some(size) = session.store.topology().short_group() {
            session.inform(format!("the nodes have different numbers of ranks, so level 3 has a group of only {size}, and survives the loss of {} of those nodes", (size / 2).max(1)));
        }
        if failure != FRESH
            && let Err(error) = session.find_checkpoint()
        {
            session.start_over(&error, all[me], new_name)?;
        }
        Ok(session)
    }

    /// Begins a new execution, and leaves the files of the old one as they are. The configuration names the old one
    /// until the first checkpoint, so a program that gives up at `FTI_NREC` can try again.
    fn start_over(&mut self, cause: &Error, node: usize, name: String) -> Result<()> {
        let mut execution =
            Execution::new(self.execution.file.clone(), &self.config, node, name, FRESH);
        let team = self.store.team();
        if let Err(error) = team.agree(execution.claim(team.rank() == 0)) {
            self.heads.take().into_iter().for_each(|heads| heads.shut_down(&self.store));
            return Err(error);
        }
        self.warn(format!(
            "error: {cause}. The job starts over, and the old files are set aside; to try them again, set `failure = 1` and `exec_id = {}` in {}",
            self.execution.name,
            self.execution.file.display()
        ));
        self.store.move_to(execution.places.clone());
        (self.execution, self.has_started_over) = (execution, true);
        Ok(())
    }

    /// For a second `FTI_Init`: whether it asks for what the first one has started.
    pub fn is_started_from(&self, path: &Path, ranks: usize) -> bool {
        path.canonicalize().is_ok_and(|file| file == self.execution.file)
            && [self.all_ranks, self.store.team().size()].contains(&ranks)
    }

    /// Whether another session can take the place of this one, with nothing lost.
    pub fn is_unused(&self) -> bool {
        self.heads.is_none() && self.variables.ids().next().is_none()
    }

    fn find_checkpoint(&mut self) -> Result<()> {
        let leads = self.store.team().rank() == 0;
        let found = self.store.recover(|note| {
            if leads {
                say(note)
            }
        })?;
        let name = &self.execution.name;
        let manifest = found.ok_or_else(|| {
            Error(format!("the folders hold no checkpoint of the execution {name}"))
        })?;
        let opened = self.store.open(&manifest).and_then(|image| Ok((State::of(&image)?, image)));
        let (State { progress, launch, types }, image) = self.store.team().agree(opened)?;
        self.inform(format!(
            "resuming from checkpoint {} of level {}",
            manifest.id, manifest.level as u8
        ));
        warpguard_protocol::note_restart();
        self.variables.learn_names(&image);
        let unloaded = image.variables().iter().map(|variable| self.variables.id_for(variable));
        self.restart = Some(Restart { unloaded: unloaded.collect(), ..Restart::default() });
        self.kernels.awaited = progress.map(|progress| (progress, launch));
        self.awaits_first_snapshot = true;
        (self.latest, self.stored) = (Some(manifest), Some(StoredImage { image, types }));
        Ok(())
    }
}
