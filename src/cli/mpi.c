/* A team made of MPI's world. This is the only file that differs in tonsor-mpi. */
#include "ranks.h"

#ifdef TONSOR_MPI

#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <time.h>

/* MPI's own waiting spins, and a rank may wait for hours. So after a moment it sleeps between
 * looks, for a small share of the time that it has waited already. */
#define EAGER_SECONDS 0.001
#define NAP_SHARE 0.02
#define LONGEST_NAP_SECONDS 0.02

static void await(MPI_Request pending)
{
    double start = MPI_Wtime();
    int done;
    while (MPI_Request_get_status(pending, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done) {
        double waited = MPI_Wtime() - start, nap = fmin(NAP_SHARE * waited, LONGEST_NAP_SECONDS);
        if (waited < EAGER_SECONDS)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = (long)(nap * 1e9)}, NULL);
    }
}

/* MPI ends all ranks at its first error, so there is none to handle. */
static bool exchange(void *user, const void *out, void *in, size_t bytes)
{
    (void)user;
    MPI_Request pending;
    MPI_Ialltoall(out, (int)bytes, MPI_BYTE, in, (int)bytes, MPI_BYTE, MPI_COMM_WORLD, &pending);
    await(pending);
    return MPI_Wait(&pending, MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

const tsr_team *mpi_start(void)
{
    static tsr_team world;
    int level, rank, count;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    world = (tsr_team){sizeof world, (size_t)rank, (size_t)count, exchange, NULL};
    return &world;
}

void mpi_finish(void)
{
    MPI_Finalize();
}

void mpi_abort(void)
{
    MPI_Abort(MPI_COMM_WORLD, TSR_FAILED);
}

#else

const tsr_team *mpi_start(void)
{
    return NULL;
}

void mpi_finish(void)
{
}

void mpi_abort(void)
{
}

#endif
