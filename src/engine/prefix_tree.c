/* Laying sequences out as a prefix tree. */
#include "engine/prefix_tree.h"

#include "base/checked.h"

void tsr_prefix_tree_add(tsr_scope *sc, tsr_prefix_tree *tree, const uint32_t *tokens,
                         size_t length)
{
    size_t shared = 0;
    while (shared < tsr_min(length, tree->path.count) &&
           tree->tokens.at[tree->path.at[shared]] == tokens[shared])
        shared++;
    if (shared == length)
        return;
    if (tree->cannot_go_back && shared < tree->path.count)
        shared = 0;
    TSR_PUSH(sc, &tree->segments,
             (tsr_segment){tree->tokens.count, length - shared, .position = shared});
    tree->longest = tsr_max(tree->longest, length);
    tree->path.count = shared;
    for (size_t position = shared; position < length; position++) {
        TSR_PUSH(sc, &tree->path, (uint32_t)tree->tokens.count);
        TSR_PUSH(sc, &tree->tokens, tokens[position]);
    }
}

tsr_batches tsr_prefix_tree_batches(tsr_scope *sc, const tsr_backend *be,
                                    const tsr_prefix_tree *tree)
{
    size_t count = tsr_ceil_div(tree->tokens.count, be->batch_rows);
    tsr_batch *batches = TSR_ARRAY(sc, tsr_batch, count);
    tsr_segment *piece = TSR_ARRAY(sc, tsr_segment, tree->segments.count + count);
    TSR_EACH(const tsr_segment, segment, &tree->segments) {
        for (size_t done = 0; done < segment->rows; done += piece++->rows) {
            size_t row = segment->first_row + done;
            tsr_batch *batch = &batches[row / be->batch_rows];
            if (!batch->rows)
                *batch = (tsr_batch){.first = row, .segments.at = piece, .shares_cache = true};
            *piece = (tsr_segment){batch->rows,
                                   tsr_min(segment->rows - done, be->batch_rows - batch->rows),
                                   segment->position + done, .capacity = tree->longest};
            batch->rows += piece->rows;
            batch->segments.count++;
        }
    }
    return (tsr_batches){batches, count};
}
