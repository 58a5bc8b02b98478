/* All the families, and the multimodal models that wrap them. */
#include "model/families/families.h"

/* Of those whose tensors have the same names, the first is the one to guess. */
/* clang-format off */
#define GUESSABLE(X)                                                                           \
    X(llama) X(mistral) X(ministral) X(qwen2) X(qwen3) X(gemma2) X(gemma3) X(phi3) X(mixtral)  \
    X(qwen3_moe) X(gpt_neox) X(gpt2) X(granite) X(smollm3)
#define OTHERS(X)                                                                              \
    X(baichuan) X(cohere2) X(deepseek) X(deepseek_v2) X(deepseek_v3) X(gemma4) X(glm4)         \
    X(glm4_moe) X(gpt_oss) X(llama4) X(ministral3) X(olmo2) X(olmo3) X(olmoe) X(opt) X(phi)    \
    X(qwen2_moe) X(qwen2_5_vl) X(qwen3_vl) X(qwen3_next) X(qwen3_5) X(qwen3_5_moe)

#define DECLARE(name) extern const tsr_family tsr_##name##_family;
GUESSABLE(DECLARE)
OTHERS(DECLARE)

#define ADDRESS(name) &tsr_##name##_family,
static const tsr_family *const families[] = {GUESSABLE(ADDRESS) OTHERS(ADDRESS)};

static const tsr_wrapper wrappers[] = {
    {"gemma3",      &tsr_gemma3_family,      .is_tied = true},
    {"gemma4",      &tsr_gemma4_family,      .is_tied = true},
    {"llama4",      &tsr_llama4_family,      .honours_inner_tie = true},
    {"llava",       &tsr_llama_family,       .honours_inner_tie = true, .takes_any_decoder = true},
    {"mistral3",    &tsr_mistral_family,     .is_tied = true, .takes_any_decoder = true},
    {"qwen2_5_vl",  &tsr_qwen2_5_vl_family,  .honours_inner_tie = true, .may_be_flat = true,
                    .alone = &tsr_qwen2_family},
    {"qwen3_vl",    &tsr_qwen3_vl_family,    .has_deepstack = true, .alone = &tsr_qwen3_family},
    {"qwen3_5",     &tsr_qwen3_5_family,     .is_tied = false},
    {"qwen3_5_moe", &tsr_qwen3_5_moe_family, .is_tied = false},
};
/* clang-format on */

const tsr_family *tsr_family_at(size_t index)
{
    return index < TSR_COUNT(families) ? families[index] : NULL;
}

size_t tsr_guessable_families(void)
{
    return TSR_COUNT(((const tsr_family *[]){GUESSABLE(ADDRESS)}));
}

const tsr_wrapper *tsr_wrapper_named(const char *model_type)
{
    for (size_t i = 0; i < TSR_COUNT(wrappers); i++)
        if (tsr_equal(wrappers[i].model_type, model_type))
            return &wrappers[i];
    return NULL;
}
