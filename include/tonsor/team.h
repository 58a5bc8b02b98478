/* Several processes on one job, as docs/clusters.md describes.
 *
 * The library knows no MPI. All that it needs of a team is one collective call:
 *
 *     static bool exchange(void *user, const void *out, void *in, size_t bytes)
 *     {
 *         return MPI_Alltoall(out, (int)bytes, MPI_BYTE, in, (int)bytes, MPI_BYTE,
 *                             *(MPI_Comm *)user) == MPI_SUCCESS;
 *     }
 *
 * Every rank then calls the same jobs in the same order, with the same arguments, and gets the same
 * status. If one fails, all have its error. The report to use is rank 0's. A checkpoint belongs to
 * one process, so open and read it with a context that has no team. */
#ifndef TONSOR_TEAM_H
#define TONSOR_TEAM_H

#include "tonsor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    size_t size;
    size_t rank, count;

    /* `out` and `in` each have `count` blocks of `bytes`, which is at most 4 MiB. Block r of `out`
     * goes to rank r, and block r of `in` comes from it. Called on the job's own thread, by all
     * ranks with the same `bytes`; some may wait here for as long as the job takes. */
    bool (*exchange)(void *user, const void *out, void *in, size_t bytes);
    void *user;
} tsr_team;

/* Copies the struct; NULL leaves the team. It talks to no other rank, so after a failure they are
 * the caller's to stop. */
TSR_API tsr_status tsr_context_set_team(tsr_context *context, const tsr_team *team);

#ifdef __cplusplus
}
#endif

#endif
