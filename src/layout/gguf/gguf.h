/* GGUF models, as llama.cpp runs them: one file, or several numbered ones, with the config and the
 * tokenizer among the keys of the first.
 *
 * A file that one of the families can describe is read into the canonical model, with its quantised
 * tensors as f32 recipes that still know their blocks. Any other keeps GGUF's names, and has its
 * keys for a config. Either way, a GGUF source written as GGUF keeps what was not changed. */
#ifndef TSR_LAYOUT_GGUF_GGUF_H
#define TSR_LAYOUT_GGUF_GGUF_H

#include "container/gguf/gguf.h"
#include "layout/layout.h"
#include "model/arch.h"

/* The key that holds the config.json of a model that Tonsor wrote. */
#define TSR_GGUF_CONFIG "tonsor.config"

/* Where the scale of attention's scores comes from. */
typedef enum {
    TSR_SCALE_USUAL,
    TSR_SCALE_DERIVED, /* from the sizes, by tsr_architecture_query_scalar */
    TSR_SCALE_STATED,  /* in a key, as Granite's three other multipliers are */
    TSR_SCALE_OWN,     /* by the architecture's own keys */
} tsr_gguf_scale;

/* Whether the weights of a token's experts are scaled to add up to 1. */
typedef enum {
    TSR_ROUTING_NORMALIZED,
    TSR_ROUTING_UNNORMALIZED,
    TSR_ROUTING_STATED, /* in a key, as are the function that scores them, and their groups */
} tsr_gguf_routing;

/* How RoPE's frequencies are shared among the three axes of an image's positions. */
typedef enum { TSR_NO_MROPE, TSR_MROPE_IN_RUNS, TSR_MROPE_INTERLEAVED } tsr_gguf_mrope;

/* How llama.cpp has the families that it computes alike. */
typedef struct {
    const char *name;
    const char *families; /* the first is the one that a file is taken for */
    tsr_activation activation;
    const char *biases;         /* the modules that may have one */
    const char *rope_tensors;   /* the kinds of RoPE scaling that it takes as tensors of factors */
    bool interleaved;           /* RoPE pairs neighbouring rows, and the family a head's halves */
    bool square_attention;      /* the heads together are as wide as the model */
    bool is_like_llama;         /* so a model that it cannot have may be written as a Llama */
    bool is_ungrouped;          /* each head has a KV head of its own */
    bool needs_head, ties_head; /* even where it is tied; even where it is not */
    uint64_t window_period;     /* unless the file says; 0: llama.cpp applies no window */
    bool optional_window;       /* there is none unless the file gives its length */
    bool always_caps;           /* it caps scores and logits, by defaults of its own if need be */
    uint64_t no_rope_period;    /* every Nth block has no RoPE; 0: all have it, or none */
    tsr_gguf_scale scale;
    uint64_t largest_layers; /* llama.cpp knows Gemma 27B by this, and scales its attention apart */
    tsr_gguf_routing routing;
    bool has_leading_dense; /* the first blocks may lack experts */
    tsr_gguf_mrope mrope;
    bool lists_layers; /* its own keys say all about windows and RoPE */
    const struct tsr_gguf_own_keys *own_keys;

    /* Its tensors, where they are not as usual. */
    const char *mlp_norm;
    bool splits_qkv, fuses_experts;
    bool tiles_heads; /* linear attention's value heads take their key heads in turn */

    /* A file that does not fit the family in every way is read as of no family, and not refused. */
    bool is_tentative;
} tsr_architecture;

/* ---- Architectures (architectures.c, periods.c) ---------------------------------------------- */

/* NULL if there is none. */
const tsr_architecture *tsr_architecture_named(const char *name);
const tsr_architecture *tsr_architecture_of(const tsr_family *family);

/* What Gemma's query_pre_attn_scalar is to llama.cpp, which has no key for it. */
uint64_t tsr_architecture_query_scalar(const tsr_architecture *architecture, const tsr_dims *dims);

/* Whether llama.cpp tells the kinds of the model's blocks by their numbers. */
bool tsr_gguf_is_periodic(const tsr_model *model);

/* Those kinds, for choosing which blocks can stay. */
typedef struct {
    const uint8_t *kinds; /* [layers] */
    bool is_fixed;        /* each place keeps its kind; or else kind 1 is in every Nth, for any N */
    uint64_t least_period;
} tsr_gguf_periods;

tsr_gguf_periods tsr_gguf_periods_of(tsr_scope *sc, const tsr_model *model);

static inline bool tsr_gguf_block_fits(const tsr_gguf_periods *p, uint64_t layer, uint64_t place,
                                       uint64_t period)
{
    return p->kinds[layer] == (p->is_fixed ? p->kinds[place] : (place + 1) % period == 0);
}

/* ---- Tensors (names.c, pieces.c, tensors.c) -------------------------------------------------- */

/* The id of the tensor with this name in GGUF, or that it is a piece of; of experts that are read
 * one by one, that of the first. */
tsr_tensor_id tsr_gguf_identify(const tsr_model *model, const char *name);

/* The reverse: one name, or those of its pieces if it is split when written. */
tsr_strings tsr_gguf_names(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id);

/* Of a matrix as GGUF has it, which is the count of its inputs. */
uint64_t tsr_gguf_row_length(const tsr_model *model, tsr_tensor_id id);

/* How many of those stay together in the file. Blocks that are made before the model is saved must
 * divide that. */
uint64_t tsr_gguf_block_run(const tsr_model *model, tsr_tensor_id id);

/* The first of the tensors that the model's family has no place for, or NULL. */
const char *tsr_gguf_first_unmapped(const tsr_model *model, const tsr_table *stored);

/* Fills the model's tensors from a file's, which are all mapped. The dims must be read. */
bool tsr_gguf_import(tsr_scope *sc, tsr_model *model, const tsr_table *stored);

/* Adds the model's tensors to `stored`, under GGUF's names and in its order, but not its dtypes. */
bool tsr_gguf_export(tsr_scope *sc, const tsr_model *model, tsr_table *stored);

/* Gives zeros to each module that the config says has a bias, and that has none. */
void tsr_gguf_add_biases(tsr_scope *sc, tsr_model *model);

/* ---- The config (plain_config.c, config.c) --------------------------------------------------- */

/* The keys about the model itself as JSON: "llama.attention.head_count" is "attention_head_count",
 * and the model_type "gguf/llama". NULL on failure. */
tsr_json *tsr_gguf_plain_config(tsr_scope *sc, const char *path, const tsr_gguf *keys);

/* The reverse: the source's keys, as a model without a family now has them. */
bool tsr_gguf_plain_keys(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys);

/* A file's keys on their way to a family's config. */
typedef struct {
    tsr_scope *sc;
    const tsr_architecture *architecture;
    tsr_json *plain; /* a copy, which may be changed */
    const tsr_table *stored;
    tsr_model *model;
    tsr_json *scaling;    /* fields of the RoPE scaling that only this architecture has, or NULL */
    uint64_t pooling;     /* llama.cpp's number for it, or 0 */
    bool has_config;      /* Tonsor embedded one */
    const char *obstacle; /* what the file has and no config can say, or NULL */
} tsr_gguf_reading;

/* Sets the model's family, config and dims, or else the obstacle. */
bool tsr_gguf_config_read(tsr_gguf_reading *r);

/* Sets the architecture's keys, and adds the tensors that stand for RoPE settings. */
bool tsr_gguf_config_write(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys,
                           tsr_table *stored);

/* Whether it is for tsr_gguf_config_write to set this key or to leave it out. */
bool tsr_gguf_config_owns(const tsr_architecture *architecture, const char *key);

#define TSR_ROPE_TENSORS "rope_freqs.weight rope_factors_long.weight rope_factors_short.weight"

/* ---- Embedding models (pooling.c) ------------------------------------------------------------ */

/* Sets the pooling, or else the obstacle. */
void tsr_gguf_pooling_read(tsr_gguf_reading *r);

/* Gives the model the files with which sentence-transformers pools in that way. */
bool tsr_gguf_modules_add(tsr_scope *sc, tsr_model *model, uint64_t pooling);

/* Whether it has such files. */
bool tsr_model_embeds(const tsr_model *model);

/* Sets the keys for them; fails at any module that llama.cpp lacks. */
bool tsr_gguf_pooling_write(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys);

/* ---- The tokenizer (tokens.c) ---------------------------------------------------------------- */

/* Gives the model its tokenizer's files and token ids, or warns why not. */
void tsr_gguf_tokens_read(tsr_scope *sc, tsr_model *model, const tsr_hints *hints);

/* Whether the tokenizer's keys in the model's source are still the ones to write. */
bool tsr_gguf_tokens_stand(const tsr_model *model);

/* Sets them where they are not, and applies --instruct and --chat-template. */
bool tsr_gguf_tokens_write(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                           tsr_gguf *keys);

/* As tokenizer_config.json has them: one as text, or several as a list. NULL if there is none. */
tsr_json *tsr_gguf_chat_templates(tsr_scope *sc, const tsr_gguf *keys);

/* ---- What a file is (general.c) -------------------------------------------------------------- */

/* llama.cpp's name for the source's mix of types, such as "Q4_K_M". NULL if the source is not GGUF,
 * does not say, or has no blocks where it says that it has or the reverse. */
const char *tsr_gguf_file_type(const tsr_model *model);

/* For a file that is mostly of the dtype of that name, or is that mix. */
void tsr_gguf_set_file_type(tsr_scope *sc, tsr_gguf *keys, const char *name);

/* Sets the name and the licence, from the model card and the source's path. */
bool tsr_gguf_describe(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys);

/* ---- Reading (read.c) ------------------------------------------------------------------------ */

void tsr_gguf_find(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found);

/* Makes a model of the one GGUF file that it has open, and of the rest of that file's set. */
bool tsr_gguf_model_read(tsr_scope *sc, tsr_model *model, const tsr_hints *hints);

/* The keys of the file that the model came from; NULL if that was not GGUF. */
const tsr_gguf *tsr_gguf_origin(const tsr_model *model);

/* The tensors as those files have them. */
tsr_table tsr_gguf_stored(tsr_scope *sc, const tsr_model *model);

/* Their main type of block or, for any other source, the config's quant_method; or NULL. */
const char *tsr_source_quantization(const tsr_model *model);

/* ---- To another layout (export.c) ------------------------------------------------------------ */

/* Readies a model from GGUF for another layout; `retyped` if the user has chosen a dtype. */
bool tsr_gguf_prepare_for_layout(tsr_scope *sc, tsr_model *model, const tsr_layout *layout,
                                 bool retyped);

/* ---- The tensors' types (types.c) ------------------------------------------------------------ */

/* The type in which each of the model's tensors would be written, in their order, or TSR_NO_DTYPE
 * for "as it is". The model has a family. Nothing is read or reported.
 *
 * Blocks that are not a GGUF source's own are written as they are, whatever this says. The experts
 * of one stack must then share a type. */
tsr_dtype *tsr_gguf_types(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options);

/* For the layout: only blocks may stay quantised. */
tsr_choose_fn tsr_gguf_choose;

/* Gives the exported tensors their types, and sets the keys that say how they were chosen. */
bool tsr_gguf_apply_types(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                          tsr_table *stored, tsr_gguf *keys);

/* ---- Writing (decoder.c, recast.c, write.c)----------------------------------------------------
 */

/* Fails, saying that the model's architecture in llama.cpp cannot have `what`. */
bool tsr_gguf_cannot_have(tsr_scope *sc, const tsr_model *model, const char *what);
bool tsr_gguf_cannot_have_setting(tsr_scope *sc, const tsr_model *model, const char *key);

/* For the decoder of Qwen's multimodal models, the family that computes the same on text and has a
 * causal class in transformers; any other as it is. */
const tsr_family *tsr_gguf_causal_family(const tsr_family *family);

/* Removes the buffers and the spare tensors, which the file will not have. */
void tsr_gguf_omit_unwritten(tsr_scope *sc, tsr_model *model);

/* Leaves only the language model, without any towers or layers that predict further tokens. Fails
 * if llama.cpp has no architecture for its family. */
bool tsr_gguf_keep_decoder(tsr_scope *sc, tsr_model *model);

/* Whether it could be written as the Llama that computes the same, with no matrix fused; and
 * whether it is. */
bool tsr_gguf_may_become_llama(const tsr_model *model);
bool tsr_gguf_becomes_llama(const tsr_model *model);

/* The one part of the next that multiplies weights, for whoever quantises them to do first.
 * `written` is the sizes that the file will have. Does nothing but for some Gemmas, and
 * Baichuan 2. */
bool tsr_gguf_fold_scales(tsr_scope *sc, tsr_model *model, const tsr_dims *written);

/* Makes the model one that llama.cpp computes, without changing what that is; or fails. */
bool tsr_gguf_recast(tsr_scope *sc, tsr_model *model);

/* Recasts a model that the layout has accepted, and gives the file's tensors in their types, with
 * the keys that describe those. */
bool tsr_gguf_translate(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                        tsr_gguf *keys, tsr_table *stored);

#endif
