// Logs the values that a program gets from its host, and repeats them in a restart; see streams.h.
//
// Each stream is a file in the exchange folder, which its thread maps. Nothing here allocates from the
// program's heap or takes a lock, since programs ask for the time in signal handlers too.
#define _GNU_SOURCE
#include "streams.h"
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// Beyond these limits, values are not logged.
enum { MOST_THREADS = 1024, MOST_PROCESSES_OF_A_NAME = 4096, MOST_STREAMS = 64, MOST_MODULES = 64 };

// A loop that does nothing but read the clock would fill the disk. After SPINS calls in a row that are less
// than SPIN_NS apart, the time that it gets moves in steps of STEP_NS.
enum { SPINS = 1000, SPIN_NS = 2000, STEP_NS = 1000000 };

// The libraries whose calls are not logged, since they need the real time or fresh randomness, or their calls
// depend on timing. They are warpguard, the driver, the layers of MPI, allocators, and libraries for cryptography.
static const char *const NOT_FOLLOWED[] = {
    "libwarpguard", "libcuda.", "libnvidia", "libnccl",  "libmpi",    "libopen-",    "libpmi",      "libprrte",
    "mca_",         "libuc",    "libfabric", "libevent", "libhwloc",  "libjemalloc", "libtcmalloc", "libcrypto",
    "libssl",       "libgnutls", "libgcrypt", "libsodium",
};

// The file of a stream. An entry's value answers every call from its `first_call` until the next entry's.
typedef struct {
    _Atomic uint64_t calls;
    _Atomic uint64_t count;
    // The real ID of the process that has it open.
    uint64_t pid, unused;
    struct { uint64_t first_call, value; } entries[];
} Log;

struct Stream {
    int kind;
    uint64_t module;
    Log *log;
    size_t size;
    uint64_t call, entry;
    int64_t latest_call_ns;
    uint64_t spins;
};

typedef struct {
    uintptr_t start, end;
    // A hash of the module's file name; 0 if its calls are not logged.
    uint64_t name;
} Module;

typedef struct {
    uint64_t name, children;
    int64_t shifts[2];
    // As the global `floors` and `offsets`, for the clocks that each thread has for itself.
    _Atomic int64_t floors[KINDS], offsets[KINDS];
    size_t stream_count, modules_seen;
    Stream streams[MOST_STREAMS];
    Module modules[MOST_MODULES];
} Thread;

// Null in a thread that isn't followed.
static __thread Thread *thread __attribute__((tls_model("initial-exec")));
// Set while this thread is inside this library. Calls from a signal handler, and our own, are then not logged.
static __thread volatile bool is_busy __attribute__((tls_model("initial-exec")));

static char folder[4000];
static uint64_t executable;
// How many processes of this executable came before this one, plus 1; 0 until that is needed.
static _Atomic uint64_t occurrence;
static _Atomic int threads;
// For each clock: the latest time that was repeated, and what is added to the real time so as not to precede it.
static _Atomic int64_t floors[KINDS], offsets[KINDS];
int logged_pid;

static const uint64_t EXECUTABLE = 1;

// FNV-1a, up to the first dot, so that a library's version doesn't count.
static uint64_t hash_name(const char *name) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *name && *name != '.'; name++) hash = (hash ^ (unsigned char)*name) * 0x100000001b3;
    return hash;
}

static void fail(const char *path) {
    dprintf(STDERR_FILENO, "warpguard: %s: %s; is the temporary folder full? TMPDIR moves it\n", path, strerror(errno));
    _exit(3);
}

static int find_module(struct dl_phdr_info *info, size_t size, void *found) {
    (void)size;
    Module *module = found;
    for (int i = 0; i < info->dlpi_phnum; i++) {
        uintptr_t start = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr, len = info->dlpi_phdr[i].p_memsz;
        if (info->dlpi_phdr[i].p_type != PT_LOAD || module->start - start >= len) continue;
        const char *name = basename(info->dlpi_name);
        *module = (Module){start, start + len, *name ? hash_name(name) : EXECUTABLE};
        for (size_t j = 0; j < sizeof NOT_FOLLOWED / sizeof *NOT_FOLLOWED; j++)
            if (!strncmp(name, NOT_FOLLOWED[j], strlen(NOT_FOLLOWED[j]))) module->name = 0;
        return 1;
    }
    return 0;
}

// The name of the module that holds the return address `caller`; 0 if its values are not logged.
static uint64_t module_of(const void *caller) {
    if (!thread || is_busy) return 0;
    uintptr_t address = (uintptr_t)caller;
    for (size_t i = 0; i < thread->modules_seen && i < MOST_MODULES; i++)
        if (thread->modules[i].start <= address && address < thread->modules[i].end) return thread->modules[i].name;
    // Code that a compiler has made at run time lies in no module.
    Module module = {address, address + 1, EXECUTABLE + 1};
    is_busy = true;
    dl_iterate_phdr(find_module, &module);
    thread->modules[thread->modules_seen++ % MOST_MODULES] = module;
    is_busy = false;
    return module.name;
}

bool is_followed(const void *caller) { return module_of(caller) != 0; }
bool is_in_executable(const void *caller) { return module_of(caller) == EXECUTABLE; }

// Sets `occurrence`. Each process of this executable adds a byte to a file, whose length then counts them.
static uint64_t count_this_process(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/.%016lx", folder, executable);
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0 || write(file, "", 1) != 1) fail(path);
    uint64_t mine = lseek(file, 0, SEEK_CUR), other = 0;
    close(file);
    return atomic_compare_exchange_strong(&occurrence, &other, mine) ? mine : other;
}

// Maps at least `size` bytes of the stream's file, and all that the file has.
static void map(Stream *stream, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%016lx-%lu-%lx-%d-%lx", folder, executable, (uint64_t)occurrence, thread->name,
             stream->kind, stream->module);
    struct stat data;
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || fstat(file, &data) || (errno = posix_fallocate(file, 0, size))) fail(path);
    if (stream->log) munmap(stream->log, stream->size);
    stream->size = (size_t)data.st_size > size ? (size_t)data.st_size : size;
    stream->log = mmap(NULL, stream->size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (stream->log == MAP_FAILED) fail(path);
    stream->log->pid = getpid();
    close(file);
}

Stream *stream_for(int kind, const void *caller) {
    uint64_t module = module_of(caller);
    if (!module) return NULL;
    is_busy = true;
    for (size_t i = 0; i < thread->stream_count; i++)
        if (thread->streams[i].kind == kind && thread->streams[i].module == module) return &thread->streams[i];
    int error = errno;
    Stream *stream = NULL;
    if ((occurrence ? occurrence : count_this_process()) <= MOST_PROCESSES_OF_A_NAME && thread->stream_count < MOST_STREAMS) {
        stream = &thread->streams[thread->stream_count++];
        *stream = (Stream){.kind = kind, .module = module};
        map(stream, 4096);
    }
    errno = error;
    is_busy = stream != NULL;
    return stream;
}

// Whether the log already holds a value for the stream's next call.
static bool has_past(const Stream *stream) { return stream->call < stream->log->calls; }

uint64_t repeat(Stream *stream, uint64_t value) {
    Log *log = stream->log;
    uint64_t count = log->count;
    if (has_past(stream)) {
        while (stream->entry + 1 < count && log->entries[stream->entry + 1].first_call <= stream->call) stream->entry++;
        value = log->entries[stream->entry].value;
    } else {
        if (count == 0 || log->entries[count - 1].value != value) {
            int error = errno;
            if (sizeof *log + (count + 1) * sizeof *log->entries > stream->size) map(stream, 2 * stream->size);
            errno = error;
            log = stream->log;
            log->entries[count].first_call = stream->call;
            log->entries[count].value = value;
            atomic_store_explicit(&log->count, count + 1, memory_order_release);
        }
        atomic_store_explicit(&log->calls, stream->call + 1, memory_order_release);
    }
    stream->call++;
    is_busy = false;
    return value;
}

int64_t repeat_time(Stream *stream, int64_t now) {
    int kind = stream->kind;
    bool is_calendar = kind == CLOCK_REALTIME || kind == CLOCK_REALTIME_COARSE || kind == CLOCK_TAI;
    bool is_repeated = has_past(stream), is_of_thread = kind == CLOCK_THREAD_CPUTIME_ID || kind >= PROCESSOR_TIMES + 4;
    _Atomic int64_t *floor = is_of_thread ? &thread->floors[kind] : &floors[kind];
    _Atomic int64_t *offset = is_of_thread ? &thread->offsets[kind] : &offsets[kind];
    int64_t time = now + *offset;
    if (!is_repeated && !is_calendar && time < *floor) *offset = (time = *floor) - now;
    stream->spins = now - stream->latest_call_ns < SPIN_NS ? stream->spins + 1 : 0;
    stream->latest_call_ns = now;
    if (!is_repeated && stream->spins > SPINS) {
        int64_t latest = stream->log->entries[stream->log->count - 1].value;
        if (time >= latest && time - latest < STEP_NS) time = latest;
    }
    bool is_held = !is_repeated && time != now + *offset;
    time = repeat(stream, time);
    if (is_repeated && time > *floor) *floor = time;
    if (!is_held && kind != CLOCK_PROCESS_CPUTIME_ID && !is_of_thread && kind < CLOCKS) thread->shifts[is_calendar] = now - time;
    return time;
}

int64_t deadline_shift(bool is_calendar, const void *caller) {
    return thread && thread->shifts[is_calendar] && is_followed(caller) ? thread->shifts[is_calendar] : 0;
}

int repeat_pid(int pid, const void *caller) {
    if (!is_in_executable(caller)) return pid;
    Stream *stream = logged_pid ? NULL : stream_for(PROCESS_ID, caller);
    if (stream) logged_pid = repeat(stream, pid);
    return logged_pid ? logged_pid : pid;
}

uint64_t name_for_new_thread(const void *caller) {
    if (!is_followed(caller) || threads++ >= MOST_THREADS) return 0;
    return (thread->name * 0x100000001b3 + ++thread->children) | 1ull << 63;
}

void follow_this_thread(uint64_t name, const int64_t shifts[2]) {
    Thread *state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED) fail(folder);
    state->name = name;
    memcpy(state->shifts, shifts, sizeof state->shifts);
    thread = state;
}

static void forked(void) {
    occurrence = logged_pid = threads = 0;
    floors[CLOCK_PROCESS_CPUTIME_ID] = offsets[CLOCK_PROCESS_CPUTIME_ID] = 0;
    for (int kind = PROCESSOR_TIMES; kind < KINDS; kind++) floors[kind] = offsets[kind] = 0;
    if (thread) thread->name = 1, thread->children = thread->stream_count = 0;
}

__attribute__((constructor)) static void start(void) {
    const char *exchange = getenv("WARPGUARD_EXCHANGE");
    char path[4096] = "";
    if (!exchange || snprintf(folder, sizeof folder, "%s/host-inputs", exchange) >= (int)sizeof folder) return;
    if (access(folder, W_OK) || readlink("/proc/self/exe", path, sizeof path - 1) < 0) return;
    executable = hash_name(basename(path));
    // The heap of a program that isn't position-independent lies so low that its addresses look like ordinary
    // numbers. If that heap can't grow, malloc goes on at high addresses, which a restart can recognise.
    uintptr_t page = sysconf(_SC_PAGESIZE), end = ((uintptr_t)sbrk(0) + page - 1) & -page;
    if (end >> 32 == 0) mmap((void *)end, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    // The monotonic clocks stand still between a checkpoint and its restart, or every timeout would expire.
    int64_t offset = 0;
    snprintf(path, sizeof path, "%s/.offset", folder);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0 && (read(file, &offset, sizeof offset) != sizeof offset || close(file))) fail(path);
    offsets[CLOCK_MONOTONIC] = offsets[CLOCK_MONOTONIC_RAW] = offsets[CLOCK_MONOTONIC_COARSE] = offsets[CLOCK_BOOTTIME] = offset;
    pthread_atfork(NULL, NULL, forked);
    follow_this_thread(1, (int64_t[2]){-offset, 0});
}
