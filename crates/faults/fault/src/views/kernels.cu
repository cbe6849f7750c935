// The kernels that keep views up to date. `mod.rs` defines the terms, and a test there renews
// `kernels.ptx` from this file. The structures are those of `warpguard_passes::block_replay`.
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;

struct ViewRecord {
    u64 halt, line, site, before, is_whole, lines, fault[11];
};
struct ViewHeader {
    u64 jobs, grid_x, grid_y, grid_z, view_size, epoch, in_turn, is_whole, job_count, line_count, kept_count;
};
struct Job {
    u32 view, block;
};

// The bytes of one line, or the cells of its words.
struct __align__(16) Line {
    u32 words[16];
};

// What all kernels get. A line's *number* counts over all views, as `views` and `is_private` do.
struct Memory {
    // The memory of the run without a fault, and the same before its latest launch.
    Line *arena, *snapshot;
    u64 lines;
    Line *views;
    u32 *is_private;
    ViewHeader *header;
    ViewRecord *records;
    // The numbers of the private lines of all sparse views, and the room for the next such list.
    u32 *listed, *kept;
    Job *jobs;
    u64 most_jobs;
    // A bit for each block of each view, which is set if the block has a job.
    u32 *has_job;
    // For each block, a linked list of the lines that it writes. An entry is a word's index plus 1.
    u32 *first_written, *next_written;
    // The access trace of the latest launch.
    Line *cells;
    uint4 *bounds;
    u8 *shares_memory;
};

const u32 WRITTEN = 1, SHARED = 2;

#define KERNEL extern "C" __global__ void
#define FOR_EACH(index, count) \
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += (u64)gridDim.x * blockDim.x)
#define FOR_WORDS(word) _Pragma("unroll") for (int word = 0; word < 16; word++)
#define INLINE static __device__ __forceinline__

INLINE bool has_bit(const u32 *bits, u64 index) { return bits[index / 32] >> index % 32 & 1; }

// Returns whether this thread is the one that has set it.
INLINE bool set_bit(u32 *bits, u64 index) {
    return !has_bit(bits, index) && !(atomicOr(&bits[index / 32], 1u << index % 32) >> index % 32 & 1);
}

INLINE bool differ(const Line &a, const Line &b) {
    u32 bits = 0;
    FOR_WORDS(word) bits |= a.words[word] ^ b.words[word];
    return bits != 0;
}

// The view of a block in a launch with a row of blocks for each of `jobs`.
INLINE u32 row_view(const Memory &memory) { return memory.jobs[blockIdx.y].view; }

INLINE u32 block_count(const ViewHeader &header) { return header.grid_x * header.grid_y * header.grid_z; }

// Gives a job to each block that accesses a corrupted word. A view becomes whole if such a block can't
// run alone, or if more than `most_sharers` blocks may access one line.
KERNEL select_blocks(Memory memory, u64 count, u64 most_sharers) {
    ViewHeader &header = *memory.header;
    const u32 epoch = header.epoch, width = header.grid_x, height = header.grid_y * header.grid_z;
    FOR_EACH(entry, count) {
        const u32 number = memory.listed[entry], view = number / (u32)memory.lines, line = number % (u32)memory.lines;
        u64 &is_whole = memory.records[view].is_whole;
        if (is_whole) continue;
        const auto add = [&](u32 block) {
            if (!set_bit(memory.has_job, (u64)view * width * height + block)) return;
            const u64 at = atomicAdd(&header.job_count, 1);
            if (at < memory.most_jobs) memory.jobs[at] = {view, block};
            if (at >= memory.most_jobs || memory.shares_memory[block]) is_whole = 1;
        };
        const Line own = memory.views[number], right = memory.snapshot[line], cells = memory.cells[line];
        u32 corrupted = 0, flags = 0, latest = 0;
        FOR_WORDS(word) {
            const u32 cell = cells.words[word];
            if (own.words[word] == right.words[word] || cell >> 2 < epoch) continue;
            corrupted |= (cell >> 2 != latest) << word;
            flags |= cell, latest = cell >> 2;
        }
        for (; corrupted; corrupted &= corrupted - 1) add((memory.cells[line].words[__ffs(corrupted) - 1] >> 2) - epoch);
        if (!(flags & SHARED)) continue;
        const uint4 bounds = memory.bounds[line];
        const u32 left = width - 1 - (bounds.y - epoch), right_end = bounds.x - epoch + 1;
        const u32 top = height - 1 - (bounds.w - epoch), bottom_end = bounds.z - epoch + 1;
        if ((u64)(right_end - left) * (bottom_end - top) > most_sharers) {
            is_whole = 1;
            continue;
        }
#pragma unroll 1
        for (u32 row = top; row < bottom_end; row++)
#pragma unroll 1
            for (u32 column = left; column < right_end; column++) add(row * width + column);
    }
}

// Makes each block's list of the lines that it writes, among `count` lines from `first` on.
KERNEL list_written(Memory memory, u64 first, u64 count) {
    const u32 epoch = memory.header->epoch;
    FOR_EACH(index, count) {
        const Line cells = memory.cells[first + index];
        u32 latest = 0;
        FOR_WORDS(word) {
            const u32 cell = cells.words[word], at = (first + index) * 16 + word;
            if ((cell & (WRITTEN | SHARED)) != WRITTEN || cell >> 2 < epoch || cell == latest) continue;
            memory.next_written[at] = atomicExch(&memory.first_written[(cell >> 2) - epoch], at + 1);
            latest = cell;
        }
    }
}

// Makes the lines private that jobs will write. The jobs of a view that has become whole go to view 0.
KERNEL prepare_jobs(Memory memory, u64 count) {
    FOR_EACH(index, count) {
        const Job job = memory.jobs[index];
        if (memory.records[job.view].is_whole) {
            memory.jobs[index].view = 0;
            continue;
        }
        for (u32 entry = memory.first_written[job.block]; entry; entry = memory.next_written[entry - 1]) {
            const u32 line = (entry - 1) / 16, number = job.view * (u32)memory.lines + line;
            if (!set_bit(memory.is_private, number)) continue;
            memory.views[number] = memory.snapshot[line];
            memory.listed[atomicAdd(&memory.header->line_count, 1)] = number;
        }
    }
}

// Gives private lines what blocks without a job have written, and keeps only the lines that still differ.
KERNEL finish_jobs(Memory memory) {
    ViewHeader &header = *memory.header;
    const u32 epoch = header.epoch, blocks = block_count(header);
    const u64 count = header.line_count;
    FOR_EACH(entry, count) {
        const u32 number = memory.listed[entry], view = number / (u32)memory.lines, line = number % (u32)memory.lines;
        if (memory.records[view].is_whole) continue;
        const Line right = memory.arena[line], cells = memory.cells[line];
        Line own = memory.views[number];
        bool is_changed = false, has_run = false;
        u32 latest = 0;
        FOR_WORDS(word) {
            const u32 cell = cells.words[word];
            if (!(cell & WRITTEN) || cell >> 2 < epoch) continue;
            if (cell != latest) has_run = has_bit(memory.has_job, (u64)view * blocks + (cell >> 2) - epoch);
            if (!has_run) own.words[word] = right.words[word], is_changed = true;
            latest = cell;
        }
        if (!differ(own, right)) {
            atomicAnd(&memory.is_private[number / 32], ~(1u << number % 32));
            continue;
        }
        if (is_changed) memory.views[number] = own;
        memory.kept[atomicAdd(&header.kept_count, 1)] = number;
        atomicAdd(&memory.records[view].lines, 1);
    }
}

// The rest have a row of blocks for each view.

// Copies all lines that aren't private.
KERNEL make_whole(Memory memory, const Line *source) {
    const u64 first = row_view(memory) * memory.lines;
    FOR_EACH(line, memory.lines) {
        if (!has_bit(memory.is_private, first + line)) memory.views[first + line] = source[line];
    }
}

// Marks as private, and counts, the lines of a whole view that differ.
KERNEL find_corrupted(Memory memory) {
    const u32 view = row_view(memory);
    u32 count = 0;
    FOR_EACH(line, memory.lines) {
        const u64 number = view * memory.lines + line;
        const u32 bits = __ballot_sync(~0u, differ(memory.views[number], memory.arena[line]));
        if (line % 32 == 0) memory.is_private[number / 32] = bits, count += __popc(bits);
    }
    if (count) atomicAdd(&memory.records[view].lines, count);
}

// Adds the private lines of views that have just become sparse to the list.
KERNEL list_private(Memory memory) {
    const u64 first = row_view(memory) * memory.lines / 32;
    FOR_EACH(index, memory.lines / 32) {
        u32 bits = memory.is_private[first + index];
        if (!bits) continue;
        u64 at = atomicAdd(&memory.header->line_count, __popc(bits));
        for (; bits; bits &= bits - 1) memory.listed[at++] = (first + index) * 32 + __ffs(bits) - 1;
    }
}

template <class Unit> INLINE void write_units(const Memory &memory, u64 to, u64 from, u64 len) {
    const u32 view = row_view(memory);
    const bool is_whole = memory.records[view].is_whole;
    u8 *own = (u8 *)&memory.views[view * memory.lines];
    const u8 *source = is_whole && from != to ? own + from : (u8 *)memory.arena + to;
    FOR_EACH(index, len / sizeof(Unit)) {
        const u64 at = index * sizeof(Unit);
        if (is_whole || has_bit(memory.is_private, view * memory.lines + (to + at) / 64))
            *(Unit *)(own + to + at) = *(const Unit *)(source + at);
    }
}

// Follows the host's change to the bytes at the offset `to`, which the arena has already. If `from` is
// another offset, a whole view copies its own bytes from there.
KERNEL follow_write(Memory memory, u64 to, u64 from, u64 len) {
    const u64 bits = to | from | len;
    if (bits % 16 == 0) write_units<uint4>(memory, to, from, len);
    else if (bits % 4 == 0) write_units<u32>(memory, to, from, len);
    else write_units<u8>(memory, to, from, len);
}

// A `Difference`, and whether some element is of a kind that only the host can compare.
struct Totals {
    u64 elements, intolerable, not_float, max_abs, max_rel, needs_host;
};
// An error is tolerable up to `absolute + relative * |right|`. With a negative `absolute`, none is.
struct Tolerance {
    double absolute, relative;
};
// As `ElementType` has them.
const u32 UNCLEAR = 1, F32 = 4, F64 = 5, I32 = 8, COPIED = 0x80;

// Compares `count` words at the offset `start` as `Tolerance::compare_tagged` does. `tags` has two for each.
KERNEL compare(Memory memory, u64 start, u64 count, const unsigned short *tags, Tolerance of_floats,
               Tolerance of_integers, Totals *all) {
    const double LARGEST = __longlong_as_double(0x7fefffffffffffff), ENDLESS = __longlong_as_double(0x7ff0000000000000);
    const u32 view = row_view(memory);
    const bool is_whole = memory.records[view].is_whole;
    const u32 *own = memory.views[view * memory.lines].words + start / 4, *right = memory.arena->words + start / 4;
    u64 elements = 0, intolerable = 0, not_float = 0;
    double max_abs = 0, max_rel = 0;
    FOR_EACH(at, count) {
        if (!is_whole && !has_bit(memory.is_private, view * memory.lines + (start / 4 + at) / 16)) continue;
        const u32 found_bits = own[at], right_bits = right[at];
        if (found_bits == right_bits) continue;
        const u32 pair = tags[at], tag = pair & 0x7f;
        if ((pair & ~(UNCLEAR * 0x101)) == 0) {
            u32 bytes = 0;
            for (int shift = 0; shift < 32; shift += 8) bytes += ((found_bits ^ right_bits) >> shift & 0xff) != 0;
            elements += bytes, intolerable += bytes, not_float += bytes;
            continue;
        }
        double found = 0, expected = 0;
        bool is_known = pair >> 8 == (pair & 0xff), is_subnormal = false;
        const u64 low = at - (start / 4 + at) % 2;
        if (tag == F32) {
            found = __uint_as_float(found_bits), expected = __uint_as_float(right_bits);
            is_subnormal = right_bits - 1 < (1u << 23) - 1;
        } else if (tag == I32) {
            found = (int)found_bits, expected = (int)right_bits;
        } else if (tag == F64 && low < count - 1 && tags[low] == tags[low + 1]) {
            if (at != low && own[low] != right[low]) continue;
            found = *(const double *)&own[low], expected = *(const double *)&right[low];
            is_subnormal = *(const u64 *)&right[low] - 1 < (1ull << 52) - 1;
        } else {
            is_known = false;
        }
        if (!is_known || isnan(expected) || (pair & COPIED && is_subnormal)) all[blockIdx.y].needs_host = 1;
        const bool is_finite = isfinite(found) && isfinite(expected);
        const double error = is_finite ? fabs(found - expected) : ENDLESS, scale = is_finite ? fabs(expected) : 0;
        const Tolerance allowed = tag == I32 ? of_integers : of_floats;
        elements += 1, not_float += tag == I32;
        intolerable += !(isfinite(error) && error <= __dadd_rn(allowed.absolute, __dmul_rn(allowed.relative, scale)));
        max_abs = fmax(max_abs, fmin(error, LARGEST));
        if (error != 0) max_rel = fmax(max_rel, fmin(error / scale, LARGEST));
    }
    if (!elements) return;
    Totals &totals = all[blockIdx.y];
    atomicAdd(&totals.elements, elements);
    atomicAdd(&totals.intolerable, intolerable);
    atomicAdd(&totals.not_float, not_float);
    atomicMax(&totals.max_abs, (u64)__double_as_longlong(max_abs));
    atomicMax(&totals.max_rel, (u64)__double_as_longlong(max_rel));
}
