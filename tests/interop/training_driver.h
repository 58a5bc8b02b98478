/* What the programs here that take gradients have in common. */
#ifndef TESTS_INTEROP_TRAINING_DRIVER_H
#define TESTS_INTEROP_TRAINING_DRIVER_H

#include "base/path.h"
#include "driver.h"
#include "train/trainer.h"

static tsr_sequences windows_of(tsr_scope *sc, const tsr_json *request)
{
    const tsr_json *all = tsr_json_get(request, "tokens");
    size_t count = tsr_json_count(all), length = tsr_json_get_count(request, "length", 1);
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, count);
    for (size_t i = 0; i < count; i++)
        tokens[i] = (uint32_t)json_object_get_int(tsr_json_at(all, i));
    return (tsr_sequences){tokens, count / length, .length = length};
}

static bool write_all(tsr_scope *sc, tsr_masters *masters, const char *path)
{
    tsr_file *file = tsr_scratch_file(sc, tsr_temporary_folder());
    tsr_masters_finish_gradients(masters);
    if (!file || !tsr_masters_write(sc, masters, file, true))
        return false;
    tsr_table gradients = tsr_masters_view(sc, masters, file);
    FILE *out = fopen(path, "wb");
    bool ok = out;
    TSR_EACH(const tsr_entry, entry, &gradients) {
        tsr_bytes bytes;
        ok = ok && tsr_tensor_load(sc, entry->tensor, &bytes) &&
             fprintf(out, "%s %zu\n", entry->name, bytes.size) > 0 &&
             fwrite(bytes.at, bytes.size, 1, out) == 1;
    }
    return out && fclose(out) == 0 && ok;
}

#endif
