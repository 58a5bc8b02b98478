/* Drawing windows from domains, and how long a run is to be. */
#include "unit.h"

#include <math.h>

#include "job/train_options.h"

/* Windows of one token, which says whose it is and where it lies. */
enum { PER_DOMAIN = 100000 };

static tsr_domains numbered(tsr_scope *sc, size_t windows, const double *proportions, size_t count)
{
    tsr_domains d = {TSR_ARRAY(sc, tsr_domain, count), count, .shuffles = true};
    for (size_t i = 0; i < count; i++) {
        uint32_t *tokens = TSR_ARRAY(sc, uint32_t, windows);
        for (size_t w = 0; w < windows; w++)
            tokens[w] = (uint32_t)(i * PER_DOMAIN + w);
        d.at[i].windows = (tsr_sequences){tokens, windows, .length = 1};
        d.at[i].state.proportion = proportions[i];
    }
    return d;
}

static const uint32_t *draw(tsr_scope *sc, const tsr_domains *d, size_t count)
{
    tsr_sequences windows;
    assert_true(tsr_domains_draw(sc, d, count, 0, count, &windows));
    return windows.tokens;
}

static void each_pass_has_every_window_once(tsr_scope *sc)
{
    const size_t counts[] = {1, 2, 3, 4, 5, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1000};
    for (const size_t *count = counts; count < counts + TSR_COUNT(counts); count++) {
        tsr_domains d = numbered(sc, *count, (double[]){1}, 1);
        const uint32_t *passes[] = {draw(sc, &d, *count), draw(sc, &d, *count)};
        size_t *seen = TSR_ARRAY(sc, size_t, *count);
        for (size_t pass = 0; pass < TSR_COUNT(passes); pass++)
            for (size_t i = 0; i < *count; i++)
                assert_int_equal(seen[passes[pass][i]]++, pass);
        if (*count > 5)
            assert_memory_not_equal(passes[0], passes[1], *count * sizeof(uint32_t));
    }
}

static void any_window_is_as_likely_to_come_first(tsr_scope *sc)
{
    enum { WINDOWS = 20, SEEDS = 4000 };
    tsr_domains d = numbered(sc, WINDOWS, (double[]){1}, 1);
    double firsts[WINDOWS] = {0}, expected = (double)SEEDS / WINDOWS, chi_squared = 0;
    for (; d.seed < SEEDS; d.seed++) {
        d.at->state.drawn = 0;
        firsts[*draw(sc, &d, 1)]++;
    }
    for (size_t i = 0; i < WINDOWS; i++)
        chi_squared += pow(firsts[i] - expected, 2) / expected;
    assert_true(chi_squared < 50.8); /* as in all but one case of 10,000 */
}

static void domains_are_drawn_by_their_proportions(tsr_scope *sc)
{
    enum { DRAWS = 20000 };
    const double proportions[] = {0.7, 0.01, 0.29};
    tsr_domains d = numbered(sc, 7, proportions, TSR_COUNT(proportions));
    d.shuffles = false;
    const uint32_t *tokens = draw(sc, &d, DRAWS);
    size_t counts[TSR_COUNT(proportions)] = {0};
    for (size_t i = 0; i < DRAWS; i++)
        assert_int_equal(tokens[i] % PER_DOMAIN, counts[tokens[i] / PER_DOMAIN]++ % 7);
    for (size_t i = 0; i < d.count; i++) {
        double mean = DRAWS * proportions[i];
        assert_int_equal(d.at[i].state.drawn, counts[i]);
        assert_true(fabs((double)counts[i] - mean) < 4 * sqrt(mean * (1 - proportions[i])));
    }
}

static void a_rank_reads_its_part_of_the_same_draws(tsr_scope *sc)
{
    tsr_domains all = numbered(sc, 9, (double[]){0.5, 0.5}, 2),
                own = numbered(sc, 9, (double[]){0.5, 0.5}, 2);
    for (size_t step = 0; step < 5; step++) {
        tsr_sequences part;
        assert_true(tsr_domains_draw(sc, &own, 10, 4, 7, &part));
        assert_int_equal(part.count, 3);
        assert_memory_equal(part.tokens, draw(sc, &all, 10) + 4, 3 * sizeof *part.tokens);
    }
}

static void evaluations_stay_evenly_spaced(tsr_scope *sc)
{
    tsr_domains d = numbered(sc, 1, (double[]){1}, 1);
    tsr_domain_state *state = &d.at->state;
    for (uint64_t step = 3; step <= 3000; step += 3) {
        state->loss = (double)step;
        tsr_domains_update(&d, step);
    }
    assert_int_equal(state->evaluation_count, 1000 / 8);
    for (size_t i = 0; i < state->evaluation_count; i++) {
        assert_int_equal(state->evaluations[i].step, 24 * (i + 1));
        assert_true(state->evaluations[i].loss == (double)state->evaluations[i].step);
    }
}

static void lengths_are_read_as_people_type_them(tsr_scope *sc)
{
    static const struct {
        const char *text;
        tsr_budget budget;
    } cases[] = {{"4096", {.tokens = 4096}},
                 {"128K", {.tokens = 128000}},
                 {" 1.5 M ", {.tokens = 1500000}},
                 {"0.42b", {.tokens = 420000000}},
                 {"2e6", {.tokens = 2000000}},
                 {"1E+07", {.tokens = 10000000}},
                 {"1,000,000 tokens", {.tokens = 1000000}},
                 {"10_000.0", {.tokens = 10000}},
                 {"90s", {.seconds = 90}},
                 {"30 MIN", {.seconds = 1800}},
                 {".5 hours", {.seconds = 1800}},
                 {"1h30m", {.seconds = 5400}}};
    for (size_t i = 0; i < TSR_COUNT(cases); i++) {
        tsr_budget found, again;
        assert_true(tsr_budget_parse(sc, "--recover", cases[i].text, TSR_IN_EITHER, &found));
        assert_true(tsr_budget_parse(sc, "", tsr_budget_text(sc, found), TSR_IN_EITHER, &again));
        assert_memory_equal(&found, &cases[i].budget, sizeof found);
        assert_memory_equal(&again, &found, sizeof found);
    }
}

static void doubtful_lengths_are_refused(tsr_scope *sc)
{
    const char *texts[] = {"", "0", "0s", "-1", "1.5", "1,5M", "1..2k", "k", "1kk", "1h30", "5%"};
    tsr_budget budget;
    for (size_t i = 0; i < TSR_COUNT(texts); i++) {
        assert_false(tsr_budget_parse(sc, "--recover", texts[i], TSR_IN_EITHER, &budget));
        expect_error(sc, "usage", "must be a number of tokens");
    }
    assert_false(tsr_budget_parse(sc, "--recover", "1e99", TSR_IN_EITHER, &budget));
    expect_error(sc, "limit", "the most is");
    assert_false(tsr_budget_parse(sc, "--recover", "30m", TSR_IN_EITHER, &budget));
    expect_error(sc, "usage", "30 million tokens or 30 minutes");
    assert_true(tsr_budget_parse(sc, "--time", "30m", TSR_IN_TIME, &budget));
    assert_true(budget.seconds == 1800);
    assert_true(tsr_budget_parse(sc, "--tokens", "30m", TSR_IN_TOKENS, &budget));
    assert_int_equal(budget.tokens, 30000000);
}

/* Whatever is taken is one of the two, and is written so that it is read the same again. */
static void any_text_is_a_length_or_is_refused(tsr_scope *sc)
{
    static const char *const parts[] = {"0", "1", "25", "000", ".", ",", "_", " ",  "e",
                                        "-", "+", "k",  "M",   "m", "s", "h", "min"};
    size_t taken = 0;
    for (uint64_t seed = 0; seed < 5000; seed++) {
        const char *text = "";
        for (uint64_t lot = tsr_hash(0, &seed, sizeof seed) >> (40 + seed % 20); lot;
             lot /= TSR_COUNT(parts))
            text = tsr_format(sc, "%s%s", text, parts[lot % TSR_COUNT(parts)]);
        tsr_budget found, again;
        tsr_context_begin(tsr_scope_context(sc));
        if (!tsr_budget_parse(sc, "", text, TSR_IN_EITHER, &found))
            continue;
        taken++;
        assert_true((found.tokens > 0) != (found.seconds > 0));
        assert_true(tsr_budget_parse(sc, "", tsr_budget_text(sc, found), TSR_IN_EITHER, &again));
        assert_int_equal(again.tokens, found.tokens);
        assert_true(fabs(again.seconds - found.seconds) <= 1e-12 * found.seconds);
    }
    assert_true(taken > 200);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(each_pass_has_every_window_once),
        SCOPED(any_window_is_as_likely_to_come_first),
        SCOPED(domains_are_drawn_by_their_proportions),
        SCOPED(a_rank_reads_its_part_of_the_same_draws),
        SCOPED(evaluations_stay_evenly_spaced),
        SCOPED(lengths_are_read_as_people_type_them),
        SCOPED(doubtful_lengths_are_refused),
        SCOPED(any_text_is_a_length_or_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
