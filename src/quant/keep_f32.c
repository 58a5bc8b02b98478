/* The tensors that transformers holds in f32 whatever dtype a model is loaded in: its classes'
 * _keep_in_fp32_modules_strict, and for f16 alone their _keep_in_fp32_modules. As there, a name
 * matches in any part. Where a checkpoint's names differ from those in memory, both are here. */
#include "quant/retype.h"

/* A router adds it to scores that differ in their last digits, in every family that has one. */
#define ROUTER_BIAS "*e_score_correction_bias"

/* clang-format off */
static const struct {
    const char *model_types, *always, *in_f16;
} rules[] = {
    {"t5 mt5 umt5 udop pop2piano",        "", "*wo*"},
    {"gpt_oss",                           "", "*norm*"},
    {"afmoe",                             "", "*norm* *expert_bias*"},
    {"rwkv",                              "", "*time_decay* *time_first*"},
    {"longcat_flash",                     "", "*classifier.weight*"},
    {"instructblip instructblipvideo",    "", "*query_tokens*"},
    {"blip-2",                            "", "*query_tokens* *qformer*"},
    {"deepseek_v32 glm_moe_dsa axk2",     "", "*indexer.weights_proj*"},
    {"hy_v3",                             "*mlp.expert_bias", ""},
    {"ernie4_5_moe ernie4_5_vl_moe",      "*gate.weight* *moe_statics*", ""},
    {"openai_privacy_filter",             "*sinks*", ""},
    {"voxtral",                           "*embed_positions*", ""},
    {"kyutai_speech_to_text",             "*codec_model*", ""},
    {"granite_speech5_*",                 "*conv.norm*", ""},
    {"slanext",                           "*structure_attention_cell* *structure_generator*", ""},
    {"inkling_*",                         "*_sconv*", ""},
    {"glm5_next*",                        "*conv1d* *dt_bias* *A_log*", ""},
    {"esmfold2",    "*fourier* *norm.weight* *norm.bias* *norm_mix* *norm_start* *norm_single* "
                    "*boundaries* *distogram_head*", ""},
    {"hy_v4",       "*fn* *scale* *base* *weights_proj* *k_norm* *sinks* *sink_param *lm_head*", ""},
    {"deepseek_v4", "*norm* *_hc.* *hc_head* *hc_attn_* *hc_ffn_* *sinks* *attn_sink "
                    "*position_bias* *.ape *.gate.bias",
                    "*compressor.*kv_proj* *compressor.*gate_proj* *compressor.wkv* "
                    "*compressor.wgate* *weights_proj*"},
};
/* clang-format on */

/* A model made of others keeps what each of them does. */
static bool config_keeps(const tsr_json *config, const char *name, tsr_dtype dtype)
{
    const char *type = tsr_json_get_text(config, "model_type");
    for (size_t i = 0; type && i < TSR_COUNT(rules); i++)
        if (tsr_match_any(type, rules[i].model_types) &&
            (tsr_match_any(name, rules[i].always) ||
             (dtype == TSR_F16 && tsr_match_any(name, rules[i].in_f16))))
            return true;
    TSR_EACH_MEMBER(part, config)
        if (tsr_json_has(part.value, "model_type") && config_keeps(part.value, name, dtype))
            return true;
    return false;
}

bool tsr_model_keeps_f32(const tsr_model *model, const char *name, tsr_dtype dtype)
{
    if (dtype != TSR_F16 && dtype != TSR_BF16)
        return false;
    return tsr_match_any(name, ROUTER_BIAS) || config_keeps(model->config, name, dtype);
}
