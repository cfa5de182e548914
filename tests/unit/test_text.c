/* What the daemon needs of lt_text and `latent-model tokenize` cannot show: limits, threads, defaults, reply starts. */
#include "base/integer.h"
#include "tests/unit/toy_text.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static void the_token_limit_is_exact(void **state) {
    static const char *const inputs[] = {"aaaaaaa b", "Hi<｜User｜>", "<think>x", "aaaaaaaaaaaaaaaaaaaaaaa"};
    for (size_t i = 0; i < LT_COUNT(inputs); i++) {
        lt_string input = lt_string_of(inputs[i]);
        lt_prompt unlimited, fitted, refused = {0};
        lt_error error;
        assert_int_equal(lt_text_encode(*state, input, SIZE_MAX, &unlimited, NULL), 0);
        assert_int_equal(lt_text_encode(*state, input, unlimited.tokens.count, &fitted, NULL), 0);
        assert_int_equal(lt_text_encode(*state, input, unlimited.tokens.count - 1, &refused, &error), -E2BIG);
        assert_non_null(strstr(error.message, "limit"));
        assert_null(refused.tokens.ids);
        free(unlimited.tokens.ids);
        free(fitted.tokens.ids);
    }
}

static void an_over_long_message_is_refused(void **state) {
    static char letters[10 << 20];
    memset(letters, 'a', sizeof letters);
    lt_message message = {.content = {letters, sizeof letters}};
    lt_prompt prompt;
    assert_int_equal(
        lt_text_encode_chat(*state, &(lt_chat){.messages = &message, .message_count = 1}, 8192, &prompt, NULL), -E2BIG);
}

static void text_that_is_not_utf8_is_refused(void **state) {
    lt_prompt prompt;
    lt_error error;
    assert_int_equal(lt_text_encode_raw(*state, lt_string_of("ab\xED\xA0\x80"), SIZE_MAX, &prompt, &error), -EINVAL);
    assert_non_null(strstr(error.message, "UTF-8 at byte 2"));
    lt_message messages[] = {{.content = lt_string_of("a")}, {.content = lt_string_of("\xF0\x9F")}};
    assert_int_equal(
        lt_text_encode_chat(*state, &(lt_chat){.messages = messages, .message_count = 2}, SIZE_MAX, &prompt, &error),
        -EINVAL);
    assert_non_null(strstr(error.message, "message 1"));
}

/* Returns its argument if every round gave the right ids. */
static void *encode_repeatedly(void *text) {
    static const int32_t wanted[] = {TOY_HI, ' ', TOY_AAAA, TOY_AA, 'a', TOY_USER, '1'};
    for (int round = 0; round < 3000; round++) {
        lt_prompt prompt;
        if (lt_text_encode(text, lt_string_of("Hi aaaaaaa<｜User｜>1"), SIZE_MAX, &prompt, NULL) < 0)
            return NULL;
        bool right = prompt.tokens.count == LT_COUNT(wanted) && memcmp(prompt.tokens.ids, wanted, sizeof wanted) == 0;
        free(prompt.tokens.ids);
        if (!right)
            return NULL;
    }
    return text;
}

static void threads_share_one_tokenizer(void **state) {
    pthread_t threads[4];
    void *results[LT_COUNT(threads)];
    for (size_t i = 0; i < LT_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, encode_repeatedly, *state), 0);
    for (size_t i = 0; i < LT_COUNT(threads); i++)
        pthread_join(threads[i], &results[i]);
    for (size_t i = 0; i < LT_COUNT(threads); i++)
        assert_non_null(results[i]);
}

static lt_reply_start start_of(const char *format, lt_thinking thinking, const lt_message *partial) {
    lt_text *text = toy_text_open((toy_folder){.chat_format = format});
    lt_message messages[2] = {{.content = lt_string_of("q")}};
    if (partial)
        messages[1] = *partial;
    lt_chat chat = {.messages = messages, .message_count = partial ? 2 : 1, .thinking = thinking};
    lt_prompt prompt;
    assert_int_equal(lt_text_encode_chat(text, &chat, SIZE_MAX, &prompt, NULL), 0);
    free(prompt.tokens.ids);
    lt_text_close(text);
    return prompt.reply_start;
}

static void a_prompt_says_whether_the_reply_starts_in_reasoning(void **state) {
    (void)state;
    const lt_message answer = {.role = LT_ROLE_ASSISTANT, .content = lt_string_of("a")};
    const lt_message thought = {.role = LT_ROLE_ASSISTANT, .reasoning = lt_string_of("r")};
    assert_int_equal(start_of("v3", LT_THINKING_DEFAULT, NULL), LT_REPLY_PLAIN);
    assert_int_equal(start_of("r1", LT_THINKING_DEFAULT, NULL), LT_REPLY_THINKING);
    assert_int_equal(start_of("r1", LT_THINKING_OFF, NULL), LT_REPLY_THINKING);
    assert_int_equal(start_of("r1", LT_THINKING_DEFAULT, &answer), LT_REPLY_PLAIN);
    assert_int_equal(start_of("v3.1", LT_THINKING_DEFAULT, NULL), LT_REPLY_PLAIN);
    assert_int_equal(start_of("v3.1", LT_THINKING_ON, NULL), LT_REPLY_THINKING);
    assert_int_equal(start_of("v3.2", LT_THINKING_DEFAULT, NULL), LT_REPLY_PLAIN);
    assert_int_equal(start_of("v3.2", LT_THINKING_ON, NULL), LT_REPLY_THINKING);
    assert_int_equal(start_of("v3.1", LT_THINKING_ON, &answer), LT_REPLY_PLAIN);
    assert_int_equal(start_of("v3.1", LT_THINKING_ON, &thought), LT_REPLY_THINKING);
}

static void defaults_and_end_ids_come_from_every_source(void **state) {
    (void)state;
    lt_text *text = toy_text_open((toy_folder){
        .chat_format = "v3",
        .config = "{\"eos_token_id\": 7}",
        .generation_config = "{\"eos_token_id\": [8, 7], \"temperature\": 0.5, \"top_p\": 0.75, \"top_k\": 20}",
    });
    const lt_generation *generation = lt_text_generation(text);
    assert_true(generation->temperature == 0.5f && generation->top_p == 0.75f && generation->top_k == 20);
    assert_true(generation->min_p == 0 && generation->repetition_penalty == 1);
    assert_int_equal(generation->eos_count, 3);
    assert_true(lt_generation_is_eos(generation, 7) && lt_generation_is_eos(generation, 8) &&
                lt_generation_is_eos(generation, TOY_EOS));
    lt_text_close(text);
}

static void do_sample_false_means_greedy(void **state) {
    lt_text *text = toy_text_open((toy_folder){.generation_config = "{\"do_sample\": false, \"temperature\": 0.5}"});
    assert_true(lt_text_generation(text)->temperature == 0);
    assert_true(lt_text_generation(*state)->temperature == 1);
    lt_text_close(text);
}

static void a_bad_default_stops_the_start_by_name(void **state) {
    (void)state;
    lt_text *text;
    lt_error error;
    assert_int_equal(toy_text_try((toy_folder){.generation_config = "{\"top_p\": 3}"}, &text, &error), -EINVAL);
    assert_non_null(strstr(error.message, "top_p"));
    assert_int_equal(toy_text_try((toy_folder){.config = "{\"eos_token_id\": -2}"}, &text, &error), -EINVAL);
    assert_non_null(strstr(error.message, "eos_token_id"));
}

static void the_template_and_model_type_choose_the_format(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"{\"chat_template\": \"<｜User｜> </think> {% if thinking %}\"}", NULL, "v3.1"},
        {"{\"chat_template\": \"<｜User｜> </think> {% if enable_thinking %}\"}", NULL, "r1"},
        {"{\"chat_template\": [{\"name\": \"default\", \"template\": \"User: <｜User｜>\"}]}", NULL, "v3"},
        {"{\"chat_template\": \"User: \", \"model_max_length\": 1000000000000000019884624838656}", NULL, "v2"},
        {NULL, "{\"model_type\": \"deepseek_v2\"}", "v2"},
        {NULL, "{\"model_type\": \"deepseek_v3\"}", "none"},
        {"{\"chat_template\": \"[INST]\"}", "{\"model_type\": \"deepseek_v2\"}", "none"},
        {"{\"chat_template\": \"thinking\"}", "{\"model_type\": \"deepseek_v32\"}", "v3.2"},
        {"{}", "{\"model_type\": \"deepseek_v32\"}", "v3.2"},
        {"{\"chat_template\": \"thinking <｜tool▁calls▁begin｜>\"}", "{\"model_type\": \"deepseek_v32\"}", "v3.1"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_text *text = toy_text_open((toy_folder){.tokenizer_config = cases[i][0], .config = cases[i][1]});
        assert_string_equal(lt_text_format_name(text), cases[i][2]);
        lt_text_close(text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_token_limit_is_exact),
        cmocka_unit_test(an_over_long_message_is_refused),
        cmocka_unit_test(text_that_is_not_utf8_is_refused),
        cmocka_unit_test(threads_share_one_tokenizer),
        cmocka_unit_test(a_prompt_says_whether_the_reply_starts_in_reasoning),
        cmocka_unit_test(defaults_and_end_ids_come_from_every_source),
        cmocka_unit_test(do_sample_false_means_greedy),
        cmocka_unit_test(a_bad_default_stops_the_start_by_name),
        cmocka_unit_test(the_template_and_model_type_choose_the_format),
    };
    return cmocka_run_group_tests(tests, toy_text_set_up, toy_text_tear_down);
}
