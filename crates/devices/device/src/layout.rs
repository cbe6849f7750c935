//! The address space. It is the same on every device and in every run, so a pointer stays valid
//! in a replay wherever it is stored. Recordings hold these addresses: the program's part is fixed.
//!
//! ```text
//! BASE ... host-visible memory <- ORIGIN -> device memory ... PROGRAM_END, warpguard's own ... END
//! ```
//!
//! The program's two regions grow away from the origin, so what it has mapped is always one range,
//! and the sandbox checks an address with one comparison. Only a live run can also have memory apart
//! from that range: see [`DISTANT_ALLOCATION`] and [`RESERVATIONS`].
//!
//! A protected program has the same layout again in each [`mirror`].

use std::ops::Range;

const GIB: u64 = 1 << 30;

/// The unit of hashing and of the dirty map.
pub const PAGE: u64 = 1 << PAGE_BITS;
pub const PAGE_BITS: u32 = 12;
/// The unit of mapping.
pub const GRANULE: u64 = 2 << 20;

/// The border between host-visible memory, below it, and device memory.
pub const ORIGIN: u64 = 0x2000_0000_0000;
pub const BASE: u64 = ORIGIN - 64 * GIB;
pub const PROGRAM_END: u64 = ORIGIN + 256 * GIB;
pub const END: u64 = BASE + 1024 * GIB;

/// One page at the origin holds the barrier of a sandboxed cooperative launch.
pub const GRID_WORKSPACE: u64 = ORIGIN;
/// In the same page: the result of a vote between replicas.
pub const VOTE_REPORT: u64 = ORIGIN + 256;
/// In the same page: a flag that a replica sets if it tries to store outside its outputs.
pub const STRAY_STORE_FLAG: u64 = ORIGIN + 512;
/// In the same page: the settings and findings of a kernel that checks its accumulators' range.
pub const RANGE_REPORT: u64 = ORIGIN + 768;
/// In the same page: the marks of the first launch whose two results differ, and of the first that strays.
pub const DUPLICATE_REPORT: u64 = ORIGIN + 1024;
/// In the same page: not 0 if a product's checksum is off.
pub const CHECKSUM_REPORT: u64 = ORIGIN + 1280;
/// In the same page: the range to which the kernel of such a product may store.
pub const STORE_BOUNDS: u64 = ORIGIN + 1536;
/// The sums that such a check passes from one kernel to the next. No replica's text is waiting there then.
pub const CHECKSUMS: Range<u64> = PRINTED.start + PAGE..PRINTED.end;
/// A replica's `printf` calls: the number of bytes, and then the records.
pub const PRINTED: Range<u64> = ORIGIN + PAGE..FIRST_ALLOCATION - (64 << 10);
/// Allocations start here. Real programs read a little before their first buffer.
pub const FIRST_ALLOCATION: u64 = ORIGIN + (1 << 20);
/// Allocations start here in a live run with replicas. Pointers among a black box's parameters are
/// recognised by their value, and next to the origin their upper half would be 8192, which is a
/// common size. From here on it is 8209 and the numbers after it. Read as 16-bit floats, the lower
/// half starts with a number above 1,000, which is rare in a network.
pub const DISTANT_ALLOCATION: u64 = FIRST_ALLOCATION + 68 * GIB + 0x6400_0000;
/// For the same reason, host-visible memory ends here in a run that supervises black boxes. The
/// halves of an address just below the origin would be such numbers as -8192 and 8191.
pub const DISTANT_HOST_END: u64 = ORIGIN - 0x1a_7000;
/// The addresses that a program can reserve for mappings of its own. PyTorch reserves several
/// times the device's memory.
pub const RESERVATIONS: Range<u64> = BASE + mirror(MIRRORS)..BASE + mirror(MIRRORS + 1);
/// On the CPU device: the variables of modules that it treats as having no PTX. As on a GPU, they
/// lie outside the layout.
pub const NATIVE_VARIABLES: Range<u64> = END..END + 256 * GIB;

/// One granule in which sandboxed kernels report to the host.
pub const CONTROL: u64 = PROGRAM_END + GIB;
/// One granule that controls on which SMs, and when, the blocks of replicas run.
pub const PLACEMENT: u64 = CONTROL + GRANULE;
/// A log of where and when each block of a launch has started.
pub const AUDIT: Range<u64> = PLACEMENT + GRANULE..PLACEMENT + 768 * (1 << 20);
/// For black boxes: the findings of a pass over memory, and then the addresses of the words that it
/// has listed.
pub const LISTED_WORDS: Range<u64> = CONTROL + 800 * (1 << 20)..CONTROL + 808 * (1 << 20);
/// The list of changes that a fault in data makes.
pub const PATCHES: Range<u64> = CONTROL + 816 * (1 << 20)..CONTROL + 896 * (1 << 20);
/// One byte that a kernel sets when it accesses any host-visible memory.
pub const HOST_ACCESSED: u64 = CONTROL + 896 * (1 << 20);
/// Two bytes for each host-visible page from [`BASE`] on. Kernels set the first when they read the
/// page, and the second when they write it.
pub const HOST_PAGES_ACCESSED: u64 = HOST_ACCESSED + GRANULE;
/// A byte for each page from [`BASE`] on; not zero if the page may differ from its snapshot.
pub const DIRTY_MAP: u64 = PROGRAM_END + 2 * GIB;
/// Per-thread instruction counts.
pub const COUNTS: u64 = PROGRAM_END + 3 * GIB;
/// The snapshot of an address lies this far above it.
pub const SNAPSHOT_OFFSET: u64 = 384 * GIB;

/// In a live protected run, the first replica has its own copy of host-visible memory this far above it.
pub const PRIVATE_HOST_OFFSET: u64 = 704 * GIB;

/// A [tag](crate::ElementType::tag) for each two bytes from [`BASE`] on: the type that a kernel last
/// stored there. Only a campaign's first run without a fault keeps it.
pub const TYPE_MAP: u64 = BASE + 768 * GIB;

/// For block replay: which block has accessed each word during a launch.
pub const OWNERS: Range<u64> = BASE + 928 * GIB..BASE + 992 * GIB;
/// For block replay: for each line, a box in the grid around the blocks that share its words.
pub const BOUNDS: u64 = OWNERS.end;
/// For block replay: a byte for each block, which is set if the block shares written memory with
/// another.
pub const SHARES_MEMORY: u64 = BOUNDS + 16 * GIB;
/// For block replay: the position of each logical block in its launch.
pub const BLOCK_POSITIONS: u64 = SHARES_MEMORY + GIB;
/// For block replay: a record for each of the blocks that are replayed side by side.
pub const JOBS: u64 = BLOCK_POSITIONS + GIB;
/// For block replay: each job's table of the lines that it has a private copy of.
pub const TABLES: u64 = JOBS + GIB;
/// For block replay: the private copies of those lines.
pub const PRIVATE: u64 = TABLES + GIB;

/// For trials in views: their memory, and two lists of their private lines.
pub const VIEWS: Range<u64> = PROGRAM_END + 4 * GIB..PROGRAM_END + 56 * GIB;
pub const VIEW_LINES: [u64; 2] = [VIEWS.end, VIEWS.end + 4 * GIB];
/// For views: the header and the records, and the further arrays that their kernels describe.
pub const VIEW_HEADER: u64 = PRIVATE + GIB;
pub const VIEW_PRIVATE_BITS: u64 = VIEW_HEADER + GIB;
pub const VIEW_JOBS: u64 = VIEW_PRIVATE_BITS + GIB;
pub const VIEW_HAS_JOB: u64 = VIEW_JOBS + GIB;
pub const VIEW_FIRST_WRITTEN: u64 = VIEW_HAS_JOB + GIB;
pub const VIEW_TOTALS: u64 = VIEW_FIRST_WRITTEN + GIB;
/// These two can be as large as a view. Only a live run has other use for their addresses.
pub const VIEW_NEXT_WRITTEN: u64 = BASE + PRIVATE_HOST_OFFSET;
pub const VIEW_TAGS: u64 = VIEW_NEXT_WRITTEN + 32 * GIB;

/// The number of copies of the layout, one for each replica. The arena itself is mirror 0.
pub const MIRRORS: u32 = 3;
pub const MIRRORS_END: u64 = END + mirror(MIRRORS - 1);
/// The end of the last mirror of the [`RESERVATIONS`].
pub const ADDRESSES_END: u64 = RESERVATIONS.end + mirror(MIRRORS - 1);

/// In a replay without protection, which needs no mirrors: copies of the program's memory, in which
/// trials run side by side.
pub const SLOTS: Range<u64> = BASE + mirror(1)..END + mirror(1);
/// For those trials: their results, and the data that the host uploads.
pub const SLOT_DATA: u64 = BASE + mirror(2);

/// The mirror in which an address lies.
pub const fn mirror_of(address: u64) -> u32 {
    (address.wrapping_sub(BASE) / mirror(1) % MIRRORS as u64) as u32
}

/// How far a mirror lies above the arena. While a program has less than 128 GiB, no flip of one or
/// two bits takes an address from one mirror to another.
pub const fn mirror(number: u32) -> u64 {
    number as u64 * 11 * 128 * GIB
}

/// The byte of the type map that stands for `address`.
pub const fn type_byte(address: u64) -> u64 {
    TYPE_MAP + (address - BASE) / 2
}

/// The first of the two bytes in which kernels note their accesses to the page of a host-visible `address`.
pub const fn accessed_bytes(address: u64) -> u64 {
    HOST_PAGES_ACCESSED + 2 * ((address - BASE) >> PAGE_BITS)
}

/// The byte of the dirty map that stands for `address`.
pub const fn dirty_byte(address: u64) -> u64 {
    DIRTY_MAP + ((address - BASE) >> PAGE_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_flips_never_lead_to_another_mirror() {
        let steps = || (0..64).map(|bit| 1i128 << bit).flat_map(|step| [step, -step]).chain([0]);
        for distance in (1..MIRRORS).map(|apart| i128::from(mirror(apart))) {
            let misses = steps().flat_map(|a| steps().map(move |b| (a + b - distance).abs()));
            assert!(misses.min() >= Some(i128::from(128 * GIB)));
        }
    }

    #[test]
    fn the_regions_do_not_overlap() {
        assert!(dirty_byte(MIRRORS_END) <= COUNTS);
        assert!(NATIVE_VARIABLES.end <= BASE + mirror(1) && accessed_bytes(ORIGIN) <= DIRTY_MAP);
        const {
            assert!(AUDIT.end <= LISTED_WORDS.start && LISTED_WORDS.end <= PATCHES.start);
            assert!(PATCHES.end <= HOST_ACCESSED);
            assert!(VIEW_LINES[1] + 4 * GIB <= BASE + SNAPSHOT_OFFSET && VIEW_TOTALS + GIB <= END);
            assert!(PROGRAM_END + SNAPSHOT_OFFSET <= BASE + PRIVATE_HOST_OFFSET);
            assert!(ORIGIN + PRIVATE_HOST_OFFSET <= TYPE_MAP);
        }
    }
}
