/* Models with sublayers that are skipped, as LLM-Drop records them: drop_attn_list and
 * drop_mlp_list in the config. Such a sublayer's tensors may be absent, zero, or (in LLM-Drop's own
 * saves) still there, in which case only custom code knows to skip them. */
#ifndef TSR_MODEL_DROPPED_H
#define TSR_MODEL_DROPPED_H

#include "model/model.h"

#define TSR_LOADER_FILE "modeling_dropped.py"

/* The config's list for the group's sublayer. */
const char *tsr_drop_key(tsr_group group);

/* For messages, to come before a layer's number: "the attention of block", say. */
const char *tsr_drop_noun(tsr_group group);

/* Whether a list of layer numbers, or of one boolean for each layer, names the layer. */
bool tsr_lists_layer(const tsr_json *list, uint64_t layer);

bool tsr_model_is_dropped(const tsr_model *model, tsr_group group, uint64_t layer);
bool tsr_model_has_dropped(const tsr_model *model);

/* Why a layer cannot do without a sublayer, or for TSR_GROUP_BLOCK cannot go, to follow "it"; NULL
 * if it can. `gone` flags the layers that lose the same. Without it, the answer is for a choice of
 * Tonsor's own, and holds whatever else goes. */
const char *tsr_why_needed(const tsr_model *model, tsr_group group, uint64_t layer,
                           const bool *gone);

/* How many of the first blocks a wrapper follows with features of an image. A decoder in GGUF,
 * whose tower is in another file, has a key for it. */
#define TSR_DEEPSTACK_KEY "n_deepstack_layers"
uint64_t tsr_deepstack_blocks(const tsr_model *model);

/* The config's key whose rule goes by the blocks' numbers and cannot be listed, or NULL. */
const char *tsr_numbering_key(const tsr_model *model);

/* The auto_map entry of the code that skips them, ours or LLM-Drop's; NULL if there is none. */
const char *tsr_dropped_loader(const tsr_model *model);
void tsr_dropped_loader_remove(tsr_scope *sc, tsr_model *model);

/* For a config that is another model's: a sublayer stays listed only if it has no tensors here. */
void tsr_dropped_keep_absent(tsr_scope *sc, tsr_model *model);

/* Gives every dropped sublayer tensors of zeros, which add nothing to the residual stream in any
 * loader, and so does away with the custom code. */
bool tsr_model_zero_dropped(tsr_scope *sc, tsr_model *model);

/* For layouts whose loaders know only whole language models: zeroes what is dropped, and fails if
 * there is no head or the model has code of its own. `title` is the layout's, as in "Meta's". */
bool tsr_model_make_whole(tsr_scope *sc, tsr_model *model, const char *title);

#endif
