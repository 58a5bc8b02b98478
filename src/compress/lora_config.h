/* PEFT's adapter_config.json, as far as it bears on a merge. */
#ifndef TSR_COMPRESS_LORA_CONFIG_H
#define TSR_COMPRESS_LORA_CONFIG_H

#include "base/json.h"

typedef struct {
    const char *path;
    const tsr_json *json;
    const struct tsr_lora_pattern *ranks, *alphas; /* each ends with the default */
    bool rslora, dora, transposed, keep_tied;
} tsr_lora_config;

/* Refuses, by name, every setting that would make the merge something other than W + scale * B A,
 * and every one that is set and unknown. */
const tsr_lora_config *tsr_lora_config_read(tsr_scope *sc, const char *path);

/* A `module` is named as in the base model: "model.layers.0.mlp.up_proj". */
uint64_t tsr_lora_rank(const tsr_lora_config *config, const char *module);
float tsr_lora_scale(const tsr_lora_config *config, const char *module);

/* The key that keeps PEFT from adapting the module, or NULL. */
const char *tsr_lora_excluding_key(tsr_scope *sc, const tsr_lora_config *config,
                                   const char *module);

/* Whether a tensor lies in one of the modules_to_save. */
bool tsr_lora_is_own_copy(tsr_scope *sc, const tsr_lora_config *config, const char *name);

#endif
