/* What `doctor` asks of the weights beyond their shapes: how they are encoded, and whether those
 * that should be copies of each other are. */
#include "doctor/doctor.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "model/all_zero.h"
#include "model/dropped.h"
#include "quant/packed/grouped.h"
#include "tensor/compare.h"

enum { SAMPLE_ELEMENTS = 1024 };

static const tsr_tensor *start_of(tsr_scope *sc, const tsr_tensor *t)
{
    return tsr_tensor_slice(sc, tsr_tensor_reshape(sc, t, TSR_VECTOR(t->count)), 0, 0,
                            tsr_min(t->count, SAMPLE_ELEMENTS));
}

/* Copies in different dtypes are not compared. */
static bool differ(tsr_scope *parent, const tsr_tensor *a, const tsr_tensor *b, bool deep)
{
    if (!a || !b || a->dtype != b->dtype || !a->count)
        return false;
    if (!tsr_shape_equal(a->shape, b->shape))
        return true;
    tsr_scope *sc = tsr_scope_child(parent);
    a = deep ? a : start_of(sc, a);
    b = deep ? b : start_of(sc, b);
    bool same, ok = tsr_tensor_identical(sc, a, b, false, &same);
    tsr_scope_free(sc);
    return ok && !same;
}

/* ---- Quantisation --------------------------------------------------------------------------- */

static void check_described(tsr_scope *sc, const tsr_model *model)
{
    if (model->family && model->own_config && !model->naming && !tsr_model_is_packed(model) &&
        tsr_model_has_codes(model) && tsr_is_one_of(model->layout, "hf hf-bin"))
        tsr_warn(
            sc, "config-mismatch", model->path,
            "the weights are FP8 codes, but the config has no quantization_config, so other "
            "loaders would leave out their scales" TSR_FIX
            "get the config that was published with them, or: tonsor convert %s OUT --dtype bf16",
            tsr_shell_word(sc, model->path));
}

/* Opening checks the parts of a known family's weights, and reads no g_idx. */
static void check_packing(tsr_scope *sc, const tsr_model *stored)
{
    const tsr_model *model = tsr_weights_collapsed(sc, stored);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_grouped *grouped = model->stubs.count ? NULL : tsr_grouped_of(entry->tensor);
        bool is_unchecked = !model->family && !model->incomplete && !tsr_is_codes(entry);
        if ((grouped && !tsr_grouped_check_order(sc, grouped, &(bool){false})) ||
            (is_unchecked && !tsr_codes_check(sc, model, entry)))
            return;
    }
    check_described(sc, model);
    tsr_scope *quiet = tsr_scope_muted(sc);
    if (!tsr_model_require_values(quiet, model, "cast, cut or run this model") &&
        tsr_weights_check(tsr_scope_muted(sc), stored))
        tsr_note(sc, "quantized", model->path, "%s",
                 tsr_context_error(tsr_scope_context(quiet))->message);
}

/* Opening checks a known family's scales. Others spell theirs in many ways, so here any scale
 * in the same module will do. */
static void check_any_scales(tsr_scope *sc, const tsr_model *model)
{
    tsr_map scaled = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const char *dot = strrchr(entry->name, '.');
        if (dot && strstr(dot, "scale"))
            tsr_map_add(sc, &scaled,
                        (tsr_bytes){(const uint8_t *)entry->name, (size_t)(dot - entry->name)}, 0);
    }
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (!tsr_is_codes(entry) || entry->tensor->shape.rank < 2 ||
            !tsr_ends_with(entry->name, ".weight"))
            continue;
        tsr_bytes module = {(const uint8_t *)entry->name, strlen(entry->name) - strlen(".weight")};
        if (tsr_map_get(&scaled, module) == TSR_ABSENT && !tsr_codes_check(sc, model, entry))
            return;
    }
}

/* ---- Copies --------------------------------------------------------------------------------- */

static void check_tie(tsr_scope *sc, const tsr_model *model, bool deep)
{
    const tsr_entry *any = tsr_model_embedding(model);
    const tsr_tensor *head = model->family ? tsr_model_outer(sc, model, TSR_HEAD)
                                           : tsr_table_get(&model->tensors, "lm_head.weight");
    if (any && model->own_config && tsr_model_is_tied(model) && differ(sc, head, any->tensor, deep))
        tsr_warn(sc, "untied", model->path,
                 "tie_word_embeddings is true, but lm_head.weight differs from %s; transformers 4 "
                 "would throw the head away" TSR_FIX
                 "keep both: tonsor convert %s OUT --set tie_word_embeddings=false",
                 any->name, tsr_shell_word(sc, model->path));
}

/* Every rank has each norm whole, and loaders that join the ranks take the first's. */
static void check_rank_norms(tsr_scope *sc, const tsr_model *model)
{
    tsr_table first = {0};
    for (size_t i = 0; i < model->containers.count; i++) {
        const tsr_container *part = model->containers.at[i];
        tsr_strings others = {0};
        TSR_EACH(const tsr_entry, entry, &part->tensors)
            if (tsr_ends_with(entry->name, "norm.weight") &&
                !tsr_table_add(sc, &first, entry->name, entry->tensor) &&
                differ(sc, tsr_table_get(&first, entry->name), entry->tensor, true))
                TSR_PUSH(sc, &others, entry->name);
        if (others.count)
            tsr_fail(sc, "ranks-differ", part->path,
                     "every rank should hold the same norms, but this one differs from the first "
                     "in %s: the ranks come from different models or steps" TSR_FIX
                     "get one whole set",
                     tsr_join_some(sc, &others));
    }
}

/* The deep pass looks at every value, and it is for that to report bytes that cannot be read. */
static void sample_for_zeros(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *quiet = tsr_scope_muted(sc);
    tsr_model_warn_of_zeros(quiet, model);
    const tsr_finding *f;
    for (size_t i = 0; (f = tsr_context_finding(tsr_scope_context(quiet), i)); i++)
        if (f->severity != TSR_ERROR)
            tsr_context_add(tsr_scope_context(sc), f);
    tsr_scope_free(quiet);
}

void tsr_doctor_weights(tsr_scope *sc, const tsr_model *model, bool deep)
{
    check_packing(sc, model);
    if (tsr_dropped_loader(model) && tsr_table_get(&model->files, TSR_LOADER_FILE))
        tsr_note(sc, "custom-code", model->path,
                 "this model is compact: without trust_remote_code=True, transformers fills its "
                 "dropped sublayers with random values" TSR_FIX
                 "pass that, or write a model that any loader runs: tonsor drop %s OUT",
                 tsr_shell_word(sc, model->path));
    check_any_scales(sc, model);
    check_tie(sc, model, deep);
    if (!deep && !model->stubs.count)
        sample_for_zeros(sc, model);
    if (deep && model->ranks > 1)
        check_rank_norms(sc, model);
}
