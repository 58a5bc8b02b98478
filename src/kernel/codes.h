/* Codes of a few bits: taking them out of bytes, and turning them into values. Buffers need no
 * alignment beyond their element's, and do not overlap. */
#ifndef TSR_KERNEL_CODES_H
#define TSR_KERNEL_CODES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TSR_CODE_RUN = 32 }; /* codes of any width that fill whole 32-bit words */

/* Between runs of codes, a byte each, and streams that have them end to end, lowest bits first. */
void tsr_unpack_runs(uint8_t *codes, const uint8_t *stream, unsigned bits, size_t runs);
void tsr_pack_runs(uint8_t *stream, const uint8_t *codes, unsigned bits, size_t runs);

/* The same from bytes that have the first of two 4-bit codes in their high half. */
void tsr_unpack_runs_high_first(uint8_t *codes, const uint8_t *stream, size_t runs);

/* Each word's code at `shift`, and the reverse, which sets bits and clears none. */
void tsr_unpack_field(uint8_t *codes, const uint32_t *words, unsigned shift, unsigned bits,
                      size_t count);
void tsr_pack_field(uint32_t *words, const uint8_t *codes, unsigned shift, size_t count);

/* The least and the greatest of the values and 0. False if one is not finite. */
bool tsr_find_range(const float *values, size_t count, float *low, float *high);

/* The codes nearest to value / scale + zero, ties to even. No quotient may pass 2^22. */
void tsr_round_codes(uint8_t *codes, const float *values, size_t count, float scale, float zero,
                     unsigned bits);

/* What the codes of successive groups stand for. */
typedef struct {
    size_t size;          /* of a group, in codes */
    const float *scales;  /* [groups] */
    const float *zeros;   /* [groups], or NULL with a table */
    const float *offsets; /* [groups], or NULL */
    const float *table;   /* [16], the codes' values before they are scaled; or NULL */
} tsr_code_groups;

/* Side by side, so that one load fetches both. */
typedef struct {
    float scale, zero;
} tsr_scale_and_zero;

typedef struct {
    /* Gives scale * (code - zero) + offset, or scale * table[code]. The last group may be short. */
    void (*in_order)(float *out, const uint8_t *codes, size_t count, const tsr_code_groups *groups);

    /* Gives scale * (code - zero), where code i is in group g_idx[i]. */
    void (*by_g_idx)(float *out, const uint8_t *codes, size_t count,
                     const tsr_scale_and_zero *groups, const int32_t *g_idx);

    /* Gives scales[i] * table[code], for the 4-bit code at `shift` in word i. */
    void (*field)(float *out, const uint32_t *words, unsigned shift, size_t count,
                  const float *scales, const float table[16]);
} tsr_decoders;

/* The fastest for this CPU. All give the same bits. */
const tsr_decoders *tsr_decoders_best(void);

#endif
