/* Packing, decoding and transposing at random shapes and ranges, against a bit at a time. */
#include "unit.h"

#include <math.h>

#include "base/checked.h"
#include "quant/encoding.h"
#include "quant/packed/bits.h"
#include "quant/packed/grouped.h"

static uint64_t below(uint64_t *seed, uint64_t limit)
{
    *seed = *seed * 6364136223846793005 + 1442695040888963407;
    return (*seed >> 33) % limit;
}

static uint8_t *random_codes(tsr_scope *sc, uint64_t *seed, size_t count, unsigned bits)
{
    uint8_t *codes = TSR_ARRAY(sc, uint8_t, count);
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)below(seed, 1U << bits);
    return codes;
}

static float *random_floats(tsr_scope *sc, uint64_t *seed, size_t count)
{
    float *values = TSR_ARRAY(sc, float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = ((float)below(seed, 2000) - 1000) / 777;
    return values;
}

/* The whole, and then some ranges. */
static void assert_reads_as(tsr_scope *sc, uint64_t *seed, const tsr_tensor *t, const void *wanted)
{
    size_t bytes = tsr_element_bytes(t);
    for (int i = 0; i < 6; i++) {
        uint64_t first = i ? below(seed, t->count) : 0,
                 count = i ? 1 + below(seed, t->count - first) : t->count;
        void *found = tsr_alloc(sc, count, bytes);
        assert_true(tsr_tensor_read(sc, t, first, count, found));
        assert_int_equal(memcmp(found, (const char *)wanted + first * bytes, count * bytes), 0);
    }
}

static uint64_t first_bit(tsr_bit_layout layout, uint64_t code)
{
    static const unsigned places[] = {0, 4, 1, 5, 2, 6, 3, 7};
    unsigned per_word = 32 / layout.bits;
    if (layout.order == TSR_HIGH_FIRST)
        return code / 2 * 8 + (code % 2 ? 0 : 4);
    if (layout.order == TSR_EVENS_FIRST)
        return code / 8 * 32 + places[code % 8] * 4ULL;
    if (layout.order == TSR_UNSPLIT)
        return code / per_word * 32 + code % per_word * layout.bits;
    return code * layout.bits;
}

static const uint32_t *packed(tsr_scope *sc, const uint8_t *codes, tsr_shape shape,
                              tsr_bit_layout layout)
{
    tsr_shape stored = tsr_bits_shape(layout, shape, TSR_I32);
    uint32_t *words = TSR_ARRAY(sc, uint32_t, tsr_shape_count(stored));
    for (uint64_t i = 0; i < tsr_shape_count(shape); i++) {
        unsigned code = codes[i] ^ (layout.order == TSR_INT8 ? 0x80 : 0);
        for (unsigned k = 0; k < layout.bits; k++) {
            uint64_t at[] = {i / shape.dims[1], i % shape.dims[1]},
                     bit = first_bit(layout, at[!layout.down]) + k;
            at[!layout.down] = bit / 32;
            words[at[layout.transposed] * stored.dims[1] + at[!layout.transposed]] |=
                (code >> k & 1) << bit % 32;
        }
    }
    return words;
}

static tsr_bit_layout random_layout(uint64_t *seed, unsigned bits, bool to_write)
{
    tsr_bit_layout layout = {bits, .down = below(seed, 2), .transposed = below(seed, 2)};
    if (below(seed, 2))
        return layout;
    if (bits == 4)
        layout.order = to_write || below(seed, 2) ? TSR_EVENS_FIRST : TSR_HIGH_FIRST;
    else if (!to_write)
        layout.order = bits == 8 ? TSR_INT8 : TSR_UNSPLIT;
    return layout.order == TSR_INT8 ? (tsr_bit_layout){8, .order = TSR_INT8} : layout;
}

static void codes_are_unpacked_and_repacked(tsr_scope *sc)
{
    for (uint64_t round = 0, seed = 1; round < 600; round++) {
        tsr_scope *tmp = tsr_scope_child(sc);
        unsigned bits = round % 3 ? 1 + (unsigned)below(&seed, 8) : 4;
        tsr_shape shape = TSR_MATRIX(1 + below(&seed, 40), 1 + below(&seed, 110));
        const uint8_t *codes = random_codes(tmp, &seed, tsr_shape_count(shape), bits);
        tsr_bit_layout from = random_layout(&seed, bits, false),
                       to = random_layout(&seed, bits, true);
        const tsr_tensor *words =
                             tsr_tensor_memory(tmp, TSR_I32, tsr_bits_shape(from, shape, TSR_I32),
                                               packed(tmp, codes, shape, from)),
                         *unpacked = tsr_bits_unpack(tmp, words, from, shape);
        assert_reads_as(tmp, &seed, unpacked, codes);
        assert_reads_as(tmp, &seed, tsr_bits_pack(tmp, unpacked, to),
                        packed(tmp, codes, shape, to));
        tsr_scope_free(tmp);
    }
}

static void groups_are_decoded(tsr_scope *sc)
{
    enum { ZEROS, G_IDX, OFFSETS, TABLE, SYMMETRIC, KINDS };
    for (uint64_t round = 0, seed = 2; round < 400; round++) {
        tsr_scope *tmp = tsr_scope_child(sc);
        uint64_t kind = round % KINDS, rows = 1 + below(&seed, 5), columns = 1 + below(&seed, 150),
                 size = 1 + below(&seed, 40), groups = tsr_ceil_div(columns, size);
        tsr_shape grid = TSR_MATRIX(rows, groups);
        const uint8_t *codes = random_codes(tmp, &seed, rows * columns, 4),
                      *zeros = random_codes(tmp, &seed, rows * groups, 4);
        const float *scales = random_floats(tmp, &seed, rows * groups),
                    *offsets = random_floats(tmp, &seed, rows * groups),
                    *table = random_floats(tmp, &seed, 16);
        int32_t *g_idx = TSR_ARRAY(tmp, int32_t, columns);
        for (uint64_t i = 0; i < columns; i++)
            g_idx[i] =
                (int32_t)(kind == G_IDX && !below(&seed, 9) ? below(&seed, groups) : i / size);

        float *wanted = TSR_ARRAY(tmp, float, rows *columns);
        for (uint64_t i = 0; i < rows * columns; i++) {
            uint64_t group = i / columns * groups + (uint64_t)g_idx[i % columns];
            int zero = kind == OFFSETS ? 0 : kind == SYMMETRIC ? 8 : zeros[group];
            wanted[i] =
                scales[group] * (kind == TABLE ? table[codes[i]] : (float)(codes[i] - zero));
            if (kind == OFFSETS)
                wanted[i] += offsets[group];
        }
        tsr_grouped g = {tsr_tensor_memory(tmp, TSR_U8, TSR_MATRIX(rows, columns), codes), 4, size,
                         .scales = tsr_tensor_memory(tmp, TSR_F32, grid, scales)};
        g.zeros = kind <= G_IDX ? tsr_tensor_memory(tmp, TSR_U8, grid, zeros) : NULL;
        g.g_idx =
            kind == G_IDX ? tsr_tensor_memory(tmp, TSR_I32, TSR_VECTOR(columns), g_idx) : NULL;
        g.offsets = kind == OFFSETS ? tsr_tensor_memory(tmp, TSR_F32, grid, offsets) : NULL;
        g.table = kind == TABLE ? tsr_tensor_memory(tmp, TSR_F32, TSR_VECTOR(16), table) : NULL;
        assert_reads_as(tmp, &seed, tsr_grouped_values(tmp, &g), wanted);
        tsr_scope_free(tmp);
    }
}

static void mxfp4_experts_are_decoded(tsr_scope *sc)
{
    static const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    for (uint64_t round = 0, seed = 4; round < 40; round++) {
        tsr_scope *tmp = tsr_scope_child(sc);
        uint64_t experts = 1 + below(&seed, 3), outputs = 1 + below(&seed, 45),
                 groups = 1 + below(&seed, 3), inputs = 32 * groups,
                 count = experts * outputs * inputs;
        const uint8_t *bytes = random_codes(tmp, &seed, count / 2, 8),
                      *scales = random_codes(tmp, &seed, count / 32, 7);
        float *wanted = TSR_ARRAY(tmp, float, count);
        for (uint64_t i = 0; i < count; i++) {
            uint64_t expert = i / inputs / outputs, output = i / inputs % outputs;
            unsigned code = bytes[i / 2] >> i % 2 * 4;
            float value = ldexpf(magnitudes[code & 7], scales[i / 32] - 127);
            wanted[(expert * inputs + i % inputs) * outputs + output] = code & 8 ? -value : value;
        }
        tsr_model *model = tsr_model_new(tmp, "");
        model->quantizer = tsr_json_parse(tmp, NULL, tsr_bytes_of("{\"quant_method\": \"mxfp4\"}"),
                                          json_type_object);
        tsr_table_add(
            tmp, &model->tensors, "up_blocks",
            tsr_tensor_memory(tmp, TSR_U8, (tsr_shape){4, {experts, outputs, groups, 16}}, bytes));
        tsr_table_add(
            tmp, &model->tensors, "up_scales",
            tsr_tensor_memory(tmp, TSR_U8, (tsr_shape){3, {experts, outputs, groups}}, scales));
        tsr_weights_collapse(tmp, model);
        assert_reads_as(tmp, &seed, tsr_table_get(&model->tensors, "up"), wanted);
        tsr_scope_free(tmp);
    }
}

/* One has several bands, and more of them are read in turn than a thread keeps. */
static void transposes_are_read_in_bands(tsr_scope *sc)
{
    enum { MATRICES = 20 };
    const tsr_tensor *transposes[MATRICES];
    float *wanted[MATRICES];
    uint64_t seed = 3;
    for (size_t k = 0; k < MATRICES; k++) {
        uint64_t rows = 1 + below(&seed, 70), columns = k ? 1 + below(&seed, 70) : 3500;
        const float *values = random_floats(sc, &seed, rows * columns);
        wanted[k] = TSR_ARRAY(sc, float, rows *columns);
        for (uint64_t i = 0; i < rows * columns; i++)
            wanted[k][i % columns * rows + i / columns] = values[i];
        const char *path =
            write_file(sc, temporary_folder(sc), "matrix",
                       (tsr_bytes){(const uint8_t *)values, rows * columns * sizeof *values});
        transposes[k] =
            tsr_tensor_transpose(sc, tsr_tensor_view(sc, TSR_F32, TSR_MATRIX(rows, columns),
                                                     tsr_file_open(sc, path), 0, NULL));
    }
    for (size_t turn = 0; turn < 100; turn++) {
        size_t k = turn % 5 ? below(&seed, MATRICES) : 0;
        assert_reads_as(sc, &seed, transposes[k], wanted[k]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(codes_are_unpacked_and_repacked), SCOPED(groups_are_decoded),
        SCOPED(mxfp4_experts_are_decoded), SCOPED(transposes_are_read_in_bands)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
