/* The canonical model: a config in Hugging Face's keys, and tensors under its names and in its row
 * order. Every layout is read into this and written from it, and every edit is made to it. */
#ifndef TSR_MODEL_MODEL_H
#define TSR_MODEL_MODEL_H

#include "container/container.h"
#include "model/family.h"
#include "tensor/encoded.h"

/* From `experts` on, a size is 0 unless some module has it. */
typedef struct tsr_dims {
    uint64_t layers, hidden, heads, kv_heads, head_dim, ffn, vocab, positions;
    uint64_t experts, expert_ffn, shared_experts, shared_ffn, dense_ffn;
    uint64_t embedding, first_position, ple, ple_vocab;
    struct {
        uint64_t q_rank, kv_rank, plain_dim, v_dim; /* head_dim is of the rotated channels alone */
    } mla;
    struct {
        uint64_t key_heads, value_heads, key_dim, value_dim, taps;
    } delta;
} tsr_dims;

typedef struct tsr_model {
    const tsr_family *family;   /* NULL: all that is known is names and shapes */
    const tsr_wrapper *wrapper; /* around that family, or NULL */
    tsr_json *config;           /* never NULL */
    tsr_json *defaults;         /* the family's */
    tsr_dims dims;              /* of the config, as of the last check */
    uint64_t predictors;        /* stored layers after those, which predict further tokens */
    const char *prefix;         /* the family's or the wrapper's; "" for a bare base model */
    tsr_table tensors;          /* a tied head may be there or not */
    tsr_table files;            /* the side files, by name; config.json as it was found */

    /* What the source cannot determine, and the flags that would; NULL if the config is whole. */
    const char *config_missing, *config_missing_fix;

    /* What only the bytes can tell, left for tsr_model_dedup_weights. */
    bool maybe_tied;
    uint64_t least_kv_heads; /* 0, or the fewest that may be left once repeats are removed */

    /* How its weights are quantised, beyond what the config says (model/quantized.h). */
    const tsr_json *quantizer;   /* the settings, if only a side file has them */
    const char *unknown_packing; /* the setting that keeps Tonsor from decoding them, or NULL */
    bool requantized;            /* they are no longer as the side files describe them */

    /* Where it came from. */
    const char *path, *layout;
    const struct tsr_naming *naming; /* how the source spells its tensors; NULL: as here */
    TSR_VEC(const tsr_container *) containers;
    const struct tsr_inventory *inventory; /* what lies at and under the source, or NULL */
    tsr_table opened;   /* its tensors before the parts of weights were collapsed, if any were */
    tsr_table stubs;    /* its files of which only the header is at hand, by path */
    tsr_strings inputs; /* other paths that were read for it, and must not be written over */
    bool own_config;    /* the source has a config.json of its own */
    bool like_config;   /* or it started from the --like model's */
    bool incomplete;    /* some of its files did not open, so an absent tensor is not reported */
    bool new_tokenizer; /* the user replaced it */
    tsr_json *params;   /* Meta's params.json */
    uint64_t ranks;     /* Meta's model-parallel size */
    bool embedding_split_by_columns;
} tsr_model;

tsr_model *tsr_model_new(tsr_scope *sc, const char *path);

/* A model that can be edited without changing this one. The tensors are shared. */
tsr_model *tsr_model_copy(tsr_scope *sc, const tsr_model *model);

/* Keeps whatever `other` was read from safe from being replaced when `model` is saved. */
void tsr_model_add_inputs(tsr_scope *sc, tsr_model *model, const tsr_model *other);

/* Sets the family (which may be NULL), its defaults, and the prefix that the tensors have. */
void tsr_model_set_family(tsr_scope *sc, tsr_model *model, const tsr_family *family);

/* The same from a model_type, which may be a wrapper's, or unknown. */
void tsr_model_set_type(tsr_scope *sc, tsr_model *model, const char *model_type);

/* What a name stands for. The spec is NULL if the model has no family, and for the tensors of a
 * tower or of a prediction layer, which count as outside the blocks. */
tsr_tensor_id tsr_model_identify(const tsr_model *model, const char *name);

/* The reverse: the name for a spec, group, layer, expert and suffix. */
const char *tsr_model_name(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id);

/* The id of a role's weight. The spec is NULL if the family, or that layer, lacks the role. */
tsr_tensor_id tsr_model_role(const tsr_model *model, tsr_role role, uint64_t layer);

/* The same for TSR_ROUTER, whose name may depend on the form that the experts have. */
tsr_tensor_id tsr_model_router(tsr_scope *sc, const tsr_model *model, uint64_t layer);
const tsr_tensor *tsr_model_get(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id);
void tsr_model_put(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, const tsr_tensor *tensor);

/* The weight of a role outside the blocks, such as the head; NULL unless it is stored. */
const tsr_tensor *tsr_model_outer(tsr_scope *sc, const tsr_model *model, tsr_role role);

bool tsr_layer_has_experts(const tsr_model *model, uint64_t layer);

/* Which of TSR_GROUP_DENSE, TSR_GROUP_EXPERTS and TSR_GROUP_STACKED is the layer's MLP. */
tsr_group tsr_model_mlp_group(tsr_scope *sc, const tsr_model *model, uint64_t layer);

/* The groups of modules that make up a block; returns how many. */
size_t tsr_model_block_groups(tsr_scope *sc, const tsr_model *model, uint64_t layer,
                              tsr_group groups[TSR_GROUP_COUNT]);

/* Whether the layer has the module, provided that it has its group. */
bool tsr_module_is_in(const tsr_model *model, const tsr_module_spec *spec, uint64_t layer);
bool tsr_module_has_bias(const tsr_model *model, const tsr_module_spec *spec);

/* What is added to a tensor's stored values before they are used. */
float tsr_gain_offset(const tsr_model *model, tsr_tensor_id id);

/* The token embedding, a matrix: the family's, or else the tallest under a usual name. NULL if none
 * is known. */
const tsr_entry *tsr_model_embedding(const tsr_model *model);

bool tsr_model_is_tied(const tsr_model *model);

/* The first of the config's architectures, or NULL. */
tsr_json *tsr_model_class(const tsr_model *model);

/* Whether the architecture ends in a language-model head, rather than a classifier or nothing. */
bool tsr_model_wants_head(const tsr_model *model);

/* Counts a tied weight once, and neither scales nor derived buffers. */
uint64_t tsr_model_parameters(tsr_scope *sc, const tsr_model *model);

/* The wide float type that holds most of the bytes, quantised weights aside; or TSR_NO_DTYPE. */
tsr_dtype tsr_model_dtype(const tsr_model *model);

/* For messages: the config's model_type, or "of an unknown family". */
const char *tsr_model_type(const tsr_model *model);

/* The first file's safetensors metadata, or NULL. */
const tsr_json *tsr_model_metadata(const tsr_model *model);

/* Reports model->config_missing at the given severity. Returns whether the config is whole. */
bool tsr_model_require_config(tsr_scope *sc, const tsr_model *model, tsr_severity severity);

/* ---- Checking (check.c) --------------------------------------------------------------------- */

/* Reads the dims from the config and checks the tensors against them. Reports every fault. */
bool tsr_model_check(tsr_scope *sc, tsr_model *model);

/* Its part for the shapes, which a packed weight has only once its parts are collapsed. */
bool tsr_model_check_shapes(tsr_scope *sc, const tsr_model *model);

/* Its part for a model of no known family (stacks.c). */
bool tsr_model_check_stacks(tsr_scope *sc, const tsr_model *model);

/* ---- Copies (copies.c) ---------------------------------------------------------------------- */

/* Stores a tied head under its own name as well, or only as the embedding. */
void tsr_model_materialize_head(tsr_scope *sc, tsr_model *model);
void tsr_model_omit_tied_head(tsr_scope *sc, tsr_model *model);

/* Removes the buffers that loaders compute for themselves, such as GPT-2's causal masks. */
void tsr_model_omit_buffers(tsr_scope *sc, tsr_model *model);

/* The same for a model of no known family, as far as its names allow. */
void tsr_model_omit_second_names(tsr_scope *sc, tsr_model *model);

/* Compares bytes to find whether the head is the embedding and whether KV heads are repeats, and
 * removes the repeats. With `sample_only`, for a dry run, few bytes are compared. */
bool tsr_model_dedup_weights(tsr_scope *sc, tsr_model *model, bool sample_only);

/* Repeats each KV head, for a multiple of the present count; the model then computes the same. For
 * a divisor, keeps the first head of each run. */
void tsr_model_set_kv_heads(tsr_scope *sc, tsr_model *model, uint64_t kv_heads);

#endif
