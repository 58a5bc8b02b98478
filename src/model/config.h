/* A model's config. Keys are asked for as Llama's config spells them in transformers 4; the config
 * itself keeps the spelling that it came with. */
#ifndef TSR_MODEL_CONFIG_H
#define TSR_MODEL_CONFIG_H

#include "model/model.h"

/* The value that transformers would use: the config's, or else the family's default. */
tsr_json *tsr_config_get(const tsr_model *model, const char *key);
uint64_t tsr_config_count(const tsr_model *model, const char *key, uint64_t fallback);
double tsr_config_real(const tsr_model *model, const char *key, double fallback);
bool tsr_config_flag(const tsr_model *model, const char *key);

/* Whether the config itself gives a value. */
bool tsr_config_has(const tsr_model *model, const char *key);

/* The key as this model's config.json spells it, for messages. */
const char *tsr_config_key(const tsr_model *model, const char *key);

/* How RoPE is scaled, in one form: its rope_type and that type's fields. NULL if it is not. */
tsr_json *tsr_config_rope_scaling(tsr_scope *sc, const tsr_model *model);

/* The attention window that some layer uses, or 0. */
uint64_t tsr_config_window(const tsr_model *model);

/* "sliding_attention" or "full_attention" for each layer, as listed or as the family derives it. */
tsr_json *tsr_config_layer_types(tsr_scope *sc, const tsr_model *model);

/* Leaves the config alone if it already says so. */
void tsr_config_set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value);
void tsr_config_set_count(tsr_scope *sc, tsr_model *model, const char *key, uint64_t value);
void tsr_config_set_dtype(tsr_scope *sc, tsr_model *model, tsr_dtype dtype);

/* Makes this class the only one of the architectures, in a config or among settings. */
void tsr_config_name_class(tsr_scope *sc, tsr_json *config, const char *name);

/* Sets model_type and architectures to the family's. */
void tsr_config_name_family(tsr_scope *sc, tsr_model *model);

/* Sets what the user asked for. A key may reach into an object: "rope_scaling.factor". */
void tsr_config_apply(tsr_scope *sc, tsr_model *model, const tsr_json *settings);

/* Adds the older spelling of whatever transformers 4 would otherwise get wrong in silence. */
void tsr_config_make_portable(tsr_scope *sc, tsr_model *model);

/* ---- Dimensions (dims.c) -------------------------------------------------------------------- */

/* Fills model->dims from the config. */
bool tsr_dims_read(tsr_scope *sc, tsr_model *model);
uint64_t tsr_dims_width(const tsr_dims *dims, tsr_axis axis);

/* The config key whose value, times *unit, is the axis's width. NULL for TSR_AXIS_QKV. */
const char *tsr_axis_key(const tsr_model *model, tsr_axis axis, uint64_t *unit);

/* The axes that the family gives a tensor, and how many. 0 where it says nothing of the shape, as
 * for a scale or packed integer weights. */
size_t tsr_place_axes(const tsr_model *model, tsr_place place, const tsr_tensor *t, tsr_axis *axes);

/* What the tensors themselves say: the first width seen of each axis, or 0. */
typedef struct {
    uint64_t widths[TSR_AXIS_COUNT];
    uint64_t layers, experts; /* the highest number in a name, plus one */
} tsr_survey;

tsr_survey tsr_model_survey(const tsr_model *model);

/* ---- Completing (infer.c) ------------------------------------------------------------------- */

/* What the user adds to a source. Either may be NULL. */
typedef struct {
    const tsr_model *like;
    const tsr_json *settings;
    bool like_is_source; /* `like` is this very model's config, as Tonsor embedded it */
    bool skim;           /* side files that would have to be made are not wanted */
    bool converting;     /* so advice to convert it is not wanted */
} tsr_hints;

/* Takes a config.json at its word, but for the settings. */
void tsr_config_adopt(tsr_scope *sc, tsr_model *model, tsr_json *config, const tsr_hints *hints);

/* Builds the config of a source that has none. From weakest to strongest: `assumed`, which is
 * warned of where it is used; the lender's config; the `facts` that the source carries; the shapes;
 * the settings. Sets model->lack if that is not enough. The family must be set. */
bool tsr_config_infer(tsr_scope *sc, tsr_model *model, const tsr_json *assumed,
                      const tsr_json *facts, const tsr_hints *hints);

/* The family whose rows claim the most tensors, the first of equals; NULL unless it claims an
 * embedding and something in a block. */
const tsr_family *tsr_family_guess(const tsr_table *tensors);

/* Adds the head size and RoPE base that a stored rotary buffer implies to `facts`. */
bool tsr_facts_from_rotary(tsr_scope *sc, const tsr_model *model, const tsr_hints *hints,
                           tsr_json *facts);

#endif
