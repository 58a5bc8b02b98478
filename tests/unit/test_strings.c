/* Bytes, text, Unicode and the hash table. */
#include "base/checked.h"
#include "base/map.h"
#include "base/utf8.h"
#include "unit.h"

static void size_arithmetic_sticks_at_the_top(tsr_scope *sc)
{
    (void)sc;
    assert_int_equal(tsr_add(UINT64_MAX - 1, 5), UINT64_MAX);
    assert_int_equal(tsr_mul(1ULL << 32, 1ULL << 32), UINT64_MAX);
    assert_int_equal(tsr_ceil_div(UINT64_MAX, 2), 1ULL << 63);
    assert_true(tsr_fits(10, 0, 10));
    assert_false(tsr_fits(11, 0, 10));
    assert_false(tsr_fits(2, UINT64_MAX, 10));
}

static void a_cursor_stays_overrun(tsr_scope *sc)
{
    tsr_buffer buffer = {0};
    tsr_put_uint(sc, &buffer, 0x030201, 3);
    tsr_put_fill(sc, &buffer, 'z', 2);
    assert_string_equal(tsr_buffer_text(&buffer), "\1\2\3zz");
    tsr_cursor in = {.rest = tsr_buffer_bytes(&buffer)};
    assert_int_equal(tsr_take_uint(&in, 2), 0x0201);
    assert_false(in.overrun);
    assert_int_equal(tsr_take_uint(&in, 4), 0);
    assert_int_equal(tsr_take(&in, 1).size, 0);
    assert_true(in.overrun);
}

static void patterns_match_whole_names(tsr_scope *sc)
{
    uint64_t numbers[2];
    assert_true(tsr_match("model-00002-of-00010.bin", "*-#-of-#.bin", numbers));
    assert_string_equal(tsr_fill(sc, "#/#.", numbers), "2/10.");
    assert_true(tsr_match("a.1.b.22.w", "*.#.w", numbers));
    assert_int_equal(numbers[0], 22);
    assert_true(tsr_match("", "*", NULL));
    assert_false(tsr_match("layers..w", "layers.#.w", NULL));
    assert_false(tsr_match("layers.1.wq", "layers.#.w", NULL));
    assert_false(tsr_match("layers", "layers.#", NULL));
    assert_true(tsr_match("999999999999999999", "#", NULL));
    assert_false(tsr_match("9999999999999999999", "#", NULL));
}

static void words_and_ends_are_compared_exactly(tsr_scope *sc)
{
    (void)sc;
    assert_true(tsr_is_one_of("f16", "bf16 f16") && tsr_is_one_of("bf16", "bf16 f16"));
    assert_false(tsr_is_one_of("f1", "bf16 f16") || tsr_is_one_of("f160", "bf16 f16"));
    assert_false(tsr_is_one_of("", "a b") || tsr_is_one_of(NULL, "a b"));
    assert_true(tsr_equal(NULL, NULL) && !tsr_equal(NULL, ""));
    assert_string_equal(tsr_after("module.x", "module."), "x");
    assert_null(tsr_after("mod", "module."));
    assert_true(tsr_ends_with("a.pt", ".pt") && !tsr_ends_with("pt", ".pt"));
}

static void lists_sort_and_shorten_for_people(tsr_scope *sc)
{
    static const char *const names[] = {"r10", "r2", "r1", "q", "r9"};
    tsr_strings list = {0};
    assert_string_equal(tsr_join_some(sc, &list), "");
    for (size_t i = 0; i < TSR_COUNT(names); i++)
        TSR_PUSH(sc, &list, names[i]);
    tsr_sort(&list);
    assert_string_equal(tsr_join_some(sc, &list), "q, r1, r2, r9, r10");
    TSR_PUSH(sc, &list, "s");
    assert_string_equal(tsr_join_some(sc, &list), "q, r1, r2, r9 and 2 more");
}

static void sizes_have_three_digits(tsr_scope *sc)
{
    assert_string_equal(tsr_size_text(sc, 999), "999 bytes");
    assert_string_equal(tsr_size_text(sc, 1000), "1.00 kB");
    assert_string_equal(tsr_size_text(sc, 9999), "10.0 kB");
    assert_string_equal(tsr_size_text(sc, 999999), "1.00 MB");
    assert_string_equal(tsr_size_text(sc, 2200000000), "2.20 GB");
    assert_string_equal(tsr_size_text(sc, UINT64_MAX), "18.4 EB");
}

static void shell_words_can_be_pasted(tsr_scope *sc)
{
    assert_string_equal(tsr_shell_word(sc, "org/name@v1.0"), "org/name@v1.0");
    assert_string_equal(tsr_shell_word(sc, ""), "''");
    assert_string_equal(tsr_shell_word(sc, "it's $HOME"), "'it'\\''s $HOME'");
}

static void every_code_point_goes_there_and_back(tsr_scope *sc)
{
    tsr_buffer buffer = {0};
    for (uint32_t wanted = 0, found; wanted <= 0x110000; wanted++) {
        buffer.count = 0;
        tsr_put_utf8(sc, &buffer, wanted);
        bool legal = wanted < 0xD800 || (wanted > 0xDFFF && wanted <= 0x10FFFF);
        assert_int_equal(tsr_utf8_decode(tsr_buffer_bytes(&buffer), &found),
                         legal ? buffer.count : 0);
        assert_true(!legal || found == wanted);
    }
}

static void malformed_utf8_is_recognised(tsr_scope *sc)
{
    (void)sc;
    static const char *const malformed[] = {
        "\x80",      "\xC0\x80", "\xE0\x9F\xBF",        "\xF0\x8F\xBF\xBF",
        "a\xE2\x82", "\xC3(",    "\xF8\x88\x80\x80\x80"};
    for (size_t i = 0; i < TSR_COUNT(malformed); i++)
        assert_false(tsr_is_utf8(tsr_bytes_of(malformed[i])));
    assert_true(tsr_is_utf8(tsr_bytes_of("a\xC3\xA9\xE2\x82\xAC\xF0\x9F\xA6\x99")));
}

static void printable_text_cannot_drive_a_terminal(tsr_scope *sc)
{
    static const char text[] = "\xC3\xA9\x1B\0\xC2\x9B\xE2\x80\xA8\xFF";
    char *out = tsr_alloc(sc, TSR_PRINTABLE_BYTES(sizeof text - 1), 1);
    size_t length = tsr_printable(out, text, sizeof text - 1);
    assert_string_equal(out, "\xC3\xA9\\x1b\\x00\\xc2\\x9b\\xe2\\x80\\xa8\\xff");
    assert_int_equal(length, strlen(out));
}

static void text_is_decoded_as_an_editor_saved_it(tsr_scope *sc)
{
    static const tsr_bytes saved[] = {
        {(const uint8_t *)"z\xF0\x9F\xA6\x99", 5},
        {(const uint8_t *)"\xEF\xBB\xBFz\xF0\x9F\xA6\x99", 8},
        {(const uint8_t *)"\xFF\xFEz\0\x3E\xD8\x99\xDD", 8},
        {(const uint8_t *)"\xFE\xFF\0z\xD8\x3E\xDD\x99", 8},
    };
    for (size_t i = 0; i < TSR_COUNT(saved); i++) {
        tsr_bytes text = tsr_decode_text(sc, saved[i]);
        assert_int_equal(text.size, saved[0].size);
        assert_memory_equal(text.at, saved[0].at, text.size);
    }
}

static void a_map_keeps_the_first_value_of_each_key(tsr_scope *sc)
{
    enum { KEYS = 3000 };
    tsr_map map = {0};
    assert_int_equal(tsr_map_get(&map, tsr_bytes_of("")), TSR_ABSENT);
    for (size_t i = 0; i < 2 * KEYS; i++) {
        tsr_bytes key = tsr_bytes_of(tsr_format(sc, "%zu", i % KEYS));
        assert_int_equal(tsr_map_add(sc, &map, key, i), i % KEYS);
    }
    assert_int_equal(map.count, KEYS);
    assert_int_equal(tsr_map_get(&map, tsr_bytes_of("17")), 17);
    assert_int_equal(tsr_map_get(&map, (tsr_bytes){(const uint8_t *)"17", 3}), TSR_ABSENT);
    assert_int_equal(tsr_map_add(sc, &map, tsr_bytes_of(""), 5), 5);
    assert_int_equal(tsr_map_get(&map, tsr_bytes_of("")), 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(size_arithmetic_sticks_at_the_top),
        SCOPED(a_cursor_stays_overrun),
        SCOPED(patterns_match_whole_names),
        SCOPED(words_and_ends_are_compared_exactly),
        SCOPED(lists_sort_and_shorten_for_people),
        SCOPED(sizes_have_three_digits),
        SCOPED(shell_words_can_be_pasted),
        SCOPED(every_code_point_goes_there_and_back),
        SCOPED(malformed_utf8_is_recognised),
        SCOPED(printable_text_cannot_drive_a_terminal),
        SCOPED(text_is_decoded_as_an_editor_saved_it),
        SCOPED(a_map_keeps_the_first_value_of_each_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
