/* The interface of FTI, on warpguard's checkpoints. Build with `warpguard fti-config --cflags --libs`.
 * All that touches MPI is in this file, so the library serves any implementation of it. */
#ifndef WARPGUARD_FTI_H
#define WARPGUARD_FTI_H

#include <errno.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "warpguard_slice.h"

#define FTI_BUFS 256
#define FTI_SCES 0
/* A checkpoint was taken. */
#define FTI_DONE 1
#define FTI_HEAD 2
/* FTI_NSCS: the call failed. FTI_NREC: the recovery failed. Standard error says why. */
#define FTI_NSCS -1
#define FTI_NREC -2
/* FTI's own tests use this tag for their messages. */
#define FTI_ENDW 995

typedef int fti_id_t;
#define FTIT_type fti_id_t

typedef enum {
    FTI_L1 = 1,
    FTI_L2,
    FTI_L3,
    FTI_L4,
    FTI_L1_DCP,
    FTI_L2_DCP,
    FTI_L3_DCP,
    FTI_L4_DCP,
    FTI_L4_H5_SINGLE,
    FTI_MIN_LEVEL_ID = FTI_L1,
    FTI_MAX_LEVEL_ID = FTI_L4_H5_SINGLE
} FTIT_level;

#ifdef __cplusplus
extern "C" {
#endif

/* The program's ranks, without the heads. */
__attribute__((weak)) MPI_Comm FTI_COMM_WORLD;
extern fti_id_t FTI_CHAR, FTI_SHRT, FTI_INTG, FTI_LONG, FTI_UCHR, FTI_USHT, FTI_UINT, FTI_ULNG;
extern fti_id_t FTI_SFLT, FTI_DBLE, FTI_LDBE;

int FTI_Status(void);
int FTI_InitType(fti_id_t *type, int size);
int FTI_Protect(int id, void *ptr, int64_t count, fti_id_t type);
int FTI_setIDFromString(const char *name);
int FTI_getIDFromString(const char *name);
int64_t FTI_GetStoredSize(int id);
void *FTI_Realloc(int id, void *ptr);
int FTI_Recover(void);
int FTI_RecoverVarInit(void);
int FTI_RecoverVar(int id);
int FTI_RecoverVarFinalize(void);
int FTI_AddVarICP(int id);

/* All ranks make these calls together, as they do FTI_Init and FTI_Protect_Kernel. */
int FTI_Checkpoint(int id, int level);
int FTI_Snapshot(void);
int FTI_InitICP(int id, int level, bool activate);
int FTI_FinalizeICP(void);
int FTI_Finalize(void);

#define FTI_KERNEL_DEF WARPGUARD_KERNEL_DEF
#define FTI_CONTINUE WARPGUARD_CONTINUE
#define FTI_Protect_Kernel(id, quantum, ...)                                                           \
    do {                                                                                               \
        if (warpguard_fti_kernel(id, __FILE__, __LINE__))                                              \
            WARPGUARD_SLICES(warpguard_fti_slice, quantum, __VA_ARGS__);                               \
    } while (0)

typedef struct FTIT_H5Group FTIT_H5Group;
typedef unsigned long long FTIT_hsize_t;

/* Only HDF5 needs to know a type's fields. */
static inline fti_id_t FTI_InitCompositeType(const char *name, size_t size, FTIT_H5Group *group) {
    fti_id_t type = FTI_NSCS;
    (void)name, (void)group, FTI_InitType(&type, (int)size);
    return type;
}
#define FTI_AddScalarField(...) warpguard_nothing()
#define FTI_AddVectorField(...) warpguard_nothing()
static inline int warpguard_nothing(void) { return FTI_SCES; }

#define WARPGUARD_HDF5 _Pragma("GCC error \"warpguard lacks the HDF5 features of FTI; remove this call\"") 0
#define WARPGUARD_STAGING _Pragma("GCC error \"warpguard lacks the staging of FTI; copy the file yourself\"") 0
#define FTI_InitGroup(...) WARPGUARD_HDF5
#define FTI_RenameGroup(...) WARPGUARD_HDF5
#define FTI_SetAttribute(...) WARPGUARD_HDF5
#define FTI_DefineDataset(...) WARPGUARD_HDF5
#define FTI_DefineGlobalDataset(...) WARPGUARD_HDF5
#define FTI_UpdateGlobalDataset(...) WARPGUARD_HDF5
#define FTI_AddSubset(...) WARPGUARD_HDF5
#define FTI_UpdateSubset(...) WARPGUARD_HDF5
#define FTI_RecoverDatasetDimension(...) WARPGUARD_HDF5
#define FTI_GetDatasetSpan(...) WARPGUARD_HDF5
#define FTI_GetDatasetRank(...) WARPGUARD_HDF5
#define FTI_GetStageDir(...) WARPGUARD_STAGING
#define FTI_GetStageStatus(...) WARPGUARD_STAGING
#define FTI_SendFile(...) WARPGUARD_STAGING
#define FTI_BitFlip(...) _Pragma("GCC error \"warpguard lacks FTI_BitFlip; use warpguard inject\"") 0
#define FTI_GetConfig(...) _Pragma("GCC error \"warpguard lacks FTI_GetConfig; read the file yourself\"") 0

/* The rest lets the library call MPI. Team 0 is all ranks. Team 1 is the heads on a head, and the other ranks elsewhere. */
struct warpguard_message {
    int peer, len;
    void *bytes;
};

struct warpguard_mpi {
    void (*split)(int is_head);
    void (*place)(int team, int *rank, int *size);
    void (*largest)(int team, uint64_t *values, int count);
    void (*gather)(int team, const void *mine, void *all, int len);
    void (*share)(int team, int root, void *bytes, int len);
    void (*exchange)(int team, const struct warpguard_message *messages, int sends, int count);
    void (*end)(int code);
};

int warpguard_fti_init(const char *config, const struct warpguard_mpi *mpi);
bool warpguard_fti_has_started(const char *config, int ranks, int *result);
int warpguard_fti_kernel(int id, const char *file, int line);
bool warpguard_fti_slice(struct warpguard_slice *slice, struct warpguard_step step);
void warpguard_pause(unsigned tries);

static inline MPI_Comm *warpguard_team(int team) {
    static MPI_Comm teams[2];
    return teams + team;
}

static inline void warpguard_place(int team, int *rank, int *size) {
    MPI_Comm_rank(*warpguard_team(team), rank);
    MPI_Comm_size(*warpguard_team(team), size);
}

static inline void warpguard_split(int is_head) {
    MPI_Comm_split(FTI_COMM_WORLD, is_head, 0, &FTI_COMM_WORLD);
    MPI_Comm_split(*warpguard_team(0), is_head, 0, warpguard_team(1));
}

static inline void warpguard_largest(int team, uint64_t *values, int count) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_UINT64_T, MPI_MAX, *warpguard_team(team));
}

static inline void warpguard_gather(int team, const void *mine, void *all, int len) {
    MPI_Allgather(mine, len, MPI_BYTE, all, len, MPI_BYTE, *warpguard_team(team));
}

static inline void warpguard_share(int team, int root, void *bytes, int len) {
    MPI_Bcast(bytes, len, MPI_BYTE, root, *warpguard_team(team));
}

/* A head waits here for minutes, and leaves its core to others meanwhile. */
static inline void warpguard_exchange(int team, const struct warpguard_message *all, int sends, int count) {
    MPI_Request *requests = (MPI_Request *)malloc((size_t)(count + 1) * sizeof(MPI_Request));
    int at, done;
    unsigned tries = 0;
    if (!requests) abort();
    for (at = 0; at < count; ++at) {
        const struct warpguard_message message = all[at];
        if (at < sends) MPI_Isend(message.bytes, message.len, MPI_BYTE, message.peer, 0, *warpguard_team(team), requests + at);
        else MPI_Irecv(message.bytes, message.len, MPI_BYTE, message.peer, 0, *warpguard_team(team), requests + at);
    }
    for (at = 0; at < count; at += done != 0) {
        MPI_Test(requests + at, &done, MPI_STATUS_IGNORE);
        if (!done) warpguard_pause(tries++);
    }
    free(requests);
}

static inline void warpguard_end(int code) {
    if (code) MPI_Abort(*warpguard_team(0), code);
    MPI_Finalize();
    exit(code);
}

/* With `head = 1`, it doesn't return on the first rank of each node. */
static inline int FTI_Init(const char *config, MPI_Comm comm) {
    const struct warpguard_mpi mpi = {warpguard_split, warpguard_place,    warpguard_largest, warpguard_gather,
                                      warpguard_share, warpguard_exchange, warpguard_end};
    int ranks, result;
    MPI_Comm_size(comm, &ranks);
    if (warpguard_fti_has_started(config, ranks, &result)) return result;
    FTI_COMM_WORLD = comm;
    MPI_Comm_dup(comm, warpguard_team(0));
    MPI_Comm_set_errhandler(*warpguard_team(0), MPI_ERRORS_ARE_FATAL);
    return warpguard_fti_init(config, &mpi);
}

#ifdef __cplusplus
}
#endif

#endif
