/* Rotating a model's tensors. */
#include "compress/width/rotate.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/width/shape.h"
#include "engine/weight_io.h"
#include "model/config.h"

enum { ROWS_AT_ONCE = 512 };

const char *tsr_rotation_obstacle(tsr_scope *sc, const tsr_model *model)
{
    const tsr_arch *arch = tsr_arch_of(tsr_scope_muted(sc), model);
    if (!arch)
        return "Tonsor cannot run it";
    if (arch->norm.kind == TSR_LAYER_NORM)
        return "its LayerNorm does not commute with a rotation";
    if (arch->post_norms)
        return "the gains of its output norms cannot be folded into a matrix";
    if (arch->norm.gain_offset != 0)
        return "its norms add an offset to their gains, which Tonsor does not fold";
    const tsr_module_spec *stack = tsr_family_module(model->family, TSR_STACKED_DOWN, NULL);
    if (model->wrapper)
        return "its vision tower's outputs would have to be rotated too";
    if (model->family->ungrouped || model->family->fixed_head_size)
        return "its config has no head size apart from the hidden size";
    if (stack && stack->transposed)
        return "its experts' matrices are stored transposed, which Tonsor does not rotate";
    if (!*model->prefix || !tsr_model_wants_head(model))
        return "it is saved without a language-model head to rotate the hidden states back";
    return NULL;
}

typedef struct {
    tsr_scope *sc; /* for one tensor */
    tsr_backend *backend;
    const tsr_model *model;
    size_t before, after; /* the hidden size */
    tsr_matrix basis;
    tsr_workspace work;
    tsr_file *log;
    uint64_t offset; /* of the next tensor; an earlier run may have written it already */
} rotator;

static void allocate(tsr_allocator *a, void *arg)
{
    rotator *r = arg;
    static const tsr_axis inputs[] = {TSR_AXIS_Q,          TSR_AXIS_MLA_V,
                                      TSR_AXIS_FFN,        TSR_AXIS_EXPERT_FFN,
                                      TSR_AXIS_SHARED_FFN, TSR_AXIS_SHARED_EXPERTS_FFN};
    size_t widest = 0; /* of the output projections */
    for (size_t i = 0; i < TSR_COUNT(inputs); i++)
        widest = tsr_max(widest, tsr_dims_width(&r->model->dims, inputs[i]));
    r->basis = tsr_allocate_matrix(a, r->after, r->before);
    r->work =
        tsr_allocate_workspace(a, tsr_mul(2, tsr_max(tsr_matrix_bytes(r->before, widest),
                                                     tsr_matrix_bytes(ROWS_AT_ONCE, r->before))));
    tsr_allocator_count_side(a, tsr_max(r->before, widest));
    tsr_allocator_count_host(a, TSR_WEIGHT_IO_BYTES + tsr_matrix_bytes(r->before, r->before));
}

tsr_footprint tsr_rotation_footprint(tsr_scope *sc, const tsr_model *model, uint64_t hidden,
                                     tsr_resources resources)
{
    return tsr_footprint_of(
        sc, resources, allocate,
        &(rotator){.model = model, .before = model->dims.hidden, .after = hidden});
}

/* The gains of the norm whose output a tensor reads; NULL on failure. */
static const float *gains_before(const rotator *r, tsr_tensor_id id)
{
    tsr_role role = id.spec->role == TSR_HEAD    ? TSR_FINAL_NORM
                    : id.group == TSR_GROUP_ATTN ? TSR_ATTN_NORM
                                                 : TSR_MLP_NORM;
    const tsr_tensor *t = tsr_model_get(r->sc, r->model, tsr_model_role(r->model, role, id.layer));
    float *gains = TSR_ARRAY(r->sc, float, r->before);
    return tsr_tensor_read(r->sc, tsr_tensor_cast(r->sc, t, TSR_F32, "of a norm"), 0, r->before,
                           gains)
               ? gains
               : NULL;
}

/* For a tensor whose rows lie in the residual stream's space. A norm keeps the mean square at 1, so
 * over fewer channels its output is shorter, and what reads it makes up for that. */
static bool rotate_rows(const rotator *r, const tsr_entry *entry, const float *gains)
{
    size_t total = entry->tensor->count / r->before;
    float scale = sqrtf((float)r->before / (float)r->after);
    for (size_t first = 0; first < total; first += ROWS_AT_ONCE) {
        tsr_workspace work = r->work;
        tsr_matrix in = tsr_workspace_take(&work, tsr_min(ROWS_AT_ONCE, total - first), r->before),
                   out = tsr_workspace_take(&work, in.rows, r->after);
        if (!tsr_matrix_read(r->sc, r->backend, in, entry->tensor, first * r->before, NULL))
            return false;
        if (gains)
            tsr_combine(r->backend, in, 0, (tsr_term){in, scale, .column_scales = gains});
        tsr_gemm(r->backend, out, 1, in, r->basis, TSR_B_T, TSR_PRECISION_F32);
        if (!tsr_matrix_append(r->sc, r->sc, r->backend, r->log, out, entry))
            return false;
    }
    return true;
}

/* For an output projection, or a stack of them. */
static bool rotate_columns(const rotator *r, const tsr_entry *entry)
{
    size_t width = entry->tensor->shape.dims[entry->tensor->shape.rank - 1];
    tsr_workspace work = r->work;
    tsr_matrix in = tsr_workspace_take(&work, r->before, width),
               out = tsr_workspace_take(&work, r->after, width);
    for (uint64_t first = 0; first < entry->tensor->count; first += in.rows * width) {
        if (!tsr_matrix_read(r->sc, r->backend, in, entry->tensor, first, NULL))
            return false;
        tsr_gemm(r->backend, out, 1, r->basis, in, 0, TSR_PRECISION_F32);
        if (!tsr_matrix_append(r->sc, r->sc, r->backend, r->log, out, entry))
            return false;
    }
    return true;
}

static bool write_unit_gains(const rotator *r, const tsr_entry *entry)
{
    float *ones = TSR_ARRAY(r->sc, float, r->after);
    for (size_t i = 0; i < r->after; i++)
        ones[i] = 1;
    tsr_workspace work = r->work;
    tsr_matrix gains = tsr_workspace_take(&work, 1, r->after);
    tsr_upload(r->backend, gains, ones);
    return tsr_matrix_append(r->sc, r->sc, r->backend, r->log, gains, entry);
}

static bool write_rotated(const rotator *r, const tsr_entry *entry, tsr_tensor_id id,
                          bool by_columns)
{
    if (by_columns)
        return rotate_columns(r, entry);
    if (tsr_equal(id.suffix, "bias") || id.spec->role == TSR_EMBEDDING)
        return rotate_rows(r, entry, NULL);
    if (entry->tensor->shape.rank == 1)
        return write_unit_gains(r, entry);
    const float *gains = gains_before(r, id);
    return gains && rotate_rows(r, entry, gains);
}

static bool rotate_tensor(tsr_scope *sc, rotator *r, tsr_entry *entry)
{
    tsr_tensor_id id = tsr_model_identify(r->model, entry->name);
    tsr_axis axes[TSR_COUNT(id.spec->axes)];
    size_t rank = tsr_tensor_id_axes(r->model, id, entry->tensor, axes), axis = 0;
    while (axis < rank && axes[axis] != TSR_AXIS_HIDDEN)
        axis++;
    if (axis == rank)
        return true;
    if (r->offset == r->log->size && !write_rotated(r, entry, id, axis + 1 < rank))
        return false;
    tsr_shape shape = entry->tensor->shape;
    shape.dims[axis] = r->after;
    entry->tensor = tsr_tensor_view(sc, entry->tensor->dtype, shape, r->log, r->offset, NULL);
    r->offset += tsr_tensor_bytes(entry->tensor);
    return true;
}

static bool rotate_tensors(tsr_scope *sc, tsr_scope *tmp, rotator *r, tsr_model *rotated,
                           const float *basis, const tsr_calibration *calibration)
{
    tsr_step *step = tsr_step_new(tmp, calibration->work, "rotating", 1, NULL);
    if (!tsr_step_add_log(step, sc) || !tsr_step_resume(step))
        return false;
    if (!tsr_allocate_all(tmp, calibration->resources, allocate, r))
        return false;
    r->log = step->log;
    tsr_upload(r->backend, r->basis, basis);
    TSR_EACH(tsr_entry, entry, &rotated->tensors) {
        if (!rotate_tensor(sc, r, entry))
            return false;
        tsr_scope_free(r->sc);
    }
    return step->done || tsr_step_save(step, 1);
}

bool tsr_rotation_make(tsr_scope *sc, const tsr_model *model, const float *pca_basis,
                       uint64_t hidden, const tsr_calibration *calibration, tsr_rotation *rotation)
{
    tsr_model *rotated = tsr_model_copy(sc, model);
    tsr_model_materialize_head(sc, rotated);
    *rotation = (tsr_rotation){pca_basis, rotated};

    tsr_scope *tmp = tsr_scope_child(sc);
    rotator r = {tsr_scope_child(tmp), calibration->resources.backend, model, model->dims.hidden,
                 .after = hidden};
    bool ok = rotate_tensors(sc, tmp, &r, rotated, pca_basis, calibration);
    tsr_scope_free(tmp);
    tsr_dims target = model->dims;
    target.hidden = hidden;
    return ok && tsr_config_resize(sc, rotated, &target);
}
