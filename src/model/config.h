/* A model's config. Keys are asked for as Llama's config spells them in transformers 4; the config
 * itself keeps the spelling that it came with. */
#ifndef TSR_MODEL_CONFIG_H
#define TSR_MODEL_CONFIG_H

#include "model/model.h"

/* The object that has the decoder's keys: a known wrapper's text_config, or else the config. All
 * below read and change that one. */
tsr_json *tsr_decoder_config(const tsr_model *model);

/* The value that transformers would use: the config's, or else the family's default. */
tsr_json *tsr_config_get(const tsr_model *model, const char *key);
uint64_t tsr_config_count(const tsr_model *model, const char *key, uint64_t fallback);
double tsr_config_real(const tsr_model *model, const char *key, double fallback);
bool tsr_config_flag(const tsr_model *model, const char *key);

/* Whether the config itself gives a value. */
bool tsr_config_has(const tsr_model *model, const char *key);

/* Whether the family's config class has the key among those that matter. This is for carrying
 * settings to and from other formats; what they mean is for model/arch.h to say. */
bool tsr_config_has_default(const tsr_model *model, const char *key);

/* The key as this model's config.json spells it, for messages. */
const char *tsr_config_key(const tsr_model *model, const char *key);

/* The reverse: the key that is asked for, from any of the family's names for it. */
const char *tsr_config_usual_key(const tsr_model *model, const char *key);

/* A model without tensors whose config is this one's text_config, not a copy; NULL if it has none.
 */
tsr_model *tsr_config_text_part(tsr_scope *sc, const tsr_model *model);

/* And the rest: the same model, but of no family if its family's keys are in that part. */
tsr_model tsr_config_outer_part(const tsr_model *model);

/* How RoPE is scaled, as a new object: its rope_type and that type's fields, with the original
 * length and the factor filled in where transformers derives them. NULL if it is not scaled. The
 * local one is Gemma 3's second, of its layers with a window (config_rope.c). */
tsr_json *tsr_config_rope_scaling(tsr_scope *sc, const tsr_model *model);
tsr_json *tsr_config_local_rope_scaling(tsr_scope *sc, const tsr_model *model);

/* Where only a share of a head is rotated, or of its frequencies used: that share; or else 1. */
double tsr_config_rope_share(const tsr_model *model);

/* How many of a head's channels RoPE rotates, whether it does so in this layer, and
 * that as a list of 1 or 0 for each layer. */
uint64_t tsr_config_rope_channels(const tsr_model *model);
bool tsr_config_layer_rotates(const tsr_model *model, uint64_t layer);
tsr_json *tsr_config_rotating_layers(tsr_scope *sc, const tsr_model *model);

/* "hidden_act", or the family's key for the same. */
const char *tsr_config_activation_key(const tsr_model *model);

/* Whether a token attends only to those before it. */
bool tsr_config_is_causal(const tsr_model *model);

/* The attention window, or 0: as the config sets it, for one layer, and for any layer that has it.
 */
uint64_t tsr_config_window(const tsr_model *model);
uint64_t tsr_config_layer_window(const tsr_model *model, uint64_t layer);
uint64_t tsr_config_window_in_use(const tsr_model *model);

/* What layer_types calls a layer with the window: "sliding_attention", unless it is chunked. */
const char *tsr_config_window_type(const tsr_model *model);

/* Whether a layer's type is that, as listed or as the family derives it; and that or
 * "full_attention" for each layer. */
bool tsr_config_layer_slides(const tsr_model *model, uint64_t layer);
tsr_json *tsr_config_layer_types(tsr_scope *sc, const tsr_model *model);

/* Leaves the config alone if it already says so. */
void tsr_config_set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value);
void tsr_config_set_count(tsr_scope *sc, tsr_model *model, const char *key, uint64_t value);
void tsr_config_set_dtype(tsr_scope *sc, tsr_model *model, tsr_dtype dtype);

/* Makes this class the only one of the architectures, in a config or among settings. */
void tsr_config_name_class(tsr_scope *sc, tsr_json *config, const char *name);

/* Sets model_type and architectures to the family's. */
void tsr_config_name_family(tsr_scope *sc, tsr_model *model);

/* Adds the older spelling of whatever transformers 4 would otherwise get wrong in silence. */
void tsr_config_make_portable(tsr_scope *sc, tsr_model *model);

/* Warns of a key that another overrules. */
void tsr_config_warn_of_conflicts(tsr_scope *sc, const tsr_model *model);

/* ---- The user's settings (config_settings.c) ------------------------------------------------ */

/* Sets what was asked for, and warns of what has no effect. A key may reach into objects:
 * "rope_scaling.factor". */
void tsr_config_apply(tsr_scope *sc, tsr_model *model, const tsr_json *settings);

/* Before that, notes the settings that the config agrees with already. */
void tsr_config_note_repeats(tsr_scope *sc, const tsr_model *model, const tsr_json *settings);

/* ---- What transformers 5 refuses (config_strict.c) ------------------------------------------ */

/* Whether the family's config class holds the key to a type. */
bool tsr_config_is_field(const tsr_model *model, const char *key);

/* Reports all that it would refuse in the source's own config.json. */
void tsr_config_diagnose(tsr_scope *sc, const tsr_model *model);

/* For writing a config.json: mends what can be mended, fails on the rest, and makes it portable. */
bool tsr_config_make_loadable(tsr_scope *sc, tsr_model *model);

/* ---- Layers, in any family (stacks.c) ------------------------------------------------------- */

/* The key under which a config has its number of blocks, or NULL. */
const char *tsr_layer_count_key(const tsr_json *config);

/* How many layers that predict further tokens the config says there are. */
uint64_t tsr_prediction_layer_count(const tsr_json *config);

/* Whether those of a stack's layers that follow the `counted` ones, up to `stored`, are such. */
bool tsr_are_prediction_layers(const tsr_model *model, const tsr_json *config, uint64_t counted,
                               uint64_t stored);

/* The language model's blocks, by its config or else by the tensors' names; 0 if neither says. */
uint64_t tsr_model_layer_count(tsr_scope *sc, const tsr_model *model);

/* ---- Dimensions (dims.c) -------------------------------------------------------------------- */

/* Fills model->dims from the config. */
bool tsr_dims_read(tsr_scope *sc, tsr_model *model);
uint64_t tsr_dims_width(const tsr_dims *dims, tsr_axis axis);

/* Those dims, which are the model's or a cut's, as they apply to a tensor's layer. */
tsr_dims tsr_dims_for(const tsr_model *model, const tsr_dims *dims, tsr_tensor_id id);

/* The config key whose value, times *unit, is the axis's width. NULL if it is a sum. */
const char *tsr_axis_key(const tsr_model *model, tsr_axis axis, uint64_t *unit);

/* The axes that the family gives a tensor, and how many. 0 where it says nothing of the shape, as
 * for a scale or packed integer weights. */
size_t tsr_tensor_id_axes(const tsr_model *model, tsr_tensor_id id, const tsr_tensor *t,
                          tsr_axis *axes);

/* The shape that those come to under `dims`. */
tsr_shape tsr_tensor_id_shape(const tsr_model *model, const tsr_dims *dims, tsr_tensor_id id,
                              const tsr_tensor *t);

/* What the tensors themselves say: the first width seen of each axis, or 0. */
typedef struct {
    uint64_t widths[TSR_AXIS_COUNT];
    uint64_t layers, experts; /* the highest number in a name, plus one */
} tsr_observed_dims;

tsr_observed_dims tsr_model_observed_dims(const tsr_model *model);

/* ---- Completing (infer.c) ------------------------------------------------------------------- */

/* What the user adds to a source. Any may be NULL. */
typedef struct {
    const tsr_model *like;
    const tsr_json *settings;
    const char *tokenizer; /* which is to replace the source's */
    bool like_is_source;   /* `like` is this very model's config, as Tonsor embedded it */
    bool inspect_only;     /* side files that would have to be made are not wanted */
    bool converting;       /* so advice to convert it is not wanted */
} tsr_hints;

/* Takes a config.json at its word, but for the settings. */
void tsr_config_adopt(tsr_scope *sc, tsr_model *model, tsr_json *config, const tsr_hints *hints);

/* Builds the config of a source that has none. From weakest to strongest: `assumed`, which is
 * warned of where it is used; the --like config; the `facts` that the source carries; the shapes;
 * the settings. Sets model->config_missing if that is not enough. The family must be set. */
bool tsr_config_infer(tsr_scope *sc, tsr_model *model, const tsr_json *assumed,
                      const tsr_json *facts, const tsr_hints *hints);

/* Whether the shapes of a model like this one tell its sizes. Otherwise its config serves as it is.
 */
bool tsr_config_is_inferable(const tsr_model *model);

/* Gives a source that has no config the --like model's, if there is one, with the settings. */
void tsr_config_borrow(tsr_scope *sc, tsr_model *model, const tsr_hints *hints);

/* The family whose modules match the most tensors, the first of equals; NULL unless it matches an
 * embedding and something in a block. */
const tsr_family *tsr_family_guess(const tsr_table *tensors);

/* Adds the head size and RoPE base that a stored rotary buffer implies to `facts`. */
bool tsr_facts_from_rotary(tsr_scope *sc, const tsr_model *model, const tsr_hints *hints,
                           tsr_json *facts);

#endif
