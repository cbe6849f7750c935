//! `dmr` and `tmr` for kernels that run as they are.
//!
//! A launch of such a *black box* takes one of two [routes](Route). A *shifted* replica gets the
//! pointers among its parameters moved into its own mirror, so all replicas run side by side, each on
//! a set of SMs. That is right only if every address comes from a parameter. Otherwise the launch is
//! *repeated*: it runs in the program's own memory, and later again there, from a snapshot and on
//! another set. Repeating copies all memory, so the launches after one are repeated with it, until
//! the next vote.
//!
//! Three things decide the route. A launch that can reach a [table](pointers) of pointers is repeated.
//! So is one whose code or textures hold addresses. And the first launch of each kernel is
//! [checked](check), as is any that has a pointer where no earlier one had.
//!
//! The launches since the mirrors last agreed as a whole are an [epoch](epoch).

mod check;
mod epoch;
mod fourth_copy;
mod graph;
mod host_writes;
mod launch;
mod passes;
mod plant;
mod pointers;
mod sampling;
mod sets;

pub use plant::Plant;
pub use sampling::SampledRuns;

use crate::context::Context;
use crate::kernel::Kernel;
use crate::{Choice, Diversity, Error, Handled, KernelProtection, Result, Route, Scheme, Sphere};
use epoch::{Epoch, Step};
use fourth_copy::FourthCopy;
use launch::BoxLaunch;
use passes::Passes;
use pointers::Tables;
use sets::Sets;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use warpguard_device::{KernelId, LaunchShape};
use warpguard_runtime::{Code, Launch, PerGraph, Variables};

const HAS_ADDRESSES: &str = "its code has the addresses of its module's variables";
const HAS_TEXTURES: &str = "it may read a texture, which has addresses of its own";
const PLAIN_ADDRESSES: &str = "its checkpoint was begun with addresses that look like numbers";
const FAILED_CHECK: &str = "it gives another result with shifted pointers";
const AMONG_REPEATED: &str = "an earlier launch since the last vote had to be";
const HOST_POINTERS: &str = "it must be repeated at the same addresses, and may reach managed or \
                             mapped host memory; keep its data in memory from cudaMalloc";

/// What has been found out about one kernel.
#[derive(Default)]
struct Facts {
    /// Its plain and its mangled name.
    names: (String, String),
    /// Its ID on the device, if it has PTX and was compiled here.
    compiled: Option<KernelId>,
    /// Two of its runs have agreed.
    is_checked: bool,
    /// The offsets of the pointers that were shifted in checks which it passed; `None` before the first.
    shifted: Option<BTreeSet<u16>>,
    /// It has failed a check when shifted, and passed when repeated.
    must_repeat: bool,
    /// Its result varies without any fault.
    varies: bool,
    /// Whether it needs all SMs, by its shape, its clusters and the SMs of the smallest set.
    needs_all_sms: HashMap<(LaunchShape, Option<[u32; 3]>, u32), bool>,
    /// The summary's row, by the reason for repeating and whether it has all SMs.
    rows: Vec<((Option<&'static str>, bool), usize)>,
}

/// Protects the black boxes of one run.
#[derive(Default)]
pub struct BlackBoxes {
    /// `None` until the first black box.
    passes: Option<Passes>,
    /// The mirrors hold what the program's own memory does, up to the epoch's steps.
    is_active: bool,
    epoch: Epoch,
    fourth_copy: FourthCopy,
    tables: Tables,
    sets: Sets,
    /// By the kernel's key in the protector.
    facts: HashMap<u32, Facts>,
    /// The variables of every module that has been used.
    variables: Vec<Weak<Variables>>,
    graphs: PerGraph<Arc<graph::ProtectedGraph>>,
    /// Goes up whenever a launch may have to be handled in another way than before.
    version: u64,
}

impl BlackBoxes {
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// Takes note of a module's variables. Any later launch may reach them through a pointer.
    pub fn note_variables(&mut self, variables: &Arc<Variables>) {
        if !self.variables.iter().any(|known| known.as_ptr() == Arc::as_ptr(variables)) {
            self.variables.retain(|known| known.strong_count() > 0);
            self.variables.push(Arc::downgrade(variables));
        }
    }

    /// Brings the copies of all variables in the first mirror up to date.
    fn collect_variables(&self, context: &Context) -> Result<()> {
        Ok(self.all_variables().try_for_each(|variables| variables.collect(context.device))?)
    }

    /// Sets all variables from their copies in the first mirror.
    fn distribute_variables(&self, context: &Context) -> Result<()> {
        Ok(self.all_variables().try_for_each(|variables| variables.distribute(context.device))?)
    }

    fn all_variables(&self) -> impl Iterator<Item = Arc<Variables>> {
        self.variables.iter().filter_map(Weak::upgrade).filter(|variables| !variables.is_gone())
    }

    fn passes(&self) -> &Passes {
        self.passes.as_ref().expect("they are compiled before the first launch")
    }

    fn facts(&mut self, key: u32) -> &mut Facts {
        self.facts.entry(key).or_default()
    }

    /// Describes a launch of the kernel with this key. A kernel with PTX is compiled as it is.
    pub fn describe(
        &mut self,
        context: &Context,
        key: u32,
        kernel: &Kernel,
        launch: &Launch,
        number: u64,
    ) -> Result<BoxLaunch> {
        let names =
            || Facts { names: (kernel.name.clone(), kernel.mangled.clone()), ..Facts::default() };
        let (facts, memory) =
            (self.facts.entry(key).or_insert_with(names), &context.program.memory);
        let usage = match launch.code {
            Code::Native(native) => native.black_box,
            Code::Ptx(_) => None,
        };
        let id = match (launch.code, usage, facts.compiled) {
            (_, Some(usage), _) => usage.kernel.kernel,
            (_, _, Some(compiled)) => compiled,
            (Code::Ptx(code), ..) => {
                let device = context.device.native();
                *facts.compiled.insert(device.compile(&code.prepared.to_ptx(), &kernel.mangled)?)
            }
            (Code::Native(_), ..) => unreachable!("the protector leaves such work out"),
        };
        let unshiftable = [
            (usage.is_some_and(|usage| usage.may_read_textures), HAS_TEXTURES),
            (usage.is_some_and(|usage| usage.kernel.has_fixed_addresses), HAS_ADDRESSES),
            (memory.has_plain_addresses() && memory.whole_pages, PLAIN_ADDRESSES),
            (facts.must_repeat, FAILED_CHECK),
        ];
        Ok(BoxLaunch {
            key,
            number,
            kernel: id,
            shape: launch.shape,
            cluster: usage.and_then(|usage| usage.cluster),
            params: launch.params.to_vec(),
            pointers: pointers::in_parameters(launch.params, memory),
            variables: usage.map(|usage| usage.variables.to_vec()).unwrap_or_default(),
            prints: usage.is_some_and(|usage| usage.kernel.prints),
            unshiftable: unshiftable.into_iter().find_map(|(holds, why)| holds.then_some(why)),
            needs_all_sms: true,
        })
    }

    /// Runs a launch, and counts it in the summary. All other methods have been suspended.
    pub fn launch(
        &mut self,
        context: &mut Context,
        mut launch: BoxLaunch,
        kernel: &Kernel,
        choice: Choice,
    ) -> Result<Handled> {
        if self.facts(launch.key).varies && !check::has_tolerance(context.policy) {
            return Ok(Handled::Uncovered(check::VARIES.into()));
        }
        self.begin_step(context, choice.protect.copies())?;
        launch.needs_all_sms = match self.known_need_for_sms(&launch, choice) {
            Some(known) => known,
            None => self.find_need_for_sms(context, &launch)?,
        };
        let why_repeated = launch.why_repeated(&self.tables);
        if why_repeated.is_some() && (self.tables.lead_to_host || launch.points_to_host_memory()) {
            return Ok(Handled::Uncovered(HOST_POINTERS.into()));
        }
        let before = self.before_planting(context, launch.number)?;
        let (key, needs_all_sms) = (launch.key, launch.needs_all_sms);
        let why_repeated = if self.needs_check(&launch, why_repeated.is_some()) {
            match self.check(context, &launch)? {
                check::Outcome::Protected { why_repeated } => why_repeated,
                check::Outcome::Uncovered(reason) => return Ok(Handled::Uncovered(reason.into())),
            }
        } else {
            let why_repeated = why_repeated.or(self.epoch.is_repeated().then_some(AMONG_REPEATED));
            self.start(context, launch, why_repeated.is_some())?;
            why_repeated
        };
        let row = self.row(context, key, kernel, choice, (why_repeated, needs_all_sms));
        context.report.count_launch(row);
        before.map_or(Ok(()), |before| self.plant(context, &before))?;
        Ok(Handled::Fully)
    }

    /// Makes the mirrors and the sets ready for a step with so many replicas.
    fn begin_step(&mut self, context: &mut Context, copies: u32) -> Result<()> {
        if self.passes.is_none() {
            self.passes = Some(Passes::compile(context)?);
        }
        if copies != self.epoch.copies || self.epoch.is_over(&context.program.memory, 2) {
            self.end_epoch(context)?;
        }
        if self.epoch.is_empty() {
            self.epoch.copies = copies;
            let passes = self.passes.as_mut().expect("they were just compiled");
            self.version += u64::from(self.sets.divide(context, passes, copies)?);
        }
        if self.is_active { Ok(()) } else { self.activate(context) }
    }

    /// Copies the program's memory to the mirrors. Even `dmr` without retries needs the third, as the
    /// snapshot for checks and for repeating.
    pub fn activate(&mut self, context: &mut Context) -> Result<()> {
        context.mirrors.use_all(context.device)?;
        context.map_mirrors()?;
        self.collect_variables(context)?;
        self.is_active = true;
        self.accept_own_memory(context)
    }

    fn needs_check(&mut self, launch: &BoxLaunch, is_repeated: bool) -> bool {
        let facts = self.facts(launch.key);
        let was_shifted =
            |known: &BTreeSet<u16>| launch.pointers.iter().all(|at| known.contains(at));
        // What varies needs a vote with a tolerance, and what is printed is compared before it is shown.
        facts.varies
            || launch.prints
            || !facts.is_checked
            || !is_repeated && !facts.shifted.as_ref().is_some_and(was_shifted)
    }

    /// Adds a launch to the epoch, and votes if the policy or the host's memory can't wait.
    fn start(&mut self, context: &mut Context, launch: BoxLaunch, is_repeated: bool) -> Result<()> {
        if is_repeated && !self.epoch.is_repeated() {
            self.end_epoch(context)?;
            self.epoch.route = Route::Repeated;
        }
        let (number, key) = (launch.number, launch.key);
        // It can't be repeated once the program has changed the driver's arrays or objects.
        let is_urgent =
            launch.unshiftable == Some(HAS_TEXTURES) || context.program.memory.has_shared();
        let is_timed = context.policy.eager || context.policy.deadline.is_some();
        let start = |this: &mut Self, context: &mut Context| {
            let step = Step::Launch(Arc::new(launch));
            this.save_start(context)?;
            this.epoch.run(context, &step, 0)?;
            this.epoch.push(step);
            Ok::<(), Error>(())
        };
        if !is_timed && !is_urgent {
            return start(self, context);
        }
        let name = self.facts(key).names.0.clone();
        context.within_deadline(number, &name, is_timed, |context| {
            start(self, context).and_then(|()| self.end_epoch(context))
        })
    }

    /// The summary's row for launches that run in this way.
    fn row(
        &mut self,
        context: &mut Context,
        key: u32,
        kernel: &Kernel,
        choice: Choice,
        way @ (why_repeated, needs_all_sms): (Option<&'static str>, bool),
    ) -> usize {
        let is_divided = self.sets.is_divided();
        let facts = self.facts(key);
        if let Some((_, row)) = facts.rows.iter().find(|(known, _)| *known == way) {
            return *row;
        }
        let notes = [
            why_repeated.map(|why| format!("it is repeated because {why}")),
            match choice.scheme {
                Scheme::Serial => None,
                _ if !is_divided => Some("the device can't be divided".into()),
                _ if needs_all_sms => Some("it needs more SMs at once than a replica has".into()),
                Scheme::Auto | Scheme::Half => None,
                other => Some(format!("a black box can't run under `{other}`")),
            },
            (choice.sphere == Sphere::Outputs).then(|| "its outputs aren't known".into()),
            facts.varies.then(|| "its result varies, within the tolerance".into()),
            context.policy.audit.then(|| "the audit can't see its blocks".into()),
        ];
        let (scheme, diversity) = match needs_all_sms {
            true => (Scheme::Serial, Diversity::SameSms),
            false => (Scheme::Half, Diversity::DisjointSms),
        };
        let row = KernelProtection {
            route: Some(if why_repeated.is_some() { Route::Repeated } else { Route::Shifted }),
            diversity: Some(diversity),
            note: notes.into_iter().flatten().reduce(|all, next| all + "; " + &next),
            ..kernel.row()
        };
        let choice = Choice { scheme, sphere: Sphere::All, ..choice };
        let row = context.report.summary.row(KernelProtection::of(choice, row));
        facts.rows.push((way, row));
        row
    }

    /// Votes on all that is left, before the program's memory changes without the other mirrors.
    pub fn suspend(&mut self, context: &mut Context) -> Result<()> {
        if self.is_active {
            self.end_epoch(context)?;
            self.is_active = false;
        }
        Ok(())
    }

    /// Memory has been put back to a time at which it wasn't active. What it knows of kernels stays.
    pub fn abandon(&mut self) {
        (self.is_active, self.epoch) = (false, Epoch::default());
    }

    /// The summary has lost its rows.
    pub fn forget_rows(&mut self) {
        self.facts.values_mut().for_each(|facts| facts.rows.clear());
    }

    /// The program's context ends, and with it the sets and the graphs.
    pub fn forget_context(&mut self) {
        self.sets.forget();
        self.graphs = PerGraph::default();
    }
}
