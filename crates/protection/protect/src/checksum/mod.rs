//! The kind of protection `checksum`: a matrix product runs once, and weighted sums of its rows are checked.
//!
//! A failed check only raises suspicion. The launch then runs again, and two equal results are right. So rounding
//! never stops a program, and a launch that computes no product is still protected, at twice the cost.
//!
//! A kernel's [`Product`] comes from the plan, or from a [search] after its first launch has run twice. The kernel
//! then runs [confined](confine_stores) to the product's result, so a copy of that is enough to run it again.

mod attempts;
mod check;
mod product;
mod search;

pub use product::Product;

use crate::context::Context;
use crate::kernel::Kernel;
use crate::method::{Kind, Method, MethodState, Request};
use crate::{Bound, Build, Choice, KernelProtection, Policy, Result};
use attempts::{Attempts, Verdict};
use check::{Checker, MOST_TERMS};
use product::{Matrix, Values};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_passes::confine_stores;

pub const KIND: Kind = Kind {
    copies: 1,
    mirrors: |_| 2,
    takes_bound: false,
    obstacle,
    method: "checksum",
    start: |_| Box::new(Checksums::default()),
};

/// The mirror that keeps memory as it was before the launch.
const SAVED: u32 = 1;
/// A search may fail only because a launch's data is zero, so a kernel gets this many.
const MOST_SEARCHES: u32 = 3;

#[derive(Default)]
struct Checksums {
    /// By the kernel's ID: the kernel as it is, and confined.
    builds: HashMap<u32, (Arc<Build>, Option<Arc<Build>>)>,
    checker: Checker,
    learned: Arc<HashMap<u32, Learned>>,
}

/// What the launches of one kernel have shown.
#[derive(Clone, Copy, Default)]
struct Learned {
    product: Option<Product>,
    failed_searches: u32,
}

fn obstacle(kernel: &Kernel, policy: &Policy) -> Option<String> {
    let why = kernel
        .traits
        .scheduling
        .describe()
        .filter(|_| !policy.is_deterministic(&kernel.mangled))
        .or(kernel.traits.prints.then_some("it prints"))?;
    Some(format!("{why}, so checksum can't compare two runs of it; give it dmr in a plan"))
}

fn checkable(product: Product, values: &Values, context: &Context) -> Option<[Matrix; 3]> {
    product.matrices(values, &context.program.memory).filter(|[a, ..]| a.columns <= MOST_TERMS)
}

impl Checksums {
    /// The product that a launch has just computed. All memory must have been saved before it.
    fn search(
        &mut self,
        context: &mut Context,
        values: &Values,
        kernel: &Kernel,
    ) -> Result<Option<Product>> {
        for product in search::guesses(context, values, kernel)? {
            let Some(matrices) = checkable(product, values, context) else { continue };
            if self.checker.passes(context, &matrices)? {
                return Ok(Some(product));
            }
        }
        Ok(None)
    }
}

impl Method for Checksums {
    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()> {
        let (launch, code) = (request.launch, request.launch.code);
        let make = || {
            (
                context.builds.add(code.prepared.clone()),
                confine_stores(code.prepared).map(|body| context.builds.add(body)),
            )
        };
        let (plain, confined) = self.builds.entry(code.id).or_insert_with(make).clone();
        let (values, learned) =
            (Values::of(&launch), self.learned.get(&code.id).copied().unwrap_or_default());
        // A slice of a launch computes only a part of the product.
        let confined = confined.filter(|_| !request.kernel.is_slice);
        let mut product = request.choice.product.or(learned.product).filter(|_| confined.is_some());
        let mut matrices = product.and_then(|product| checkable(product, &values, context));
        let mut attempts = Attempts::new(context, &request);
        let verdict = confined
            .as_deref()
            .zip(matrices.as_ref())
            .map(|(build, matrices)| attempts.run_confined(build, &mut self.checker, matrices))
            .transpose()?;
        let mut note = match verdict {
            Some(Verdict::Passed) => None,
            Some(Verdict::Confirmed) => Some("its check failed without a fault, so it ran twice"),
            Some(Verdict::Strays) => {
                Some("it writes more than the product, so it is stopped, and then runs twice")
            }
            None if product.is_some() => {
                Some("the product doesn't fit its arguments and buffers, so it runs twice")
            }
            None => Some("it computes no product that is known, so it runs twice"),
        };
        let is_exact = matches!(verdict, None | Some(Verdict::Strays));
        if is_exact {
            attempts.run_until_equal(&plain)?;
        }
        let is_repeated = attempts.has_repeated();
        if is_exact
            && confined.is_some()
            && request.choice.product.is_none()
            && learned.failed_searches < MOST_SEARCHES
        {
            let found = self.search(context, &values, request.kernel)?;
            let failed_searches = learned.failed_searches + u32::from(found.is_none());
            Arc::make_mut(&mut self.learned)
                .insert(code.id, Learned { product: found, failed_searches });
            if found.is_some() {
                (product, note) = (found, None);
                matrices = found.and_then(|product| checkable(product, &values, context));
            }
        }

        let smallest_error = matrices
            .filter(|_| note.is_none())
            .map(|matrices| Bound::from(check::smallest_error(&matrices) as f32));
        let row = KernelProtection { note: note.map(str::to_owned), ..request.kernel.row() };
        let report = &mut *context.report;
        let row =
            report.summary.row(KernelProtection::of(Choice { product, ..request.choice }, row));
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
