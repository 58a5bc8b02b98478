/* The parts of shrink, which finds the best model within a size. Its course is in shrink.c. */
#ifndef TSR_JOB_SHRINK_H
#define TSR_JOB_SHRINK_H

#include "compress/quantize/schemes.h"
#include "compress/shrink/search.h"
#include "job/quantize_bits.h"

typedef struct {
    tsr_compress_job job;    /* whose most_bytes are the size */
    tsr_write_options asked; /* by the user */
    const tsr_model *whole;  /* the original, ready to be cut and quantised */
    bool narrows_floats;     /* from f32, in a folder */

    tsr_bits bits;              /* for GGUF */
    tsr_scheme_choices schemes; /* for a folder */
    tsr_matrix_groups groups;
    const tsr_by_type *harms; /* guessed at, until they are measured */
    tsr_cuts cuts;
    tsr_search search;
    uint64_t overhead; /* the output's bytes that are not weights */

    tsr_estimates best;  /* the search's, with the very best first */
    tsr_estimates tried; /* with the divergences that they had in their trials */
    bool is_measured, has_warned;
} tsr_shrinker;

/* For the weights. */
static inline uint64_t tsr_shrink_room(const tsr_shrinker *s)
{
    return s->job.most_bytes > s->overhead ? s->job.most_bytes - s->overhead : 0;
}

/* ---- From a choice of cuts to a job that makes it (shrink_plan.c) --------------------------- */

/* Once the job is open: sets all from `whole` to `search`. */
bool tsr_shrink_open(tsr_scope *sc, tsr_shrinker *s);

/* What a save adds to a folder and a preflight lacks, at most: the record, and the model card's
 * account of it. */
uint64_t tsr_shrink_record_bytes(tsr_scope *sc, const tsr_compress_job *c);

/* Sets the overhead. */
bool tsr_shrink_weigh_files(tsr_scope *sc, tsr_shrinker *s);

/* Whether the output can hold such a model: llama.cpp, for one, infers some of a model from its
 * sizes. If not, the option that is to blame is ruled out, and earlier choices are void. */
bool tsr_shrink_admit(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice choice);

typedef struct {
    tsr_cut_choice choice;
    tsr_model *outline; /* of the output, for a preflight to use up */
    uint64_t bytes;     /* that the output will have, at most */
    double bits;        /* that `quantize` would be given for the cut model, if it is GGUF */

    tsr_bits budget;
    tsr_allocation allocation;
    const tsr_by_type *harms;
} tsr_shrink_plan;

/* Gives `c`, which is the job or a copy of it, the model, the cut and the types that are the best
 * within the size. */
bool tsr_shrink_plan_make(tsr_scope *sc, const tsr_shrinker *s, tsr_compress_job *c,
                          tsr_cut_choice choice, tsr_shrink_plan *plan);

/* ---- The report (shrink_report.c) ----------------------------------------------------------- */

/* Sets `steps`. `plan` is NULL if the model is only converted. */
void tsr_shrink_describe_steps(tsr_scope *sc, const tsr_shrinker *s, const tsr_shrink_plan *plan,
                               tsr_json *report);

/* Once the model is saved: sets `candidates`, and moves those of the healing out of its way. */
void tsr_shrink_describe_candidates(tsr_scope *sc, const tsr_shrinker *s, tsr_cut_choice chosen,
                                    tsr_json *report);

#endif
