/* The architectures that have only a key or a rule of their own. */
#include "layout/gguf/keys.h"

#include "base/context.h"
#include "model/dropped.h"

/* ---- baichuan ------------------------------------------------------------------------------- */

/* llama.cpp gives ALiBi to this many blocks, RoPE to 32, and no positions to any other number. One
 * with RoPE is written as a Llama. */
enum { ALIBI_LAYERS = 40 };

static bool write_baichuan(const tsr_gguf_writing *w)
{
    return w->model->dims.layers == ALIBI_LAYERS ||
           tsr_fail(
               w->sc, "cannot-express", w->model->path,
               "llama.cpp's baichuan has ALiBi only with %d blocks, and this model has %" PRIu64
                   TSR_FIX "keep the numbering with --attn and --mlp",
               ALIBI_LAYERS, w->model->dims.layers);
}

/* The head's rows have their length already. */
static void read_baichuan(tsr_gguf_reading *r)
{
    if (tsr_gguf_reading_layers(r) != ALIBI_LAYERS)
        r->obstacle = "no ALiBi";
    tsr_config_set(r->sc, r->model, "alibi", tsr_json_bool(r->sc, true));
    tsr_config_set(r->sc, r->model, "norm_head", tsr_json_bool(r->sc, false));
}

const tsr_gguf_own_keys tsr_gguf_baichuan_keys = {"", write_baichuan, read_baichuan};

/* ---- cohere2 -------------------------------------------------------------------------------- */

/* To llama.cpp, a scale of 0 is none. */
static bool write_cohere2(const tsr_gguf_writing *w)
{
    tsr_gguf_set_real(w->sc, w->keys, "logit_scale", w->arch->logit_scale);
    return w->arch->logit_scale != 0 ||
           tsr_gguf_cannot_have_setting(w->sc, w->model, "logit_scale");
}

static void read_cohere2(tsr_gguf_reading *r)
{
    double scale = tsr_json_get_real(r->plain, "logit_scale", 0);
    tsr_config_set(r->sc, r->model, "logit_scale", tsr_json_real(r->sc, scale != 0 ? scale : 1));
}

const tsr_gguf_own_keys tsr_gguf_cohere2_keys = {"logit_scale", write_cohere2, read_cohere2};

/* ---- glm4moe -------------------------------------------------------------------------------- */

static void read_glm4moe(tsr_gguf_reading *r)
{
    bool has_norms = tsr_table_get(r->stored, "blk.0.attn_q_norm.weight");
    tsr_config_set(r->sc, r->model, "use_qk_norm", tsr_json_bool(r->sc, has_norms));
}

const tsr_gguf_own_keys tsr_gguf_glm4moe_keys = {"", NULL, read_glm4moe};

/* ---- mistral3 ------------------------------------------------------------------------------- */

static bool write_mistral3(const tsr_gguf_writing *w)
{
    const tsr_head_spec *heads = &w->arch->layers[0].heads;
    if (heads->temperature.beta == 0)
        return true;
    tsr_gguf_set_real(w->sc, w->keys, "attention.temperature_scale", heads->temperature.beta);
    tsr_gguf_set_count(w->sc, w->keys, "rope.scaling.original_context_length",
                       heads->temperature.period);
    return true;
}

/* Its YaRN's amplitude is divided by that of the multiplier. */
static void read_mistral3(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    double growth = tsr_gguf_yarn_growth(r),
           all = tsr_json_get_real(r->plain, "rope_scaling_yarn_log_multiplier", 0);
    if (growth == 0 || tsr_json_get_real(r->plain, "rope_scaling_yarn_beta_fast", 32) != 32 ||
        tsr_json_get_real(r->plain, "rope_scaling_yarn_beta_slow", 1) != 1)
        r->obstacle = "another RoPE than the usual YaRN";
    tsr_json_set_real(sc, r->plain, "rope_scaling_attn_factor",
                      tsr_json_get_real(r->plain, "rope_scaling_attn_factor", 1) /
                          (1 + growth * all));
    r->scaling = tsr_json_object(sc);
    tsr_json_set_real(sc, r->scaling, "llama_4_scaling_beta",
                      tsr_json_get_real(r->plain, "attention_temperature_scale", 0));
}

const tsr_gguf_own_keys tsr_gguf_mistral3_keys = {
    "attention.temperature_scale rope.scaling.yarn_log_multiplier", write_mistral3, read_mistral3};

/* ---- phi2 ----------------------------------------------------------------------------------- */

static bool write_phi2(const tsr_gguf_writing *w)
{
    return !w->arch->layers[0].attention.qk_norm ||
           tsr_gguf_cannot_have_setting(w->sc, w->model, "qk_layernorm");
}

const tsr_gguf_own_keys tsr_gguf_phi2_keys = {"", write_phi2, NULL};

/* ---- qwen3vl -------------------------------------------------------------------------------- */

static bool write_qwen3vl(const tsr_gguf_writing *w)
{
    tsr_gguf_set_count(w->sc, w->keys, TSR_DEEPSTACK_KEY,
                       tsr_config_count(w->model, TSR_DEEPSTACK_KEY, 0));
    return true;
}

static void read_qwen3vl(tsr_gguf_reading *r)
{
    tsr_config_set_count(r->sc, r->model, TSR_DEEPSTACK_KEY,
                         tsr_gguf_reading_count(r, TSR_DEEPSTACK_KEY, 0));
}

const tsr_gguf_own_keys tsr_gguf_qwen3vl_keys = {TSR_DEEPSTACK_KEY, write_qwen3vl, read_qwen3vl};
