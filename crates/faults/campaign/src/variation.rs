//! Results that differ without any fault, and the tolerance that would serve for them.

use warpguard_error::{Error, Result};
use warpguard_fault::Difference;
use warpguard_replay::Script;
use warpguard_results::{Judge, Settings};

/// A few runs show only part of the spread, so a suggestion is at least this many times as wide.
const HEADROOM: f64 = 8.0;

/// The differences between runs without a fault, summed over their reads.
#[derive(Debug, Default)]
pub struct Variation {
    pub total: Difference,
    /// The first read that differs.
    first: Option<usize>,
}

impl Variation {
    pub fn add(&mut self, read: usize, difference: &Difference) {
        if !difference.is_none() {
            self.total.add(difference);
            self.first = Some(self.first.map_or(read, |first| first.min(read)));
        }
    }

    pub fn merge(&mut self, other: &Variation) {
        other.first.inspect(|read| self.add(*read, &other.total));
    }

    /// Where the results first differ and by how much, for a message.
    pub fn describe(&self, script: &Script) -> String {
        let Some(read) = self.first.map(|index| &script.reads[index]) else {
            return "no difference".into();
        };
        let what = read
            .name
            .as_ref()
            .map_or(format!("the {} bytes read", read.len), |name| format!("`{name}`"));
        let size = match self.total {
            Difference { not_float: 1.., .. } => String::new(),
            Difference { max_abs, max_rel, .. } => {
                format!(", by up to {max_abs:.1e} ({max_rel:.1e} relative)")
            }
        };
        format!("first in {what} after launch {}{size}", read.after.saturating_sub(1))
    }

    /// The flag that would cover the variation, if there is one.
    fn suggestion(&self) -> Option<String> {
        let rounded = |error: f64| format!("1e{}", (error * HEADROOM).log10().ceil().max(-300.0));
        match self.total {
            Difference { not_float: 1.., .. } | Difference { max_abs: f64::MAX, .. } => None,
            Difference { max_rel: ..=1e-3, .. } => {
                Some(format!("--rtol {}", rounded(self.total.max_rel)))
            }
            _ => Some(format!("--atol {}", rounded(self.total.max_abs))),
        }
    }

    /// Fails if the campaign would count this variation as corruption. Otherwise gives a note, if
    /// there is any variation. `culprits` names the kernels that depend on scheduling.
    pub fn verdict(
        &self,
        script: &Script,
        settings: &Settings,
        culprits: &[String],
    ) -> Result<Option<String>> {
        if self.total.is_none() {
            return Ok(None);
        }
        let cause = culprits.first().map(|culprit| format!(" ({culprit})")).unwrap_or_default();
        let finding = format!("results vary without any fault{cause}: {}", self.describe(script));
        let suggestion = self.suggestion();
        if self.total.intolerable == 0
            || settings.judge != Judge::Device
            || settings.metric.is_some()
        {
            let advice = suggestion
                .map(|flag| format!("; a tolerance of {flag} leaves room for that"))
                .unwrap_or_default();
            return Ok(Some(finding + &advice));
        }
        let remedy = match suggestion {
            Some(flag) => format!(
                "If several results are right, use --judge program --check CMD. If it is rounding, \
                 a tolerance would serve, and hide all smaller corruptions: add {flag}"
            ),
            None => {
                "If the data is floating-point, give its type with --dtype to get a tolerance; \
                     if several results are right, use --judge program --check CMD"
                    .to_owned()
            }
        };
        Err(Error::Target(format!("{finding}. That would be counted as corruption. {remedy}")))
    }
}
