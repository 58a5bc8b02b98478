/* Spending a number of bytes on GGUF's types for a model's matrices, and on padding its MLPs, so
 * that the sum of their harms is least. */
#ifndef TSR_COMPRESS_QUANTIZE_BUDGET_H
#define TSR_COMPRESS_QUANTIZE_BUDGET_H

#include "compress/quantize/distortion.h"

enum { TSR_MOST_MLP_WIDTHS = 3 };

/* What there is to choose from. Sizes are as tsr_type_plan_bytes counts them. */
typedef struct {
    tsr_matrix_groups groups;
    bool keeps_zeros; /* so 0 must be among a type's values */

    /* As it is, and then with its MLPs padded to whole blocks of each size. */
    const tsr_model *models[TSR_MOST_MLP_WIDTHS];
    uint64_t other_bytes[TSR_MOST_MLP_WIDTHS]; /* of the tensors that are in no group */
    size_t model_count;

    uint64_t least_bytes; /* of any choice */
    uint64_t most_bytes;  /* that are of use: with them, no matrix has under eight bits */
} tsr_type_budget;

/* The plan has a type for every tensor. Those of the tensors that are in no group stand. */
bool tsr_type_budget_open(tsr_scope *sc, const tsr_model *model, const tsr_type_plan *plan,
                          bool keeps_zeros, tsr_type_budget *budget);

/* The widest of the models that can be made to fit. `bytes` are at least the least, here and below.
 */
const tsr_model *tsr_type_budget_widest(const tsr_type_budget *budget, uint64_t bytes);

typedef struct {
    const tsr_model *model; /* one of the budget's */
    tsr_dtype *dtypes;      /* for each group; f16 if its rows are not whole blocks of any type */
    double harm;
} tsr_allocation;

/* `harms` has one for each group. */
tsr_allocation tsr_type_budget_spend(tsr_scope *sc, const tsr_type_budget *budget,
                                     const tsr_by_type *harms, uint64_t bytes);

/* Gives the groups' matrices those types in the plan, and pads their importances as the model is.
 */
void tsr_allocation_plan(tsr_scope *sc, const tsr_type_budget *budget,
                         const tsr_allocation *allocation, tsr_type_plan *plan);

/* What spending the bytes would come to after a cut. The harms of the groups that stay are taken to
 * stand. MLPs that are cut are not padded. */
tsr_quantizing_cost tsr_type_budget_estimate(tsr_scope *sc, const tsr_type_budget *budget,
                                             const tsr_by_type *harms, const tsr_cut_shape *cut,
                                             uint64_t bytes);

#endif
