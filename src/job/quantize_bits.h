/* quantize --bits: in a GGUF file each matrix gets a type of its own, and in a folder all get the
 * best scheme that fits. These go with the calls of compress_job.h that have their names. */
#ifndef TSR_JOB_QUANTIZE_BITS_H
#define TSR_JOB_QUANTIZE_BITS_H

#include "compress/quantize/budget.h"
#include "job/compress_job.h"

/* The dtype that stands in until the types are chosen; NULL if the layout has none to choose. */
const char *tsr_stand_in_type(const tsr_layout *layout);

/* Before the job's. Sets c->bits, and that dtype. */
bool tsr_bits_take(tsr_scope *sc, tsr_compress_job *c, double bits, tsr_write_options *write);

bool tsr_bits_check_headers(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model);

/* For a folder, once the job is open. It leaves the job as if --type had named the scheme. */
bool tsr_bits_choose_scheme(tsr_scope *sc, tsr_compress_job *c);

/* ---- For GGUF ------------------------------------------------------------------------------- */

typedef struct {
    tsr_type_budget budget;
    uint64_t bytes;       /* that it may spend */
    uint64_t added_bytes; /* of weights that only the file has */
    tsr_type_plan plan;   /* with the importances, and the stand-in's types */
} tsr_bits;

/* In place of the job's. It adds the measuring to the workload. */
bool tsr_bits_preflight(tsr_scope *sc, tsr_compress_job *c, tsr_bits *bits, tsr_workload *workload,
                        tsr_json *report);

/* Before the cut is made: sets c->types, and may pad c->model. `imatrix` is the one that the job
 * has gathered, or NULL. */
bool tsr_bits_choose_types(tsr_scope *sc, tsr_compress_job *c, tsr_bits *bits,
                           const tsr_imatrix *imatrix);

/* Before the save: the cut leaves the zeros of dropped sublayers in floats. */
void tsr_bits_round_dropped(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model);

/* ---- The parts of those, for a job that cuts as well ---------------------------------------- */

/* Makes c->model one whose tensors are those of the file. */
bool tsr_bits_ready_model(tsr_scope *sc, tsr_compress_job *c);

/* For that model, or a shape-only cut of it. Sets c->types to the stand-in's, and all of `bits` but
 * its bytes. */
bool tsr_bits_open(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model, tsr_bits *bits);

/* Of c->model. It gives c->types importances, for which it runs the model if `imatrix` is NULL. */
const tsr_by_type *tsr_bits_measure(tsr_scope *sc, tsr_compress_job *c,
                                    const tsr_matrix_groups *groups, const tsr_imatrix *imatrix);

/* Sets c->types. */
tsr_allocation tsr_bits_allocate(tsr_scope *sc, tsr_compress_job *c, const tsr_bits *bits,
                                 const tsr_by_type *harms);

/* The allocation's model in those types, for a preflight. */
tsr_model *tsr_bits_outline(tsr_scope *sc, tsr_compress_job *c, const tsr_allocation *allocation);

/* Puts it in c->result, and tells the user of the types that its rows rule out. */
void tsr_bits_describe(tsr_scope *sc, const tsr_compress_job *c, const tsr_bits *bits,
                       const tsr_allocation *a, const tsr_by_type *harms);

#endif
