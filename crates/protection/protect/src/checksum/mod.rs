//! The kind of protection `checksum`: a matrix product runs once, and weighted sums of its rows are checked.
//!
//! A failed check only raises suspicion. The launch then runs again, and two equal results are right. So rounding
//! never stops a program, and a launch that computes no product is still protected, at twice the cost.
//!
//! A kernel's [`Product`] comes from the plan, or from a [search] after its first launch has run twice.

mod check;
mod product;
mod search;

pub use product::Product;

use crate::context::Context;
use crate::kernel::Kernel;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{
    Batch, BatchRole, Bound, Build, Choice, Error, KernelProtection, Policy, Result, kernel_filter,
};
use check::{Checker, MOST_TERMS};
use product::{Matrix, Values};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::mirror;
use warpguard_device::{RangeSet, pages};

pub const KIND: Kind = Kind {
    copies: 1,
    mirrors: |_| 2,
    takes_bound: false,
    obstacle,
    method: "checksum",
    start: |_| Box::new(Checksums::default()),
};

const SAVED: u32 = 1;
/// A search may fail only because a launch's data is zero, so a kernel gets this many.
const MOST_SEARCHES: u32 = 3;
/// The most guesses that the device checks in one search.
const MOST_GUESSES: usize = 8;
/// The most kinds of launch that are remembered as confined.
const MOST_CONFINED: usize = 4096;

#[derive(Default)]
struct Checksums {
    /// By the kernel's ID.
    builds: HashMap<u32, Arc<Build>>,
    checker: Checker,
    learned: Arc<HashMap<u32, Learned>>,
}

/// What the launches of one kernel have shown.
#[derive(Clone, Default)]
struct Learned {
    product: Option<Product>,
    failed_searches: u32,
    /// The hashes of the shapes and plain arguments with which it has been seen to write nothing but the product.
    confined: HashSet<u64>,
}

fn obstacle(kernel: &Kernel, policy: &Policy) -> Option<String> {
    let pattern = policy.deterministic.as_deref();
    let is_deterministic =
        pattern.is_some() && kernel_filter(pattern).is_ok_and(|matches| matches(&kernel.mangled));
    let why = kernel
        .traits
        .scheduling
        .describe()
        .filter(|_| !is_deterministic)
        .or(kernel.traits.prints.then_some("it prints"))?;
    Some(format!("{why}, so checksum can't compare two runs of it; give it dmr in a plan"))
}

/// The hash of these ranges in one mirror, without the `result`.
fn hash_beside(
    context: &Context,
    ranges: &[Range<u64>],
    result: Range<u64>,
    number: u32,
) -> Result<u64> {
    let (mut rest, mut hashes) = (RangeSet::default(), Vec::new());
    ranges.iter().for_each(|range| rest.insert(range.clone()));
    rest.remove(&result);
    for Range { start, end } in rest.ranges() {
        hashes.extend(context.device.hash_pages(start + mirror(number), end - start)?);
    }
    Ok(pages::combine(&hashes))
}

/// One launch on its way to a result that can be trusted.
struct Attempts<'a, 'c> {
    context: &'a mut Context<'c>,
    request: &'a Request<'a>,
    build: &'a Build,
    /// The memory that it may write, and whether that has been saved.
    writes: Vec<Range<u64>>,
    is_saved: bool,
    /// The hash of each run's result, once it has been taken.
    results: Vec<u64>,
}

impl Attempts<'_, '_> {
    fn run(&mut self, is_retry: bool) -> Result<()> {
        let (context, Request { launch, number, .. }) = (&mut *self.context, self.request);
        let launches = [(launch.shape, launch.params.to_vec())];
        let batch =
            context.batch(self.build, BatchRole::Replicas { launch: *number, is_retry }, &launches);
        Ok(context.launcher.run(context.device, &Batch { mirrors: 1, ..batch })?)
    }

    /// Whether the latest run has the result of an earlier one.
    fn note_result(&mut self) -> Result<bool> {
        self.writes.iter().for_each(|range| self.context.launcher.before_report_read(range));
        let hash = hash_beside(self.context, &self.writes, 0..0, 0)?;
        let is_known = self.results.contains(&hash);
        self.results.push(hash);
        Ok(is_known)
    }

    /// Runs the launch again until two runs agree.
    fn repeat(&mut self) -> Result<()> {
        while !self.note_result()? {
            self.context.report.summary.detected += u64::from(self.results.len() == 2);
            if self.results.len() > 1 + self.context.policy.retries as usize {
                return Err(Error::Detected(format!(
                    "a fault could not be corrected: launch {} of `{}` gave another result in each of {} runs",
                    self.request.number,
                    self.request.kernel.name,
                    self.results.len()
                )));
            }
            self.context.copy_mirror(if self.is_saved { &self.writes } else { &[] }, SAVED, [0])?;
            self.run(true)?;
        }
        self.context.report.summary.corrected += u64::from(self.results.len() > 2);
        Ok(())
    }

    /// The product that the launch has computed, and that is all that it has written. It must have been saved.
    fn search(&mut self, checker: &mut Checker, values: &Values) -> Result<Option<Product>> {
        let hash = |buffer: &Range<u64>, number| {
            hash_beside(self.context, std::slice::from_ref(buffer), 0..0, number)
        };
        let has_changed = |buffer: &Range<u64>| Ok(hash(buffer, SAVED)? != hash(buffer, 0)?);
        let guesses = search::guesses(self.context, values, self.request.kernel, has_changed)?;
        for product in guesses.into_iter().take(MOST_GUESSES) {
            let Some(matrices) = checkable(product, values, self.context) else { continue };
            let [before, after] = [SAVED, 0]
                .map(|number| hash_beside(self.context, &self.writes, matrices[2].range(), number));
            if before? == after? && checker.passes(self.context, &matrices)? {
                return Ok(Some(product));
            }
        }
        Ok(None)
    }
}

fn checkable(product: Product, values: &Values, context: &Context) -> Option<[Matrix; 3]> {
    product.matrices(values, &context.program.memory).filter(|[a, ..]| a.columns <= MOST_TERMS)
}

/// A hash of all that decides which elements a launch writes, apart from its pointers.
fn hash_of_sizes(values: &Values, kernel: &Kernel) -> u64 {
    let (shape, params) = (values.launch.shape, values.launch.params);
    let bytes = search::non_pointer_parameters(values, kernel)
        .into_iter()
        .filter_map(|offset| params.get(offset).copied());
    let sizes = [shape.grid, shape.block]
        .into_iter()
        .flat_map(|size| [size.x, size.y, size.z])
        .flat_map(u32::to_le_bytes);
    pages::hash(&Vec::from_iter(bytes.chain(sizes)))
}

impl Method for Checksums {
    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()> {
        let launch = request.launch;
        let build = self
            .builds
            .entry(launch.code.id)
            .or_insert_with(|| context.builds.add(launch.code.prepared.clone()))
            .clone();
        let (values, learned) = (Values::of(&launch), self.learned.get(&launch.code.id));
        // A slice of a launch computes only a part of the product.
        let is_whole = !request.kernel.is_slice;
        let mut product = request
            .choice
            .product
            .or(learned.and_then(|learned| learned.product))
            .filter(|_| is_whole);
        let matrices = product.and_then(|product| checkable(product, &values, context));
        let may_search = is_whole
            && request.choice.product.is_none()
            && learned.is_none_or(|learned| learned.failed_searches < MOST_SEARCHES);
        let sizes = hash_of_sizes(&values, request.kernel);
        let is_known = learned.is_some_and(|learned| learned.confined.contains(&sizes));

        // Arguments can mislead about what a launch writes, so that is all memory until it has been seen. A product
        // overwrites all that an earlier attempt has written, and needs a copy only if it also reads that.
        let memory = &context.program.memory;
        let (writes, is_saved) = match matrices.filter(|_| is_known) {
            Some([.., c]) => {
                let traced = request.kernel.outputs_and_whether_read(
                    launch.params,
                    launch.code.prepared,
                    memory,
                );
                (vec![c.range()], traced.is_none_or(|(_, is_read)| is_read))
            }
            None => (memory.all(), true),
        };
        if is_saved {
            context.save_in_mirror(&writes, SAVED)?;
        }
        let rest = |context: &Context| {
            matrices
                .filter(|_| !is_known)
                .map(|[.., c]| hash_beside(context, &writes, c.range(), 0))
                .transpose()
        };
        let before = rest(context)?;
        let attempts = &mut Attempts {
            context,
            request: &request,
            build: &build,
            writes: writes.clone(),
            is_saved,
            results: Vec::new(),
        };
        attempts.run(false)?;
        writes.iter().for_each(|range| attempts.context.launcher.before_report_read(range));
        let is_confined = before == rest(attempts.context)?;
        let mut is_checked = match matrices {
            Some(matrices) if is_confined => self.checker.passes(attempts.context, &matrices)?,
            _ => false,
        };
        let is_repeated = !is_checked;
        if is_repeated {
            attempts.repeat()?;
        }
        let searches = is_repeated && may_search && !(is_known && matrices.is_some());
        if searches {
            let found = attempts.search(&mut self.checker, &values)?;
            (is_checked, product) = (found.is_some(), found.or(product));
        }
        if searches || is_checked && !is_known {
            let learned = Arc::make_mut(&mut self.learned).entry(launch.code.id).or_default();
            if learned.product != product || learned.confined.len() == MOST_CONFINED {
                learned.confined.clear();
            }
            (learned.product, learned.failed_searches) =
                (product, learned.failed_searches + u32::from(!is_checked));
            learned.confined.extend(is_checked.then_some(sizes));
        }

        let smallest_error = product
            .and_then(|product| checkable(product, &values, context))
            .map(|matrices| check::smallest_error(&matrices));
        let note = product
            .is_none()
            .then(|| "it computes no product that is known, so it runs twice".into());
        let row = KernelProtection::of(
            Choice { product, ..request.choice },
            KernelProtection { note, ..request.kernel.row() },
        );
        let (report, smallest_error) =
            (&mut *context.report, smallest_error.map(|share| Bound::from(share as f32)));
        let row = report.summary.row(row);
        report.count_launch(row);
        let row = &mut report.summary.kernels[row];
        report.row_changes += u64::from(is_repeated || row.smallest_error < smallest_error);
        (row.repeated, row.smallest_error) =
            (row.repeated + u64::from(is_repeated), row.smallest_error.max(smallest_error));
        Ok(())
    }

    fn save(&self) -> MethodState {
        self.learned.clone()
    }

    fn restore(&mut self, state: &MethodState) {
        self.learned = state.clone().downcast().expect("it comes from `save`");
    }
}
