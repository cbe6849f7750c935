//! The folder that holds a campaign's results. One campaign never overwrites the results of
//! another.

use crate::output::{make_folder, not_ours, refuse_file, replace, require_ours, write_json};
use serde_json::Value;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_harden::Summary as HardenSummary;
use warpguard_input::Claim;
use warpguard_results::{Combined, Fmeda, Identity, Isolation, Settings, Store, Summary};

/// Without `--out`, campaigns get numbered folders in this one.
pub const DEFAULT_PARENT: &str = "warpguard-out";
const RESULTS: &str = Store::FILE;
pub const REPORT: &str = "report.html";
pub const PLAN: &str = "plan.toml";
pub const RECORDING: &str = "recording.wgr";
pub const SUMMARY: &str = "summary.json";
/// The part of `harden`'s folder that holds its first campaign.
pub const BEFORE: &str = "before";

/// The command that a folder belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Inject,
    Harden,
    /// `inject` with several campaigns, each in a folder of its own within this one.
    Combined,
}

pub struct OutFolder {
    /// The folder that the user sees. For `harden`, the campaign is in a subfolder.
    pub root: PathBuf,
    owner: Owner,
    /// The folder's name without its number, if warpguard chose the name.
    stem: Option<PathBuf>,
    /// The open results, with the locks on the folder.
    opened: Option<(Store, Vec<Claim>)>,
}

/// `STEM-1`, `STEM-2` and so on.
pub fn numbered_paths(stem: &Path) -> impl Iterator<Item = PathBuf> {
    (1..).map(move |number| {
        let mut name = stem.as_os_str().to_owned();
        name.push(format!("-{number}"));
        name.into()
    })
}

impl Owner {
    /// Fails if the folder is the other command's, or has a file of the user's that this one would replace.
    pub fn require(self, root: &Path) -> Result<()> {
        let marks = [
            (Owner::Inject, root.join(RESULTS), "`inject`"),
            (Owner::Harden, root.join(HardenSummary::FILE), "`harden`"),
            (Owner::Harden, root.join(BEFORE).join(RESULTS), "`harden`"),
            (Owner::Combined, root.join(Combined::FILE), "several campaigns"),
        ];
        if let Some((.., command)) =
            marks.iter().find(|(owner, mark, _)| *owner != self && mark.exists())
        {
            return Err(Error::Input(format!(
                "{} holds the results of {command}; choose another --out",
                root.display()
            )));
        }
        refuse_file(root)?;
        // SQLite deletes files with these names when it creates the database.
        let journals = ["-journal", "-wal", "-shm"].map(|end| root.join(format!("{RESULTS}{end}")));
        let has_results = root.join(RESULTS).exists();
        let is_users = |path: &&PathBuf| self == Owner::Inject && !has_results && path.exists();
        journals.iter().find(is_users).map_or(Ok(()), |path| Err(not_ours(path)))?;
        let names = match self {
            Owner::Inject => &[SUMMARY, REPORT][..],
            Owner::Harden => &[HardenSummary::FILE, HardenSummary::AUDIT, REPORT],
            Owner::Combined => &[Combined::FILE, Fmeda::FILE, REPORT],
        };
        names.iter().try_for_each(|name| require_ours(&root.join(name)))?;
        if self == Owner::Harden { Owner::Inject.require(&root.join(BEFORE)) } else { Ok(()) }
    }
}

impl OutFolder {
    /// The folder to use for this campaign: the one that is `wanted`, or a numbered one. It isn't
    /// created yet.
    pub fn find(
        wanted: Option<&Path>,
        name: &str,
        owner: Owner,
        identity: &Identity,
    ) -> Result<OutFolder> {
        let Some(root) = wanted else {
            return Ok(OutFolder::numbered(&Path::new(DEFAULT_PARENT).join(name), owner, identity));
        };
        OutFolder::at(root.to_owned(), owner, identity)?.map_err(|what| {
            Error::Input(format!(
                "{} holds a campaign with {what}; choose another --out, or remove that folder",
                root.display()
            ))
        })
    }

    /// The default parent folder of a campaign's shards. Its name follows from the campaign, so
    /// that each shard finds it without asking the others.
    pub fn for_shards(name: &str, identity: &Identity) -> PathBuf {
        let Identity { settings, device, tensor_cores, code_hash, data_hash, shard, .. } = identity;
        let common = serde_json::to_vec(&(
            settings,
            device,
            tensor_cores,
            code_hash,
            data_hash,
            shard.map(|shard| shard.count),
        ));
        let hash = twox_hash::XxHash3_64::oneshot(&common.unwrap_or_default()) as u32;
        Path::new(DEFAULT_PARENT).join(format!("{name}-{hash:08x}"))
    }

    /// The first of `STEM-1`, `STEM-2`, … that is free or holds this campaign. A folder that is in
    /// use or unreadable is skipped.
    pub fn numbered(stem: &Path, owner: Owner, identity: &Identity) -> OutFolder {
        let found =
            numbered_paths(stem).find_map(|root| OutFolder::at(root, owner, identity).ok()?.ok());
        OutFolder { stem: Some(stem.to_owned()), ..found.expect("some number is free") }
    }

    /// Checks whether the campaign can use `root`. The inner error says how a campaign that is
    /// already there differs.
    fn at(
        root: PathBuf,
        owner: Owner,
        identity: &Identity,
    ) -> Result<std::result::Result<OutFolder, String>> {
        let mut folder = OutFolder { root, owner, stem: None, opened: None };
        owner.require(&folder.root)?;
        let path = folder.campaign();
        if path.join(RESULTS).exists() {
            let (store, _) = folder.opened.insert(folder.open()?);
            let stored = store.identity()?.filter(|_| store.is_empty() != Ok(true));
            // Nothing tells which code a metric runs.
            let metric = || {
                identity
                    .settings
                    .metric
                    .as_ref()
                    .map(|_| "a metric, which may have changed since".into())
            };
            if let Some(difference) =
                stored.and_then(|stored| difference(&stored, identity, &path).or_else(metric))
            {
                return Ok(Err(difference));
            }
            store.verify()?;
        }
        Ok(Ok(folder))
    }

    /// The folder with the campaign's own files.
    fn campaign(&self) -> PathBuf {
        match self.owner {
            Owner::Inject | Owner::Combined => self.root.clone(),
            Owner::Harden => self.root.join(BEFORE),
        }
    }

    fn open(&self) -> Result<(Store, Vec<Claim>)> {
        let (path, mut locks) = (self.campaign(), vec![lock(&self.root)?]);
        self.owner.require(&self.root)?;
        if self.owner == Owner::Harden {
            locks.push(lock(&path)?);
        }
        Ok((Store::open(&path.join(RESULTS))?, locks))
    }

    /// Creates the first numbered folder that is still free. Another command may have taken the
    /// number since it was chosen.
    fn take_number(&mut self) -> Result<()> {
        let Some(stem) = &self.stem else { return Ok(()) };
        stem.parent().map_or(Ok(()), make_folder)?;
        for root in numbered_paths(stem) {
            match std::fs::create_dir(&root) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => continue,
                made => made.map_err(Error::input(&root))?,
            }
            self.root = root;
            break;
        }
        Ok(())
    }

    /// Creates what is missing, and returns the results. A new campaign keeps a copy of
    /// `recording`.
    pub fn begin(&mut self, identity: &Identity, recording: &Path) -> Result<&Store> {
        let was_open = self.opened.is_some();
        if !was_open {
            self.take_number()?;
            require_no_other_recording(&self.campaign(), recording)?;
            self.opened = Some(self.open()?);
        }
        let (path, (store, _)) = (self.campaign(), self.opened.as_ref().expect("it is open"));
        if store.is_empty()? {
            if store.identity()?.is_none() {
                require_no_other_recording(&path, recording)?;
            }
            store.begin(identity)?;
            replace(&path.join(RECORDING), |draft| std::fs::copy(recording, draft).map(drop))?;
        } else if was_open {
            store.note_program(identity)?;
        } else {
            return Err(in_use(&self.root));
        }
        [SUMMARY, REPORT].iter().for_each(|name| _ = std::fs::remove_file(path.join(name)));
        Ok(store)
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        write_json(&self.campaign().join(SUMMARY), summary)
    }
}

/// Fails if the folder has a recording that differs from `recording`. In a folder without a
/// campaign, such a file is the user's.
pub fn require_no_other_recording(folder: &Path, recording: &Path) -> Result<()> {
    let path = folder.join(RECORDING);
    let is_same = || warpguard_input::have_same_content(&path, recording).unwrap_or(false);
    if path.exists() && !(path.is_file() && is_same()) { Err(not_ours(&path)) } else { Ok(()) }
}

fn in_use(folder: &Path) -> Error {
    Error::Input(format!(
        "another command is using {}; wait for it, or choose another --out",
        folder.display()
    ))
}

/// Makes the folder if need be. The lock is held until it is dropped.
pub fn lock(folder: &Path) -> Result<Claim> {
    make_folder(folder)?;
    warpguard_input::claim(folder).map_err(Error::input(folder))?.ok_or_else(|| in_use(folder))
}

/// Describes what the stored campaign has and the new one hasn't, to follow "a campaign with".
/// Returns `None` if they are the same campaign.
pub fn difference(stored: &Identity, new: &Identity, folder: &Path) -> Option<String> {
    let [was, is] = [stored, new].map(|Identity { settings, .. }| {
        // Both kinds of replay give the same outcomes.
        let isolation = settings.isolation.max(Isolation::Launch);
        serde_json::to_value(Settings { isolation, ..settings.clone() }).unwrap_or_default()
    });
    // A setting that has its default may be left out on either side.
    let mut keys = was.as_object()?.keys().chain(is.as_object()?.keys());
    if let Some(key) = keys.find(|key| was[key] != is[key]) {
        let value = &was[key];
        let flag = match key.as_str() {
            "launches" => "--launch".into(),
            "tolerance" => "--rtol, --atol, --dtype or --top-k".into(),
            "aim" => "--sm, --lane or --opcode".into(),
            "bit_error_rates" => "--bit-error-rate".into(),
            "duration" if value.is_null() => return Some("--duration transient".into()),
            "duration" if !value.is_string() => "--duration or --active".into(),
            "isolation" => "--isolate".into(),
            "protection" if !value.is_null() => return Some("other protection".into()),
            "protection" => "protection".into(),
            _ => format!("--{}", key.replace('_', "-")),
        };
        return Some(match value {
            Value::Null => format!("no {flag}"),
            Value::String(text) => format!("{flag} {text}"),
            Value::Number(number) => format!("{flag} {number}"),
            _ => format!("another {flag}"),
        });
    }
    let both_programs = stored.program_hash.is_some() && new.program_hash.is_some();
    [
        (
            stored.shard != new.shard,
            stored.shard.map_or("no shards".into(), |shard| {
                format!("the shard {shard} (resume with as many ranks as before)")
            }),
        ),
        (
            stored.tensor_cores != new.tensor_cores,
            format!("--tensor-cores {}", stored.tensor_cores),
        ),
        (stored.device != new.device, format!("the {} device", stored.device)),
        (
            both_programs && stored.command != new.command,
            format!("the command `{}`", stored.command.join(" ")),
        ),
        (
            both_programs && stored.program_hash != new.program_hash,
            "another build of the program".into(),
        ),
        (stored.code_hash != new.code_hash, "other kernels or launches".into()),
        (
            stored.data_hash != new.data_hash,
            format!(
                "other data (if the program has no fixed seed, use {} as the target)",
                folder.join(RECORDING).display()
            ),
        ),
    ]
    .into_iter()
    .find_map(|(differs, what)| differs.then_some(what))
    .or_else(|| other_files(stored, new).filter(|_| both_programs))
}

/// Names an input file in which two campaigns on a program differ.
fn other_files(stored: &Identity, new: &Identity) -> Option<String> {
    let Some((was, is)) = stored.inputs.as_ref().zip(new.inputs.as_ref()) else {
        // Without a tolerance, the device's judge goes by the recording alone.
        let is_replayed =
            !new.settings.needs_program() && new.settings.tolerance == Default::default();
        let unknown =
            "trials that an earlier release ran in the program, whose files it didn't note";
        return (!is_replayed && stored.inputs != new.inputs).then(|| unknown.into());
    };
    was.changed_in(is)
}
