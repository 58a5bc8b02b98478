/* Where the splits lie in a source. Each begins with a new document, if there are enough:
 *
 *     calibration ...|validation ...|held-out
 *
 * If not, as in a plain text, gaps keep them apart. Short text loses the gaps first. What is left
 * after the calibration windows is then shared one to two between the other splits. */
#include "data/split.h"

#include "base/checked.h"
#include "base/context.h"
#include "data/draw.h"

enum { GAP_TOKENS = 2048, SHORT_TEXT_KEEPS_ONE_IN = 8 };

static size_t gap_windows(size_t length)
{
    return tsr_ceil_div(GAP_TOKENS, length);
}

size_t tsr_split_gap(size_t length)
{
    return gap_windows(length) * length;
}

/* Of the windows that follow the calibration's. */
static size_t later_windows(const tsr_split_plan *plan)
{
    return plan->counts[TSR_VALIDATION] + plan->counts[TSR_HELD_OUT];
}

static size_t later_tokens(const tsr_split_plan *plan, size_t length)
{
    return later_windows(plan) ? (later_windows(plan) + 2 * gap_windows(length)) * length : 0;
}

uint64_t tsr_split_tokens(const tsr_split_plan *plan, size_t length)
{
    return tsr_add(tsr_mul(plan->counts[TSR_CALIBRATION], length), later_tokens(plan, length));
}

/* ---- Calibration ---------------------------------------------------------------------------- */

/* Of a source that has only so many windows, how many can go to the calibration. Those that were
 * asked for by number come first, as long as any is left over. */
static size_t can_spare(const tsr_mix *mix, const tsr_split_plan *plan, size_t windows)
{
    size_t wanted = plan->counts[TSR_CALIBRATION];
    if (plan->is_exact && mix->parts.count == 1 && windows > wanted)
        return wanted;
    return windows -
           tsr_min(plan->counts[TSR_HELD_OUT], tsr_ceil_div(windows, SHORT_TEXT_KEEPS_ONE_IN));
}

static bool share_out_calibration(tsr_mix *mix, const tsr_split_plan *plan)
{
    size_t length = mix->reading->length, left = plan->counts[TSR_CALIBRATION];
    for (tsr_mix_part *part; left && (part = tsr_mix_turn(mix, TSR_CALIBRATION));) {
        tsr_supply *supply = part->supplies;
        if (!tsr_corpus_fill(part->corpus,
                             (supply->taken + 1 + plan->counts[TSR_HELD_OUT]) * length))
            return false;
        part->ran_short = can_spare(mix, plan, part->corpus->ids.count / length) <= supply->taken;
        if (part->ran_short) {
            supply->count = supply->taken;
        } else {
            supply->taken++;
            left--;
        }
    }
    TSR_EACH(tsr_mix_part, part, &mix->parts)
        part->supplies[TSR_CALIBRATION] = (tsr_supply){.count = part->supplies->taken};
    return true;
}

static bool give_each_calibration(tsr_mix *mix, const tsr_split_plan *plan)
{
    size_t length = mix->reading->length, wanted = plan->counts[TSR_CALIBRATION];
    TSR_EACH(tsr_mix_part, part, &mix->parts) {
        if (!tsr_corpus_fill(part->corpus, (wanted + plan->counts[TSR_HELD_OUT]) * length))
            return false;
        part->supplies[TSR_CALIBRATION].count =
            tsr_min(wanted, can_spare(mix, plan, part->corpus->ids.count / length));
    }
    return true;
}

/* ---- The others ----------------------------------------------------------------------------- */

/* Reads enough after `end` for either way of keeping the splits apart, and no more of a long
 * document than that. */
static bool read_on(tsr_corpus *corpus, const tsr_split_plan *plan, size_t end)
{
    size_t length = corpus->reading->length;
    for (size_t split = TSR_VALIDATION; split <= TSR_HELD_OUT; split++) {
        if (!tsr_corpus_fill(corpus, end + later_tokens(plan, length)))
            return false;
        if (tsr_corpus_next_document(corpus, end) == TSR_NOWHERE && !plan->reads_on &&
            !tsr_corpus_skip_document(corpus))
            return false;
        size_t start = tsr_corpus_next_document(corpus, end);
        if (start == TSR_NOWHERE)
            return true;
        end = start + plan->counts[split] * length;
    }
    return tsr_corpus_fill(corpus, end);
}

static void share_out_later(tsr_mix_part *part, const tsr_split_plan *plan, size_t windows)
{
    size_t validation = windows < later_windows(plan) ? (windows + 1) / 3 : windows;
    part->supplies[TSR_VALIDATION].count = tsr_min(plan->counts[TSR_VALIDATION], validation);
    part->supplies[TSR_HELD_OUT].count =
        tsr_min(plan->counts[TSR_HELD_OUT], windows - part->supplies[TSR_VALIDATION].count);
}

static bool place_by_documents(tsr_mix_part *part, size_t end)
{
    const tsr_corpus *corpus = part->corpus;
    for (size_t split = TSR_VALIDATION; split <= TSR_HELD_OUT; split++) {
        tsr_supply *supply = &part->supplies[split];
        supply->start = tsr_corpus_next_document(corpus, end);
        if (!tsr_fits(supply->start, supply->count * corpus->reading->length, corpus->ids.count))
            return false;
        end = supply->start + supply->count * corpus->reading->length;
    }
    return true;
}

/* Places the later splits after `end`. Up to half of their windows are given up to keep documents
 * apart. */
static void place(tsr_mix_part *part, const tsr_split_plan *plan, size_t end)
{
    size_t length = part->corpus->reading->length, room = (part->corpus->ids.count - end) / length,
           most = tsr_min(room, later_windows(plan)),
           fewest = most < 2 ? 1 : tsr_max(2, tsr_ceil_div(most, 2));
    for (size_t windows = most; windows >= fewest; windows--) {
        share_out_later(part, plan, windows);
        part->by_documents = place_by_documents(part, end);
        if (part->by_documents)
            return;
    }
    share_out_later(part, plan, most);
    tsr_supply *validation = &part->supplies[TSR_VALIDATION];
    part->gap_tokens = tsr_min(gap_windows(length), (room - most) / 2) * length;
    validation->start = end + part->gap_tokens;
    part->supplies[TSR_HELD_OUT].start =
        validation->start + validation->count * length + part->gap_tokens;
}

/* A corpus that was drawn has more than is needed. The later splits go as near its end as they can,
 * and the calibration windows are drawn from all that comes before. Returns where that ends. */
static size_t place_near_end(tsr_mix_part *part, const tsr_split_plan *plan, size_t least)
{
    size_t length = part->corpus->reading->length, all = part->corpus->ids.count / length * length,
           room = later_tokens(plan, length), latest = all - tsr_min(room, all - least);
    for (size_t end = latest; room; room *= 2, end = all - tsr_min(room, all - least)) {
        place(part, plan, end);
        if (part->by_documents)
            return end;
        if (end == least) {
            place(part, plan, latest);
            break;
        }
    }
    return latest;
}

static bool split_part(const tsr_mix *mix, tsr_mix_part *part, const tsr_split_plan *plan)
{
    size_t length = mix->reading->length, end = part->supplies->count * length;
    part->is_split = later_windows(plan) > 0;
    if (mix->is_drawn) {
        part->supplies->order = tsr_draw_order(mix->sc, mix->reading->options->seed,
                                               place_near_end(part, plan, end) / length);
    } else if (part->is_split) {
        if (!read_on(part->corpus, plan, end))
            return false;
        place(part, plan, end);
    }
    if (part->is_split && !part->by_documents && !part->corpus->is_plain && !plan->reads_on)
        tsr_note(mix->sc, "too-little-data", part->corpus->path,
                 "it has too few documents to judge the cut on others than it is made on" TSR_FIX
                 "give more, or lower --samples");
    return true;
}

bool tsr_split_mix(tsr_mix *mix, const tsr_split_plan *plan)
{
    if (!(plan->is_for_each ? give_each_calibration : share_out_calibration)(mix, plan))
        return false;
    TSR_EACH(tsr_mix_part, part, &mix->parts)
        if (!split_part(mix, part, plan))
            return false;
    return true;
}

tsr_sequences tsr_split_take(tsr_scope *sc, tsr_mix *mix, tsr_split split, size_t count)
{
    size_t length = mix->reading->length, supplied = 0;
    TSR_EACH(const tsr_mix_part, part, &mix->parts)
        supplied += part->supplies[split].count;
    count = tsr_min(count, supplied);
    uint32_t *tokens = tsr_alloc(sc, count, length * sizeof *tokens);
    for (size_t i = 0; i < count; i++)
        memcpy(tokens + i * length, tsr_mix_take(tsr_mix_turn(mix, split), split),
               length * sizeof *tokens);
    return (tsr_sequences){tokens, count, .length = length};
}
