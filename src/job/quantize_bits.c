/* From a number of bits to types, and what the user is told of them. */
#include "job/quantize_bits.h"

#include <limits.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/quantize/harm.h"
#include "compress/quantize/imatrix.h"
#include "compress/quantize/schemes.h"
#include "compress/width/shape.h"
#include "job/train_options.h"
#include "layout/gguf/gguf.h"
#include "layout/gguf/mix.h"
#include "model/dropped.h"

enum { MOST_BITS = 64 };

const char *tsr_stand_in_type(const tsr_layout *layout)
{
    return layout == &tsr_gguf_layout ? "q4_0" : tsr_layout_is_hf(layout) ? "w4a16" : NULL;
}

bool tsr_bits_take(tsr_scope *sc, tsr_compress_job *c, double bits, tsr_write_options *write)
{
    if (!(bits > 0 && bits <= MOST_BITS))
        return tsr_fail(sc, "usage", NULL,
                        "--bits needs a number of bits for each weight, such as 4.3, not %g", bits);
    const tsr_layout *layout = tsr_save_layout(sc, c->destination, write);
    if (!layout)
        return false;
    if (!tsr_stand_in_type(layout))
        return tsr_fail(sc, "usage", NULL,
                        "--bits does not apply to the %s layout" TSR_FIX
                        "write a .gguf file, or a folder for transformers",
                        layout->name);
    if (layout == &tsr_gguf_layout && write->pure)
        return tsr_fail(sc, "usage", NULL,
                        "--pure gives all matrices one type, and --bits gives each its own" TSR_FIX
                        "leave out --pure, or pass --type");
    c->bits = bits;
    write->dtype = tsr_stand_in_type(layout);
    return true;
}

/* ---- Bits and bytes ------------------------------------------------------------------------- */

static double bits_of(uint64_t bytes, uint64_t parameters)
{
    return CHAR_BIT * (double)bytes / (double)parameters;
}

/* So that a report's own bits_per_weight allows just its bytes. */
static uint64_t bytes_of(double bits, uint64_t parameters)
{
    uint64_t bytes = (uint64_t)(bits * (double)parameters / CHAR_BIT) + 1;
    while (bits_of(bytes, parameters) > bits)
        bytes--;
    return bytes;
}

static double in_hundredths(double bits)
{
    return ceil(100 * bits) / 100;
}

static bool check_range(tsr_scope *sc, const tsr_compress_job *c, double least, double most)
{
    return c->bits >= least ||
           tsr_fail(sc, "impossible", c->model->path,
                    "no choice of types gives %g bits per weight: %s this model takes from %.2f to "
                    "%.2f" TSR_FIX "raise --bits%s",
                    c->bits, c->layout == &tsr_gguf_layout ? "as GGUF" : "in this format",
                    in_hundredths(least), in_hundredths(most),
                    c->layout == &tsr_gguf_layout
                        ? ", or first make the model smaller with `tonsor shear`"
                        : ", or write a .gguf file, in which the embedding is quantised too");
}

static uint64_t parameters_of(const tsr_compress_job *c)
{
    return tsr_json_get_count(c->result, "parameters_before", 0);
}

/* ---- One scheme for a folder ---------------------------------------------------------------- */

bool tsr_bits_choose_scheme(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_scheme_choices choices;
    if (!tsr_scheme_choices_of(sc, c->model, &c->write, &choices))
        return false;
    uint64_t parameters = parameters_of(c), least = UINT64_MAX, most = 0;
    TSR_EACH(const tsr_scheme_choice, choice, &choices.all) {
        least = tsr_min(least, choice->bytes);
        most = tsr_max(most, choice->bytes);
    }
    if (!check_range(sc, c, bits_of(least, parameters), bits_of(most, parameters)))
        return false;
    const tsr_scheme_choice *best =
        tsr_scheme_choice_within(&choices, bytes_of(c->bits, parameters));
    tsr_note(sc, "assumed", NULL,
             "in a folder all matrices have one type, and the best within %g bits per weight is "
             "--type %s --group-size %" PRId64 ", with %.2f" TSR_FIX
             "write a .gguf file for each to have its own",
             c->bits, best->options.dtype, best->options.group_size,
             bits_of(best->bytes, parameters));
    c->write = c->output.options = best->options;
    c->bits = 0;
    return true;
}

/* ---- GGUF: before the measuring ------------------------------------------------------------- */

/* Of the biases of zeros that llama.cpp's form of the model has, and the model lacks. */
static uint64_t added_bytes(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_model *recast = tsr_model_copy(muted, model);
    uint64_t before = tsr_model_parameters(muted, model), after = before;
    if (tsr_architecture_of(model->family) && tsr_gguf_recast(muted, recast))
        after = tsr_max(before, tsr_model_parameters(muted, recast));
    tsr_scope_free(muted);
    return (after - before) * sizeof(float);
}

/* Per-layer embeddings can be half of a model, and no probe measures their harm. So they get the
 * largest of these types that is within the bits, or else the smallest. */
static void plan_layer_embeddings(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    static const tsr_dtype types[] = {TSR_Q2_K, TSR_Q3_K, TSR_Q4_K, TSR_Q5_K, TSR_Q6_K, TSR_Q8_0};
    tsr_tensor_id id = tsr_model_role(model, TSR_PLE_EMBEDDING, 0);
    for (size_t i = 0; id.spec && i < TSR_COUNT(types); i++) {
        tsr_dtype dtype = tsr_mix_fall_back(types[i], model->dims.ple);
        if (!i || bits_of(tsr_dtypes[dtype].bytes, tsr_dtypes[dtype].values) <= c->bits)
            tsr_type_plan_set(
                sc, &c->types,
                (tsr_planned_type){.name = tsr_model_name(sc, model, id), .type.dtype = dtype});
    }
}

/* Dropped sublayers are zeros in a GGUF file, and take as much room as any. */
bool tsr_bits_ready_model(tsr_scope *sc, tsr_compress_job *c)
{
    if (!tsr_compress_job_find_zeros(sc, c) || !tsr_gguf_fold_scales(sc, c->model, &c->model->dims))
        return false;
    tsr_model_omit_tied_head(sc, c->model);
    tsr_gguf_omit_unwritten(sc, c->model);
    return tsr_model_zero_dropped(sc, c->model);
}

/* The save is given no dtype, and so keeps every block. */
bool tsr_bits_open(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model, tsr_bits *bits)
{
    c->write.dtype = tsr_stand_in_type(c->layout);
    if (!tsr_compress_job_plan_types(sc, c, model))
        return false;
    c->write.dtype = c->write.imatrix = NULL;
    c->output.options = c->write;
    plan_layer_embeddings(sc, c, model);
    *bits = (tsr_bits){.plan = c->types, .added_bytes = added_bytes(sc, model)};
    return tsr_type_budget_open(sc, model, &c->types, c->sparse.count > 0, &bits->budget);
}

static bool open_budget(tsr_scope *sc, tsr_compress_job *c, uint64_t parameters, tsr_bits *bits)
{
    if (!tsr_bits_ready_model(sc, c) || !tsr_bits_open(sc, c, c->model, bits) ||
        !check_range(sc, c, bits_of(bits->budget.least_bytes + bits->added_bytes, parameters),
                     bits_of(bits->budget.most_bytes + bits->added_bytes, parameters)))
        return false;
    bits->bytes = bytes_of(c->bits, parameters) - bits->added_bytes;
    return true;
}

bool tsr_bits_check_headers(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model)
{
    if (c->layout != &tsr_gguf_layout)
        return true;
    tsr_compress_job trial = tsr_compress_job_for_headers(sc, c, model);
    if (!tsr_gguf_keep_decoder(tsr_scope_muted(sc), trial.model))
        return true; /* the job will say why */
    return open_budget(sc, &trial, tsr_model_parameters(sc, trial.model), &(tsr_bits){0});
}

static bool has_choice(const tsr_bits *bits)
{
    return bits->bytes < bits->budget.most_bytes;
}

static tsr_type_plan copy_of(tsr_scope *sc, const tsr_type_plan *plan)
{
    tsr_type_plan copy = {0};
    TSR_EACH(const tsr_planned_type, planned, &plan->all)
        tsr_type_plan_set(sc, &copy, *planned);
    return copy;
}

tsr_allocation tsr_bits_allocate(tsr_scope *sc, tsr_compress_job *c, const tsr_bits *bits,
                                 const tsr_by_type *harms)
{
    tsr_allocation allocation = tsr_type_budget_spend(sc, &bits->budget, harms, bits->bytes);
    c->types = copy_of(sc, &bits->plan);
    tsr_allocation_plan(sc, &bits->budget, &allocation, &c->types);
    return allocation;
}

static void round_as_planned(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                             bool only_dropped)
{
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        const tsr_quant_type *type = &tsr_type_plan_get(&c->types, entry->name)->type;
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!type->dtype || (only_dropped && !tsr_model_is_dropped(model, id.group, id.layer)))
            continue;
        entry->tensor = tsr_quant_type_has_codes(type)
                            ? tsr_weight_rounded(sc, type, model, entry)
                            : tsr_tensor_dequantize(sc, entry->tensor, type->dtype, entry->name);
    }
}

tsr_model *tsr_bits_outline(tsr_scope *sc, tsr_compress_job *c, const tsr_allocation *allocation)
{
    tsr_model *shape_only = tsr_model_copy(sc, allocation->model);
    tsr_compress_job_describe_types(sc, c, shape_only);
    tsr_json_remove(c->result, "quantized");
    round_as_planned(sc, c, shape_only, false);
    return shape_only;
}

/* Types that are guessed at give the size. */
bool tsr_bits_preflight(tsr_scope *sc, tsr_compress_job *c, tsr_bits *bits, tsr_workload *workload,
                        tsr_json *report)
{
    if (!open_budget(sc, c, parameters_of(c), bits))
        return false;
    tsr_compress_job_note(sc, c, "--bits", tsr_real_text(sc, c->bits));
    const tsr_matrix_groups *groups = &bits->budget.groups;
    tsr_allocation guess = tsr_bits_allocate(sc, c, bits, tsr_harms_guess(sc, c->model, groups));
    c->setup.model = tsr_type_budget_widest(&bits->budget, bits->bytes);
    workload->probed = has_choice(bits) ? groups : NULL;
    return tsr_compress_job_preflight(sc, c, tsr_bits_outline(sc, c, &guess), report);
}

/* ---- GGUF: telling of the choice ------------------------------------------------------------ */

static void explain(tsr_scope *sc, const tsr_bits *bits, const tsr_allocation *a)
{
    tsr_strings small_blocks = {0}, floats = {0};
    for (size_t i = 0; i < bits->budget.groups.count; i++) {
        const tsr_matrix_group *group = &bits->budget.groups.at[i];
        tsr_strings *names = tsr_dtype_is_blocks(a->dtypes[i]) ? &small_blocks : &floats;
        if (tsr_gguf_block_run(a->model, group->id) % tsr_q4_k.values)
            TSR_PUSH(sc, names, group->names.at[0]);
    }
    if (has_choice(bits) && small_blocks.count)
        tsr_note(sc, "no-smaller", NULL,
                 "the K types and iq4_xs need rows that are a multiple of 256 long, so these have "
                 "the best of the types with blocks of 32: %s",
                 tsr_join_some(sc, &small_blocks));
    if (floats.count)
        tsr_warn(sc, "no-smaller", NULL,
                 "blocks need rows that are a multiple of 32 long, so these stay in 16 bits: %s",
                 tsr_join_some(sc, &floats));
    if (a->model != bits->budget.models[0])
        tsr_note(sc, "recast", NULL,
                 "the MLPs are padded with zeros from %" PRIu64 " channels to %" PRIu64
                 ", which computes the same and allows better types",
                 tsr_ffn_width(bits->budget.models[0]->dims), tsr_ffn_width(a->model->dims));
}

void tsr_bits_describe(tsr_scope *sc, const tsr_compress_job *c, const tsr_bits *bits,
                       const tsr_allocation *a, const tsr_by_type *harms)
{
    explain(sc, bits, a);
    tsr_json *json = tsr_json_set(sc, c->result, "budget", tsr_json_object(sc));
    tsr_json_set_real(sc, json, "bits", c->bits);
    if (a->model != bits->budget.models[0])
        tsr_json_set_count(sc, json, "padded_ffn", tsr_ffn_width(a->model->dims));
    tsr_json *shares = tsr_json_set(sc, json, "shares", tsr_json_object(sc)),
             *tensors = tsr_json_set(sc, json, "tensors", tsr_json_array(sc));
    uint64_t weights[TSR_DTYPE_COUNT] = {0}, all = 0;
    for (size_t i = 0; i < bits->budget.groups.count; i++) {
        const tsr_matrix_group *group = &bits->budget.groups.at[i];
        tsr_json *tensor = tsr_json_push(sc, tensors, tsr_json_object(sc));
        tsr_json_set_text(sc, tensor, "name", group->names.at[0]);
        tsr_json_set_text(sc, tensor, "type", tsr_dtypes[a->dtypes[i]].name);
        if (has_choice(bits))
            tsr_json_set_real(sc, tensor, "harm", harms[i].of[a->dtypes[i]]);
        weights[a->dtypes[i]] += tsr_matrix_group_weights(bits->budget.models[0], group);
        all += tsr_matrix_group_weights(bits->budget.models[0], group);
    }
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (weights[dtype])
            tsr_json_set_real(sc, shares, tsr_dtypes[dtype].name,
                              (double)weights[dtype] / (double)all);
}

/* ---- GGUF: the choice ----------------------------------------------------------------------- */

/* Every method but plain rounding spares the inputs that matter, so it is measured as if it had an
 * imatrix. */
const tsr_by_type *tsr_bits_measure(tsr_scope *sc, tsr_compress_job *c,
                                    const tsr_matrix_groups *groups, const tsr_imatrix *imatrix)
{
    tsr_calibration few = c->setup.calibration;
    few.windows = tsr_harm_imatrix_windows(few.windows);
    if (c->quantizer != &tsr_quantizer_rtn && !c->imatrix_path) {
        imatrix = imatrix ? imatrix : tsr_imatrix_gather(sc, c->model, &few);
        if (!imatrix)
            return NULL;
        tsr_compress_job_use_imatrix(sc, c, imatrix, c->model);
    }
    return tsr_harms_measure(sc, c->model, &c->types, groups, &c->setup.calibration,
                             c->heals || c->quantizer->rescale);
}

bool tsr_bits_choose_types(tsr_scope *sc, tsr_compress_job *c, tsr_bits *bits,
                           const tsr_imatrix *imatrix)
{
    const tsr_matrix_groups *groups = &bits->budget.groups;
    c->types = copy_of(sc, &bits->plan);
    if (c->quantizer == &tsr_quantizer_imatrix && !c->imatrix_path) {
        tsr_compress_job_use_imatrix(sc, c, imatrix, c->model);
        bits->plan = c->types;
    }
    const tsr_by_type *harms = has_choice(bits) ? tsr_bits_measure(sc, c, groups, imatrix)
                                                : tsr_harms_guess(sc, c->model, groups);
    if (!harms)
        return false;
    if (!has_choice(bits))
        tsr_note(sc, "assumed", NULL,
                 "%g bits per weight are enough for the largest types, so nothing is measured",
                 c->bits);
    tsr_allocation allocation = tsr_bits_allocate(sc, c, bits, harms);
    tsr_bits_describe(sc, c, bits, &allocation, harms);
    c->setup.model = c->model = tsr_model_copy(sc, allocation.model);
    return true;
}

void tsr_bits_round_dropped(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model)
{
    round_as_planned(sc, c, model, true);
}
