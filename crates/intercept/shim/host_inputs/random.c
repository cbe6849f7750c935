// The functions that give random bytes, and those that read them from /dev/urandom.
#include "wrapper.h"
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#undef fread_unlocked

void repeat_random(void *bytes, size_t len, const void *caller) {
    for (size_t at = 0; at < len; at += 8) {
        Stream *stream = stream_for(RANDOM, caller);
        if (!stream) return;
        uint64_t word = 0;
        size_t part = len - at < 8 ? len - at : 8;
        memcpy(&word, (char *)bytes + at, part);
        word = repeat(stream, word);
        memcpy((char *)bytes + at, &word, part);
    }
}

ssize_t getrandom(void *bytes, size_t len, unsigned flags) {
    ssize_t result = REAL(getrandom)(bytes, len, flags);
    if (result > 0) repeat_random(bytes, result, CALLER);
    return result;
}

int getentropy(void *bytes, size_t len) {
    int result = REAL(getentropy)(bytes, len);
    if (result == 0) repeat_random(bytes, len, CALLER);
    return result;
}

static uint32_t repeat_word(uint32_t word, const void *caller) {
    repeat_random(&word, sizeof word, caller);
    return word;
}

static uint32_t fresh_word(void) {
    uint32_t word = 0;
    REAL(getentropy)(&word, sizeof word);
    return word;
}

uint32_t arc4random(void) { return repeat_word(fresh_word(), CALLER); }

// std::random_device::_M_getval, which may use an instruction of the processor. We can't find a C++ library
// that was loaded privately, as Python does.
unsigned _ZNSt13random_device9_M_getvalEv(void *device) {
    __typeof__(&_ZNSt13random_device9_M_getvalEv) real = REAL(_ZNSt13random_device9_M_getvalEv);
    return repeat_word(real ? real(device) : fresh_word(), CALLER);
}

static bool is_random_device(int descriptor) {
    struct stat data;
    return fstat(descriptor, &data) == 0 && S_ISCHR(data.st_mode) &&
           (data.st_rdev == makedev(1, 8) || data.st_rdev == makedev(1, 9));
}

static ssize_t after_read(ssize_t len, int descriptor, void *bytes, const void *caller) {
    if (len > 0 && is_followed(caller) && is_random_device(descriptor)) repeat_random(bytes, len, caller);
    return len;
}

ssize_t read(int descriptor, void *bytes, size_t len) {
    return after_read(REAL(read)(descriptor, bytes, len), descriptor, bytes, CALLER);
}

ssize_t __read_chk(int descriptor, void *bytes, size_t len, size_t room) {
    return after_read(REAL(__read_chk)(descriptor, bytes, len, room), descriptor, bytes, CALLER);
}

// Programs read files with many small calls to fread, so the system is asked only when the buffer is empty.
static bool is_random_file(FILE *file, const void *caller) {
    static __thread FILE *latest __attribute__((tls_model("initial-exec")));
    if (file->_IO_read_ptr == file->_IO_read_end && file->_fileno >= 0 && is_followed(caller)) {
        if (is_random_device(file->_fileno)) latest = file;
        else if (latest == file) latest = NULL;
    }
    return file == latest;
}

#define READ_FILE(call)                                            \
    bool is_random = is_random_file(file, CALLER);                 \
    size_t done = call;                                            \
    if (is_random) repeat_random(bytes, size * done, CALLER);      \
    return done

size_t fread(void *bytes, size_t size, size_t count, FILE *file) { READ_FILE(REAL(fread)(bytes, size, count, file)); }

size_t fread_unlocked(void *bytes, size_t size, size_t count, FILE *file) {
    READ_FILE(REAL(fread_unlocked)(bytes, size, count, file));
}

size_t __fread_chk(void *bytes, size_t room, size_t size, size_t count, FILE *file) {
    READ_FILE(REAL(__fread_chk)(bytes, room, size, count, file));
}

size_t __fread_unlocked_chk(void *bytes, size_t room, size_t size, size_t count, FILE *file) {
    READ_FILE(REAL(__fread_unlocked_chk)(bytes, room, size, count, file));
}
