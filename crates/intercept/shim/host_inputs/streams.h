// What a program learns from its host and would learn differently in a restart: the time, random numbers and
// its process ID. The first run logs each value, and a restart gets the logged ones before any new one.
//
// Values go into streams, one for each process, thread, kind and calling library. A thread or a library whose
// calls depend on timing then can't displace the values of another. `crates/checkpoints/restart/src/host_inputs.rs` copies
// the streams into the checkpoint's log, and back.
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

// A clock's kind is its ID. The processor's times are the user's and the system's, of a process, its children and a thread.
enum { CLOCKS = 12, MPI_TIME = CLOCKS, RANDOM, DEVICE, PROCESS_ID, USAGE, TICKS, PROCESSOR_TIMES, KINDS = PROCESSOR_TIMES + 6 };

typedef struct Stream Stream;

// The calling thread's stream, or null if values are not logged for this `caller`, which is a return address.
// A stream must be given to one of the next two functions.
Stream *stream_for(int kind, const void *caller);

// Gives the next logged value. When there is none left, it logs `value` and gives that.
uint64_t repeat(Stream *stream, uint64_t value);

// As `repeat`, for a time in nanoseconds. No clock but the calendar's runs backwards after a restart.
int64_t repeat_time(Stream *stream, int64_t now);

// The nanoseconds to add to a deadline that `caller` has worked out from logged times, to get it by the real clock.
int64_t deadline_shift(bool is_calendar, const void *caller);

// Whether values are logged for this thread and this return address.
bool is_followed(const void *caller);
bool is_in_executable(const void *caller);

// A name for the thread that `caller` is about to start, which is the same in each run; 0 if it isn't followed.
uint64_t name_for_new_thread(const void *caller);
void follow_this_thread(uint64_t name, const int64_t shifts[2]);

// The ID that this process had in the job's first run; 0 until the program has asked for it.
extern int logged_pid;
int repeat_pid(int pid, const void *caller);

#pragma GCC visibility pop
