//! A summary's sentences, which the terminal and the report share.

use super::{Gate, Summary};
use crate::{LaunchScope, percent};
use warpguard_fault::{Duration, Group};

/// The most ranges of missing shards that are named.
const NAMED: usize = 50;

impl Summary {
    /// A sentence that names the shards which a merge lacks, if there are any.
    pub fn missing(&self) -> Option<String> {
        let runs = self.missing_shards.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, _, .., last] => format!("{first} to {last}"),
            _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        });
        let names: Vec<String> = runs.collect();
        let more = if names.len() > NAMED { ", and more that the JSON lists" } else { "" };
        let names = names[..names.len().min(NAMED)].join(", ");
        (!names.is_empty()).then(|| format!("The verdict lacks the missing shards: {names}{more}."))
    }

    /// What a reader must know beside the verdict, a sentence each.
    pub fn caveats(&self) -> Vec<String> {
        let shard = self.shard.map(|shard| {
            format!("This is only the shard {shard}; `merge` gives the campaign's verdict.")
        });
        let none = (self.outcomes.corruptions().1 == 0)
            .then(|| "No trial counts, so the rate is unknown.".into());
        let lasting = self.duration.lasts().then(|| "A fault that lasts counts for the kernel in which it first fired; the harm may come from a later one. One that never fired is listed with the first kernel.".into());
        let changed = self.protection.iter().filter(|row| row.changed);
        let mut changed: Vec<&str> = changed.map(|row| &*row.name).collect();
        changed.dedup();
        let stale = (!changed.is_empty())
            .then(|| format!("The plan was made for other code of `{}`.", changed.join("`, `")));
        let weighted = self.strata.is_weighted().then(|| "Small kernels and launches that are read got more than their share of the trials, so the rates are weighted by sites, and the counts are not.".into());
        let level = (self.group == Group::Output).then(|| "These faults hit what launches wrote, and no instructions. Faults that a kernel masks by itself, or that crash it, are not among them, so don't compare this rate with that of another group.".into());
        let several = (self.bit_error_rates.len() > 1)
            .then(|| "That is over all the bit error rates; the report has each.".into());
        let scope = [
            none,
            left_out(self.launches_left_out),
            several,
            level,
            shard,
            self.missing(),
            lasting,
            stale,
        ];
        scope.into_iter().flatten().chain(self.other_rates()).chain(weighted).collect()
    }

    /// A sentence for each rate that differs from the rate per fault.
    fn other_rates(&self) -> impl Iterator<Item = String> {
        let exposure = self.exposure.filter(|exposure| (exposure - 1.0).abs() > 0.005);
        let per_run = exposure.zip(self.sdc_rate_per_run).map(|(exposure, rate)| {
            format!(
                "Protection gives {exposure:.2} times as many places to hit, so per run the rate is {} ({}).",
                percent(rate.estimate),
                rate.interval()
            )
        });
        let unread = (self.unread_launches > 0.0).then(|| {
            let share = format!("Nothing reads the results of {} of the launches", percent(self.unread_launches));
            let differs = (1.0..self.strata.sites(LaunchScope::All)).contains(&self.strata.sites(LaunchScope::Read));
            match self.sdc_rate_read.filter(|_| differs) {
                Some(rate) => format!(
                    "{share}. Over the others, the rate per run is {} ({}), and a gate goes by that.",
                    percent(rate.estimate),
                    rate.interval()
                ),
                None => share + ".",
            }
        });
        per_run.into_iter().chain(unread)
    }

    /// The gate's verdict, if there is a gate.
    pub fn gate_verdict(&self) -> Option<String> {
        let Gate { limit, passed } = self.gate?;
        let (rate, shown) = (self.strata.gated(self.tail), percent(limit));
        let high = match rate.at_most() {
            close if close == shown => format!("{:.6}%", 100.0 * rate.high),
            high => high,
        };
        Some(if passed {
            format!("--max-sdc passed: per run, the interval reaches {high}, within {shown}")
        } else if !self.invalid.is_empty() {
            format!("--max-sdc {shown} is not decided, since the experiment is not valid")
        } else {
            let hope = if rate.estimate < limit { "; more trials would narrow it" } else { "" };
            format!("--max-sdc failed: per run, the interval reaches {high}, above {shown}{hope}")
        })
    }

    /// The SDC rate, for a sentence about "… of faults".
    pub fn estimate(&self) -> String {
        match self.outcomes.corruptions().1 {
            0 => "an unknown share".into(),
            _ => percent(self.sdc_rate.estimate),
        }
    }

    /// What the rate is of, for the end of that sentence.
    pub fn scope(&self) -> String {
        let covered = percent(self.covered);
        match self.launches_left_out {
            0 => format!("in kernels that take {covered} of the device time"),
            _ if self.covered < 1.0 => {
                format!(
                    "in the chosen launches; without a choice, faults could hit kernels that take {covered} of the device time"
                )
            }
            _ => "in the chosen launches".into(),
        }
    }

    /// How faults change a value, and for how long if they last.
    pub fn manner(&self) -> String {
        let buffers =
            self.buffer.as_ref().map(|pattern| format!(", in buffers that match `{pattern}`"));
        let change = match self.duration {
            Duration::Transient if self.shape.is_element() => self.model.to_string(),
            Duration::Transient => format!("{}, shape {}", self.model, self.shape),
            Duration::Permanent => format!("{} (permanent)", self.model),
            Duration::Intermittent(percent) => {
                format!("{} (intermittent, active in {percent}% of kernel runs)", self.model)
            }
        };
        change + &buffers.unwrap_or_default() + &self.aim.describe()
    }

    /// The head of a column of intervals.
    pub fn interval_head(&self) -> String {
        format!("{} interval", crate::level(self.confidence))
    }

    /// Describes the faults that the rates are of.
    pub fn faults(&self) -> String {
        let transient = if self.duration.is_transient() { "transient " } else { "" };
        match self.amount() {
            Some(amount) => {
                format!("faults of group {}, model {}, {amount}", self.group, self.manner())
            }
            None => {
                format!("single {transient}faults of group {}, model {}", self.group, self.manner())
            }
        }
    }

    /// How many faults a trial has, if it has several.
    pub fn amount(&self) -> Option<String> {
        let rates = self.bit_error_rates.iter().map(|rate| format!("{:e}", f64::from(*rate)));
        let rates = rates
            .reduce(|all, next| all + ", " + &next)
            .map(|all| format!("at a bit error rate of {all}"));
        self.faults_per_trial.map(|count| format!("{count} in a trial")).or(rates)
    }

    /// What the SDC rate is a share of.
    pub fn unit(&self) -> &'static str {
        if self.amount().is_some() { "trials" } else { "faults" }
    }

    /// The sentence about the faults that hit the voter, if there were any.
    pub fn voter_remark(&self) -> Option<String> {
        (self.voter.trials > 0).then(|| {
            format!(
                "The voter took {} of the faults, and {} of those ended as SDC. Each counts for the launch before its vote.",
                self.voter.trials,
                self.voter.outcomes.corruptions().0
            )
        })
    }

    /// How many trials took each path, for people.
    pub fn paths(&self) -> String {
        let (block, process) = (self.block_trials, self.process_trials);
        let launch = self.trials - block - process - self.parallel_trials;
        let first = match (block, self.parallel_trials) {
            (_, 0) => format!("{block} by block replay"),
            (0, parallel) => format!("{parallel} side by side"),
            (_, parallel) => format!("{block} by block replay, {parallel} side by side"),
        };
        format!("{first}, {launch} by launch replay, {process} in the real program")
    }
}

/// The sentence that a verdict adds about the launches that the user left out, if there are any.
pub fn left_out(launches: u64) -> Option<String> {
    let ending = if launches == 1 { "" } else { "es" };
    (launches > 0).then(|| {
        format!(
            "That says nothing of the {launches} launch{ending} that --kernel, --launch or --range left out."
        )
    })
}
