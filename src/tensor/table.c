/* An array of entries with a hash index. */
#include "tensor/table.h"

#include "base/str.h"
#include "tensor/borrowed.h"

const tsr_tensor *tsr_table_get(const tsr_table *table, const char *name)
{
    size_t index = tsr_map_get(&table->by_name, tsr_bytes_of(name));
    return index == TSR_ABSENT ? NULL : table->at[index].tensor;
}

bool tsr_table_add(tsr_scope *sc, tsr_table *table, const char *name, const tsr_tensor *tensor)
{
    if (!tsr_map_enter(sc, &table->by_name, tsr_bytes_of(name)))
        return false;
    TSR_PUSH(sc, table, (tsr_entry){name, tensor});
    return true;
}

void tsr_table_set(tsr_scope *sc, tsr_table *table, const char *name, const tsr_tensor *tensor)
{
    if (!tsr_table_add(sc, table, name, tensor))
        table->at[tsr_map_get(&table->by_name, tsr_bytes_of(name))].tensor = tensor;
}

void tsr_table_remove(tsr_scope *sc, tsr_table *table, const char *name)
{
    if (!tsr_table_get(table, name))
        return;
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, table)
        if (!tsr_equal(entry->name, name))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
    *table = kept;
}

void tsr_table_remove_if(tsr_scope *sc, tsr_table *table, bool (*goes)(const char *name))
{
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, table)
        if (!goes(entry->name))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
    *table = kept;
}

tsr_tensors tsr_table_tensors(tsr_scope *sc, const tsr_table *table)
{
    tsr_tensors tensors = {0};
    TSR_EACH(const tsr_entry, entry, table)
        TSR_PUSH(sc, &tensors, entry->tensor);
    return tensors;
}

const size_t *tsr_table_originals(tsr_scope *sc, const tsr_table *table)
{
    size_t *originals = TSR_ARRAY(sc, size_t, table->count);
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_map seen = {0};
    for (size_t i = 0; i < table->count; i++) {
        /* Only what is stored somewhere can be tied: two blocks of zeros are two tensors. */
        const tsr_tensor *t = table->at[i].tensor, *source = t;
        while (source->input_count)
            source = source->inputs[0];
        bool is_stored = source->file || tsr_tensor_is_borrowed(source);
        originals[i] = t->count && is_stored ? tsr_map_add(tmp, &seen, tsr_tensor_key(t), i) : i;
    }
    tsr_scope_free(tmp);
    return originals;
}
