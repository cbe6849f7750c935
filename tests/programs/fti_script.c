// Makes the FTI calls that its arguments name, in their order. Rank 0 prints what each gives, on one line.
#include <fti.h>
#include <pthread.h>

static double numbered[2], named;

static void *launch(void *none) {
    warpguard_fti_kernel(2, __FILE__, __LINE__);
    return none;
}

// The second thread comes while the first is between the steps of its macro.
static int launch_from_two_threads(void) {
    pthread_t other;
    struct warpguard_slice slice;
    const struct warpguard_step step = {1, 1, 1, false, false};
    warpguard_fti_kernel(1, __FILE__, __LINE__);
    pthread_create(&other, NULL, launch, NULL);
    sleep(2);
    while (warpguard_fti_slice(&slice, step)) {}
    return pthread_join(other, NULL);
}

static int protect_as_struct(int size) {
    fti_id_t type;
    FTI_InitType(&type, size);
    return FTI_Protect(0, numbered, sizeof numbered / size, type);
}

// Makes the file `waiting`, and goes on when that is removed.
static int wait_for_test(void) {
    fclose(fopen("waiting", "w"));
    for (int tries = 0; tries < 6000 && access("waiting", F_OK) == 0; ++tries) usleep(10000);
    return 0;
}

static int load_each(void) { return FTI_RecoverVarInit() | FTI_RecoverVar(0) | FTI_RecoverVarFinalize(); }

static int call(const char *name, int rank) {
#define CALL(word, result) \
    if (strcmp(name, word) == 0) return result
    CALL("init", FTI_Init("config.fti", MPI_COMM_WORLD));
    CALL("status", FTI_Status());
    CALL("doubles", FTI_Protect(0, numbered, 2, FTI_DBLE));
    CALL("longs", FTI_Protect(0, numbered, 2, FTI_LONG));
    CALL("halves", protect_as_struct(8));
    CALL("quarters", protect_as_struct(4));
    CALL("named", FTI_Protect(FTI_setIDFromString("x"), &named, 1, FTI_DBLE));
    CALL("unknown-name", FTI_Protect(FTI_getIDFromString("y"), &named, 1, FTI_DBLE));
    CALL("set", (numbered[0] = 40, named = 2, 0));
    CALL("sum", numbered[0] + named);
    CALL("save", FTI_Checkpoint(1, 1));
    CALL("snapshot", FTI_Snapshot());
    CALL("recover", FTI_Recover());
    CALL("recover-var", load_each());
    CALL("recover-alone", rank == 0 ? FTI_Recover() : load_each());
    CALL("threads", launch_from_two_threads());
    CALL("wait", wait_for_test());
    CALL("finalize", FTI_Finalize());
    return MPI_Abort(MPI_COMM_WORLD, 9);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int at = 1; at < argc; ++at) {
        const int result = call(argv[at], rank);
        if (rank == 0) printf(at == 1 ? "%d" : " %d", result);
    }
    return MPI_Finalize();
}
