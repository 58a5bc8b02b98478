/* qwen3next, qwen35 and qwen35moe, whose linear attention has the keys of a state-space model. */
#include "layout/gguf/keys.h"

enum { USUAL_INTERVAL = 4 };

static bool write_keys(const tsr_gguf_writing *w)
{
    tsr_scope *sc = w->sc;
    const tsr_dims *d = &w->model->dims;
    uint64_t interval = tsr_gguf_period(w->model);
    if (!interval)
        return tsr_gguf_lacks_period(sc, w->model, USUAL_INTERVAL);
    if (interval == 1)
        return tsr_gguf_cannot_have(sc, w->model, "only blocks with full attention");
    if (d->delta.key_dim != d->delta.value_dim)
        return tsr_gguf_cannot_have(
            sc, w->model, "a linear_key_head_dim that differs from its linear_value_head_dim");
    tsr_gguf_set_count(sc, w->keys, "full_attention_interval", interval);
    tsr_gguf_set_count(sc, w->keys, "ssm.conv_kernel", d->delta.taps);
    tsr_gguf_set_count(sc, w->keys, "ssm.state_size", d->delta.key_dim);
    tsr_gguf_set_count(sc, w->keys, "ssm.group_count", d->delta.key_heads);
    tsr_gguf_set_count(sc, w->keys, "ssm.time_step_rank", d->delta.value_heads);
    tsr_gguf_set_count(sc, w->keys, "ssm.inner_size", tsr_dims_width(d, TSR_AXIS_DELTA_V));
    return true;
}

static void read_keys(tsr_gguf_reading *r)
{
    static const struct {
        const char *name, *config_key;
    } sizes[] = {{"ssm_conv_kernel", "linear_conv_kernel_dim"},
                 {"ssm_state_size", "linear_key_head_dim"},
                 {"ssm_state_size", "linear_value_head_dim"},
                 {"ssm_group_count", "linear_num_key_heads"},
                 {"ssm_time_step_rank", "linear_num_value_heads"}};
    for (size_t i = 0; i < TSR_COUNT(sizes); i++)
        tsr_config_set_count(r->sc, r->model, sizes[i].config_key,
                             tsr_gguf_reading_count(r, sizes[i].name, 0));
    tsr_gguf_set_layer_types(r, "linear_attention",
                             tsr_gguf_reading_count(r, "full_attention_interval", USUAL_INTERVAL));
}

const tsr_gguf_own_keys tsr_gguf_delta_keys = {
    "full_attention_interval ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank "
    "ssm.inner_size",
    write_keys, read_keys};
