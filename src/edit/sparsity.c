/* One pass over the weights. Each chunk becomes a byte for each element, 1 unless it is zero, and
 * those are added up eight at a time. */
#include "edit/sparsity.h"

#include <stdatomic.h>

#include "base/checked.h"
#include "base/context.h"
#include "layout/naming.h"
#include "model/quantized.h"
#include "tensor/chunks.h"

enum { RUN = 8, HALF_RUN = 4, BATCH = 64, BAND_COLUMNS = 32 << 10 };

/* ---- Counting ------------------------------------------------------------------------------- */

/* Bit n of a set is on once a run with n values that are not zero has been seen. */
typedef struct {
    uint64_t kept;
    unsigned set_of_4, set_of_8;
} run_counts;

typedef struct {
    size_t index;    /* in the model */
    bool is_matrix;  /* otherwise runs mean nothing */
    bool transposed; /* runs go down the columns */
    _Atomic uint64_t kept;
    atomic_uint set_of_4, set_of_8;
} counter;

/* Inlined with constants for `count` and `bytes`, this becomes vector code. */
static inline __attribute__((always_inline)) void mark_each(uint8_t *restrict nonzero,
                                                            const void *restrict in, size_t count,
                                                            size_t bytes, uint64_t mask)
{
    for (size_t i = 0; i < count; i++)
        nonzero[i] = bytes == 1   ? (((const uint8_t *)in)[i] & (uint8_t)mask) != 0
                     : bytes == 2 ? (((const uint16_t *)in)[i] & (uint16_t)mask) != 0
                     : bytes == 4 ? (((const uint32_t *)in)[i] & (uint32_t)mask) != 0
                                  : (((const uint64_t *)in)[i] & mask) != 0;
}

static bool read_nonzero(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                         uint8_t *nonzero)
{
    /* The FNUZ types have no -0.0: that code is their NaN. */
    size_t bytes = tsr_element_bytes(t), at = 0;
    bool signed_zero = tsr_dtypes[t->dtype].class == TSR_FLOAT && t->dtype != TSR_F8_E4M3FNUZ &&
                       t->dtype != TSR_F8_E5M2FNUZ;
    uint64_t mask = UINT64_MAX >> (64 - 8 * bytes + signed_zero);
    char *in = tsr_scratch(sc, count * bytes);
    bool ok = tsr_tensor_read(sc, t, first, count, in);
    for (; ok && bytes <= 4 && at + BATCH <= count; at += BATCH) {
        if (bytes == 1)
            mark_each(nonzero + at, in + at, BATCH, 1, mask);
        else if (bytes == 2)
            mark_each(nonzero + at, in + at * 2, BATCH, 2, mask);
        else
            mark_each(nonzero + at, in + at * 4, BATCH, 4, mask);
    }
    if (ok)
        mark_each(nonzero + at, in + at * bytes, count - at, bytes, mask);
    tsr_scratch_release(sc, in);
    return ok;
}

/* Multiplying by 0x01010101 adds four flags up in the top byte. */
static inline void count_run(run_counts *t, const uint8_t *nonzero, size_t count)
{
    uint32_t halves[2] = {0};
    memcpy(halves, nonzero, count);
    unsigned low = halves[0] * 0x01010101 >> 24, high = halves[1] * 0x01010101 >> 24;
    t->kept += low + high;
    t->set_of_4 |= 1U << low | 1U << high;
    t->set_of_8 |= 1U << (low + high);
}

static void count_line(run_counts *total, const uint8_t *nonzero, size_t count)
{
    run_counts t = *total;
    for (; count >= RUN; count -= RUN, nonzero += RUN)
        count_run(&t, nonzero, RUN);
    count_run(&t, nonzero, count);
    *total = t;
}

/* A chunk counts the runs that end in it. */
static bool count_along_rows(tsr_scope *sc, tsr_chunk chunk, uint64_t columns, run_counts *t)
{
    uint64_t first = chunk.first, end = first + chunk.count;
    first -= first % columns % RUN;
    end -= end % columns % RUN;
    uint8_t *nonzero = tsr_scratch(sc, end - first);
    bool ok = read_nonzero(sc, chunk.tensor, first, end - first, nonzero);
    for (uint64_t at = first, count; ok && at < end; at += count) {
        count = tsr_min(end - at, columns - at % columns);
        count_line(t, nonzero + (at - first), count);
    }
    tsr_scratch_release(sc, nonzero);
    return ok;
}

/* A chunk counts the bands of RUN rows that start in it. The rows of a stack's matrices follow each
 * other. */
static bool count_along_columns(tsr_scope *sc, tsr_chunk chunk, run_counts *t)
{
    const tsr_shape *shape = &chunk.tensor->shape;
    uint64_t columns = shape->dims[shape->rank - 1], rows = chunk.tensor->count / columns;
    uint8_t(*nonzero)[BAND_COLUMNS] = tsr_scratch(sc, RUN * sizeof *nonzero);
    bool ok = true;
    for (uint64_t row = tsr_ceil_div(chunk.first, RUN * columns) * RUN;
         ok && row * columns < chunk.first + chunk.count; row += RUN) {
        size_t height = tsr_min(RUN, rows - row);
        for (uint64_t column = 0; ok && column < columns; column += BAND_COLUMNS) {
            size_t width = tsr_min(BAND_COLUMNS, columns - column);
            for (size_t i = 0; ok && i < height; i++)
                ok =
                    read_nonzero(sc, chunk.tensor, (row + i) * columns + column, width, nonzero[i]);
            for (size_t at = 0; ok && at < width; at++) {
                uint8_t run[RUN] = {0};
                for (size_t i = 0; i < height; i++)
                    run[i] = nonzero[i][at];
                count_run(t, run, RUN);
            }
        }
    }
    tsr_scratch_release(sc, nonzero);
    return ok;
}

static bool count_chunk(tsr_scope *sc, void *arg, tsr_chunk chunk)
{
    counter *c = (counter *)arg + chunk.index;
    const tsr_shape *shape = &chunk.tensor->shape;
    uint64_t columns = c->is_matrix ? shape->dims[shape->rank - 1] : chunk.tensor->count;
    run_counts t = {0};
    if (!(c->transposed ? count_along_columns(sc, chunk, &t)
                        : count_along_rows(sc, chunk, columns, &t)))
        return false;
    atomic_fetch_add(&c->kept, t.kept);
    atomic_fetch_or(&c->set_of_4, t.set_of_4);
    atomic_fetch_or(&c->set_of_8, t.set_of_8);
    return true;
}

static unsigned highest(unsigned set)
{
    return set > 1 ? 1 + highest(set >> 1) : 0;
}

/* ---- What is counted ------------------------------------------------------------------------ */

static bool in_block(const char *name)
{
    return tsr_block_name_length(name, NULL) != 0;
}

/* LLM-Drop counts the rotary buffers that a file under Hugging Face's names stores. It never sees
 * the causal masks, which are half zeros. */
static bool is_counted(const tsr_model *model, const tsr_entry *entry)
{
    return entry->tensor->count && tsr_tensor_can_cast(entry->tensor) &&
           !tsr_is_scale(entry->name) &&
           (!tsr_is_derived_buffer(entry->name) ||
            (!model->naming && strstr(entry->name, "rotary_emb.")));
}

/* The matrices that pruning methods thin out: not the routers. */
static void classify(const tsr_model *model, const tsr_entry *entry, counter *c)
{
    tsr_tensor_id id = tsr_model_identify(model, entry->name);
    tsr_shape shape = entry->tensor->shape;
    if (!in_block(entry->name) || tsr_is_derived_buffer(entry->name) ||
        (id.spec ? !tsr_is_block_linear(id) || tsr_equal(id.suffix, "bias") || shape.rank < 2
                 : shape.rank != 2 || tsr_match_any(entry->name, "*.gate.weight *.router.*")))
        return;
    bool transposed = tsr_is_transposed(id);
    uint64_t inputs = shape.dims[shape.rank - 1 - transposed];
    c->is_matrix = inputs >= RUN && !(transposed && shape.rank > 2 && inputs % RUN);
    c->transposed = c->is_matrix && transposed;
}

const tsr_zeros *tsr_zeros_count(tsr_scope *sc, const tsr_model *model, bool everything)
{
    counter *counters = TSR_ARRAY(sc, counter, model->tensors.count);
    tsr_tensors tensors = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        if (!is_counted(model, entry) || !(everything || in_block(entry->name)))
            continue;
        counters[tensors.count].index = i;
        classify(model, entry, &counters[tensors.count]);
        TSR_PUSH(sc, &tensors, entry->tensor);
    }
    tsr_progress_start(sc, "counting zeros", tsr_tensors_bytes(&tensors));
    if (!tsr_for_each_chunk(sc, &tensors, count_chunk, counters))
        return NULL;
    tsr_zeros *counts = TSR_ARRAY(sc, tsr_zeros, model->tensors.count);
    for (size_t i = 0; i < tensors.count; i++) {
        counter *c = &counters[i];
        counts[c->index] = (tsr_zeros){.zeros = tensors.at[i]->count - c->kept,
                                       .elements = tensors.at[i]->count,
                                       .has_matrix = c->is_matrix,
                                       .most_of_4 = c->is_matrix ? highest(c->set_of_4) : 0,
                                       .most_of_8 = c->is_matrix ? highest(c->set_of_8) : 0};
    }
    return counts;
}

/* ---- Summing up ----------------------------------------------------------------------------- */

static void add(tsr_zeros *sum, tsr_zeros count)
{
    sum->zeros += count.zeros;
    sum->elements += count.elements;
    sum->has_matrix |= count.has_matrix;
    sum->most_of_4 = (unsigned)tsr_max(sum->most_of_4, count.most_of_4);
    sum->most_of_8 = (unsigned)tsr_max(sum->most_of_8, count.most_of_8);
}

tsr_zeros tsr_zeros_in_blocks(const tsr_model *model, const tsr_zeros *counts,
                              const tsr_table *only)
{
    tsr_zeros sum = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *name = model->tensors.at[i].name;
        if (in_block(name) && (!only || tsr_table_get(only, name)))
            add(&sum, counts[i]);
    }
    return sum;
}

tsr_json *tsr_zeros_share(tsr_scope *sc, tsr_zeros count)
{
    return count.elements ? tsr_json_real(sc, (double)count.zeros / (double)count.elements) : NULL;
}

/* 2:4 implies 4:8, and is the one that hardware wants. */
const char *tsr_zeros_pattern(tsr_scope *sc, tsr_zeros count)
{
    if (!count.has_matrix || count.zeros == count.elements)
        return NULL;
    if (count.most_of_4 < HALF_RUN)
        return tsr_format(sc, "%u:%d", HALF_RUN - count.most_of_4, HALF_RUN);
    return count.most_of_8 < RUN ? tsr_format(sc, "%u:%d", RUN - count.most_of_8, RUN) : NULL;
}

static tsr_json *list_count(tsr_scope *sc, tsr_json *list, const char *name, tsr_zeros count)
{
    tsr_json *json = tsr_json_push(sc, list, tsr_json_object(sc));
    tsr_json_set_text(sc, json, "name", name);
    tsr_json_set(sc, json, "sparsity", tsr_zeros_share(sc, count));
    tsr_json_set_count(sc, json, "zeros", count.zeros);
    tsr_json_set_count(sc, json, "elements", count.elements);
    tsr_json_set_text(sc, json, "pattern", tsr_zeros_pattern(sc, count));
    return json;
}

static tsr_json *list_layers(tsr_scope *sc, const tsr_model *model, const tsr_zeros *counts)
{
    tsr_zeros *sums = TSR_ARRAY(sc, tsr_zeros, model->tensors.count);
    tsr_strings blocks = {0};
    tsr_map indices = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *name = tsr_stored_name(sc, model, model->tensors.at[i].name);
        size_t length = tsr_block_name_length(name, NULL);
        if (!length || !counts[i].elements)
            continue;
        size_t index =
            tsr_map_add(sc, &indices, (tsr_bytes){(const uint8_t *)name, length}, blocks.count);
        if (index == blocks.count)
            TSR_PUSH(sc, &blocks, tsr_substring(sc, name, length));
        add(&sums[index], counts[i]);
    }
    tsr_sort(&blocks);
    tsr_json *list = tsr_json_array(sc);
    TSR_EACH(const char *, block, &blocks) {
        uint64_t layer;
        const char *name = tsr_substring(sc, *block, tsr_block_name_length(*block, &layer) - 1);
        tsr_zeros sum = sums[tsr_map_get(&indices, tsr_bytes_of(*block))];
        tsr_json_set_count(sc, list_count(sc, list, name, sum), "layer", layer);
    }
    return list;
}

bool tsr_sparsity_describe(tsr_scope *sc, tsr_model *model, tsr_json *report)
{
    if (!tsr_model_require_values(sc, model, "count zeros"))
        return false;
    if (model->least_kv_heads && !tsr_model_dedup_weights(sc, model, false))
        return false;
    const tsr_zeros *counts = tsr_zeros_count(sc, model, true);
    if (!counts)
        return false;
    tsr_zeros overall = tsr_zeros_in_blocks(model, counts, NULL);
    if (!overall.elements)
        tsr_warn(sc, "no-blocks", model->path,
                 "no name has a block's number, as layers.0. does, so there is no overall "
                 "sparsity, only each tensor's");
    tsr_json_set(sc, report, "sparsity", tsr_zeros_share(sc, overall));
    tsr_json_set_text(sc, report, "sparsity_pattern", tsr_zeros_pattern(sc, overall));
    tsr_json_set(sc, report, "sparsity_by_layer", list_layers(sc, model, counts));
    tsr_json *list = tsr_json_set(sc, report, "sparsity_by_tensor", tsr_json_array(sc));
    for (size_t i = 0; i < model->tensors.count; i++)
        if (counts[i].elements)
            list_count(sc, list, tsr_stored_name(sc, model, model->tensors.at[i].name), counts[i]);
    return true;
}

void tsr_explain_zeros(tsr_scope *sc, const tsr_model *model, double sparsity, const char *pattern)
{
    tsr_note(sc, "no-smaller", NULL,
             "%.1f%% of the blocks' weights are zeros, which take as much room as other values, so "
             "the output is no smaller for them%s" TSR_FIX
             "to shrink it, remove blocks or widths (`tonsor drop`, `tonsor shear`)%s; zeros also "
             "compress, with zstd for one",
             100 * sparsity,
             tsr_equal(pattern, "2:4") ? ", though GPUs with 2:4 kernels can run it faster"
                                       : ", and no faster",
             tsr_model_has_codes(model) ? "" : " or store fewer bits (--dtype)");
}
