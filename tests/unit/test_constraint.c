/* The masks around the reasoning and after drafts. */
#include "base/integer.h"
#include "kernels/sampling.h"
#include "model/grammar/constraint.h"
#include "tests/unit/toy_text.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { VOCAB = 288, WORDS = VOCAB / 32 };

static lt_text *text;
static lt_grammars *grammars;
static lt_constraint *constraint;
static const uint32_t (*masks)[WORDS];

#define ONLY_HI "{\"const\": \"Hi\"}"

static void start(const char *schema_text, lt_reply_start reply_start, bool without_think_tokens) {
    text = toy_text_open((toy_folder){.chat_format = "v3.1", .without_think_tokens = without_think_tokens});
    grammars = lt_grammars_new(text, VOCAB);
    const lt_string schema = lt_string_of(schema_text);
    lt_error error;
    const lt_constraint_options options = {.shape = {&schema, .chat = &(lt_chat){0}, .start = reply_start}};
    int status = lt_constraint_new(grammars, &options, &constraint, &error);
    if (status == -ENOTSUP)
        skip();
    assert_int_equal(status, 0);
    masks = (const uint32_t(*)[WORDS])lt_constraint_masks(constraint);
}

static int finish(void **state) {
    (void)state;
    lt_constraint_free(constraint);
    constraint = NULL;
    lt_grammars_free(grammars);
    lt_text_close(text);
    return 0;
}

/* How many tokens may follow the reply's first `length`. */
static int32_t choices(const int32_t *reply, int32_t length) {
    assert_int_equal(lt_constraint_fill(constraint, reply, length, NULL, 0), 0);
    int32_t count = 0;
    for (int32_t i = 0; i < WORDS; i++)
        count += __builtin_popcount(masks[0][i]);
    return count;
}

static void a_reply_that_may_think_does_so_only_at_its_start(void **state) {
    (void)state;
    start(ONLY_HI, LT_REPLY_MAY_THINK, false);
    const int32_t reply[] = {TOY_THINK, 'x', TOY_END_THINK, '"', TOY_HI, '"'};
    assert_int_equal(choices(reply, 0), 3);
    assert_true(lt_mask_allows(masks[0], TOY_THINK) && lt_mask_allows(masks[0], '"'));
    assert_int_equal(choices(reply, 2), VOCAB - 1);
    assert_false(lt_mask_allows(masks[0], TOY_EOS));
    assert_int_equal(choices(reply, 3), 2); /* the quote, or a newline */
    assert_int_equal(choices(reply, 6), 1);
    assert_true(lt_mask_allows(masks[0], TOY_EOS));
}

static void without_think_tokens_the_spelled_tag_ends_the_reasoning(void **state) {
    (void)state;
    start(ONLY_HI, LT_REPLY_THINKING, true);
    const int32_t reply[] = {'x', '<', '/', 't', 'h', 'i', 'n', 'k', '>'};
    assert_true(choices(reply, 8) > 64);
    assert_false(lt_mask_allows(masks[0], TOY_EOS));
    assert_int_equal(choices(reply, 9), 2);
}

static void drafts_are_followed_and_taken_back(void **state) {
    (void)state;
    start(ONLY_HI, LT_REPLY_THINKING, false);
    const int32_t drafts[] = {TOY_END_THINK, '"', 'H'}, wrong[] = {'x', '"', 'H'};
    assert_int_equal(lt_constraint_fill(constraint, NULL, 0, drafts, LT_COUNT(drafts)), 0);
    assert_true(lt_mask_allows(masks[2], TOY_HI) && lt_mask_allows(masks[3], 'i') && !lt_mask_allows(masks[3], 'H'));
    assert_int_equal(choices(drafts, 0), VOCAB - 1);

    assert_int_equal(lt_constraint_fill(constraint, drafts, 1, wrong, LT_COUNT(wrong)), 0);
    assert_int_equal(choices(drafts, 2), 2);
    assert_int_equal(lt_constraint_fill(constraint, (const int32_t[]){TOY_END_THINK, '"', 'x'}, 3, NULL, 0), -EINVAL);
}

static void drafts_that_are_taken_back_do_not_count_towards_a_length(void **state) {
    (void)state;
    enum { BOUND = 61 };
    start("{\"type\": \"string\", \"maxLength\": 61}", LT_REPLY_MAY_THINK, false);
    int32_t reply[1 + BOUND] = {'"'};
    const int32_t drafts[] = {TOY_HI, TOY_HI};
    for (int32_t length = 0; length < BOUND; length++) {
        assert_int_equal(lt_constraint_fill(constraint, reply, 1 + length, drafts, LT_COUNT(drafts)), 0);
        assert_int_equal(lt_mask_allows(masks[0], TOY_HI), length + 2 <= BOUND);
        assert_int_equal(lt_mask_allows(masks[2], 'x'), length + 5 <= BOUND);
        reply[1 + length] = 'x';
    }
    assert_int_equal(choices(reply, 1 + BOUND), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_reply_that_may_think_does_so_only_at_its_start, finish),
        cmocka_unit_test_teardown(without_think_tokens_the_spelled_tag_ends_the_reasoning, finish),
        cmocka_unit_test_teardown(drafts_are_followed_and_taken_back, finish),
        cmocka_unit_test_teardown(drafts_that_are_taken_back_do_not_count_towards_a_length, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
