//! The checks that an experiment must pass before a command gives a verdict on it.

use crate::Session;
use warpguard_error::{Error, Result};
use warpguard_protect::kernel_filter;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Cause, Invalid, Settings, require_valid};

/// How strictly a command judges the validity of its experiment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Requirements<'a> {
    /// The flag or the command that is a gate, if there is one.
    pub gate: Option<&'a str>,
    /// A regular expression for the kernels that are allowed to take no faults, or to go
    /// unprotected.
    pub allow_uncovered: Option<&'a str>,
}

impl Requirements<'_> {
    /// A test of whether `allow_uncovered` matches a kernel's name.
    pub fn allowed(&self) -> Result<impl Fn(&str) -> bool + use<>> {
        let filter = self.allow_uncovered.map(|pattern| kernel_filter(Some(pattern))).transpose();
        let filter = filter.map_err(|error| Error::Input(format!("--allow-uncovered: {error}")))?;
        Ok(move |name: &str| filter.as_ref().is_some_and(|matches| matches(name)))
    }

    /// Fails if the experiment is invalid. A gate refuses every cause. `strict` refuses every cause
    /// but those of launches that are left out: launches that the user has left out are fine, and those that are
    /// not covered are checked by [`Session::require_allowed`].
    pub fn require(&self, invalid: &[Invalid], strict: bool) -> Result<()> {
        if let Some(gate) = self.gate {
            return require_valid(invalid, gate);
        }
        let refused = invalid.iter().filter(|item| {
            strict && !matches!(item.cause, Cause::Uncovered | Cause::SampledProtection)
        });
        require_valid(&refused.cloned().collect::<Vec<_>>(), "--strict")
    }
}

/// Fails for a `--max-sdc` whose answer is known in advance.
pub(crate) fn validate_max_sdc(limit: Option<f64>) -> Result<()> {
    let problem = match limit {
        Some(1.0) => {
            "--max-sdc 1 is 100%, and would let any program pass; for 1%, write the % sign"
        }
        Some(0.0) => {
            "no number of trials can show a rate of 0; give --max-sdc a small limit, such as 0.1%"
        }
        _ => return Ok(()),
    };
    Err(Error::Input(problem.into()))
}

impl Session<'_> {
    /// As [`require_coverage`](Self::require_coverage), for the kernels that `--allow-uncovered`
    /// doesn't name.
    pub(crate) fn require_allowed(
        &self,
        uncovered: &[Uncovered],
        requirements: Requirements,
    ) -> Result<()> {
        let allowed = requirements.allowed()?;
        let others = uncovered.iter().filter(|kernel| !allowed(&kernel.name));
        self.require_coverage(&others.cloned().collect::<Vec<_>>())
    }

    /// Checks what the recording itself shows, before anything is replayed. Returns the causes of
    /// invalidity that are only noted and not refused.
    pub(crate) fn check_script(
        &self,
        script: &Script,
        settings: &Settings,
        requirements: Requirements,
    ) -> Result<Vec<Invalid>> {
        script.require_covered_launch()?;
        self.require_coverage(&script.uncovered_except(&requirements.allowed()?))?;
        let invalid =
            warpguard_campaign::invalid_causes(script, settings, &requirements.allowed()?)?;
        requirements.require(&invalid, self.strict).map(|()| invalid)
    }
}
