//! Lets threads wait for each other without any risk of waiting for ever.
//!
//! After a fault, one thread may go to a barrier while its neighbours wait for it in a shuffle.
//! Hardware would hang, and no fuel burns there. So a thread enters a warp-wide instruction only
//! once all its partners are known to be on their way in: at once if they are running together,
//! else by meeting them in shared memory (`wait.ptx`), where it can give up. Named barriers are done
//! in software altogether. That leaves barrier 0, which is safe: every thread reaches it or exits.

use super::abi::{Halt, Order};
use super::emitter::{Emitter, HALT_LABEL, state::*};
use super::plan::Wait;
use crate::Refusal;
use crate::build::{Arg, op, unless, when};
use crate::roll_call::RollCall;
use warpguard_ptx::{Instruction, Operand, Type};

pub const COUNT: RollCall = RollCall("wg$count");

/// The guard's shared memory, as `wait.ptx` lays it out: a mask of exited lanes for each warp, a
/// word for each barrier, and two words for each thread.
pub fn area_size(threads: u32) -> u32 {
    32 * 4 + 16 * 4 + 8 * threads.next_multiple_of(32)
}

fn area(emitter: &mut Emitter) -> String {
    emitter.code.value(Type::B32, op!("add.u32", SHARED, Order::Shared.register(Type::B32)))
}

fn lane_bit(emitter: &mut Emitter) -> String {
    emitter.code.value(Type::B32, op!("mov.u32", "%lanemask_eq"))
}

/// Tells the other threads not to wait for this one.
pub fn mark_exited(emitter: &mut Emitter) {
    if emitter.plan.waits {
        let (area, lane) = (area(emitter), lane_bit(emitter));
        let warp = emitter.code.value(Type::B32, op!("shr.u32", THREAD, 5));
        let word = emitter.code.value(Type::B32, op!("mad.lo.u32", warp, 4, area));
        emitter.code.push(op!("red.shared.or.b32", Operand::address(word, 0), lane));
    }
}

impl Emitter<'_, '_> {
    pub fn wait(&mut self, instruction: Instruction, wait: Wait) -> Result<(), Refusal> {
        let run = self.runs.get(&self.position).cloned();
        if wait == Wait::Lanes && run.is_none() {
            self.code.push(instruction);
            return Ok(());
        }
        self.note_line(instruction.line);
        self.stop_if_bad();
        match (wait, instruction.operands.as_slice()) {
            (Wait::Block, _) => self.block_barrier(&instruction),
            (Wait::Named, [id, rest @ ..]) if !instruction.has("red") => {
                let count = rest.first().cloned().unwrap_or(Operand::Int(0));
                let stays = u32::from(!instruction.has("arrive")).operand();
                let lanes = self.gather_warp(instruction.line).operand();
                self.call_waiter("wg$barrier", &[id.clone(), count, stays, lanes]);
            }
            (Wait::Lanes, [.., mask]) => {
                let key = self.meeting_key(run.unwrap_or_default());
                self.meet(&instruction, mask, key, false);
            }
            (Wait::Warp, _) => {
                let key = self.meeting_key(format!("{} {}", self.function.name, self.position));
                self.meet(&instruction, &Operand::Int(-1), key, true);
            }
            _ => return Err(Refusal::of(&instruction, "can't be guarded on a named barrier")),
        }
        Ok(())
    }

    /// A warp arrives at a barrier as a whole, once its lanes that have not exited are there. Gives those.
    fn gather_warp(&mut self, line: u32) -> String {
        let (lanes, here) =
            (self.code.register(Type::B32), self.code.value(Type::Pred, op!("mov.pred", 1)));
        let ballot = Instruction { line, ..op!("vote.sync.ballot.b32", lanes, here, -1) };
        let key = self.meeting_key("barrier".into());
        self.meet(&ballot, &Operand::Int(-1), key, false);
        lanes
    }

    fn meeting_key(&mut self, name: String) -> u32 {
        let next = self.shared.meeting_keys.len() as u32 + 1;
        *self.shared.meeting_keys.entry(name).or_insert(next)
    }

    /// Uses the form of the barrier that threads may reach at different places. Reducing and plain
    /// barriers must not meet, so where a kernel has both, all of them count.
    fn block_barrier(&mut self, barrier: &Instruction) {
        let [result, _, input] = barrier.operands.as_slice() else {
            if self.plan.reduces {
                COUNT.emit(&mut self.code, None, 0);
            } else {
                self.code.push(op!("barrier.sync", 0));
            }
            return;
        };
        let negated = matches!(input, Operand::Not(_)) != barrier.has("and");
        let [yes, no] = [!negated, negated].map(u32::from);
        let counted = self.code.value(Type::B32, op!("selp.b32", yes, no, input.names().concat()));
        let count = COUNT.emit(&mut self.code, None, counted);
        self.code.push(match () {
            () if barrier.has("and") => op!("setp.eq.u32", result, count, 0),
            () if barrier.has("or") => op!("setp.ne.u32", result, count, 0),
            () => op!("mov.b32", result, count),
        });
    }

    fn meet(&mut self, instruction: &Instruction, mask: &Operand, key: u32, whole_warp: bool) {
        let (ready, done) = (self.code.label(), self.code.label());
        let mut peers = self.code.value(Type::B32, op!("activemask.b32"));
        let constant = matches!(mask, Operand::Int(_));
        let mask = self.code.value(Type::B32, op!("mov.b32", mask));
        if !constant {
            peers = self.code.value(Type::B32, op!("match.any.sync.b32", mask, peers));
        }
        let lane = lane_bit(self);
        let own = self.code.value(Type::B32, op!("and.b32", mask, lane));
        let member = self.code.value(Type::Pred, op!("setp.ne.u32", own, 0));
        let present = self.code.value(Type::B32, op!("and.b32", mask, peers));
        let together = self.code.value(Type::Pred, op!("setp.eq.and.u32", present, mask, member));
        self.code.guarded(when(&together), op!("bra", ready));
        self.halt(unless(&member), Halt::BadOperand, instruction.line);
        self.call_waiter(
            "wg$meet",
            &[mask.operand(), key.operand(), u32::from(whole_warp).operand()],
        );
        self.code.place(&ready);
        if whole_warp {
            self.code.push(op!("bar.warp.sync", -1));
        }
        self.run_together(instruction);
        self.code.guarded(when(&together), op!("bra", done));
        // No partner may find this meeting's note at the next one.
        let area = area(self);
        let note = self.code.value(Type::B32, op!("mad.lo.u32", THREAD, 8, area));
        self.code.push(op!(
            "st.volatile.shared.u64",
            Operand::address(note, area_size(0).into()),
            0
        ));
        self.code.push(op!("bar.warp.sync", mask));
        self.code.place(&done);
    }

    /// Calls a function of `wait.ptx`, and halts if it gives a reason to.
    fn call_waiter(&mut self, name: &str, specific: &[Operand]) {
        let common =
            [area(self), THREAD.into(), THREADS.into(), self.order(Order::Patience, Type::B32)];
        let mut arguments = vec![self.code.argument(Type::B64, HALTS)];
        for value in common.iter().map(Arg::operand).chain(specific.iter().cloned()) {
            arguments.push(self.code.argument(Type::B32, value));
        }
        let result = self.code.call_for_word(None, name, arguments);
        self.code.push(op!("ld.param.b32", HALT, result));
        let failed = self.code.value(Type::Pred, op!("setp.ne.u32", HALT, 0));
        self.code.guarded(when(&failed), op!("bra", HALT_LABEL));
    }
}
