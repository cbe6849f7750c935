//! Replicas compute what the program computes, in seeded kernels that treat pointers as numbers.

use crate::support::{TestFolder, in_parallel, on_both_devices, words};
use warpguard_device::pages::mix;

on_both_devices!(replicas_agree_with_the_plain_run);

const KERNELS: usize = 24;
const STATEMENTS: usize = 10;
const THREADS: usize = 32;
/// The 64-bit registers that statements work on.
const VALUES: usize = 5;

/// Fills `table` with pointers into `data`, so that later kernels find some in memory.
const HEAD: &str = ".version 7.0\n.target sm_75\n.address_size 64
.entry point(.param .u64 table, .param .u64 data) {
    .reg .b32 %i; .reg .b64 %table, %data;
    ld.param.u64 %table, [table]; ld.param.u64 %data, [data]; mov.u32 %i, %tid.x;
    mad.wide.u32 %table, %i, 8, %table; mad.wide.u32 %data, %i, 4, %data;
    st.global.u64 [%table], %data; ret;
}\n";

/// `%kept` is the thread's own pointer from the table.
const START: &str = "(.param .u64 table, .param .u64 data, .param .u64 other, .param .u64 out) {
    .reg .pred %p; .reg .b32 %i, %r, %t; .reg .b64 %table, %data, %other, %out, %kept, %at, %v<64>;
    ld.param.u64 %table, [table]; ld.param.u64 %data, [data];
    ld.param.u64 %other, [other]; ld.param.u64 %out, [out];
    mov.u32 %i, %tid.x; mov.u32 %r, 1;
    mad.wide.u32 %at, %i, 8, %table; ld.global.u64 %kept, [%at];
    mad.wide.u32 %out, %i, 16, %out;\n";

/// Generates kernels from a seed.
struct KernelGenerator {
    seed: u64,
    draws: u64,
    /// The latest registers, and how many have been made.
    values: Vec<String>,
    made: usize,
}

impl KernelGenerator {
    fn below(&mut self, end: usize) -> usize {
        self.draws += 1;
        (mix(self.draws, self.seed) % end as u64) as usize
    }

    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())].clone()
    }

    fn value(&mut self) -> String {
        self.pick(&self.values.clone())
    }

    fn statement(&mut self) -> String {
        let (a, b, c) = (self.value(), self.value(), self.value());
        let small = self.pick(&[0, 4, 16, -8, 64]);
        let relation = self.pick(&["eq", "ne", "lt", "ge", "gt", "le"]);
        let ty = self.pick(&["u64", "s64"]);
        let note = "selp.u32 %t, 1, 0, %p; mad.lo.u32 %r, %r, 3, %t;";
        let new = format!("%v{}", self.made);
        let defining = match self.below(14) {
            0 | 1 => return format!("setp.{relation}.{ty} %p, {a}, {b}; {note}"),
            2 | 3 => return format!("setp.{relation}.{ty} %p, {a}, 0; {note}"),
            4 => return format!("cvt.u32.u64 %t, {a}; mad.lo.u32 %r, %r, 3, %t;"),
            // Whatever `a` is, the sum is the kept pointer.
            5 => {
                return format!(
                    "{{ .reg .b64 %gap, %sum; sub.s64 %gap, %kept, {a}; add.s64 %sum, {a}, %gap;
                    ld.global.u32 %t, [%sum]; }} add.u32 %r, %r, %t;"
                );
            }
            6 | 7 => format!("sub.s64 {new}, {a}, %kept;"),
            8 => format!("sub.s64 {new}, {a}, {b};"),
            9 => format!("add.s64 {new}, {a}, {small};"),
            10 => format!("mad.wide.u32 {new}, %i, 4, {a};"),
            11 => format!("and.b64 {new}, {a}, {};", self.pick(&[15, -16, 1 << 45, -1i64 << 33])),
            12 => format!("setp.lt.u32 %p, %i, 9; selp.b64 {new}, {a}, {b}, %p;"),
            _ => format!(
                "{{ .reg .b64 %minus; neg.s64 %minus, %kept; add.s64 {new}, {c}, %minus; }}"
            ),
        };
        self.made += 1;
        self.values.push(new);
        if self.values.len() > VALUES {
            let oldest = self.below(2);
            self.values.remove(oldest);
        }
        defining
    }

    fn kernel(&mut self, name: &str) -> String {
        (self.values, self.made) = (["%data", "%other", "%data"].map(String::from).into(), 0);
        let body: String = (0..STATEMENTS).map(|_| self.statement() + "\n").collect();
        let stored = if self.below(4) == 0 { self.value() } else { "%kept".into() };
        format!(
            ".entry {name}{START}{body}st.global.u32 [%out], %r; st.global.u64 [%out+8], {stored}; ret;\n}}\n"
        )
    }
}

/// Writes the workload of this seed, and returns its file's name.
fn workload(folder: &TestFolder, seed: u64) -> String {
    let mut generator = KernelGenerator { seed, draws: 0, values: Vec::new(), made: 0 };
    let launch = |kernel: &str, args: &str| {
        format!("[[launch]]\nkernel = '{kernel}'\ngrid = 1\nblock = {THREADS}\nargs = [{args}]\n")
    };
    let (mut ptx, mut launches) = (HEAD.to_owned(), launch("point", "'table', 'data'"));
    let mut buffers = format!(
        "[buffers]\ntable = {{ dtype = 'u64', shape = {THREADS} }}
        data = {{ dtype = 'u32', shape = {THREADS}, fill = 'iota' }}
        other = {{ dtype = 'u32', shape = {THREADS} }}\n"
    );
    let names: Vec<String> = (0..KERNELS).map(|index| format!("k{index}")).collect();
    for name in &names {
        ptx += &generator.kernel(name);
        buffers += &format!("{name} = {{ dtype = 'u64', shape = {} }}\n", 2 * THREADS);
        launches += &launch(name, &format!("'table', 'data', 'other', '{name}'"));
    }
    folder.write(&format!("{seed}.ptx"), ptx);
    let file = format!("{seed}.toml");
    folder.write(&file, format!("ptx = '{seed}.ptx'\noutputs = {names:?}\n{buffers}{launches}"));
    file
}

fn replicas_agree_with_the_plain_run(folder: &TestFolder) {
    let usual = if folder.device == "cpu" { 12 } else { 2 };
    let seeds = std::env::var("WARPGUARD_SEEDS").map_or(usual, |text| text.parse().unwrap());
    in_parallel(0..seeds, |seed| {
        let file = workload(folder, seed);
        let results = |flags: &str| {
            let out = format!("{seed}{}", flags.replace(' ', ""));
            let (output, summary) = folder.run(&format!("--out {out} {flags}"), &words(&file));
            output.success();
            assert_eq!(summary["detected"], 0, "seed {seed}, {flags}");
            let read = |index| std::fs::read(folder.path(&format!("{out}/k{index}.bin"))).unwrap();
            (0..KERNELS).map(read).collect::<Vec<_>>()
        };
        let plain = results("");
        for flags in ["--protect tmr --scheme serial", "--protect dmr --scheme rmt-block-x"] {
            assert!(results(flags) == plain, "seed {seed}, {flags}");
        }
    });
}
