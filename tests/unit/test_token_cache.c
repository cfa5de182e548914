/* The cache of tokenized messages: it changes no id, and its users neither see nor evict each other. */
#include "base/integer.h"
#include "tests/unit/toy_text.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* Returns how many bytes had to be tokenized. */
static size_t encode(const lt_text *text, const lt_chat *chat, const lt_cache_user *user) {
    lt_prompt cached, fresh;
    assert_int_equal(lt_text_encode_cached(text, chat, user, SIZE_MAX, &cached, NULL), 0);
    assert_int_equal(lt_text_encode_chat(text, chat, SIZE_MAX, &fresh, NULL), 0);
    assert_int_equal(cached.tokens.count, fresh.tokens.count);
    assert_memory_equal(cached.tokens.ids, fresh.tokens.ids, fresh.tokens.count * sizeof(int32_t));
    free(cached.tokens.ids);
    free(fresh.tokens.ids);
    return cached.tokenized_bytes;
}

static void a_turn_tokenizes_only_what_is_new_to_its_owner(void **state) {
    (void)state;
    lt_text *text = toy_text_open((toy_folder){.chat_format = "v3.2"});
    const lt_tool_call call = {.name = lt_string_of("run"), .arguments = lt_string_of("{\"a\": 1}")};
    const lt_message messages[] = {
        {.content = lt_string_of("aaaaa Hi, and a few more words")},
        {.role = LT_ROLE_ASSISTANT,
         .reasoning = lt_string_of("dropped by the next question"),
         .content = lt_string_of("aaa"),
         .calls = &call,
         .call_count = 1},
        {.role = LT_ROLE_TOOL, .content = lt_string_of("Hi Hi")},
        {.content = lt_string_of("new")},
    };
    lt_cache_user user = {.cache = lt_token_cache_new(1 << 20)}, other = user;
    other.owner[15] = 1;
    lt_chat chat = {.messages = messages, .message_count = 3, .thinking = LT_THINKING_ON};
    size_t all = encode(text, &chat, &user);
    assert_int_equal(encode(text, &chat, &user), 0);
    assert_int_equal(encode(text, &chat, &other), all);
    chat.message_count = LT_COUNT(messages);
    assert_int_equal(encode(text, &chat, &user), strlen("new"));
    assert_int_equal(lt_text_encode_cached(text, &chat, &user, 10, &(lt_prompt){0}, NULL), -E2BIG);
    lt_token_cache_free(user.cache);
    lt_text_close(text);
}

static void a_raw_prompt_tokenizes_only_what_follows_its_known_segments(void **state) {
    (void)state;
    lt_text *text = toy_text_open((toy_folder){.chat_format = "v3.2"});
    lt_cache_user user = {.cache = lt_token_cache_new(1 << 20)};
    lt_string whole =
        lt_string_of("aaaaa Hi, and so many more words that they are worth an entry in the cache<｜User｜>new");
    lt_prompt first, second, fresh;
    assert_int_equal(lt_text_encode_raw_cached(text, lt_string_slice(whole, 0, whole.size - strlen("new")), true, &user,
                                               SIZE_MAX, &first, NULL),
                     0);
    assert_int_equal(lt_text_encode_raw_cached(text, whole, true, &user, SIZE_MAX, &second, NULL), 0);
    assert_int_equal(lt_text_encode_raw(text, whole, SIZE_MAX, &fresh, NULL), 0);
    assert_int_equal(second.tokenized_bytes, strlen("new"));
    assert_int_equal(second.tokens.count, fresh.tokens.count);
    assert_memory_equal(second.tokens.ids, fresh.tokens.ids, fresh.tokens.count * sizeof(int32_t));
    free(first.tokens.ids);
    free(second.tokens.ids);
    free(fresh.tokens.ids);
    lt_token_cache_free(user.cache);
    lt_text_close(text);
}

static bool has(const lt_cache_user *user, uint64_t name) {
    lt_token_list tokens = {0};
    int found = lt_token_cache_find(user, (lt_segment_key){{name}}, &tokens);
    free(tokens.ids);
    return found == 1;
}

static void a_full_cache_evicts_the_oldest_of_the_largest_holder(void **state) {
    (void)state;
    static const int32_t ids[1000];
    lt_cache_user modest = {.cache = lt_token_cache_new(5 * sizeof ids)}, greedy = modest;
    greedy.owner[0] = greedy.tenant = 1;
    lt_token_cache_store(&modest, (lt_segment_key){{0}}, ids, LT_COUNT(ids));
    for (uint64_t name = 1; name <= 20; name++) {
        lt_token_cache_store(&greedy, (lt_segment_key){{name}}, ids, LT_COUNT(ids));
        assert_true(has(&greedy, 1));
    }
    assert_true(has(&modest, 0) && has(&greedy, 20) && has(&greedy, 19));
    assert_false(has(&greedy, 18) || has(&greedy, 0));
    lt_token_cache_free(modest.cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_turn_tokenizes_only_what_is_new_to_its_owner),
        cmocka_unit_test(a_raw_prompt_tokenizes_only_what_follows_its_known_segments),
        cmocka_unit_test(a_full_cache_evicts_the_oldest_of_the_largest_holder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
