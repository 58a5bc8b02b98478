/* Tensors by name, in the order they were added. A zeroed table is empty; names are borrowed. */
#ifndef TSR_TENSOR_TABLE_H
#define TSR_TENSOR_TABLE_H

#include "base/map.h"
#include "tensor/tensor.h"

typedef struct {
    const char *name;
    const tsr_tensor *tensor;
} tsr_entry;

typedef struct {
    tsr_entry *at;
    size_t count, capacity;
    tsr_map by_name;
} tsr_table;

const tsr_tensor *tsr_table_get(const tsr_table *table, const char *name);

/* Returns false, and changes nothing, if the name is taken. */
bool tsr_table_add(tsr_scope *sc, tsr_table *table, const char *name, const tsr_tensor *tensor);

/* Adds or replaces. */
void tsr_table_set(tsr_scope *sc, tsr_table *table, const char *name, const tsr_tensor *tensor);
void tsr_table_remove(tsr_scope *sc, tsr_table *table, const char *name);
void tsr_table_remove_if(tsr_scope *sc, tsr_table *table, bool (*goes)(const char *name));

/* Without their names. */
tsr_tensors tsr_table_tensors(tsr_scope *sc, const tsr_table *table);

/* For each entry, the index of the first entry that is the same stored tensor: its own, unless it
 * is a second name. */
const size_t *tsr_table_originals(tsr_scope *sc, const tsr_table *table);

#endif
