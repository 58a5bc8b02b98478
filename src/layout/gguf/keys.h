/* What the files about an architecture's keys share. Here a key is without the architecture's name
 * in front: "attention.head_count". */
#ifndef TSR_LAYOUT_GGUF_KEYS_H
#define TSR_LAYOUT_GGUF_KEYS_H

#include "layout/gguf/gguf.h"

/* A model on its way to a file's keys. Whatever sets some fails at what they cannot say. */
typedef struct {
    tsr_scope *sc;
    const tsr_architecture *architecture;
    const tsr_model *model;
    const tsr_arch *arch;
    tsr_gguf *keys;
    tsr_table *stored; /* gets the tensors that stand for settings */
} tsr_gguf_writing;

/* The keys that only one architecture, or a few, have. Either function may be NULL. */
typedef struct tsr_gguf_own_keys {
    const char *names; /* of those that `write` sets or leaves out */

    /* Comes last, and may change the usual keys. */
    bool (*write)(const tsr_gguf_writing *w);

    /* Comes first, when there is only the family. It changes those of the plain keys that do not
     * mean what they usually do. */
    void (*read)(tsr_gguf_reading *r);
} tsr_gguf_own_keys;

extern const tsr_gguf_own_keys tsr_gguf_latent_keys, tsr_gguf_delta_keys, tsr_gguf_gemma4_keys,
    tsr_gguf_baichuan_keys, tsr_gguf_cohere2_keys, tsr_gguf_glm4moe_keys, tsr_gguf_llama4_keys,
    tsr_gguf_mistral3_keys, tsr_gguf_phi2_keys, tsr_gguf_qwen3vl_keys;

/* ---- For all of them (plain_config.c, config.c) ---------------------------------------------- */

/* What follows "architecture." in a file's key, or NULL. */
const char *tsr_gguf_key_under(const char *architecture, const char *key);

/* A key as a plain config has it: "attention_head_count". */
const char *tsr_gguf_plain_name(tsr_scope *sc, const char *key);

/* Of a plain key. A list with the same value for every layer is as good as that value. */
tsr_json *tsr_gguf_reading_value(tsr_gguf_reading *r, const char *name);
uint64_t tsr_gguf_reading_count(tsr_gguf_reading *r, const char *name, uint64_t fallback);

/* By block_count, but no more than a model can have. */
uint64_t tsr_gguf_reading_layers(tsr_gguf_reading *r);

/* Sets a list of 32-bit integers, or of flags. */
void tsr_gguf_set_list(const tsr_gguf_writing *w, const char *key, tsr_gguf_type type,
                       const uint64_t *values, size_t count);

/* ---- The keys that many have ----------------------------------------------------------------- */

/* periods.c */
void tsr_gguf_windows_read(tsr_gguf_reading *r);
bool tsr_gguf_windows_write(const tsr_gguf_writing *w);

/* Gives the model layer_types whose every Nth is full_attention; in a period of 0, none is. */
void tsr_gguf_set_layer_types(tsr_gguf_reading *r, const char *others, uint64_t period);

/* That N, or 0 if there is none up to the number of blocks. */
uint64_t tsr_gguf_period(const tsr_model *model);

/* Fails, saying so. */
bool tsr_gguf_lacks_period(tsr_scope *sc, const tsr_model *model, uint64_t usual);

/* routing.c */
#define TSR_GGUF_LEADING_KEYS "leading_dense_block_count expert_shared_count expert_weights_scale"
#define TSR_GGUF_ROUTING_KEYS                                                                      \
    "expert_weights_norm expert_gating_func expert_group_count expert_group_used_count"
bool tsr_gguf_routes_by_sigmoid(tsr_gguf_reading *r);
void tsr_gguf_routing_read(tsr_gguf_reading *r);
bool tsr_gguf_routing_write(const tsr_gguf_writing *w);

/* rope.c */
bool tsr_gguf_rope_read(tsr_gguf_reading *r);
bool tsr_gguf_rope_write(const tsr_gguf_writing *w);

/* What YaRN adds to 1 for its usual amplitude, by the plain keys; 0 if they ask for no YaRN. */
double tsr_gguf_yarn_growth(const tsr_gguf_reading *r);

#endif
