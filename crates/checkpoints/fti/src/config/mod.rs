//! The meaning of FTI's configuration file.

mod ini;
#[cfg(test)]
mod tests;

use crate::schedule::KINDS;
use ini::Content;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
use warpguard_store::{Error, Result};

pub const MAX_SIZE: u64 = 1 << 20;

/// FTI's sections and their keys, including those that only tune its own files and messages. Any other section is the
/// application's.
const SECTIONS: [(&str, &str); 4] = [
    (
        "basic",
        "ckpt_dir glbl_dir meta_dir node_size group_size head ckpt_l1 ckpt_l2 ckpt_l3 ckpt_l4 dcp_l4 inline_l2 \
        inline_l3 inline_l4 keep_last_ckpt keep_l4_ckpt enable_dcp verbosity ckpt_io max_sync_intv enable_staging \
        keep_heads_alive dcp_mode dcp_block_size dcp_stack_size cacheddcp max_var_id glbl_stash_dir \
        h5_single_file_enable h5_single_file_dir h5_single_file_prefix h5_single_file_keep h5_single_file_inline",
    ),
    ("restart", "failure exec_id"),
    (
        "advanced",
        "local_test fast_forward block_size transfer_size mpi_tag ckpt_tag stage_tag final_tag general_tag \
        gpu_host_bufsize lustre_striping_unit lustre_striping_factor lustre_striping_offset lustre_stiping_unit \
        lustre_stiping_factor lustre_stiping_offset",
    ),
    ("injection", "rank index number position frequency"),
];
/// The keys that turn on features which warpguard lacks, and those features' names in messages.
const UNSUPPORTED: [(&str, &str); 2] =
    [("h5_single_file_enable", "HDF5 files"), ("keep_heads_alive", "heads that return")];
/// The `ckpt_io` whose files other programs read. Its other values only choose how FTI writes its own files.
const HDF5: i64 = 5;
/// FTI reads any word as an interval of 0, but only these mean that.
const NEVER: [&str; 7] = ["never", "no", "none", "null", "false", "off", "disabled"];

/// The settings of a configuration file.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// `ckpt_dir`, `glbl_dir` and `meta_dir`.
    pub folders: [PathBuf; 3],
    /// With `local_test`, this many ranks count as a node.
    pub simulated_node_size: Option<usize>,
    pub group_size: usize,
    /// Whether the first rank of each node is a head. See [`crate::heads`].
    pub head: bool,
    /// The time between checkpoints for each of [`KINDS`], or `None` for never.
    pub intervals: [Option<Duration>; KINDS.len()],
    /// For each level from 1: whether the ranks do its work themselves, and don't leave it to the
    /// heads.
    pub inline: [bool; 4],
    pub keep_last: bool,
    pub keep_global: bool,
    pub differential: bool,
    pub verbose: bool,
    /// The most calls of `FTI_Snapshot` between two comparisons of the ranks' clocks.
    pub longest_stride: u64,
    /// The execution to resume, and the `failure` that says so.
    pub restart: Option<(String, i32)>,
    pub warnings: Vec<String>,
}

fn section_of(key: &str) -> Option<&'static str> {
    SECTIONS
        .iter()
        .find(|(_, keys)| keys.split(' ').any(|known| known == key))
        .map(|(name, _)| *name)
}

struct Values<'a> {
    file: &'a str,
    /// The line number and the value of each key.
    all: HashMap<String, (usize, String)>,
    warnings: RefCell<Vec<String>>,
}

impl<'a> Values<'a> {
    fn read(file: &'a str, text: &str) -> Result<Values<'a>> {
        if text.contains('\0') {
            return Err(Error(format!("{file} is not UTF-8 text; save it as that")));
        }
        let (mut all, mut warnings) = (HashMap::new(), Vec::new());
        for ini::Line { number, section, content, .. } in ini::lines(text.as_bytes()) {
            if !section.is_empty() && SECTIONS.iter().all(|(name, _)| *name != section) {
                continue;
            }
            let mut warn = |warning: String| warnings.push(format!("{file}:{number}: {warning}"));
            let (key, value) = match content {
                Content::Assignment { key, value } => (key, value),
                Content::Other(text) => {
                    let word =
                        text.split([' ', '\t', ':']).next().unwrap_or_default().to_lowercase();
                    if section_of(&word).is_some() {
                        return Err(Error(format!(
                            "{file}:{number}: this is no `key = value`; start a comment with #"
                        )));
                    }
                    warn("this is no `key = value`, and is ignored".into());
                    continue;
                }
            };
            match section_of(&key) {
                Some(right_section) if right_section == section => {
                    if key.ends_with("_dir") && (value.starts_with('~') || value.contains('$')) {
                        warn(format!(
                            "`~` and `$` are not expanded, so the folder is named `{value}`"
                        ));
                    }
                    all.insert(key, (number, value));
                }
                // `node_size` belongs in [Basic], but is also accepted beside `local_test` in [Advanced].
                Some(_) if key == "node_size" => _ = all.entry(key).or_insert((number, value)),
                Some(right_section) => warn(format!(
                    "`{key}` is ignored here; move it to the section [{right_section}]"
                )),
                None => {
                    let near = warpguard_input::closest(
                        &key,
                        SECTIONS.iter().flat_map(|(_, keys)| keys.split_whitespace()),
                    );
                    let hint =
                        near.map(|known| format!("; did you mean `{known}`?")).unwrap_or_default();
                    warn(format!("`{key}` is unknown, and ignored{hint}"));
                }
            }
        }
        Ok(Values { file, all, warnings: warnings.into() })
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.all.get(key).map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    fn invalid(&self, key: &str, remedy: &str) -> Error {
        Error(match self.all.get(key) {
            Some((line, value)) => format!("{}:{line}: `{key}` is `{value}`; {remedy}", self.file),
            None => format!(
                "{}: `{key}` is missing from [{}]; {remedy}",
                self.file,
                section_of(key).unwrap_or_default()
            ),
        })
    }

    fn warn(&self, key: &str, warning: &str) {
        self.warnings.borrow_mut().push(self.invalid(key, warning).0);
    }

    fn whole(&self, key: &str, default: Option<i64>, range: RangeInclusive<i64>) -> Result<i64> {
        let value = self.text(key).map_or(default, |text| Some(ini::integer(text)?.0));
        value.filter(|value| range.contains(value)).ok_or_else(|| {
            self.invalid(
                key,
                &format!("give a whole number from {} to {}", range.start(), range.end()),
            )
        })
    }

    /// The number of a key that only tunes something. As in FTI, a word there counts as 0.
    fn tuning(&self, key: &str) -> i64 {
        self.text(key).and_then(ini::integer).map_or(0, |(value, _)| value)
    }

    /// The value of `failure`, which may also be a word such as `no`.
    fn failure(&self) -> Result<i32> {
        let word = self.text("failure").filter(|text| ini::integer(text).is_none());
        match word.and_then(ini::truth) {
            Some(has_failed) => Ok(has_failed.into()),
            None => self.whole("failure", Some(0), 0..=2).map(|value| value as i32),
        }
    }

    fn flag(&self, key: &str, default: bool) -> bool {
        self.text(key).map_or(Some(default), ini::truth).unwrap_or_else(|| {
            self.warn(
                key,
                &format!("that is neither 1 nor 0, and is read as {}", u8::from(default)),
            );
            default
        })
    }

    fn minutes(&self, key: &str, speed: i64) -> Result<Option<Duration>> {
        let invalid = || self.invalid(key, "give minutes, such as 10 or 0.5, or 0 for never");
        let Some(text) = self.text(key) else { return Ok(None) };
        let Some((minutes, rest)) = ini::number(text) else {
            return if NEVER.contains(&text.to_lowercase().as_str()) {
                Ok(None)
            } else {
                Err(invalid())
            };
        };
        // FTI would read `0,5` as never.
        if minutes >= 1e9 || minutes == 0.0 && rest.starts_with([',', ':']) {
            return Err(invalid());
        }
        let unit = rest.split("//").next().unwrap_or_default().trim().to_lowercase();
        if minutes > 0.0 && !"minutes".starts_with(&unit) && unit != "mins" {
            self.warn(key, &format!("that is read as {minutes} minutes"));
        }
        Ok((minutes > 0.0).then(|| Duration::from_secs_f64(60.0 * minutes / speed as f64)))
    }

    fn folder(&self, key: &str) -> Result<PathBuf> {
        // The path becomes absolute, since the program may change its working folder.
        let path = self.text(key).and_then(|text| std::path::absolute(text).ok());
        path.filter(|path| !path.to_string_lossy().contains('\u{fffd}'))
            .ok_or_else(|| self.invalid(key, "name a folder, in UTF-8"))
    }
}

impl Config {
    pub fn parse(file: &str, text: &str) -> Result<Config> {
        let values = Values::read(file, text)?;
        let (least, most) = (i32::MIN.into(), i32::MAX.into());
        for (key, feature) in UNSUPPORTED {
            if values.flag(key, false) {
                return Err(values
                    .invalid(key, &format!("warpguard lacks FTI's {feature}, so set it to 0")));
            }
        }
        if values.tuning("ckpt_io") == HDF5 {
            return Err(
                values.invalid("ckpt_io", "warpguard lacks FTI's HDF5 files, so set it to 1")
            );
        }
        let failure = values.failure()?;
        let is_name = |name: &&str| name.starts_with(char::is_alphanumeric) && !name.contains('/');
        let execution = values.text("exec_id").filter(is_name);
        if failure != 0 && execution.is_none() {
            return Err(
                values.invalid("exec_id", "name the execution to resume, or set `failure` to 0")
            );
        }
        let speed = values.whole("fast_forward", Some(1), 1..=most)?;
        let [l1, l2, l3, differential, l4] = ["ckpt_l1", "ckpt_l2", "ckpt_l3", "dcp_l4", "ckpt_l4"]
            .map(|key| values.minutes(key, speed));
        let config = Config {
            folders: [
                values.folder("ckpt_dir")?,
                values.folder("glbl_dir")?,
                values.folder("meta_dir")?,
            ],
            simulated_node_size: values
                .flag("local_test", false)
                .then(|| values.whole("node_size", None, 1..=most))
                .transpose()?
                .map(|size| size as usize),
            group_size: values.whole("group_size", Some(4), least..=1024)?.max(1) as usize,
            head: values.flag("head", false),
            intervals: [l1?, l2?, l3?, differential?, l4?],
            inline: [
                true,
                values.flag("inline_l2", true),
                values.flag("inline_l3", true),
                values.flag("inline_l4", true),
            ],
            keep_last: values.flag("keep_last_ckpt", false),
            keep_global: values.flag("keep_l4_ckpt", false),
            differential: values.flag("enable_dcp", false),
            verbose: values.whole("verbosity", Some(2), 0..=4)? <= 2,
            longest_stride: match values.tuning("max_sync_intv") {
                calls @ 1.. => calls as u64,
                _ => 512,
            },
            restart: execution.filter(|_| failure != 0).map(|name| (name.to_owned(), failure)),
            warnings: values.warnings.take(),
        };
        match config.inline.iter().position(|is_inline| !is_inline).filter(|_| !config.head) {
            Some(at) => Err(values.invalid(
                &format!("inline_l{}", at + 1),
                "that needs `head = 1`, and a rank more on each node",
            )),
            None => Ok(config),
        }
    }
}

/// Sets `failure` and `exec_id` in a configuration's text, and leaves all other bytes as they are.
pub fn with_restart(text: &[u8], failure: i32, execution: &str) -> Vec<u8> {
    ini::with_values(text, "Restart", &[("failure", &failure.to_string()), ("exec_id", execution)])
}
