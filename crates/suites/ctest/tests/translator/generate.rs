//! Random modules that always end, with every operation, control flow, recursion and stray accesses.
//!
//! Memory has constants from 1024 on, and the scratch area that a module prints at 16384. Odd seeds
//! are fitted, so that they run in local memory.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

const TYPES: [&str; 4] = ["i32", "i64", "f32", "f64"];
const FUNCTIONS: usize = 4;
const SCRATCH: usize = 16384;
const EDGES: [f64; 16] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    1e-40,
    1e-310,
    2147483647.5,
    -2147483648.5,
    2147483648.0,
    4294967296.0,
    9223372036854775808.0,
    -9223372036854775808.0,
    f64::INFINITY,
    f64::NAN,
];

struct Generator {
    random: ChaCha8Rng,
    /// The result of each block that is open, innermost last; a loop can't be a target.
    labels: Vec<Option<&'static str>>,
    /// Where constants end.
    constants: usize,
    misaligns: bool,
}

pub fn input(seed: u64) -> Vec<u8> {
    let mut generator = Generator::new(seed);
    (0..32).flat_map(|at| generator.bits(TYPES[at % 4]).to_le_bytes()).collect()
}

impl Generator {
    fn new(seed: u64) -> Generator {
        let constants = if seed % 4 < 2 { 2048 } else { 12288 };
        Generator {
            random: ChaCha8Rng::seed_from_u64(seed),
            labels: Vec::new(),
            constants,
            misaligns: seed.is_multiple_of(5),
        }
    }

    fn below(&mut self, end: usize) -> usize {
        self.random.next_u32() as usize % end
    }

    fn one_of<'a>(&mut self, words: &'a str) -> &'a str {
        let all: Vec<&str> = words.split(' ').collect();
        all[self.below(all.len())]
    }

    fn any_type(&mut self) -> &'static str {
        TYPES[self.below(4)]
    }

    fn bits(&mut self, ty: &str) -> u64 {
        let edge = EDGES[self.below(EDGES.len())];
        match (self.below(3), ty) {
            (0, _) => self.random.next_u64(),
            (_, "f32") => (edge as f32).to_bits().into(),
            (_, "f64") => edge.to_bits(),
            (1, _) => (self.below(70) as i64 - 3) as u64,
            (_, "i32") => edge as i32 as u64,
            _ => edge as i64 as u64,
        }
    }

    /// The bits of a NaN are left open by the standard, so none may be seen.
    fn settled(&mut self, ty: &str, depth: u32) -> String {
        let value = self.value(ty, depth);
        if ty.starts_with('f') { format!("(call $settle_{ty} {value})") } else { value }
    }

    /// The immediates and the address of an access.
    fn address(&mut self, bytes: usize, depth: u32, writes: bool) -> String {
        let (index, align) =
            (self.value("i32", depth), bytes >> self.below(bytes.ilog2() as usize + 1));
        let mask = if self.misaligns && self.below(4) == 0 { 0xf7 } else { 0xf8 | (8 - align) };
        let start = match self.below(if writes { 2 } else { 5 }) {
            0..3 => SCRATCH,
            3 => 1024,
            _ => self.constants - 256,
        };
        let index = format!("(i32.and {index} (i32.const {mask}))");
        let (offset, address) = match self.below(300) {
            0 => (SCRATCH, format!("(i32.or {index} (i32.const -256))")),
            1 => (0, format!("(i32.add {index} (i32.const {}))", 1 << 20)),
            2..80 => (start, index),
            80..160 => (0, format!("(i32.add {index} (i32.const {start}))")),
            160..220 => (8, format!("(i32.xor {index} (i32.const {start}))")),
            220..260 => (align * self.below(16), format!("(i32.const {start})")),
            _ => (align * self.below((32 - bytes) / align + 1), "(local.get $frame)".into()),
        };
        format!("offset={offset} align={align} {address}")
    }

    /// The suffix and the bytes of an access.
    fn width(&mut self, ty: &str) -> (&'static str, usize) {
        let whole = if ty.ends_with("32") { 4 } else { 8 };
        let all = [("", whole), ("8", 1), ("16", 2), ("32", 4)];
        all[self.below(if ty.starts_with('f') { 1 } else { 2 + whole / 4 })]
    }

    fn within<T>(&mut self, label: Option<&'static str>, work: impl FnOnce(&mut Self) -> T) -> T {
        self.labels.push(label);
        let made = work(self);
        self.labels.pop();
        made
    }

    fn value(&mut self, ty: &str, depth: u32) -> String {
        let ty = TYPES[TYPES.iter().position(|other| *other == ty).unwrap()];
        let (next, size, is_float) = (depth.saturating_sub(1), &ty[1..], ty.starts_with('f'));
        match self.below(if depth == 0 { 4 } else { 20 }) {
            0 if is_float => {
                format!("({ty}.reinterpret_i{size} {})", self.value(&format!("i{size}"), next))
            }
            0 | 1 => {
                let bits = self.bits(ty);
                let whole = format!(
                    "(i{size}.const {})",
                    if size == "32" { bits & 0xffff_ffff } else { bits }
                );
                if is_float { format!("({ty}.reinterpret_i{size} {whole})") } else { whole }
            }
            2..4 => format!("(local.get ${ty}_{})", self.below(3)),
            4 => format!("(local.tee ${ty}_{} {})", self.below(3), self.value(ty, next)),
            5 => format!("(global.get ${ty})"),
            6..8 => {
                let (suffix, bytes) = self.width(ty);
                let sign = if suffix.is_empty() { "" } else { self.one_of("_s _u") };
                format!("({ty}.load{suffix}{sign} {})", self.address(bytes, next, false))
            }
            8 => format!(
                "(select {} {} {})",
                self.value(ty, next),
                self.value(ty, next),
                self.value("i32", next)
            ),
            9 => {
                let test = self.value("i32", next);
                let mut arm = || {
                    self.within(Some(ty), |generator| {
                        generator.statements(next / 2) + &generator.value(ty, next)
                    })
                };
                format!("(if (result {ty}) {test} (then {}) (else {}))", arm(), arm())
            }
            10 => self.call(ty, next),
            11 => {
                // The loop's two parameters change places in each round.
                let (first, other) = self.within(None, |generator| {
                    (generator.value(ty, next), generator.value(ty, next))
                });
                format!(
                    "(block (result {ty}) {first} {other} (loop (param {ty} {ty}) (result {ty} {ty}) local.set ${ty}_0 \
                     local.set ${ty}_1 local.get ${ty}_0 local.get ${ty}_1 (br_if 0 (i32.and (call $spend) (global.get $budget)))) drop)"
                )
            }
            _ if is_float => self.float(ty, next),
            _ => self.integer(ty, next),
        }
    }

    fn call(&mut self, ty: &str, depth: u32) -> String {
        let (callee, arguments) =
            (self.below(FUNCTIONS), TYPES.map(|ty| self.value(ty, depth / 2)).concat());
        let call = match self.below(100) {
            0 => format!(
                "(call_indirect (type $work) {arguments} (i32.const {}))",
                self.one_of("0 5 9")
            ),
            1..30 => format!(
                "(call_indirect (type $work) {arguments} (i32.add (i32.and {} (i32.const 3)) (i32.const 1)))",
                self.value("i32", 0)
            ),
            _ => format!("(call $work{callee} {arguments})"),
        };
        format!("(call $pick_{ty} {call})")
    }

    fn integer(&mut self, ty: &str, depth: u32) -> String {
        let (other, float) = (self.any_type(), self.one_of("f32 f64"));
        match (self.below(10), ty) {
            (0, "i32") => {
                let all = if other.starts_with('f') {
                    "eq ne lt gt le ge"
                } else {
                    "eq ne lt_s lt_u gt_s gt_u le_s le_u ge_s ge_u"
                };
                format!(
                    "({other}.{} {} {})",
                    self.one_of(all),
                    self.value(other, depth),
                    self.value(other, depth)
                )
            }
            (1, "i32") => match self.below(3) {
                0 => format!("(i32.eqz {})", self.value("i32", depth)),
                _ => format!(
                    "({} {})",
                    self.one_of("i64.eqz i32.wrap_i64"),
                    self.value("i64", depth)
                ),
            },
            (0, _) => {
                format!("(i64.extend_i32_{} {})", self.one_of("s u"), self.value("i32", depth))
            }
            (1, _) => format!("(i64.extend32_s {})", self.value(ty, depth)),
            (2, _) => format!(
                "({ty}.{} {})",
                self.one_of("clz ctz popcnt extend8_s extend16_s"),
                self.value(ty, depth)
            ),
            (3, _) => {
                let name = if self.below(20) == 0 { "trunc" } else { "trunc_sat" };
                format!("({ty}.{name}_{float}_{} {})", self.one_of("s u"), self.value(float, depth))
            }
            (4, _) => format!(
                "({ty}.reinterpret_f{} {})",
                &ty[1..],
                self.settled(&ty.replace('i', "f"), depth)
            ),
            (5, _) => {
                let (name, first, other) = (
                    self.one_of("div_s div_u rem_s rem_u"),
                    self.value(ty, depth),
                    self.value(ty, depth),
                );
                format!(
                    "({ty}.{name} {first} ({ty}.or {other} ({ty}.const {})))",
                    self.below(20).min(1)
                )
            }
            _ => {
                let name = self.one_of("add sub mul and or xor shl shr_s shr_u rotl rotr");
                format!("({ty}.{name} {} {})", self.value(ty, depth), self.value(ty, depth))
            }
        }
    }

    fn float(&mut self, ty: &str, depth: u32) -> String {
        let whole = self.one_of("i32 i64");
        match (self.below(8), ty) {
            (0, "f32") => format!("(f32.demote_f64 {})", self.value("f64", depth)),
            (0, _) => format!("(f64.promote_f32 {})", self.value("f32", depth)),
            (1, _) => format!(
                "({ty}.convert_{whole}_{} {})",
                self.one_of("s u"),
                self.value(whole, depth)
            ),
            (2, _) => {
                format!("({ty}.copysign {} {})", self.value(ty, depth), self.settled(ty, depth))
            }
            (3..5, _) => format!(
                "({ty}.{} {})",
                self.one_of("abs neg sqrt ceil floor trunc nearest"),
                self.value(ty, depth)
            ),
            _ => format!(
                "({ty}.{} {} {})",
                self.one_of("add sub mul div min max"),
                self.value(ty, depth),
                self.value(ty, depth)
            ),
        }
    }

    fn statements(&mut self, depth: u32) -> String {
        (0..self.below(2 + depth as usize)).map(|_| self.statement(depth)).collect()
    }

    fn statement(&mut self, depth: u32) -> String {
        let (ty, next) = (self.any_type(), depth.saturating_sub(1));
        match self.below(if depth == 0 { 7 } else { 14 }) {
            0..2 => format!("(local.set ${ty}_{} {})", self.below(3), self.value(ty, depth)),
            2 => format!("(global.set ${ty} {})", self.value(ty, depth)),
            3..6 => {
                let (suffix, bytes) = self.width(ty);
                format!(
                    "({ty}.store{suffix} {} {})",
                    self.address(bytes, next, true),
                    self.settled(ty, depth)
                )
            }
            6 => {
                let at = self.below(self.labels.len());
                match self.labels[self.labels.len() - 1 - at] {
                    None => "(nop)".into(),
                    Some("") => format!("(br_if {at} {})", self.value("i32", next)),
                    Some(ty) => format!(
                        "(drop (br_if {at} {} {}))",
                        self.value(ty, next),
                        self.value("i32", next)
                    ),
                }
            }
            7..9 => {
                let test = self.value("i32", next);
                let leave = self.below(4) == 0;
                let arm = self.within(Some(""), |generator| {
                    generator.statements(next)
                        + if leave { "(br 0) (loop (unreachable))" } else { "" }
                });
                format!("(if {test} (then {arm}))")
            }
            9 => {
                let body = self.within(None, |generator| {
                    generator.statements(next)
                        + &format!(
                            "(br_if 0 (i32.and (call $spend) {}))",
                            generator.value("i32", 1)
                        )
                });
                format!("(loop {body})")
            }
            10 => {
                let (value, index) = self.within(None, |generator| {
                    generator.within(None, |generator| {
                        generator.within(None, |generator| {
                            (generator.value(ty, 1), generator.value("i32", 1))
                        })
                    })
                });
                format!(
                    "(local.set ${ty}_2 (block (result {ty}) ({ty}.add ({ty}.const 1) (block (result {ty}) ({ty}.mul ({ty}.const 3) \
                     (block (result {ty}) (br_table 0 2 1 0 2 {value} (i32.and {index} (i32.const 7)))))))))"
                )
            }
            11 => {
                let mut place = |start: usize| {
                    format!(
                        "(i32.add (i32.const {start}) (i32.and {} (i32.const 127)))",
                        self.value("i32", 1)
                    )
                };
                let (to, from, len) = (place(SCRATCH), place(SCRATCH), place(0));
                format!("(memory.{} {to} {from} {len})", self.one_of("copy fill"))
            }
            12 if self.below(10) == 0 => format!(
                "(if (i32.lt_s {} (i32.const -1)) (then unreachable))",
                self.value("i32", 1)
            ),
            _ => "(call $print)".into(),
        }
    }

    fn function(&mut self, number: usize) -> String {
        let params = TYPES.map(|ty| format!("(param ${ty}_0 {ty})")).concat();
        let locals = TYPES.map(|ty| format!("(local ${ty}_1 {ty}) (local ${ty}_2 {ty})")).concat();
        let body = self.within(Some(""), |generator| {
            (0..4).map(|_| generator.statement(3)).collect::<String>()
        });
        let results =
            self.within(None, |generator| TYPES.map(|ty| generator.value(ty, 1)).concat());
        format!(
            "(func $work{number} {params} (result i32 i64 f32 f64) {locals} (local $frame i32)
               (global.set $__stack_pointer (local.tee $frame (i32.sub (global.get $__stack_pointer) (i32.const 32))))
               (memory.fill (local.get $frame) (i32.const 0) (i32.const 32))
               (if (call $spend) (then {body}))
               (if (result i32 i64 f32 f64) (call $spend) (then {results})
                 (else (local.get $i32_1) (local.get $i64_1) (local.get $f32_1) (local.get $f64_1)))
               (global.set $__stack_pointer (i32.add (local.get $frame) (i32.const 32))))\n"
        )
    }
}

pub fn module(seed: u64) -> String {
    let mut generator = Generator::new(seed);
    let constants: String =
        (1024..generator.constants).map(|_| format!("\\{:02x}", generator.below(256))).collect();
    let functions: String = (0..FUNCTIONS).map(|number| generator.function(number)).collect();
    let each = |text: &str| {
        (0..)
            .zip(TYPES)
            .map(|(at, ty)| text.replace('T', ty).replace('#', &at.to_string()))
            .collect::<String>()
    };
    let (globals, arguments) = (
        each("(global $T (mut T) (T.const #))"),
        each("(T.load (i32.add (i32.const 16384) (i32.mul (i32.const 8) (i32.const #))))"),
    );
    let picks = each("(func $pick_T (param i32 i64 f32 f64) (result T) (local.get #))");
    let settles = ["f32", "f64"].map(|ty| format!("(func $settle_{ty} (param {ty}) (result {ty}) (select (local.get 0) ({ty}.const 7) ({ty}.eq (local.get 0) (local.get 0))))")).concat();
    let (fitted, variables) = (
        if seed % 2 == 1 { r#"(func (export "warpguard_fitted"))"# } else { "" },
        generator.constants,
    );
    format!(
        r#"(module (type $work (func (param i32 i64 f32 f64) (result i32 i64 f32 f64)))
        (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
        (memory (export "memory") 1) {fitted} {globals} {picks} {settles} {functions}
        (global $__stack_pointer (mut i32) (i32.const 32768)) (global (export "__data_end") i32 (i32.const 17408))
        (global $budget (mut i32) (i32.const 60))
        (data $.rodata (i32.const 1024) "{constants}") (data $.data (i32.const {variables}) "variables")
        (table 7 funcref) (elem (i32.const 1) $work0 $work1 $work2 $work3 $spend)
        (func $spend (result i32)
          (global.set $budget (i32.sub (global.get $budget) (i32.const 1))) (i32.gt_s (global.get $budget) (i32.const 0)))
        (func $list (result i32) (i64.store (i32.const 17000) (i64.const 0x100_0000_4000)) (i32.const 17000))
        (func $print (drop (call $write (i32.const 1) (call $list) (i32.const 1) (i32.const 17008))))
        (func (export "_start") (local i64 f32 f64)
          (drop (call $read (i32.const 0) (call $list) (i32.const 1) (i32.const 17008)))
          (i32.const 16384) (call $work0 {arguments}) (local.set 2) (local.set 1) (local.set 0) (i32.store)
          (i64.store (i32.const 16392) (i64.add (local.get 0) (global.get $i64)))
          (f32.store (i32.const 16400) (call $settle_f32 (local.get 1)))
          (f64.store (i32.const 16408) (call $settle_f64 (local.get 2)))
          (call $print)))"#
    )
}
