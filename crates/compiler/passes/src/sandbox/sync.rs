//! Lets threads wait for each other without any risk of waiting for ever.
//!
//! After a fault, one thread may go to a barrier while its neighbours wait for it in a shuffle.
//! Hardware would hang, and a thread uses no fuel while it waits there. So a thread enters a
//! warp-wide instruction only once all its partners are known to be on their way in.
//!
//! If they are running together, that is known at once. Otherwise they *meet*: each leaves a note
//! in shared memory and polls for the others' (`wait.ptx`), in a loop that can give up. The note
//! has a *key* for the kind of instruction, so that lanes at different instructions don't meet.
//!
//! Named barriers, which are all but barrier 0, are done in software altogether. Barrier 0 is safe
//! as it is: every thread reaches it or exits.

use super::state::{HALT, HALT_LABEL, HALTS, SHARED, SHARED_SIZE, THREAD, THREADS};
use super::{Emitter, Halt, Param};
use crate::counting_barrier::{CountingBarrier, counted_predicate, result_from_count};
use warpguard_ir::{Builder, FunctionId, Instruction, Operand, Origin, Qualifier, Refusal, Reg};
use warpguard_ir::{Special, ToOperand, Type, Wait, at, op, unless, when};

pub const COUNTING_BARRIER: CountingBarrier = CountingBarrier("wg$count");
/// The functions of `wait.ptx`.
const MEET: &str = "wg$meet";
const NAMED_BARRIER: &str = "wg$barrier";

/// The size of the sandbox's shared memory, as `wait.ptx` lays it out: a mask of exited lanes for each warp, a
/// word for each barrier, and two words for each thread.
pub fn area_size(threads: u32) -> u32 {
    32 * 4 + 16 * 4 + 8 * threads.next_multiple_of(32)
}

/// Returns the address of that memory, which follows the program's.
fn area(code: &mut Builder) -> Reg {
    code.compute(op!(Add.U32, SHARED, SHARED_SIZE))
}

impl Emitter<'_> {
    /// Tells the other threads not to wait for this one.
    pub(super) fn mark_exited(&mut self) {
        if self.plan.waits {
            let code = &mut self.code;
            let (area, lane) = (area(code), code.compute(op!(Mov.U32, Special::LanemaskEq)));
            let warp = code.compute(op!(Shr.U32, THREAD, 5));
            let word = code.compute(op!(Mad.Lo.U32, warp, 4, area));
            code.push(op!(Red.Shared.Or.B32, at(word, 0), lane));
        }
    }

    /// Emits an instruction that waits for other threads, in a form that can't hang.
    pub(super) fn emit_wait(
        &mut self,
        instruction: Instruction,
        wait: Wait,
    ) -> Result<(), Refusal> {
        let run = self.runs.get(&self.body.position).cloned();
        // The lanes have already met at the first instruction of this run (see `runs.rs`).
        if wait == Wait::Lanes && run.is_none() {
            self.code.push(instruction);
            return Ok(());
        }
        self.note_line(instruction.origin);
        self.stop_if_bad();
        match (wait, instruction.operands.as_slice()) {
            (Wait::Block, _) => self.block_barrier(&instruction),
            (Wait::NamedBarrier, [id, rest @ ..]) if !instruction.has(Qualifier::Red) => {
                let count = rest.first().cloned().unwrap_or(Operand::Int(0));
                let stays = u32::from(!instruction.has(Qualifier::Arrive)).to_operand();
                let lanes = self.gather_warp(instruction.origin).to_operand();
                self.call_waiter(NAMED_BARRIER, &[id.clone(), count, stays, lanes]);
            }
            (Wait::Lanes, [.., mask]) => {
                let key = self.meeting_key(run.unwrap_or_default());
                self.meet(&instruction, mask, key, false);
            }
            (Wait::Warp, _) => {
                let key =
                    self.meeting_key(format!("{} {}", self.function.name(), self.body.position));
                self.meet(&instruction, &Operand::Int(-1), key, true);
            }
            _ => return Err(Refusal::of(&instruction, "can't be guarded on a named barrier")),
        }
        Ok(())
    }

    /// A warp arrives at a barrier as a whole, once its lanes that have not exited are there. Returns their mask.
    fn gather_warp(&mut self, origin: Origin) -> Reg {
        let (lanes, here) = (self.code.register(Type::B32), self.code.compute(op!(Mov.Pred, 1)));
        let ballot = Instruction { origin, ..op!(Vote.Sync.Ballot.B32, lanes, here, -1) };
        let key = self.meeting_key("barrier".into());
        self.meet(&ballot, &Operand::Int(-1), key, false);
        lanes
    }

    /// The number under which lanes meet for instructions of this kind.
    fn meeting_key(&mut self, name: String) -> u32 {
        let next = self.meeting_keys.len() as u32 + 1;
        *self.meeting_keys.entry(name).or_insert(next)
    }

    /// Emits barrier 0, in the form that threads may reach at different places in the code. A
    /// barrier that reduces a predicate must not be paired with a plain one, so where a kernel has
    /// the first kind, all its barriers become counting ones.
    fn block_barrier(&mut self, barrier: &Instruction) {
        let [result, _, input] = barrier.operands.as_slice() else {
            if self.plan.reduces {
                COUNTING_BARRIER.emit(&mut self.code, None, 0);
            } else {
                self.code.push(op!(Barrier.Sync, 0));
            }
            return;
        };
        let (tested, negated) = counted_predicate(barrier, input);
        let [yes, no] = [!negated, negated].map(u32::from);
        let counted = self.code.compute(op!(Selp.B32, yes, no, tested));
        let count = COUNTING_BARRIER.emit(&mut self.code, None, counted);
        self.code.push(result_from_count(barrier, result, count));
    }

    /// Emits a warp-wide instruction that runs only once the lanes in `mask` are all on their way into it.
    fn meet(&mut self, instruction: &Instruction, mask: &Operand, key: u32, whole_warp: bool) {
        let (ready, done) = (self.code.label(), self.code.label());
        let mut peers = self.code.compute(op!(Activemask.B32));
        let constant = matches!(mask, Operand::Int(_));
        let mask = self.code.compute(op!(Mov.B32, mask));
        if !constant {
            peers = self.code.compute(op!(Match.Any.Sync.B32, mask, peers));
        }
        let lane = self.code.compute(op!(Mov.U32, Special::LanemaskEq));
        let lane_in_mask = self.code.compute(op!(And.B32, mask, lane));
        let member = self.code.compute(op!(Setp.Ne.U32, lane_in_mask, 0));
        let present = self.code.compute(op!(And.B32, mask, peers));
        let together = self.code.compute(op!(Setp.Eq.And.U32, present, mask, member));
        self.code.push_if(when(together), op!(Bra, ready));
        self.halt(Some(unless(member)), Halt::BadOperand, instruction.origin);
        self.call_waiter(
            MEET,
            &[mask.to_operand(), key.to_operand(), u32::from(whole_warp).to_operand()],
        );
        self.code.place(ready);
        if whole_warp {
            self.code.push(op!(Bar.Warp.Sync, -1));
        }
        if !self.extensions.iter().any(|extension| extension.replace_collective(self, instruction))
        {
            self.code.push(instruction.clone());
        }
        self.code.push_if(when(together), op!(Bra, done));
        // No partner may find this meeting's note at the next one.
        let area = area(&mut self.code);
        let note = self.code.compute(op!(Mad.Lo.U32, THREAD, 8, area));
        self.code.push(op!(St.Volatile.Shared.U64, at(note, area_size(0).into()), 0));
        self.code.push(op!(Bar.Warp.Sync, mask));
        self.code.place(done);
    }

    /// Calls a function of `wait.ptx`, and halts if it gives a reason to.
    fn call_waiter(&mut self, name: &str, specific: &[Operand]) {
        let common =
            [area(&mut self.code), THREAD, THREADS, self.parameter(Param::Patience, Type::B32)];
        let mut arguments = vec![self.code.argument(Type::B64, HALTS)];
        for value in common.iter().map(Reg::to_operand).chain(specific.iter().cloned()) {
            arguments.push(self.code.argument(Type::B32, value));
        }
        let result = self.code.call_for_word(None, FunctionId::added(name), &arguments);
        self.code.push(op!(Ld.Param.B32, HALT, at(result, 0)));
        let failed = self.code.compute(op!(Setp.Ne.U32, HALT, 0));
        self.code.push_if(when(failed), op!(Bra, HALT_LABEL));
    }
}
