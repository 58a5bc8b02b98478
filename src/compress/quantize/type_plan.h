/* The type in which each of a model's tensors is to be stored. A job fills it in as it likes, and
 * the walk gives the tensors those types. */
#ifndef TSR_COMPRESS_QUANTIZE_TYPE_PLAN_H
#define TSR_COMPRESS_QUANTIZE_TYPE_PLAN_H

#include "solve/quantize/codec.h"

typedef struct {
    const char *name;
    tsr_quant_type type;          /* only a matrix's may have codes; its rows are whole blocks */
    const tsr_tensor *importance; /* as from tsr_imatrix_get, or NULL */
} tsr_planned_type;

/* A zeroed one changes nothing. */
typedef struct {
    TSR_VEC(tsr_planned_type) all;
    tsr_map by_name;
} tsr_type_plan;

/* Replaces any that has the name. */
void tsr_type_plan_set(tsr_scope *sc, tsr_type_plan *plan, tsr_planned_type planned);

/* Gives the scheme to each of the model's matrices that it takes. */
void tsr_type_plan_integers(tsr_scope *sc, tsr_type_plan *plan, const tsr_model *model,
                            const tsr_scheme *scheme);

/* Never NULL: a tensor that is not in the plan has no dtype there, and stays as it is. */
const tsr_planned_type *tsr_type_plan_get(const tsr_type_plan *plan, const char *name);

/* The same plan under the names that the tensors had before blocks were removed. `dropped` has a
 * flag for each sublayer of `original`. */
tsr_type_plan tsr_type_plan_renumber(tsr_scope *sc, const tsr_type_plan *plan,
                                     const tsr_model *original, const bool *dropped);

/* The model that the walk starts from. Floats have their types, and so has an embedding that is not
 * the head, which is rounded to the nearest. The other matrices that are to have codes are f32. */
tsr_model *tsr_type_plan_outline(tsr_scope *sc, const tsr_type_plan *plan, const tsr_model *model);

/* Of the model's tensors in those types, a tied head once. */
uint64_t tsr_type_plan_bytes(tsr_scope *sc, const tsr_type_plan *plan, const tsr_model *model);

#endif
