/* The mixes, as tables that choose what llama-quantize chooses. */
#include "layout/gguf/mix.h"

#include <strings.h>

static const tsr_mix mixes[] = {
    {"Q2_K", TSR_Q2_K},   {"Q2_K_S", TSR_Q2_K},   {"Q3_K_M", TSR_Q3_K},   {"Q3_K_S", TSR_Q3_K},
    {"Q3_K_L", TSR_Q3_K}, {"IQ4_XS", TSR_IQ4_XS}, {"IQ4_NL", TSR_IQ4_NL}, {"Q4_0", TSR_Q4_0},
    {"Q4_1", TSR_Q4_1},   {"Q4_K_M", TSR_Q4_K},   {"Q4_K_S", TSR_Q4_K},   {"Q5_0", TSR_Q5_0},
    {"Q5_1", TSR_Q5_1},   {"Q5_K_M", TSR_Q5_K},   {"Q5_K_S", TSR_Q5_K},   {"Q6_K", TSR_Q6_K},
    {"Q8_0", TSR_Q8_0},
};

const tsr_mix *tsr_mix_at(size_t index)
{
    return index < TSR_COUNT(mixes) ? &mixes[index] : NULL;
}

const tsr_mix *tsr_mix_named(const char *name)
{
    for (size_t i = 0; name && i < TSR_COUNT(mixes); i++)
        if (strcasecmp(name, mixes[i].name) == 0 ||
            strcasecmp(name, tsr_dtypes[mixes[i].dtype].name) == 0)
            return &mixes[i];
    return NULL;
}

/* ---- The matrices that get another type ----------------------------------------------------- */

#define HEAD "output"
#define VALUES "attn_v attn_qkv"
#define OUTPUT "attn_output"
#define DOWN "ffn_down ffn_down_exps ffn_down_shexp"

/* What may be true of a matrix. */
enum {
    ALWAYS = 0,
    FIRST_2 = 1 << 0, /* it is in one of the first two blocks */
    FIRST_4 = 1 << 1,
    FIRST_16TH = 1 << 2,
    FIRST_8TH = 1 << 3,
    FAVOURED = 1 << 4, /* in the first or the last eighth, or in every third block between */
    GROUPED = 1 << 5,  /* four or more heads share a KV head */
    EIGHT_EXPERTS = 1 << 6,
    SEVENTY_B = 1 << 7,
    IMATRIX = 1 << 8,
    NO_IMATRIX = 1 << 9,
};

/* The first rule that holds decides. */
/* clang-format off */
static const struct {
    const char *modules;
    unsigned when;
    tsr_dtype dtype;
    const char *mixes;
} rules[] = {
    {HEAD,          ALWAYS,                 TSR_Q8_0, "Q8_0"},
    {HEAD,          ALWAYS,                 TSR_Q6_K, "*"},

    {"attn_k",      EIGHT_EXPERTS,          TSR_Q8_0, "*"},
    {VALUES,        EIGHT_EXPERTS,          TSR_Q8_0, "*"},
    {VALUES,        FAVOURED,               TSR_Q6_K, "Q4_K_M Q5_K_M"},
    {VALUES,        SEVENTY_B,              TSR_Q5_K, "Q2_K Q3_K_* Q4_K_*"},
    {VALUES,        SEVENTY_B | GROUPED,    TSR_Q5_K, "Q2_K_S"},
    {VALUES,        GROUPED,                TSR_Q5_K, "IQ4_*"},
    {VALUES,        FIRST_4,                TSR_Q5_K, "Q4_K_S"},
    {VALUES,        ALWAYS,                 TSR_Q5_K, "Q3_K_L"},
    {VALUES,        FIRST_2,                TSR_Q5_K, "Q3_K_M"},
    {VALUES,        ALWAYS,                 TSR_Q4_K, "Q3_K_M"},
    {VALUES,        GROUPED,                TSR_Q4_K, "Q2_K Q2_K_S"},
    {VALUES,        ALWAYS,                 TSR_Q3_K, "Q2_K"},

    {OUTPUT,        EIGHT_EXPERTS,          TSR_Q5_K, "Q2_K Q3_K_S Q3_K_M IQ4_* Q4_K_*"},
    {OUTPUT,        EIGHT_EXPERTS,          TSR_Q3_K, "Q3_K_L"},
    {OUTPUT,        ALWAYS,                 TSR_Q5_K, "Q3_K_L"},
    {OUTPUT,        ALWAYS,                 TSR_Q4_K, "Q3_K_M"},
    {OUTPUT,        ALWAYS,                 TSR_Q3_K, "Q2_K"},

    {DOWN,          FAVOURED,               TSR_Q6_K, "Q4_K_M Q5_K_M"},
    {DOWN,          FIRST_8TH | IMATRIX,    TSR_Q5_1, "Q5_0"},
    {DOWN,          FIRST_8TH | IMATRIX,    TSR_Q4_1, "Q4_0"},
    {DOWN,          FIRST_8TH | NO_IMATRIX, TSR_Q5_K, "IQ4_*"},
    {DOWN,          FIRST_8TH,              TSR_Q5_K, "Q4_K_S"},
    {DOWN,          ALWAYS,                 TSR_Q5_K, "Q3_K_L"},
    {DOWN,          FIRST_16TH,             TSR_Q5_K, "Q3_K_M"},
    {DOWN,          ALWAYS,                 TSR_Q4_K, "Q3_K_M"},
    {DOWN,          FIRST_8TH,              TSR_Q4_K, "Q2_K_S"},
    {DOWN,          ALWAYS,                 TSR_Q3_K, "Q2_K"},
};
/* clang-format on */

/* llama.cpp tells a model's size by its block count, and Llama 65B from 70B by its heads. */
static bool is_seventy_b(const tsr_mix_matrix *m)
{
    return m->dims->layers == 80 &&
           (tsr_is_one_of(m->architecture, "qwen2 qwen2vl") ||
            (tsr_equal(m->architecture, "llama") && m->dims->kv_heads != m->dims->heads));
}

static unsigned facts_of(const tsr_mix_matrix *m)
{
    uint64_t layer = m->layer, layers = m->layers, eighth = layers / 8;
    bool is_favoured = layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
    return (layer < 2 ? FIRST_2 : 0U) | (layer < 4 ? FIRST_4 : 0U) |
           (layer < layers / 16 ? FIRST_16TH : 0U) | (layer < eighth ? FIRST_8TH : 0U) |
           (is_favoured ? FAVOURED : 0U) |
           (m->dims->heads >= 4 * m->dims->kv_heads ? GROUPED : 0U) |
           (m->dims->experts == 8 ? EIGHT_EXPERTS : 0U) | (is_seventy_b(m) ? SEVENTY_B : 0U) |
           (m->has_imatrix ? IMATRIX : NO_IMATRIX);
}

tsr_dtype tsr_mix_choose(const tsr_mix *mix, const tsr_mix_matrix *matrix)
{
    unsigned facts = facts_of(matrix);
    for (size_t i = 0; i < TSR_COUNT(rules); i++)
        if (tsr_is_one_of(matrix->module, rules[i].modules) && (rules[i].when & ~facts) == 0 &&
            tsr_match_any(mix->name, rules[i].mixes))
            return rules[i].dtype;
    return mix->dtype;
}

/* ---- Rows that are not whole blocks --------------------------------------------------------- */

tsr_dtype tsr_mix_fall_back(tsr_dtype dtype, uint64_t columns)
{
    static const tsr_dtype stand_ins[TSR_DTYPE_COUNT] = {
        [TSR_Q2_K] = TSR_Q4_0, [TSR_Q3_K] = TSR_Q4_0, [TSR_IQ4_XS] = TSR_IQ4_NL,
        [TSR_Q4_K] = TSR_Q5_0, [TSR_Q5_K] = TSR_Q5_1, [TSR_Q6_K] = TSR_Q8_0,
    };
    while (columns % tsr_dtypes[dtype].values != 0)
        dtype = stand_ins[dtype] ? stand_ins[dtype] : TSR_F16;
    return dtype;
}
