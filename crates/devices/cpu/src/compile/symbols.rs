//! The functions that a kernel can run, and where their variables lie.

use crate::machine::{MAX_LOCAL, MAX_PARAMS, MAX_SHARED, SHARED_START};
use crate::program::Call;
use std::collections::{HashMap, HashSet};
use warpguard_device::TensorCores;
use warpguard_ptx::analysis::{Layout, flatten, reachable};
use warpguard_ptx::{Function, Module, Space, Variable};

/// The least size and alignment of a frame that isn't empty.
const FRAME_UNIT: u32 = 16;

/// Where a variable lies.
#[derive(Debug, Clone, Copy)]
pub enum Symbol {
    /// In shared memory, at this address.
    Shared(u32),
    /// A local variable or the parameter of a call, at this offset in the function's frame.
    Frame { offset: u32, size: u32 },
    /// At this offset in the kernel's parameters.
    KernelParam(u32),
}

/// A function, with its calls and the layout of its variables.
pub struct FunctionInfo {
    /// The function's PTX, flattened and expanded.
    pub source: Function,
    /// One for each function that it calls.
    pub calls: Vec<Call>,
    /// The size of its frame, which starts with its results and its parameters.
    pub frame: u32,
    pub variables: HashMap<String, Symbol>,
}

pub struct Symbols {
    /// A function comes before those that call it, except in recursion. The kernel is the last.
    pub functions: Vec<FunctionInfo>,
    /// The index of each function in `functions`, by name.
    pub indices: HashMap<String, usize>,
    /// The module's own variables.
    pub variables: HashMap<String, Symbol>,
    pub tensor_cores: TensorCores,
    pub param_bytes: u32,
    pub static_shared: u32,
    pub dynamic_start: u32,
}

impl Symbols {
    pub fn of(module: &Module, kernel: &str, tensor_cores: TensorCores) -> Result<Symbols, String> {
        if !module.function(kernel).is_some_and(|function| function.is_kernel) {
            return Err("the module has no such kernel".into());
        }
        if module.address_size != Some(64) {
            return Err("its module lacks `.address_size 64`".into());
        }
        let sources = callees_first(&reachable(module, kernel), kernel);
        let indices = sources.iter().enumerate().map(|(at, f)| (f.name.clone(), at)).collect();
        let calls = call_graph(&sources, &indices);
        let info =
            |(source, calls)| FunctionInfo { source, calls, frame: 0, variables: HashMap::new() };
        let mut symbols = Symbols {
            functions: sources
                .into_iter()
                .map(flatten)
                .map(super::expand::expand)
                .zip(calls)
                .map(info)
                .collect(),
            indices,
            variables: HashMap::new(),
            tensor_cores,
            param_bytes: 0,
            static_shared: 0,
            dynamic_start: 0,
        };
        symbols.place_frames()?;
        symbols.place_shared(module)?;
        Ok(symbols)
    }

    pub fn kernel(&self) -> &FunctionInfo {
        self.functions.last().expect("the kernel is among the functions")
    }

    fn place_frames(&mut self) -> Result<(), String> {
        let aligns = self.functions.iter().map(|info| Layout::of(in_frame(&info.source)).align);
        let align = aligns.fold(FRAME_UNIT, u32::max);
        for FunctionInfo { source, calls, frame, variables } in &mut self.functions {
            let layout = Layout::of(in_frame(source));
            let size = layout.size.max((!calls.is_empty()).into()).next_multiple_of(align.into());
            *frame = check_size(size, MAX_LOCAL, "local memory")?;
            for (variable, offset) in in_frame(source).zip(layout.offsets) {
                let symbol = Symbol::Frame { offset: offset as u32, size: variable.size() as u32 };
                variables.insert(variable.name.clone(), symbol);
            }
            if source.is_kernel {
                let layout = Layout::of(&source.params);
                self.param_bytes = check_size(layout.size, MAX_PARAMS, "parameters")?;
                for (param, offset) in source.params.iter().zip(layout.offsets) {
                    variables.insert(param.name.clone(), Symbol::KernelParam(offset as u32));
                }
            }
        }
        Ok(())
    }

    /// Lays out shared memory. Static variables come first, and all dynamic arrays start at one
    /// address after them.
    fn place_shared(&mut self, module: &Module) -> Result<(), String> {
        let instructions = self.functions.iter().flat_map(|info| info.source.instructions());
        let used: HashSet<&str> =
            instructions.flat_map(|instruction| instruction.names()).collect();
        let of_module = module.variables().map(|variable| (None, variable));
        let of_functions = self.functions.iter().enumerate().flat_map(|(at, info)| {
            info.source.variables().map(move |variable| (Some(at), variable))
        });
        let shared = of_module.chain(of_functions).filter(|(_, variable)| {
            variable.space == Space::Shared && used.contains(variable.name.as_str())
        });
        let (dynamic, fixed): (Vec<_>, Vec<_>) = shared.partition(|(_, v)| v.is_extern());

        let reserved = Variable::bytes(Space::Shared, "", 1, Some(SHARED_START.into()));
        let layout = Layout::of([&reserved].into_iter().chain(fixed.iter().map(|(_, v)| *v)));
        let align = dynamic.iter().map(|(_, variable)| variable.alignment()).fold(16, u32::max);
        let start = layout.size.next_multiple_of(align.into());
        check_size(start - u64::from(SHARED_START), MAX_SHARED, "shared memory")?;
        let addresses = layout.offsets[1..].iter().chain(std::iter::repeat(&start));
        let placed: Vec<_> = (fixed.iter().chain(&dynamic).zip(addresses))
            .map(|((owner, variable), &address)| (*owner, variable.name.clone(), address as u32))
            .collect();
        for (owner, name, address) in placed {
            let table = owner.map_or(&mut self.variables, |at| &mut self.functions[at].variables);
            table.insert(name, Symbol::Shared(address));
        }
        self.static_shared = layout.size as u32 - SHARED_START;
        self.dynamic_start = start as u32;
        Ok(())
    }
}

fn check_size(bytes: u64, most: u32, what: &str) -> Result<u32, String> {
    if bytes > most.into() {
        return Err(format!("it needs {bytes} bytes of {what}, and {most} is the most"));
    }
    Ok(bytes as u32)
}

/// The variables in a function's frame. Parameters that are declared as registers are passed there
/// too.
fn in_frame(function: &Function) -> impl Iterator<Item = &Variable> {
    let passed = function.returns.iter().chain(&function.params).filter(|_| !function.is_kernel);
    passed.chain(function.variables().filter(|v| matches!(v.space, Space::Local | Space::Param)))
}

fn callees(function: &Function) -> impl Iterator<Item = &str> {
    function.instructions().filter_map(|instruction| Some(instruction.call()?.callee))
}

/// Sorts the functions in postorder. Lanes with a lower program counter run first, so those in a
/// call finish it before the others go on.
fn callees_first<'a>(functions: &[&'a Function], kernel: &str) -> Vec<&'a Function> {
    let mut unseen: HashMap<&str, &Function> = functions.iter().map(|f| (&*f.name, *f)).collect();
    let mut path: Vec<_> = unseen.remove(kernel).map(|f| (f, callees(f))).into_iter().collect();
    let mut order = Vec::new();
    while let Some((function, rest)) = path.last_mut() {
        match rest.find_map(|name| unseen.remove(name)) {
            Some(callee) => path.push((callee, callees(callee))),
            None => {
                order.push(*function);
                path.pop();
            }
        }
    }
    order
}

fn call_graph(functions: &[&Function], indices: &HashMap<String, usize>) -> Vec<Vec<Call>> {
    let edges: Vec<Vec<usize>> = (functions.iter())
        .map(|function| {
            let mut edges: Vec<_> = callees(function).filter_map(|f| indices.get(f)).collect();
            edges.sort_unstable();
            edges.dedup();
            edges.into_iter().copied().collect()
        })
        .collect();
    let reach = |from: usize| {
        let (mut seen, mut pending) = (vec![false; edges.len()], vec![from]);
        while let Some(at) = pending.pop() {
            if !std::mem::replace(&mut seen[at], true) {
                pending.extend(&edges[at]);
            }
        }
        seen
    };
    let reaches: Vec<_> = (0..edges.len()).map(reach).collect();
    let call = |caller: usize, callee: usize| Call {
        caller: caller as u32,
        callee: callee as u32,
        recursive: reaches[callee][caller],
    };
    (0..edges.len()).map(|from| edges[from].iter().map(|&to| call(from, to)).collect()).collect()
}
