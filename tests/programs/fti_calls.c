// A ring of ranks that mix their data, with a checkpoint after each step.
//
//   fti_calls LEVELS [STOP]
//
// LEVELS has a digit for each step; `i` is an incremental checkpoint, and `s` is FTI_Snapshot. With STOP, it
// ends before that step without FTI_Finalize. Its buffer grows with every step, and differs between ranks.
#include <fti.h>

#define REQUIRE(holds) \
    if (!(holds)) fprintf(stderr, "line %d fails\n", __LINE__), MPI_Abort(MPI_COMM_WORLD, 9)

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    const int started = FTI_Init("config.fti", MPI_COMM_WORLD);
    int rank, ranks;
    MPI_Comm_rank(FTI_COMM_WORLD, &rank);
    MPI_Comm_size(FTI_COMM_WORLD, &ranks);
    struct {
        int step, count;
    } at = {0, 3000 + 701 * rank};
    unsigned *values = calloc(at.count, sizeof *values), other;
    fti_id_t pair;
    FTI_InitType(&pair, sizeof at);
    // Names keep their IDs in whatever order they come.
    if (FTI_Status()) FTI_setIDFromString("values");
    const int place = FTI_setIDFromString("place"), data = FTI_setIDFromString("values");
    FTI_Protect(place, &at, 1, pair);
    FTI_Protect(data, values, at.count, FTI_UINT);
    if (started == FTI_SCES && FTI_Status()) {
        REQUIRE(FTI_RecoverVarInit() == FTI_SCES && FTI_RecoverVar(place) == FTI_SCES);
        REQUIRE(FTI_GetStoredSize(FTI_getIDFromString("values")) == at.count * (int64_t)sizeof *values);
        values = FTI_Realloc(data, values);
        REQUIRE(FTI_Recover() == FTI_SCES && FTI_RecoverVarFinalize() == FTI_SCES && !FTI_Status());
        if (rank == 0) fprintf(stderr, "resumed after step %d\n", at.step);
    }
    while (argv[1][at.step]) {
        if (argc > 2 && at.step == atoi(argv[2])) MPI_Barrier(FTI_COMM_WORLD), MPI_Abort(MPI_COMM_WORLD, 7);
        MPI_Sendrecv(values + 1, 1, MPI_UNSIGNED, (rank + 1) % ranks, 0, &other, 1, MPI_UNSIGNED,
                     (rank + ranks - 1) % ranks, 0, FTI_COMM_WORLD, MPI_STATUS_IGNORE);
        values = realloc(values, ++at.count * sizeof *values);
        values[at.count - 1] = at.step;
        FTI_Protect(data, values, at.count, FTI_UINT);
        for (int i = 0; i < (at.step ? 100 : at.count); ++i) values[i] = values[i] * 2654435761u + other + i + rank;
        const char level = argv[1][at.step++];
        if (level == 'i') {
            FTI_InitICP(at.step, 2, true), FTI_AddVarICP(data), FTI_AddVarICP(place);
            REQUIRE(FTI_FinalizeICP() == FTI_SCES);
            FTI_InitICP(0, 4, true), FTI_AddVarICP(place);
            REQUIRE(FTI_FinalizeICP() == FTI_NSCS);
        } else if ((level == 's' ? FTI_Snapshot() : FTI_Checkpoint(at.step, level - '0')) == FTI_DONE && rank == 0) {
            fprintf(stderr, "saved step %d\n", at.step);
        }
    }
    unsigned checksum = 0, all;
    for (int i = 0; i < at.count; ++i) checksum = checksum * 31 + values[i];
    MPI_Allreduce(&checksum, &all, 1, MPI_UNSIGNED, MPI_SUM, FTI_COMM_WORLD);
    if (rank == 0) printf("%d ranks: %u\n", ranks, all);
    FTI_Finalize();
    return MPI_Finalize();
}
