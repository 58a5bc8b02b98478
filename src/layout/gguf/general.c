/* The keys that say what a file is, and take no part in running it: its name, its licence and its
 * mix of types. */
#include "layout/gguf/gguf.h"

#include "base/path.h"
#include "base/utf8.h"
#include "layout/gguf/mix.h"
#include "layout/side_files/card.h"
#include "layout/side_files/front_matter.h"

/* ---- The mix of types ----------------------------------------------------------------------- */

enum { QUANTIZATION_VERSION = 2 };

/* By llama.cpp's number, as llama-quantize names them. */
static const char *const file_types[] = {
    [0] = "F32",      [1] = "F16",      [2] = "Q4_0",       [3] = "Q4_1",    [7] = "Q8_0",
    [8] = "Q5_0",     [9] = "Q5_1",     [10] = "Q2_K",      [11] = "Q3_K_S", [12] = "Q3_K_M",
    [13] = "Q3_K_L",  [14] = "Q4_K_S",  [15] = "Q4_K_M",    [16] = "Q5_K_S", [17] = "Q5_K_M",
    [18] = "Q6_K",    [19] = "IQ2_XXS", [20] = "IQ2_XS",    [21] = "Q2_K_S", [22] = "IQ3_XS",
    [23] = "IQ3_XXS", [24] = "IQ1_S",   [25] = "IQ4_NL",    [26] = "IQ3_S",  [27] = "IQ3_M",
    [28] = "IQ2_S",   [29] = "IQ2_M",   [30] = "IQ4_XS",    [31] = "IQ1_M",  [32] = "BF16",
    [36] = "TQ1_0",   [37] = "TQ2_0",   [38] = "MXFP4_MOE", [39] = "NVFP4",  [40] = "Q1_0",
};

const char *tsr_gguf_file_type(const tsr_model *model)
{
    const tsr_gguf *keys = tsr_gguf_origin(model);
    uint64_t number = keys ? tsr_gguf_get_count(keys, "general.file_type", UINT64_MAX) : UINT64_MAX;
    const char *name = number < TSR_COUNT(file_types) ? file_types[number] : NULL;
    bool says_blocks = !tsr_is_one_of(name, "F32 F16 BF16");
    return says_blocks == (tsr_source_quantization(model) != NULL) ? name : NULL;
}

void tsr_gguf_set_file_type(tsr_scope *sc, tsr_gguf *keys, const char *name)
{
    const tsr_mix *mix = tsr_mix_named(name);
    tsr_dtype dtype = tsr_dtype_parse(name);
    name = mix ? mix->name : dtype == TSR_MXFP4 ? "MXFP4_MOE" : tsr_dtypes[dtype].name;
    for (size_t i = 0; i < TSR_COUNT(file_types); i++)
        if (file_types[i] && strcasecmp(file_types[i], name) == 0)
            tsr_gguf_set_count(sc, keys, "general.file_type", i);
    tsr_gguf_set_count(sc, keys, "general.quantization_version", QUANTIZATION_VERSION);
}

/* ---- The name and the licence --------------------------------------------------------------- */

/* Files and folders that are named for their place in a model or a run, not for the model. */
static const char nameless[] =
    "model model-#-of-# model.* pytorch_model* consolidated* latest* ep#-ba#* original mp# "
    "checkpoint checkpoints checkpoint-# checkpoint_# global_step* iter_# step_# step-# epoch_# "
    "actor huggingface snapshots";

/* The nearest part of the source's path that is a name. Links to folders are resolved, so that it
 * does not matter how the path was spelt; one to a file may lead to a nameless blob. */
static const char *source_name(tsr_scope *sc, const tsr_model *model)
{
    const char *path = model->path;
    if (!tsr_path_is_folder(path)) {
        const char *name = tsr_path_name(path), *dot = strrchr(name, '.');
        name = dot ? tsr_substring(sc, name, (size_t)(dot - name)) : name;
        if (!tsr_match_any(name, nameless))
            return name;
        path = tsr_path_parent(sc, path);
    }
    for (path = tsr_path_real(sc, path); path && path[1];) {
        const char *name = tsr_path_name(path), *repository = tsr_after(name, "models--");
        if (repository)
            return strstr(repository, "--") ? strstr(repository, "--") + 2 : repository;
        path = tsr_path_real(sc, tsr_path_parent(sc, path));
        bool is_revision = path && tsr_equal(tsr_path_name(path), "snapshots");
        if (!is_revision && !tsr_match_any(name, nameless))
            return name;
    }
    return NULL;
}

bool tsr_gguf_describe(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys)
{
    static const struct {
        const char *key, *in_card;
    } fields[] = {{"general.name", "model_name"},
                  {"general.license", "license"},
                  {"general.license.name", "license_name"},
                  {"general.license.link", "license_link"}};
    const char *name = source_name(sc, model);
    if (name && *name && tsr_is_utf8(tsr_bytes_of(name)))
        tsr_gguf_set_text(sc, keys, "general.name", name);

    const tsr_tensor *file = tsr_table_get(&model->files, TSR_CARD);
    tsr_bytes card;
    if (file && !tsr_tensor_load(sc, file, &card))
        return false;
    for (size_t i = 0; file && i < TSR_COUNT(fields); i++) {
        tsr_strings values = tsr_front_matter_get(sc, card, fields[i].in_card);
        if (values.count)
            tsr_gguf_set_text(sc, keys, fields[i].key, tsr_join(sc, &values, ","));
    }
    return true;
}
