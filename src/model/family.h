/* Model families, as tables. A module spec gives a module's role, its Hugging Face name and what
 * each axis of its weight measures; checking, inferring, resharding and cutting all read the same
 * specs. */
#ifndef TSR_MODEL_FAMILY_H
#define TSR_MODEL_FAMILY_H

#include "base/str.h"

struct tsr_arch;
struct tsr_dims;
struct tsr_model;

typedef bool tsr_layer_test(const struct tsr_model *model, uint64_t layer);

typedef enum {
    TSR_NO_ROLE,
    TSR_EMBEDDING,
    TSR_POSITIONS,
    TSR_PROJECT_IN, /* from an embedding that is narrower than the hidden states */
    TSR_FINAL_NORM,
    TSR_PROJECT_OUT,
    TSR_HEAD,

    TSR_ATTN_NORM,
    TSR_Q,
    TSR_K,
    TSR_V,
    TSR_QKV,
    TSR_Q_NORM,
    TSR_K_NORM,
    TSR_SINKS,
    TSR_ATTN_OUT,
    TSR_ATTN_OUT_NORM,

    /* Latent attention. Without the first three, TSR_Q makes the queries. */
    TSR_Q_DOWN,
    TSR_Q_LATENT_NORM,
    TSR_Q_UP,
    TSR_KV_DOWN,
    TSR_KV_LATENT_NORM,
    TSR_KV_UP,

    /* Linear attention by the gated delta rule. Its inputs come from four matrices, or from two. */
    TSR_DELTA_QKV,
    TSR_DELTA_Z,
    TSR_DELTA_B,
    TSR_DELTA_A,
    TSR_DELTA_QKVZ,
    TSR_DELTA_BA,
    TSR_DELTA_CONV,
    TSR_DELTA_A_LOG,
    TSR_DELTA_DT_BIAS,
    TSR_DELTA_NORM,

    TSR_MLP_NORM,
    TSR_GATE,
    TSR_UP,
    TSR_GATE_UP,
    TSR_DOWN,
    TSR_MLP_OUT_NORM,

    TSR_ROUTER,
    TSR_ROUTER_NORM,
    TSR_ROUTER_BIAS,   /* is added to the scores, only to choose by */
    TSR_EXPERT_SCALES, /* multiply the weights of the chosen */
    TSR_EXPERT_GATE,
    TSR_EXPERT_UP,
    TSR_EXPERT_DOWN,
    TSR_STACKED_GATE_UP,
    TSR_STACKED_DOWN,
    TSR_SHARED_GATE,
    TSR_SHARED_UP,
    TSR_SHARED_DOWN,
    TSR_SHARED_ROUTER, /* one logit, whose sigmoid is the shared expert's weight */

    /* Where a block has both a dense MLP and experts. */
    TSR_DENSE_OUT_NORM,
    TSR_EXPERTS_NORM,
    TSR_EXPERTS_OUT_NORM,

    /* Per-layer embeddings. The first three lie outside the blocks, and have a slice for each. */
    TSR_PLE_EMBEDDING,
    TSR_PLE_PROJECTION,
    TSR_PLE_NORM,
    TSR_PLE_GATE,
    TSR_PLE_OUT,
    TSR_PLE_OUT_NORM,

    TSR_BLOCK_SCALE, /* of the hidden states that leave the block */
    TSR_ROLE_COUNT,
} tsr_role;

/* tsr_dims_width says what each comes to. */
typedef enum {
    TSR_NO_AXIS,
    TSR_AXIS_HIDDEN,
    TSR_AXIS_VOCAB,
    TSR_AXIS_POSITIONS,
    TSR_AXIS_EMBEDDING,
    TSR_AXIS_ONE,

    TSR_AXIS_HEAD,  /* the channels of one head */
    TSR_AXIS_HEADS, /* one for each query head */
    TSR_AXIS_Q,     /* the channels of all query heads */
    TSR_AXIS_Q_2,   /* each head's query, then its gate */
    TSR_AXIS_KV,    /* of all KV heads */
    TSR_AXIS_QKV,   /* queries, keys and values together */

    TSR_AXIS_Q_LATENT,
    TSR_AXIS_KV_LATENT,
    TSR_AXIS_KV_LATENT_ROPE, /* that, then the rotated part of the key, which all heads share */
    TSR_AXIS_MLA_Q,          /* each head's plain channels, then its rotated ones */
    TSR_AXIS_MLA_KV,         /* each head's plain channels, then its value */
    TSR_AXIS_MLA_V,

    TSR_AXIS_DELTA_HEAD, /* the channels of one value head */
    TSR_AXIS_DELTA_HEADS,
    TSR_AXIS_DELTA_HEADS_2,
    TSR_AXIS_DELTA_V,
    TSR_AXIS_DELTA_QKV,
    TSR_AXIS_DELTA_QKVZ,
    TSR_AXIS_DELTA_TAPS,

    TSR_AXIS_FFN,
    TSR_AXIS_FFN_2,     /* gate and up */
    TSR_AXIS_DENSE_FFN, /* where TSR_AXIS_FFN is the experts' */
    TSR_AXIS_EXPERTS,
    TSR_AXIS_EXPERT_FFN,
    TSR_AXIS_EXPERT_FFN_2,
    TSR_AXIS_SHARED_FFN,
    TSR_AXIS_SHARED_EXPERTS_FFN, /* of one MLP that is as wide as several experts */

    TSR_AXIS_PLE,
    TSR_AXIS_PLE_LAYERS, /* that for each layer in turn */
    TSR_AXIS_PLE_VOCAB,
    TSR_AXIS_COUNT,
} tsr_axis;

typedef struct {
    tsr_role role;
    const char *name; /* under the model's prefix or the block's; '#' is the expert's number */
    tsr_axis axes[3];
    const char *bias; /* NULL: it has none; "": it has one; otherwise the config key that says */
    tsr_layer_test *is_in; /* where the config gives it to only some layers, or to none */
    bool is_bare;          /* is a parameter by itself: "NAME" and "NAME_bias", with no ".weight" */
    bool transposed;       /* its matrices are [in, out] */
} tsr_module_spec;

/* A family has a list of modules for each group that it uses. A block's MLP is its norms plus
 * either the dense group or a mixture: the router, experts in one of their two forms, and any
 * shared ones. */
typedef enum {
    TSR_GROUP_OUTER,
    TSR_GROUP_ATTN,
    TSR_GROUP_MLP_NORMS,
    TSR_GROUP_DENSE,
    TSR_GROUP_ROUTER,
    TSR_GROUP_EXPERTS,
    TSR_GROUP_STACKED,
    TSR_GROUP_SHARED,
    TSR_GROUP_BLOCK, /* what stays as long as either attention or the MLP does */
    TSR_GROUP_COUNT,
} tsr_group;

static inline bool tsr_group_is_routed(tsr_group group)
{
    return group == TSR_GROUP_EXPERTS || group == TSR_GROUP_STACKED;
}

/* A config key that a family spells in a way of its own. */
typedef struct {
    const char *key, *own;
    const char *alias; /* outranks `own` where a config has it; may be NULL */
} tsr_key_alias;

/* Each is defined in families/. Of the functions, all but `describe` may be NULL. */
typedef struct {
    const char *model_type, *architecture;
    const char *other_type; /* that a publisher gives the same architecture; may be NULL */

    /* How its tensors are stored. */
    const char *prefix; /* of all names but the head's; a bare base model leaves it out */
    const char *block;
    const tsr_module_spec *modules[TSR_GROUP_COUNT]; /* each ends with TSR_NO_ROLE */
    bool transposed;                                 /* all block matrices are GPT-2's Conv1D */
    bool qkv_by_head; /* the fused matrix has a head's query, key and value, then the next head's */
    bool interleaves_gate;   /* gate's and up's outputs alternate in the matrix that has both */
    float gain_offset;       /* norm gains are stored less this */
    uint64_t first_position; /* the row of the position embedding that position 0 has */
    bool may_be_nested;      /* under "model.language_model.", as it was in its wrapper */
    bool has_predictors;     /* layers that predict further tokens may follow its blocks */
    const char *spare;       /* patterns of modules that a layer may store, and make no use of */

    /* Where layers differ in their widths: turns the model's into one layer's. */
    void (*resize_layer)(const struct tsr_model *model, uint64_t layer, struct tsr_dims *dims);

    /* What it computes. `describe` is given the sizes, the activation, the windows, the RoPE and
     * the usual scales, and fills in the rest. */
    void (*describe)(tsr_scope *sc, const struct tsr_model *model, struct tsr_arch *arch);
    bool plain_llama; /* is one of the models that Meta's, Mistral's and Composer's code is for */
    bool ungrouped;   /* has no num_key_value_heads, whatever a config says */
    bool fixed_head_size;     /* which is the hidden size over the heads; `ungrouped` implies it */
    tsr_layer_test *is_dense; /* where only some layers have experts */
    bool stacks_floats;       /* transformers takes its experts one by one only if quantised */
    bool keeps_dense;         /* a layer with experts has its dense MLP as well */
    struct {
        bool used;
        bool partial;            /* partial_rotary_factor says how much of a head is rotated */
        bool local;              /* the layers with a window have a RoPE of their own */
        bool only_longrope;      /* and no other scaling, under Phi-3's rules for its keys */
        bool only_newer;         /* came after transformers 4, and has only rope_parameters */
        bool adjacent;           /* pairs channel 2i with 2i + 1, and not i with half + i */
        tsr_layer_test *rotates; /* where only some layers have RoPE */
    } rope;
    struct {
        bool used;
        bool switched;          /* is off unless use_sliding_window is set */
        bool listed;            /* layer_types may say which layers have it */
        bool chunked;           /* it stands still: a token sees only its own chunk */
        tsr_layer_test *slides; /* which have it otherwise, if not all */
    } window;

    /* Its config. */
    const char *defaults;             /* JSON: transformers' values for the keys that matter */
    const char *fields;               /* other keys whose type transformers checks */
    const char *nullable;             /* those of either kind that may be null, beside the usual */
    const char *ignored;              /* those that its code passes over; may be NULL */
    const char *own_code;             /* patterns of its publishers' auto_map entries, or NULL */
    bool only_own_code;               /* since transformers has no class for it */
    const char *activation_key;       /* NULL: hidden_act */
    const char *bidirectional_key;    /* a flag that turns the causal mask off; may be NULL */
    const tsr_key_alias *key_aliases; /* a NULL key ends it */
    bool heads_divide_hidden;         /* or transformers refuses it, whatever head_dim says */

    /* Adds to the model's defaults what its other files say, or its sizes imply. */
    void (*settle)(tsr_scope *sc, struct tsr_model *model);

    /* Fails if a config is at odds with itself in a way that only this family has. */
    bool (*check)(tsr_scope *sc, const struct tsr_model *model);

    /* Whether transformers' code fails on a null head_dim or sliding_window. */
    bool (*needs)(tsr_scope *sc, const struct tsr_model *model, const char *key);

    /* Before layers are renumbered, states what would otherwise be derived from their numbers. */
    void (*list_layers)(tsr_scope *sc, struct tsr_model *model);

    /* As tsr_why_needed, in model/dropped.h. */
    const char *(*why_needed)(const struct tsr_model *model, tsr_group group, uint64_t layer,
                              const bool *gone);
} tsr_family;

/* NULL past the last, and for an unknown type. */
const tsr_family *tsr_family_at(size_t index);
const tsr_family *tsr_family_named(const char *model_type);

/* How many of the first have no sizes but those that a config can be inferred with. */
size_t tsr_guessable_families(void);

/* A multimodal model: a decoder of some family, whose config is the text_config, and towers that
 * Tonsor only carries along. */
typedef struct {
    const char *model_type;
    const tsr_family *decoder;
    bool takes_any_decoder;  /* that its text_config names */
    bool may_be_flat;        /* with the decoder's keys at the top, and no text_config */
    bool is_tied;            /* unless its own tie_word_embeddings says otherwise */
    bool honours_inner_tie;  /* so it is also tied if its text_config says so */
    bool has_deepstack;      /* adds features of an image after each of its first blocks */
    const tsr_family *alone; /* that computes the same, where the decoder has no causal LM class */
} tsr_wrapper;

/* NULL for any other type. */
const tsr_wrapper *tsr_wrapper_named(const char *model_type);

/* What a tensor is to its family. */
typedef struct {
    const tsr_module_spec *spec; /* NULL if no module spec matches it */
    tsr_group group;
    bool in_block;
    uint64_t layer, expert;
    const char *suffix; /* what follows the module: "weight", "bias", "weight_scale", ... */
    const char *rest;   /* what follows the block's name, or the prefix; set even without a spec */
} tsr_tensor_id;

tsr_tensor_id tsr_family_identify(const tsr_family *family, const char *name);

/* The same for a name without its prefix. */
tsr_tensor_id tsr_family_identify_rest(const tsr_family *family, const char *rest);

static inline bool tsr_is_transposed(tsr_tensor_id id)
{
    return id.spec && id.spec->transposed;
}

/* NULL if the family has no such role, in any layer. `group` may be NULL. */
const tsr_module_spec *tsr_family_module(const tsr_family *family, tsr_role role, tsr_group *group);

size_t tsr_module_rank(const tsr_module_spec *spec);

/* Of a module's matrices; or of its vector, which has no inputs. */
tsr_axis tsr_module_outputs(const tsr_module_spec *spec);
tsr_axis tsr_module_inputs(const tsr_module_spec *spec);

/* Whether it is a linear layer of a block, or a stack of them, and no router. These are what is
 * pruned and quantised. */
bool tsr_is_block_linear(tsr_tensor_id id);

/* For a name of any family or layout: the length of its start up to the block's number and the dot
 * after it, as in "encoder.layer.3.", or 0 outside the blocks. `layer` may be NULL. */
size_t tsr_block_name_length(const char *name, uint64_t *layer);

/* The same up to the number, as in "encoder.layer.": what all the blocks of one stack share. */
size_t tsr_stack_name_length(const char *name, uint64_t *layer);

/* Patterns for the names of layers that are not the language model's. */
#define TSR_SIDE_STACKS "*vis* *audio* mtp* *.mtp*"

/* Buffers that loaders compute for themselves, such as rotary frequencies and causal masks. */
bool tsr_is_derived_buffer(const char *name);

#endif
