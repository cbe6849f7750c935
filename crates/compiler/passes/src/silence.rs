//! Keeps a kernel from printing, for runs that only measure it and must not repeat its output.

use crate::Prepared;
use warpguard_ir::{Module, Var, lower_library};

/// Makes `printf` do nothing.
pub fn silence(prepared: Prepared) -> Prepared {
    Prepared::new(silence_module(prepared.into_module()))
}

/// The calls stay and go to an empty function, since `ptxas` 13 crashes on parameters that belong to no call.
pub(crate) fn silence_module(mut module: Module) -> Module {
    if module.externals.extract_if(.., |external| external.id.is_printf()).count() == 0 {
        return module;
    }
    let quiet = lower_library(include_str!("silence.ptx")).remove(0);
    let instructions = module.functions.iter_mut().flat_map(|function| function.instructions_mut());
    for call in instructions.filter(|instruction| instruction.calls_printf()) {
        call.redirect_call(quiet.id.clone(), None::<Var>);
    }
    module.functions.insert(0, quiet);
    module
}
