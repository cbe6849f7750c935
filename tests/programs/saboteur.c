// Preload it to make trouble at one step of writing a checkpoint. SABOTAGE is `KIND STEP RANK`, where a step is
// any call that changes or syncs a checkpoint's files, counted from 0:
//
//   kill   SIGKILL before that step
//   full   from that step on, writes fail for lack of room
//   term   SIGTERM before that step
//   after  SIGKILL at the first step after this many copies of a manifest
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Gives whether the disk is full.
static int step(const char *path) {
    static int steps, manifests;
    const char *order = getenv("SABOTAGE"), *rank_text = getenv("OMPI_COMM_WORLD_RANK");
    char kind[8];
    int at, rank;
    if (!strstr(path, "checkpoint-") && !strstr(path, "config.fti") && !strstr(path, "calls.log")) return 0;
    if (!order || sscanf(order, "%7s %d %d", kind, &at, &rank) != 3 || rank != (rank_text ? atoi(rank_text) : 0)) return 0;
    if (!strcmp(program_invocation_short_name, "warpguard")) return 0;
    if (!strcmp(kind, "kill") ? steps == at : !strcmp(kind, "after") && manifests == at) raise(SIGKILL);
    if (!strcmp(kind, "term") && steps == at) raise(SIGTERM);
    manifests += path[0] == '>' && strstr(path, "/manifest");
    return steps++ >= at && !strcmp(kind, "full");
}

static int step_on(int file) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && step(path);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t write(int file, const void *bytes, size_t len) {
    return step_on(file) ? (errno = ENOSPC, -1) : REAL(write)(file, bytes, len);
}

int rename(const char *from, const char *to) {
    char marked[4096];
    snprintf(marked, sizeof marked, ">%s", to);
    return step(marked), REAL(rename)(from, to);
}

int fsync(int file) { return step_on(file), REAL(fsync)(file); }
int fdatasync(int file) { return step_on(file), REAL(fdatasync)(file); }
int unlink(const char *path) { return step(path), REAL(unlink)(path); }
int rmdir(const char *path) { return step(path), REAL(rmdir)(path); }
