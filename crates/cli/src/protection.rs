//! The flags that `run`, `inject` and `harden` share for protection.

use crate::values;
use clap::{ArgGroup, Args, value_parser};
use std::path::PathBuf;
use std::time::Duration;
use warpguard_fault::Group;
use warpguard_harden::Candidates;
use warpguard_protect::{
    Choice, CpuCopies, Kernels, Plant, Policy, Redundancy, Sample, Scheme, Sphere, Vote,
};
use warpguard_results::Settings;
use warpguard_workflow::{Error, Result, read_plan};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Protection", group(ArgGroup::new("protected").args(["protect", "plan"])))]
pub struct Protection {
    /// Run kernels twice and again on a mismatch, or three times with a vote; compute twice in each thread; or check the sums of a matrix product, or the range of tensor cores' sums
    #[arg(long, value_parser = values::one_of(Redundancy::ALL))]
    protect: Option<Redundancy>,
    /// Where and when the copies run; half and srrs guarantee diversity, and auto uses them where it can [default: auto]
    #[arg(long, conflicts_with = "plan", value_parser = values::one_of(Scheme::ALL))]
    scheme: Option<Scheme>,
    /// What each replica has a copy of [default: all]
    #[arg(long, conflicts_with = "plan", value_parser = values::one_of(Sphere::ALL))]
    sphere: Option<Sphere>,
    /// For range, the largest size of a sum that is not suspect [default: learned by running twice]
    #[arg(long, conflicts_with = "plan", value_name = "X", value_parser = |text: &str| values::tolerance(text).map_err(|_| "give a size that is 0 or more, such as 1000"))]
    bound: Option<f64>,
    /// For range, cut sums to their bound, and run nothing again
    #[arg(long)]
    clamp: bool,
    /// A choice of protection for each kernel
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Protect only this random share of the launches, and name an SM that keeps being wrong
    #[arg(long, value_name = "P", value_parser = values::share)]
    sample: Option<f64>,
    /// Check every SM and the placing of copies at the first launch, and again at this interval
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    self_test: Option<Duration>,
    /// Where the copies are compared [default: device]
    #[arg(long, value_parser = values::one_of(Vote::ALL))]
    vote: Option<Vote>,
    /// How often dmr runs again after a mismatch (0 only detects), or range after its second run [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=100))]
    retries: Option<u32>,
    /// Vote after every launch, and not only when data leaves the replicas
    #[arg(long)]
    eager: bool,
    /// Contain a replica that crashes or hangs
    #[arg(long)]
    guard: bool,
    /// Exit 86 if a launch takes longer, with its vote and retries
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    deadline: Option<Duration>,
    /// For half and srrs, the least time between the starts of a block's copies [default: 1us]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    stagger: Option<Duration>,
    /// Record where and when each block of each replica starts, and check the guarantees
    #[arg(long)]
    audit: bool,
    /// As --audit, and write each start to this file, as CSV
    #[arg(long, value_name = "FILE")]
    pub audit_log: Option<PathBuf>,
    /// The copies that the scheme cpu moves [default: second]
    #[arg(long, value_name = "WHICH", value_parser = values::one_of(CpuCopies::ALL))]
    cpu_copies: Option<CpuCopies>,
    /// Protect these kernels although they seem to depend on scheduling
    #[arg(long, value_name = "REGEX")]
    deterministic: Option<String>,
    /// Flip a bit in what a black box has written in one replica, to see protection at work
    #[arg(long, value_name = "LAUNCH[:REPLICA]", value_delimiter = ',', value_parser = values::plant)]
    pub plant: Vec<Plant>,
}

impl Protection {
    /// The policy that the flags ask for, or `None` if no such flag is given. `settings` supplies
    /// the tolerance and the `--kernel` filter.
    pub fn policy(&self, settings: &Settings) -> Result<Option<Policy>> {
        let policy = match (self.protect, &self.plan) {
            (Some(protect), _) => {
                let asks_for_replicas = self.scheme.is_some()
                    || self.sphere.is_some()
                    || self.audit
                    || self.audit_log.is_some();
                if asks_for_replicas && !protect.has_replicas() {
                    return Err(Error::Input(format!(
                        "{protect} has no replicas; leave out --scheme, --sphere and --audit"
                    )));
                } else if self.bound.is_some() && !protect.takes_bound() {
                    return Err(Error::Input("--bound is for --protect range".into()));
                }
                let default = Choice::new(protect, self.scheme.unwrap_or(Scheme::Auto));
                let choice = Choice {
                    sphere: self.sphere.unwrap_or(default.sphere),
                    bound: self.bound.map(|bound| (bound as f32).into()),
                    ..default
                };
                Policy::of(Kernels::Matching { pattern: settings.kernel.clone(), choice })
            }
            (None, Some(path)) => read_plan(path)?,
            (None, None) if *self == Protection::default() => return Ok(None),
            (None, None) => {
                return Err(Error::Input("these flags say how to protect; add --protect with dmr, tmr, duplicate, checksum or range, or --plan FILE".into()));
            }
        };
        self.apply_flags(policy, settings).map(Some)
    }

    /// Returns the kinds of protection that `harden` may choose from, and the policy that its plan
    /// runs under.
    pub fn for_harden(&self, settings: &Settings) -> Result<(Candidates, Policy)> {
        if self.plan.is_some() {
            return Err(Error::Input(
                "harden writes a plan; to verify one, use `inject --plan`".into(),
            ));
        } else if self.deadline.is_some() || self.stagger.is_some() || self.audit_log.is_some() {
            return Err(Error::Input("--deadline, --stagger and --audit-log are not part of a plan; give them to `run --plan`".into()));
        }
        if self.sample.is_some() || self.self_test.is_some() {
            return Err(Error::Input(
                "--sample and --self-test are not part of a plan; give them to `run --plan`".into(),
            ));
        } else if self.bound.is_some() || self.clamp {
            return Err(Error::Input(
                "harden finds bounds itself, and doesn't clamp; edit its plan for that".into(),
            ));
        }
        let only = self.protect.filter(|protect| !protect.has_replicas());
        let is_free = self.protect.is_none()
            && self.scheme.is_none()
            && !self.guard
            && !settings.group.hits_data();
        let is_tried =
            |protect: &Redundancy| only == Some(*protect) || is_free && !protect.has_replicas();
        let all_schemes = Scheme::ALL
            .iter()
            .copied()
            .filter(|scheme| !matches!(scheme, Scheme::Auto | Scheme::Cpu));
        // Shared inputs have no protection against faults in memory, and little against stray stores.
        let hits_data = settings.group.hits_data() || settings.group == Group::Address;
        let candidates = Candidates {
            protect: self.protect.filter(|_| only.is_none()).unwrap_or(Redundancy::Dmr),
            unreplicated: Redundancy::ALL.iter().copied().filter(is_tried).collect(),
            schemes: self
                .scheme
                .map_or(all_schemes.filter(|_| only.is_none()).collect(), |scheme| vec![scheme]),
            spheres: self
                .sphere
                .or(hits_data.then_some(Sphere::All))
                .map_or(Sphere::ALL.into(), |sphere| vec![sphere]),
        };
        Ok((candidates, self.apply_flags(Policy::of(Kernels::Plan(Vec::new())), settings)?))
    }

    /// Applies the remaining flags to `policy`. A flag overrides what a plan says.
    fn apply_flags(&self, mut policy: Policy, settings: &Settings) -> Result<Policy> {
        policy.vote = self.vote.unwrap_or(policy.vote);
        (policy.sample, policy.self_test) =
            (self.sample.map(|share| Sample { share, seed: 0 }), self.self_test);
        policy.clamp |= self.clamp;
        policy.retries = self.retries.unwrap_or(policy.retries);
        policy.stagger = self.stagger.unwrap_or(policy.stagger);
        policy.cpu_copies = self.cpu_copies.unwrap_or(policy.cpu_copies);
        (policy.eager, policy.guard) = (policy.eager || self.eager, policy.guard || self.guard);
        (policy.deadline, policy.max_steps) = (self.deadline, settings.max_steps);
        if !settings.tolerance.is_exact() {
            (policy.tolerance.rtol, policy.tolerance.atol) =
                (settings.tolerance.rtol, settings.tolerance.atol);
        }
        policy.tolerance.dtype = settings.tolerance.dtype.or(policy.tolerance.dtype);
        policy.deterministic = self.deterministic.clone().or(policy.deterministic);
        policy.plant.clone_from(&self.plant);
        policy.plant.sort_unstable();
        policy.audit = self.audit || self.audit_log.is_some();
        // The path is made absolute, since the program may change its working directory.
        let absolute = |path| std::path::absolute(path).map_err(Error::input(path));
        policy.audit_log = self.audit_log.as_deref().map(absolute).transpose()?;
        Ok(policy)
    }
}
