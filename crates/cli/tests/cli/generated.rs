//! Seeded workloads of a few kernels that pass data on. None has a race without a fault.

use crate::support::TestFolder;
use warpguard_device::pages::mix;

const BUFFERS: [&str; 4] = ["a", "b", "c", "d"];
/// Grids and blocks. Each launch has at most 1024 threads, and a buffer has 16 bytes for each thread.
const SHAPES: [([u32; 3], [u32; 3]); 7] = [
    ([16, 1, 1], [64, 1, 1]),
    ([4, 4, 1], [8, 4, 2]),
    ([3, 2, 3], [48, 1, 1]),
    ([1, 7, 1], [5, 7, 1]),
    ([32, 1, 1], [32, 1, 1]),
    ([2, 1, 2], [16, 16, 1]),
    ([1, 1, 1], [96, 1, 1]),
];

const HEAD: &str = ".version 7.0\n.target sm_75\n.address_size 64
.func (.param .b32 result) stir(.param .b64 from, .param .b32 value) {
    .reg .b32 %x, %y; .reg .b64 %at, %offset;
    ld.param.b64 %at, [from]; ld.param.b32 %x, [value];
    mov.u32 %y, %ctaid.y; mad.lo.u32 %y, %y, 5, %x; and.b32 %y, %y, 63;
    mul.wide.u32 %offset, %y, 4; add.s64 %at, %at, %offset; ld.u32 %y, [%at];
    mov.u32 %x, %nctaid.x; add.u32 %x, %x, %y;
    st.param.b32 [result], %x; ret;
}\n";

/// `%thread` is the thread's number in its block, `%id` that in the grid, and `%v` its value.
const START: &str = "(.param .u64 first, .param .u64 second, .param .u64 out, .param .u64 cells) {
    .reg .pred %p; .reg .b32 %thread, %size, %block, %id, %v, %i, %n, %t<4>;
    .reg .b64 %first, %second, %out, %cells, %at, %wide;
    .shared .align 4 .b8 tile[1024];
    ld.param.u64 %first, [first]; ld.param.u64 %second, [second];
    ld.param.u64 %out, [out]; ld.param.u64 %cells, [cells];
    mov.u32 %t0, %tid.z; mov.u32 %t1, %ntid.y; mov.u32 %t2, %tid.y; mad.lo.u32 %thread, %t0, %t1, %t2;
    mov.u32 %t1, %ntid.x; mov.u32 %t2, %tid.x; mad.lo.u32 %thread, %thread, %t1, %t2;
    mov.u32 %t0, %ctaid.z; mov.u32 %t1, %nctaid.y; mov.u32 %t2, %ctaid.y; mad.lo.u32 %block, %t0, %t1, %t2;
    mov.u32 %t1, %nctaid.x; mov.u32 %t2, %ctaid.x; mad.lo.u32 %block, %block, %t1, %t2;\n";

/// A seeded source of random choices, and of the PTX statements that are built from them.
struct Random {
    seed: u64,
    draws: u64,
}

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.draws += 1;
        (mix(self.draws, self.seed) % end as u64) as usize
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    /// PTX that puts the address of an element of `buffer` in `%at`. If `index_register` is `%id`,
    /// each thread gets a different element.
    fn address(&mut self, buffer: &str, index_register: &str, bytes: u32) -> String {
        let (factor, shift) =
            (self.pick(&[1, 1, 1, 1, 3, 33, 1023]), self.pick(&[0, 0, 1, 17, 64]));
        format!(
            "mad.lo.u32 %i, {index_register}, {factor}, {shift}; and.b32 %i, %i, 1023;
            mul.wide.u32 %at, %i, {bytes}; add.s64 %at, %at, {buffer};"
        )
    }

    fn load(&mut self) -> String {
        let (space, buffer) =
            (self.pick(&[".global", ".global", ""]), self.pick(&["%first", "%second"]));
        let (bytes, load) = self.pick(&[
            (1, ".u8 %t0, [%at];"),
            (2, ".u16 %t0, [%at];"),
            (4, ".u32 %t0, [%at];"),
            (4, ".u32 %t0, [%at];"),
            (8, ".u64 %wide, [%at]; mov.b64 {%t0, %t1}, %wide; add.u32 %t0, %t0, %t1;"),
            (16, ".v4.u32 {%t0, %t1, %t2, %t3}, [%at]; xor.b32 %t0, %t0, %t3;"),
        ]);
        let index_register = self.pick(&["%id", "%id", "%id", "%thread", "%block", "%v"]);
        format!(
            "{} ld{space}{load} add.u32 %v, %v, %t0;",
            self.address(buffer, index_register, bytes)
        )
    }

    fn statement(&mut self, label: usize, threads: u32) -> String {
        match self.below(10) {
            0 => self.pick(&["and.b32 %v, %v, 0xff0f;", "shr.u32 %v, %v, 9;", "min.u32 %v, %v, 0x7fffffff;"]).into(),
            1 => "mov.u32 %t0, tile; mad.lo.u32 %t1, %thread, 4, %t0; st.shared.u32 [%t1], %v; bar.sync 0;
                add.u32 %t1, %thread, 7; rem.u32 %t1, %t1, %size; mad.lo.u32 %t1, %t1, 4, %t0;
                ld.shared.u32 %t2, [%t1]; xor.b32 %v, %v, %t2; bar.sync 0;"
                .into(),
            2 if threads.is_multiple_of(32) => "shfl.sync.bfly.b32 %t0, %v, 5, 31, -1; add.u32 %v, %v, %t0;".into(),
            3 => format!(
                "and.b32 %n, %v, 3; loop{label}: {} sub.u32 %n, %n, 1;
                setp.ne.u32 %p, %n, -1; @%p bra loop{label};",
                self.load()
            ),
            4 => "{ .param .b64 from; .param .b32 value; .param .b32 result;
                st.param.b64 [from], %first; st.param.b32 [value], %v;
                call (result), stir, (from, value); ld.param.b32 %t0, [result]; } add.u32 %v, %v, %t0;"
                .into(),
            5 => {
                // A cell for each block, for each pair of blocks, or for all.
                let shift = self.pick(&[0, 0, 0, 1, 9]);
                format!(
                    "shr.u32 %i, %block, {shift}; mul.wide.u32 %at, %i, 4; add.s64 %at, %at, %cells;
                    and.b32 %t0, %v, 3; setp.eq.u32 %p, %t0, 0; @%p red.global.add.u32 [%at], %v;"
                )
            }
            _ => self.load(),
        }
    }

    fn store(&mut self) -> String {
        let (bytes, store) = self.pick(&[
            (1, "@%p st.global.u8 [%at], %v;"),
            (2, "@%p st.u16 [%at], %v;"),
            (4, "@%p st.global.u32 [%at], %v;"),
            (4, "ld.global.u32 %t0, [%at]; add.u32 %v, %v, %t0; @%p st.u32 [%at], %v;"),
            (4, "cvt.rn.f32.u32 %t0, %v; @%p st.global.f32 [%at], %t0;"),
            (8, "mul.wide.u32 %wide, %v, %v; @%p red.global.add.u64 [%at], %wide;"),
            (16, "@%p st.global.v4.u32 [%at], {%v, %id, %v, %thread};"),
        ]);
        let skip = self.pick(&[8, 8, 1]);
        format!(
            "and.b32 %t0, %v, 3; setp.ne.u32 %p, %t0, {skip}; {} {store}",
            self.address("%out", "%id", bytes)
        )
    }
}

/// Writes the workload of this seed, and returns its file's name.
pub fn workload(folder: &TestFolder, seed: u64) -> String {
    let (random, mut ptx) = (&mut Random { seed, draws: 0 }, HEAD.to_owned());
    let mut text = "[buffers]\ncells = { dtype = 'u32', shape = 32 }\n".to_owned();
    for name in BUFFERS {
        text += &format!(
            "{name} = {{ dtype = 'u32', shape = 4096, fill = 'uniform', high = 4000000000 }}\n"
        );
    }
    let mut latest = 0;
    for kernel in 0..1 + random.below(4) {
        let (grid, block) = random.pick(&SHAPES);
        let threads = block.iter().product();
        ptx += &format!(".entry k{kernel}{START} mov.u32 %size, {threads};\n");
        ptx += "mad.lo.u32 %id, %block, %size, %thread; mov.u32 %v, %id;\n";
        ptx.extend((0..2 + random.below(4)).map(|label| random.statement(label, threads) + "\n"));
        ptx += &format!("{}\nret;\n}}\n", random.store());
        let out = (latest + 1 + random.below(3)) % 4;
        let [first, second, written] =
            [latest, (out + 1 + random.below(3)) % 4, out].map(|index| BUFFERS[index]);
        text += &format!("[[launch]]\nkernel = 'k{kernel}'\ngrid = {grid:?}\nblock = {block:?}\n");
        text += &format!("args = ['{first}', '{second}', '{written}', 'cells']\n");
        latest = out;
    }
    folder.write(&format!("{seed}.ptx"), ptx);
    let (name, last) = (format!("{seed}.toml"), BUFFERS[latest]);
    folder.write(&name, format!("ptx = '{seed}.ptx'\noutputs = ['cells', '{last}']\n{text}"));
    name
}
