/* Matrices that stay in the back end's memory as far as the budget goes, and are otherwise
 * offloaded to a file that has no name. A failure of that file is the back end's, and sticks. */
#ifndef TSR_BACKEND_OFFLOAD_H
#define TSR_BACKEND_OFFLOAD_H

#include "backend/allocator.h"
#include "output/work.h"

/* Some such matrices, end to end. A zeroed one has none. */
typedef struct {
    tsr_backend *backend;
    TSR_VEC(uint64_t) ends; /* of each */
    uint64_t bytes, resident_bytes;
    tsr_address resident;
    tsr_file *file; /* for the rest */
} tsr_offload;

/* One of them, or some of its rows, or a part of one row. */
typedef struct {
    const tsr_offload *offload; /* NULL if there is no such matrix */
    tsr_matrix place;           /* whose address counts from the first of them */
} tsr_stored;

enum { TSR_OFFLOAD_BYTES = 1 << 20 }; /* of the host's memory, that moving one takes */

/* For a tsr_allocate_fn: adds matrices of zeros, and then finds room for them, the first first. */
tsr_stored tsr_offload_add(tsr_allocator *a, tsr_offload *o, size_t rows, size_t columns);
void tsr_offload_place(tsr_allocator *a, tsr_offload *o);

static inline uint64_t tsr_offloaded_bytes(const tsr_offload *o)
{
    return o->bytes - o->resident_bytes;
}

static inline tsr_stored tsr_stored_rows(tsr_stored s, size_t first, size_t count)
{
    return (tsr_stored){s.offload, tsr_matrix_rows(s.place, first, count)};
}

static inline tsr_stored tsr_stored_columns(tsr_stored s, size_t first, size_t count)
{
    return (tsr_stored){s.offload, tsr_matrix_columns(s.place, first, count)};
}

/* A matrix is got, worked on, and put back if it was changed. It is a work matrix if it had been
 * offloaded. To `claim` it is to get it when what it holds is not wanted. */
tsr_matrix tsr_stored_get(tsr_stored s, tsr_workspace *work);
tsr_matrix tsr_stored_claim(tsr_stored s, tsr_workspace *work);

/* These take any matrix of its shape that tsr_matrix_at has laid out. */
void tsr_stored_read(tsr_stored s, tsr_matrix to);
void tsr_stored_put(tsr_stored s, tsr_matrix from);

/* Appends its values to a scratch file, without gaps. */
bool tsr_stored_append(tsr_scope *sc, tsr_stored s, tsr_file *file);

/* Makes it part of a step's state. What is saved is the same wherever it lies. */
void tsr_stored_keep(tsr_stored *s, tsr_step *step);

#endif
