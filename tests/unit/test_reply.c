/* The streaming reply decoder. */
#include "base/integer.h"
#include "model/tokenizer/unicode.h"
#include "tests/unit/toy_text.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define IDS(...) (const int32_t[]){__VA_ARGS__}, LT_COUNT(((const int32_t[]){__VA_ARGS__}))
#define FFFD LT_REPLACEMENT_CHARACTER

typedef struct outcome {
    char reasoning[256], answer[256];
    size_t tokens; /* how many belong to the reply */
    bool stopped;
} outcome;

static void take(outcome *result, lt_reply_chunk chunk) {
    assert_int_equal(lt_utf8_valid_prefix(chunk.reasoning), chunk.reasoning.size);
    assert_int_equal(lt_utf8_valid_prefix(chunk.answer), chunk.answer.size);
    memcpy(strchr(result->reasoning, '\0'), chunk.reasoning.data, chunk.reasoning.size);
    memcpy(strchr(result->answer, '\0'), chunk.answer.data, chunk.answer.size);
    result->stopped = chunk.stopped;
}

static outcome decode(const lt_text *text, lt_reply_options options, const int32_t *ids, size_t count) {
    outcome result = {0};
    lt_reply *reply = NULL;
    assert_int_equal(lt_reply_new(text, &options, &reply, NULL), 0);
    for (size_t i = 0; i < count; i++) {
        result.tokens += !result.stopped;
        take(&result, lt_reply_push(reply, ids[i]));
    }
    take(&result, lt_reply_finish(reply));
    lt_reply_free(reply);
    return result;
}

static outcome decode_bytes(const lt_text *text, lt_reply_options options, const char *bytes) {
    int32_t ids[64] = {0};
    for (size_t i = 0; bytes[i]; i++)
        ids[i] = (uint8_t)bytes[i];
    return decode(text, options, ids, strlen(bytes));
}

static const lt_reply_options plain = {.start = LT_REPLY_PLAIN}, thinking = {.start = LT_REPLY_THINKING},
                              may_think = {.start = LT_REPLY_MAY_THINK};

static void a_character_split_over_tokens_arrives_whole(void **state) {
    assert_string_equal(decode(*state, plain, IDS(TOY_F0_9F, 0xA6, 0x9C)).answer, "🦜");
}

static void a_limit_within_a_character_gives_one_replacement(void **state) {
    assert_string_equal(decode(*state, plain, IDS('a', TOY_F0_9F, 0xA6)).answer, "a" FFFD);
}

static void broken_bytes_are_replaced_and_the_next_character_kept(void **state) {
    assert_string_equal(decode(*state, plain, IDS(TOY_F0_9F, 'x', 0xFF, 0xED, 0xA0, 0xC3, 0xA9)).answer,
                        FFFD "x" FFFD FFFD FFFD "é");
}

static void streamed_text_equals_the_whole_decoding(void **state) {
    static const int32_t pool[] = {'a', 0x80, 0x9F, 0xA6, 0xBF, 0xC2, 0xE0, 0xE4, 0xED, 0xF0, 0xF4, 0xFF, TOY_F0_9F};
    unsigned seed = 1;
    for (int round = 0; round < 2000; round++) {
        int32_t ids[12];
        for (size_t i = 0; i < LT_COUNT(ids); i++)
            ids[i] = pool[(size_t)rand_r(&seed) % LT_COUNT(pool)];
        char *whole;
        size_t size;
        assert_int_equal(lt_text_decode(*state, ids, LT_COUNT(ids), &whole, &size, NULL), 0);
        assert_string_equal(decode(*state, plain, ids, LT_COUNT(ids)).answer, whole);
        free(whole);
    }
}

static void special_tokens_and_ids_without_text_add_nothing(void **state) {
    assert_string_equal(decode(*state, plain, IDS('a', TOY_EOS, 5000, -1, 'b')).answer, "ab");
}

static void reasoning_ends_at_the_closing_token(void **state) {
    outcome result = decode(*state, thinking, IDS('x', 0xC3, TOY_END_THINK, '\n', '\n', 'y', '\n', TOY_END_THINK));
    assert_string_equal(result.reasoning, "x" FFFD);
    assert_string_equal(result.answer, "y\n</think>");
}

static void a_closing_tag_that_is_spelled_out_stays_reasoning(void **state) {
    assert_string_equal(decode_bytes(*state, thinking, "a</think>b").reasoning, "a</think>b");
}

static void without_think_tokens_the_spelled_tag_closes(void **state) {
    (void)state;
    lt_text *text = toy_text_open((toy_folder){.without_think_tokens = true});
    outcome result = decode_bytes(text, thinking, "a<</think>\n\nb");
    assert_string_equal(result.reasoning, "a<");
    assert_string_equal(result.answer, "b");
    assert_string_equal(decode_bytes(text, thinking, "a</thi").reasoning, "a</thi");
    lt_text_close(text);
}

static void only_a_reply_that_opens_with_the_tag_reasons(void **state) {
    outcome opened = decode(*state, may_think, IDS(TOY_THINK, '\n', 'x', TOY_END_THINK, 'y'));
    assert_string_equal(opened.reasoning, "x");
    assert_string_equal(opened.answer, "y");
    assert_string_equal(decode(*state, may_think, IDS('y', TOY_THINK, 'x')).answer, "y<think>x");
    assert_string_equal(decode(*state, plain, IDS(TOY_THINK, 'x')).answer, "<think>x");
    assert_string_equal(decode(*state, thinking, IDS(TOY_THINK, 'x')).reasoning, "x");
}

static void a_stop_string_ends_text_and_ids_together(void **state) {
    lt_string stop = lt_string_of(".");
    lt_reply_options options = {.stops = &stop, .stop_count = 1};
    outcome apart = decode(*state, options, IDS(TOY_HI, '.', ' ', 'o', 'n', 'e'));
    outcome within = decode(*state, options, IDS(TOY_HI, TOY_DOT_ONE, TOY_HI));
    assert_string_equal(apart.answer, "Hi");
    assert_string_equal(within.answer, "Hi");
    assert_true(apart.stopped && within.stopped);
    assert_int_equal(apart.tokens, 2);
    assert_int_equal(within.tokens, 2);
}

static void only_a_possible_stop_is_held_back(void **state) {
    lt_string stop = lt_string_of("ib");
    lt_reply *reply = NULL;
    assert_int_equal(lt_reply_new(*state, &(lt_reply_options){.stops = &stop, .stop_count = 1}, &reply, NULL), 0);
    assert_true(lt_string_equal(lt_reply_push(reply, TOY_HI).answer, lt_string_of("H")));
    assert_true(lt_string_equal(lt_reply_push(reply, TOY_HI).answer, lt_string_of("iH")));
    assert_true(lt_string_equal(lt_reply_finish(reply).answer, lt_string_of("i")));
    lt_reply_free(reply);
}

static void stop_strings_do_not_end_the_reasoning(void **state) {
    lt_string stop = lt_string_of(".");
    lt_reply_options options = {.start = LT_REPLY_THINKING, .stops = &stop, .stop_count = 1};
    outcome result = decode(*state, options, IDS('x', '.', TOY_END_THINK, 'y', '.', 'z'));
    assert_string_equal(result.reasoning, "x.");
    assert_string_equal(result.answer, "y");
}

static void random_letters(unsigned *seed, char *letters, size_t count) {
    for (size_t i = 0; i < count; i++)
        letters[i] = (char)('a' + rand_r(seed) % 2);
    letters[count] = '\0';
}

static void stop_strings_agree_with_a_plain_search(void **state) {
    unsigned seed = 2;
    for (int round = 0; round < 3000; round++) {
        char bytes[41], longer[8], shorter[6];
        random_letters(&seed, bytes, sizeof bytes - 1);
        random_letters(&seed, longer, sizeof longer - 1);
        random_letters(&seed, shorter, sizeof shorter - 1);
        lt_string stops[] = {lt_string_of(shorter), lt_string_of(longer)};
        outcome result = decode_bytes(*state, (lt_reply_options){.stops = stops, .stop_count = 2}, bytes);
        char *cut = strstr(bytes, shorter), *other = strstr(bytes, longer);
        if (other && (!cut || other + stops[1].size <= cut + stops[0].size))
            cut = other;
        if (cut)
            *cut = '\0';
        assert_string_equal(result.answer, bytes);
        assert_int_equal(result.stopped, cut != NULL);
    }
}

static void bad_stop_strings_are_refused(void **state) {
    static const char overlong[LT_MAX_STOP_BYTES + 1];
    const lt_string bad[] = {lt_string_of(""), lt_string_of("\xC3"), {overlong, sizeof overlong}};
    lt_reply *reply = NULL;
    for (size_t i = 0; i < LT_COUNT(bad); i++)
        assert_int_equal(lt_reply_new(*state, &(lt_reply_options){.stops = &bad[i], .stop_count = 1}, &reply, NULL),
                         -EINVAL);
    lt_string many[LT_MAX_STOP_STRINGS + 1];
    for (size_t i = 0; i < LT_COUNT(many); i++)
        many[i] = lt_string_of("x");
    assert_int_equal(
        lt_reply_new(*state, &(lt_reply_options){.stops = many, .stop_count = LT_COUNT(many)}, &reply, NULL), -EINVAL);
    assert_null(reply);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_character_split_over_tokens_arrives_whole),
        cmocka_unit_test(a_limit_within_a_character_gives_one_replacement),
        cmocka_unit_test(broken_bytes_are_replaced_and_the_next_character_kept),
        cmocka_unit_test(streamed_text_equals_the_whole_decoding),
        cmocka_unit_test(special_tokens_and_ids_without_text_add_nothing),
        cmocka_unit_test(reasoning_ends_at_the_closing_token),
        cmocka_unit_test(a_closing_tag_that_is_spelled_out_stays_reasoning),
        cmocka_unit_test(without_think_tokens_the_spelled_tag_closes),
        cmocka_unit_test(only_a_reply_that_opens_with_the_tag_reasons),
        cmocka_unit_test(a_stop_string_ends_text_and_ids_together),
        cmocka_unit_test(only_a_possible_stop_is_held_back),
        cmocka_unit_test(stop_strings_do_not_end_the_reasoning),
        cmocka_unit_test(stop_strings_agree_with_a_plain_search),
        cmocka_unit_test(bad_stop_strings_are_refused),
    };
    return cmocka_run_group_tests(tests, toy_text_set_up, toy_text_tear_down);
}
