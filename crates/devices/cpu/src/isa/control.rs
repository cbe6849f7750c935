//! Decodes branches, barriers, and operations across a warp.

use super::{Decoder, Result};
use crate::program::{
    Action, Barrier, BarrierKind, Class, Collective, Reduction, Shuffle, Slot, Switch,
};
use warpguard_ptx::{Opcode, Statement, Type};

impl Decoder<'_> {
    pub(super) fn control(&mut self, opcode: Opcode) -> Result {
        self.flag("uni");
        let (action, input) = match opcode {
            Opcode::Bra => {
                let name = self.operand(0)?.as_name().unwrap_or_default();
                (Action::Branch(self.label(name)?), Slot::ZERO)
            }
            Opcode::Brx => {
                self.required(&["idx"])?;
                let switch = Switch { targets: self.branch_targets()? };
                (Action::Switch(Box::new(switch)), self.input(0, Type::U32)?)
            }
            Opcode::Nanosleep => {
                let ty = self.ty(&[Type::U32])?;
                (Action::Sleep, self.input(0, ty)?)
            }
            Opcode::Exit => (Action::Exit, Slot::ZERO),
            _ => (Action::Trap, Slot::ZERO),
        };
        self.emit(action, &[input]);
        Ok(())
    }

    fn label(&self, name: &str) -> Result<u32> {
        self.labels.get(name).copied().ok_or_else(|| format!("there is no label `{name}`"))
    }

    fn branch_targets(&mut self) -> Result<Vec<u32>> {
        let list = self.operand(1)?.as_name();
        let mut statements = self.symbols.functions[self.function].source.statements();
        let targets = statements.find_map(|statement| match statement {
            Statement::Targets { name, targets, .. } if Some(name.as_str()) == list => {
                Some(targets)
            }
            _ => None,
        });
        targets.ok_or("it has no list of targets")?.iter().map(|name| self.label(name)).collect()
    }

    /// `bar` and `barrier`. Threads are matched up wherever they arrive, so `.aligned` makes no
    /// difference.
    pub(super) fn barrier(&mut self) -> Result {
        if self.flag("warp") {
            self.required(&["sync"])?;
            let members = self.input(0, Type::B32)?;
            self.emit(Action::Collective(Collective::Sync), &[members]);
            return Ok(());
        }
        self.flag("cta");
        self.flag("aligned");
        let kind = match self.required(&["sync", "arrive", "red"])? {
            "sync" => BarrierKind::Sync,
            "arrive" => BarrierKind::Arrive,
            _ => match self.required(&["popc", "and", "or"])? {
                "popc" => BarrierKind::Count,
                "and" => BarrierKind::All,
                _ => BarrierKind::Any,
            },
        };
        let first = usize::from(self.instruction.has("red"));
        let counted = self.instruction.operands.len() > 1 + 2 * first;
        let action = Action::Barrier(Barrier { kind, counted });
        let number = self.input(first, Type::U32)?;
        let count = if counted { self.input(first + 1, Type::U32)? } else { Slot::ZERO };
        if first == 0 {
            self.emit(action, &[number, count, Slot::TRUE]);
            return Ok(());
        }
        let ty = self.ty(&[if kind == BarrierKind::Count { Type::U32 } else { Type::Pred }])?;
        let vote = self.input(self.operands_taken, Type::Pred)?;
        let result = self.produce(action, Class::of(ty), &[number, count, vote]);
        self.finish(ty, result)
    }

    pub(super) fn collective(&mut self, opcode: Opcode) -> Result {
        use Type::*;
        self.required(&["sync"])?;
        let (kind, result, sources) = match opcode {
            Opcode::Vote => {
                let (kind, ty) = match self.required(&["ballot", "all", "any", "uni"])? {
                    "ballot" => (Collective::Ballot, B32),
                    "all" => (Collective::All, Pred),
                    "any" => (Collective::Any, Pred),
                    _ => (Collective::Uniform, Pred),
                };
                (kind, self.ty(&[ty])?, vec![Pred])
            }
            Opcode::Shfl => {
                let mode = match self.required(&["up", "down", "bfly", "idx"])? {
                    "up" => Shuffle::Up,
                    "down" => Shuffle::Down,
                    "bfly" => Shuffle::Butterfly,
                    _ => Shuffle::Index,
                };
                (Collective::Shuffle(mode), self.ty(&[B32])?, vec![B32; 3])
            }
            Opcode::Match => {
                let all = self.required(&["any", "all"])? == "all";
                let kind = if all { Collective::MatchAll } else { Collective::MatchAny };
                (kind, B32, vec![self.ty(&[B32, B64])?])
            }
            Opcode::Redux => {
                let ty = self.ty(&[B32, U32, S32])?;
                let how = match self.required(&["add", "and", "or", "xor", "min", "max"])? {
                    "add" => Reduction::Add,
                    "and" => Reduction::And,
                    "or" => Reduction::Or,
                    "xor" => Reduction::Xor,
                    "min" => Reduction::Min { signed: ty.is_signed() },
                    _ => Reduction::Max { signed: ty.is_signed() },
                };
                (Collective::Reduce(how), ty, vec![ty])
            }
            _ => (Collective::Elect, B32, Vec::new()),
        };
        let mut inputs = vec![self.input(sources.len() + 1, B32)?];
        for (ty, index) in sources.into_iter().zip(1..) {
            inputs.push(self.input(index, ty)?);
        }
        let flag = self.temporary(Class::Pred);
        let value = self.produce(Action::Collective(kind), Class::of(result), &inputs);
        self.body.code.last_mut().expect("it was just added").outputs[1] = flag;
        let (first, second) = self.results()?;
        self.assign(&first, result, value)?;
        second.map_or(Ok(()), |second| self.assign(&second, Pred, flag))
    }
}
