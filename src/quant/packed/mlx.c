/* MLX. With b bits and n groups in a row, and perhaps an axis of experts before the others:
 *
 *     weight  u32 [out, in * b / 32], a stream for each row
 *     scales  [out, n]: floats, or in the modes that are not affine, the bytes of 8-bit floats
 *     biases  [out, n], in the affine mode, whose values are scale * code + bias */
#include "quant/packed/formats.h"

#include "quant/packed/mlx_experts.h"

typedef struct {
    const char *name;
    unsigned bits;       /* 0: any */
    tsr_dtype of_scales; /* what their bytes stand for */
} mode;

static const mode modes[] = {{"affine", 0, TSR_NO_DTYPE},
                             {"mxfp4", 4, TSR_F8_E8M0},
                             {"nvfp4", 4, TSR_F8_E4M3},
                             {"mxfp8", 8, TSR_F8_E8M0}};

static const mode *mode_named(const char *name)
{
    for (size_t i = 0; i < TSR_COUNT(modes); i++)
        if (tsr_equal(name ? name : "affine", modes[i].name))
            return &modes[i];
    return NULL;
}

/* A module may have settings of its own, under its name, which for an expert is its stack's. */
static const tsr_json *settings_of(const tsr_parts *p)
{
    const tsr_json *all = tsr_quantizer_settings(p->model);
    const char *stack = tsr_mlx_stack_name(p->sc, p->model, p->name),
               *name = stack ? stack : p->name;
    const tsr_json *own =
        tsr_json_get(all, tsr_substring(p->sc, name, strlen(name) - strlen(".weight")));
    return tsr_json_has(own, "bits") ? own : all;
}

static const tsr_tensor *as_matrix(tsr_scope *sc, const tsr_tensor *t)
{
    uint64_t columns = t->shape.dims[t->shape.rank - 1];
    return tsr_tensor_reshape(sc, t, TSR_MATRIX(t->count / columns, columns));
}

static const tsr_tensor *decode(const tsr_parts *p, const mode *m, unsigned bits,
                                uint64_t group_size)
{
    tsr_scope *sc = p->sc;
    const tsr_tensor *words = as_matrix(sc, p->at[0].tensor),
                     *scales = as_matrix(sc, p->at[1].tensor);
    if (m->of_scales)
        scales = tsr_tensor_reinterpret(sc, scales, m->of_scales);
    if (m->bits == 4)
        return tsr_fp4_decode(p, words, scales, group_size);
    const tsr_tensor *codes =
        tsr_bits_unpack(sc, words, (tsr_bit_layout){.bits = bits},
                        TSR_MATRIX(scales->shape.dims[0], scales->shape.dims[1] * group_size));
    if (m->bits == 8)
        return tsr_tensor_scale(sc, tsr_tensor_reinterpret(sc, codes, TSR_F8_E4M3), scales, 1,
                                group_size);
    return tsr_parts_decode(p, (tsr_grouped){codes, bits, group_size, scales,
                                             .offsets = as_matrix(sc, p->at[2].tensor)});
}

static bool recognise(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry,
                      const tsr_tensor **weight)
{
    const tsr_tensor *words = entry->tensor;
    tsr_parts p;
    if (words->dtype != TSR_U32 || !tsr_parts_start(&p, sc, model, &tsr_mlx, entry, "weight") ||
        !tsr_model_is_quantized_by(model, "mlx"))
        return true;
    const tsr_json *settings = settings_of(&p);
    const mode *m = mode_named(tsr_json_get_text(settings, "mode"));
    if (!m)
        return true;
    const tsr_tensor *scales = tsr_parts_require(&p, "scales"),
                     *biases = scales && !m->bits ? tsr_parts_require(&p, "biases") : NULL;
    if (!scales || (!m->bits && !biases))
        return false;

    uint64_t bits = tsr_json_get_count(settings, "bits", 0),
             group_size = tsr_json_get_count(settings, "group_size", 0);
    tsr_shape shape = words->shape, grid = shape;
    bool fit = shape.rank >= 2 && words->count && bits >= 1 && bits <= 8 && group_size &&
               (!m->bits || bits == m->bits) && shape.dims[shape.rank - 1] * 32 % bits == 0;
    if (fit) {
        uint64_t inputs = shape.dims[shape.rank - 1] = shape.dims[shape.rank - 1] * 32 / bits;
        grid.dims[grid.rank - 1] = inputs / group_size;
        fit = inputs % group_size == 0 &&
              tsr_part_is(scales, m->bits ? "u8" : TSR_WIDE_FLOATS, grid) &&
              (!biases || tsr_part_is(biases, TSR_WIDE_FLOATS, grid));
    }
    if (!tsr_parts_check(&p, fit,
                         tsr_format(sc,
                                    "the config has %" PRIu64 " bits and groups of %" PRIu64
                                    " in the %s mode",
                                    bits, group_size, m->name)))
        return false;
    if (biases)
        p.at[2].is_offset = true;
    *weight = tsr_parts_linear(
        &p, tsr_tensor_reshape(sc, decode(&p, m, (unsigned)bits, group_size), shape));
    return true;
}

const tsr_encoding tsr_mlx = {.name = "MLX", .recognise = recognise};
