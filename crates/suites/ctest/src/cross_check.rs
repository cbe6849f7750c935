//! Compares a sample of the outcomes with those of the host compiler's build.

use crate::batch::Expected;
use crate::compile::{Toolchain, Unit};
use crate::config::Interface;
use crate::native::Native;
use crate::outcome::{Ending, Limits, Outcome};
use crate::verdict::Verdict;
use crate::{Batch, CrossCheck, Difference, Result, Sources};
use regex::Regex;
use std::collections::BTreeMap;
use std::mem::discriminant;
use std::path::Path;

const SHOWN: usize = 5;
/// The flags of a 32-bit host build. Its floats work as on x86-64, so that only the sizes of types
/// change.
const NARROW: &[&str] = &["-m32", "-msse2", "-mfpmath=sse"];

/// A random sample of the cases, with their outcomes. It keeps the cases whose numbers have the
/// lowest hashes.
pub(crate) struct Sample {
    size: usize,
    seed: u64,
    kept: BTreeMap<(u64, u64), (Batch, Outcome)>,
}

/// What is needed to build and run the program natively.
pub(crate) struct Reference<'a> {
    pub sources: &'a Sources,
    pub units: &'a [Unit],
    pub interface: Option<&'a Interface>,
    pub folder: &'a Path,
    pub threads: usize,
    pub limits: Limits,
}

impl Reference<'_> {
    /// Builds the program with these extra flags, and starts its servers. Also returns the
    /// compiler's warnings.
    pub fn start(&self, flags: &[&str]) -> Result<(Native, String)> {
        let (program, warnings) =
            Toolchain::host(flags)?.server(self.units, &self.sources.flags, self.folder)?;
        Ok((Native::start(&program, self.threads, self.limits)?, warnings))
    }

    /// How `outcome` differs from `native`, as a reason and its details. `None` if they agree. Any
    /// two crashes agree, whatever their messages.
    fn compare(&self, outcome: &Outcome, native: &Outcome) -> Option<(String, Vec<String>)> {
        let words = |ending: &Ending| match ending {
            Ending::Exited(code) => format!("exits with {code}"),
            Ending::Crashed(reason) | Ending::TimedOut(reason) => format!("stops ({reason})"),
        };
        if discriminant(&outcome.ending) != discriminant(&native.ending) {
            return Some((
                format!("it {}, and natively it {}", words(&outcome.ending), words(&native.ending)),
                Vec::new(),
            ));
        }
        let Ending::Exited(code) = native.ending else { return None };
        let results =
            |outcome: &Outcome| self.interface.map(|interface| interface.decode(&outcome.results));
        let expected = Expected {
            stdout: Some(native.stdout.clone()),
            exit: Some(code),
            results: results(native),
        };
        let verdict = Verdict::of(outcome, results(outcome), Some(&expected), None);
        Some((verdict.reason.clone()?, verdict.differences()))
    }

    /// The first source lines that use a type whose size differs between the device and the host.
    fn suspects(&self) -> Vec<String> {
        let sized = Regex::new(r"\b(long|U?LONG_M(AX|IN)|s?size_t|SIZE_MAX|u?intptr_t|ptrdiff_t|sizeof|\d+[uU]?[lL][uU]?)\b").expect("it is valid");
        let mut lines = Vec::new();
        for path in &self.sources.files {
            let text =
                String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
            let found = (1..)
                .zip(text.lines())
                .filter(|(_, line)| sized.is_match(&line.replace("long long", "")));
            lines.extend(found.map(|(number, line)| {
                (
                    !line.contains("long"),
                    format!("{}:{number}: {:.100}", path.display(), line.trim()),
                )
            }));
        }
        lines.sort_by_key(|(is_other, _)| *is_other);
        lines.into_iter().take(SHOWN).map(|(_, line)| line).collect()
    }
}

impl Sample {
    pub fn new(size: usize, seed: u64) -> Sample {
        Sample { size, seed, kept: BTreeMap::new() }
    }

    /// Adds the case at `index` of the batch, if it belongs in the sample. `number` is its number
    /// in the suite.
    pub fn offer(&mut self, number: u64, batch: &Batch, index: usize, outcome: &Outcome) {
        let key =
            (twox_hash::XxHash3_64::oneshot_with_seed(self.seed, &number.to_le_bytes()), number);
        if self.kept.len() < self.size
            || self.kept.last_key_value().is_some_and(|(last, _)| key < *last)
        {
            self.kept.insert(key, (batch.select([index]), outcome.clone()));
        }
        if self.kept.len() > self.size {
            self.kept.pop_last();
        }
    }

    pub fn check(self, mut native: Native, reference: &Reference) -> Result<CrossCheck> {
        let mut kept: Vec<_> = self.kept.into_iter().collect();
        kept.sort_by_key(|((_, number), _)| *number);
        let mut check = CrossCheck { compared: kept.len() as u64, ..CrossCheck::default() };
        let mut narrow: Option<Option<Native>> = None;
        for part in kept.chunks(256) {
            let mut batch = Batch::default();
            part.iter().for_each(|(_, (single, _))| batch.push_from(single, 0));
            for ((_, (case, outcome)), wide) in part.iter().zip(native.outcomes(&batch)?) {
                let Some((reason, details)) = reference.compare(outcome, &wide) else { continue };
                let second = narrow
                    .get_or_insert_with(|| reference.start(NARROW).ok().map(|(native, _)| native))
                    .as_mut()
                    .and_then(|build| build.outcomes(case).ok());
                let explained = second
                    .is_some_and(|outcomes| reference.compare(outcome, &outcomes[0]).is_none());
                (check.differing, check.explained) =
                    (check.differing + 1, check.explained + u64::from(explained));
                check.differences.push(Difference {
                    id: case.cases[0].id.clone(),
                    reason,
                    details,
                    explained,
                });
                check.differences.sort_by_key(|difference| difference.explained);
                check.differences.truncate(SHOWN);
            }
        }
        let sizes = "`long`, `size_t` and pointers have 32 bits here, as on a microcontroller, and 64 on this host";
        let others = "undefined behaviour, or what the C libraries do differently: `rand`, the last bit of `math.h`, the sign of a NaN, `long double`";
        check.explanation = narrow.as_ref().map(|narrow| match check.explained {
            _ if narrow.is_none() => format!("{sizes}. That may be the cause; to find out, install a 32-bit compiler (on Debian: gcc-multilib). Other causes are {others}."),
            0 => format!("A 32-bit build for the host differs too, so the size of `long` doesn't explain it. Look for {others}."),
            all if all == check.differing => format!("{sizes}. That is the cause: a 32-bit build for the host agrees with the device."),
            some => format!("{sizes}. That is the cause in {some} cases, where a 32-bit build for the host agrees with the device. In the rest, look for {others}."),
        });
        if check.explained > 0 || matches!(narrow, Some(None)) {
            check.suspects = reference.suspects();
        }
        Ok(check)
    }
}
