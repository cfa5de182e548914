/* How `latent eval` marks replies, and its confidence intervals. */
#include "base/integer.h"
#include "client/measure/eval_math.h"
#include "client/measure/eval_statistics.h"
#include "client/measure/eval_tasks.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define assert_near(value, expected) assert_true(fabs((value) - (expected)) <= 1e-4)

static void spellings_of_one_answer_are_equal(void **state) {
    (void)state;
    static const char *const pairs[][2] = {
        {"070", "70"},
        {"336", "336^\\circ"},
        {"\\dfrac{14}{3}", "\\frac{14}{3}"},
        {"14/3", "\\frac{14}3"},
        {"0.5", "\\frac12"},
        {"-.25", "-\\frac{1}{4}"},
        {"\\frac{9}{5}", "1\\frac{4}{5}"},
        {"\\sqrt{117}", "3\\sqrt{13}"},
        {"\\frac{1}{\\sqrt2}", "\\frac{\\sqrt{2}}{2}"},
        {"2", "\\sqrt[3]{8}"},
        {"10080", "10,\\!080"},
        {"58500", "58,500"},
        {"$32348$.", "\\$32,\\!348"},
        {"864", "864 \\mbox{ inches}^2"},
        {"5.4", "5.4 \\text{ cents}"},
        {"evelyn", "\\text{Evelyn}"},
        {"C", "\\text{(C)}"},
        {"52", "52_8"},
        {"5", "x=5"},
        {"y = 3+2x", "y = 2x + 3"},
        {"(x+1)^2", "x^2+2x+1"},
        {"-5i+6", "6 - 5i"},
        {"\\frac{\\cos x}{\\sin x}", "\\cot x"},
        {"2^{10}", "1024"},
        {"(3,\\pi/2)", "\\left( 3, \\frac{\\pi}{2} \\right)"},
        {"1, -2", "-2,1"},
        {"\\{1,2\\}", "2,1"},
        {"[-2,7]", "x \\in [-2,7]"},
        {"(3,+\\infty) \\cup (-\\infty,2)", "(-\\infty, 2) \\cup (3, \\infty)"},
        {"1-\\sqrt{19}, 1+\\sqrt{19}", "1 \\pm \\sqrt{19}"},
        {"x=1 \\text{ or } x=3", "3,1"},
        {"\\begin{bmatrix}0.2\\\\-3.6\\end{bmatrix}", "\\begin{pmatrix} 1/5 \\\\ -18/5 \\end{pmatrix}"},
    };
    for (size_t i = 0; i < LT_COUNT(pairs); i++)
        if (!lt_math_equal(pairs[i][0], pairs[i][1]) || !lt_math_equal(pairs[i][1], pairs[i][0]))
            fail_msg("%s should equal %s", pairs[i][0], pairs[i][1]);
}

static void different_answers_are_not(void **state) {
    (void)state;
    static const char *const pairs[][2] = {
        {"", "0"},
        {"-3", "3"},
        {"0.3333", "\\frac13"},
        {"3.14159", "\\pi"},
        {"x^2+1", "(x+1)^2"},
        {"x", "y"},
        {"(1,2)", "(2,1)"},
        {"(3,4]", "(3,4)"},
        {"1,2", "12"},
        {"1,1,2", "1,2,2"},
        {"1,2", "1,2,3"},
        {"(1,200)", "1200"},
        {"\\text{east}", "\\text{seat}"},
        {"1000000001", "1000000000"},
        {"1/0", "2/0"},
        {"1+\\sqrt2", "1\\pm\\sqrt2"},
        {"\\begin{pmatrix}1\\\\2\\end{pmatrix}", "\\begin{pmatrix}2\\\\1\\end{pmatrix}"},
        {"\\log 2", "\\log 3"},
        {"5\\text{ or }6", "5"},
        {"1.2.3", "1.2"},
    };
    for (size_t i = 0; i < LT_COUNT(pairs); i++)
        if (lt_math_equal(pairs[i][0], pairs[i][1]) || lt_math_equal(pairs[i][1], pairs[i][0]))
            fail_msg("%s should differ from %s", pairs[i][0], pairs[i][1]);
}

static void any_text_equals_itself_and_is_compared_in_bounded_time(void **state) {
    (void)state;
    static const char *const pieces[] = {"{",     "}", "(", ")", "[", ",", "^", "\\frac", "\\sqrt", "\\pm",  "\\text{",
                                         "\\sin", "1", "x", "=", "-", "/", "_", "\\",     "é",      "\\cup", "."};
    unsigned short random[3] = {1, 2, 3};
    for (int round = 0; round < 2000; round++) {
        char texts[2][512] = {"7", "7"};
        for (int side = 0; side < 2; side++) {
            char *end = texts[side] + round % 2;
            for (long n = 1 + nrand48(random) % 60; n > 0; n--)
                end = stpcpy(end, pieces[(size_t)nrand48(random) % LT_COUNT(pieces)]);
        }
        assert_true(lt_math_equal(texts[0], texts[0]));
        assert_int_equal(lt_math_equal(texts[0], texts[1]), lt_math_equal(texts[1], texts[0]));
    }
}

static json_t *row_with(const char *answer, const char *file) {
    return json_pack("{s:s, s:s, s:s, s:[sss]}", "question", "Why {choices}?", "answer", answer, "file", file, "wrong",
                     "w1", "w2", "w3");
}

static void replies_are_marked_by_their_last_answer(void **state) {
    (void)state;
    static const struct {
        const char *task, *file, *answer, *reply;
        bool first, second;
    } cases[] = {
        {"gsm8k", "", "9*2=18\n#### 1,018", "#### 5\nNo.\n#### 1018.", true, true},
        {"gsm8k", "", "#### 1018", "It is $1,018.", false, true},
        {"gsm8k", "", "#### 18", "#### 18\nfor 2 days", true, false},
        {"gsm8k", "", "#### -3", "#### 3", false, false},
        {"mgsm", "a/mgsm_en.tsv", "2,125", "Answer: 4\n**Answer:** $2,125.00", true, false},
        {"mgsm", "a/mgsm_en.tsv", "0", "It is 0", false, false},
        {"mgsm", "a/mgsm_zh.tsv", "18", "16 - 3\n答案：18", true, false},
        {"mgsm", "a/mgsm_zh.tsv", "18", "Answer: 18", false, false},
        {"aime", "", "70", "\\boxed{5} or rather \\boxed{\\textbf{070}}", true, false},
        {"aime", "", "70", "**Answer:** 70 \nDone", true, false},
        {"aime", "", "70", "\\boxed{70", false, false},
        {"math500", "", "\\{\\frac12,1\\}", "$\\boxed{\\{1,\\frac{1}{2}\\}}$", true, false},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        json_t *row = row_with(cases[i].answer, cases[i].file);
        lt_eval_marks marks = {0};
        lt_eval_task_named(cases[i].task)->mark((lt_eval_question){row, 0}, cases[i].reply, &marks);
        json_decref(row);
        if (marks.is_right[0] != cases[i].first || marks.is_right[1] != cases[i].second)
            fail_msg("%s took \"%s\" and \"%s\" from: %s", cases[i].task, marks.given[0], marks.given[1],
                     cases[i].reply);
    }
}

static void the_right_choice_takes_each_place_equally_often(void **state) {
    (void)state;
    static const char *const forms[] = {"Answer: A cat? No.\n**Answer: %c**", "answer: $(%c)$", "\\boxed{\\text{%c}}"};
    const lt_eval_task *task = lt_eval_task_named("gpqa");
    json_t *row = row_with("right", "");
    int places[4] = {0};
    for (uint64_t draw = 0; draw < 24; draw++) {
        json_t *message = lt_eval_task_ask(task, NULL, (lt_eval_question){row, draw});
        const char *text = json_string_value(message);
        assert_true(strstr(text, "Why {choices}?") && strstr(text, ") w1") && strstr(text, ") w2") &&
                    strstr(text, ") w3"));
        char letter = strstr(text, ") right")[-1], reply[64];
        json_decref(message);
        places[letter - 'A']++;
        for (int said = 'A'; said <= 'D'; said++) {
            lt_eval_marks marks = {0};
            snprintf(reply, sizeof reply, forms[draw % LT_COUNT(forms)], said);
            task->mark((lt_eval_question){row, draw}, reply, &marks);
            assert_int_equal(marks.is_right[0], said == letter);
        }
    }
    assert_memory_equal(places, ((int[]){6, 6, 6, 6}), sizeof places);
    json_decref(row);
}

static void repeats_narrow_the_interval_only_if_they_differ(void **state) {
    (void)state;
    lt_estimate once = lt_estimate_accuracy((size_t[]){1, 1, 1, 1, 1, 1, 1, 1, 0, 0}, 10, 1);
    assert_near(once.value, 0.8);
    assert_near(once.low, 0.4902);
    assert_near(once.high, 0.9433);
    lt_estimate alike = lt_estimate_accuracy((size_t[]){5, 5, 5, 5, 5, 5, 5, 5, 0, 0}, 10, 5);
    assert_near(alike.low, once.low);
    lt_estimate independent = lt_estimate_accuracy((size_t[]){4, 4, 4, 4, 4, 4, 4, 4, 4, 4}, 10, 5);
    assert_near(independent.low, 0.6696); /* 40 of 50 */
    assert_near(lt_estimate_accuracy((size_t[10]){0}, 10, 1).high, 0.2775);
}

static void perplexity_weighs_windows_by_their_tokens(void **state) {
    (void)state;
    assert_near(lt_estimate_perplexity((lt_window_score[]){{-9, 9}, {-11, 1}}, 2).value, exp(2));
    assert_near(lt_estimate_perplexity((lt_window_score[]){{-10, 10}, {-30, 10}}, 2).low, exp(2 - 1.959964));
    assert_true(isnan(lt_estimate_perplexity((lt_window_score[]){{-10, 10}}, 1).low));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(spellings_of_one_answer_are_equal),
        cmocka_unit_test(different_answers_are_not),
        cmocka_unit_test(any_text_equals_itself_and_is_compared_in_bounded_time),
        cmocka_unit_test(replies_are_marked_by_their_last_answer),
        cmocka_unit_test(the_right_choice_takes_each_place_equally_often),
        cmocka_unit_test(repeats_narrow_the_interval_only_if_they_differ),
        cmocka_unit_test(perplexity_weighs_windows_by_their_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
