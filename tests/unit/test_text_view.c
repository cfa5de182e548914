/* Markdown on a terminal: what is drawn, and that it does not depend on how the text was cut into tokens. */
#include "base/integer.h"
#include "client/cli/text_view.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define BOLD(text) "\033[1m" text "\033[0m"
#define DIM(text) "\033[2m" text "\033[0m"
#define ITALIC(text) "\033[3m" text "\033[0m"
#define CODE(text) "\033[36m" text "\033[0m"

enum { WIDTH = 24 };

/* Feeds `step` bytes at a time, and more where that would cut a character. */
static char *draw(const char *text, size_t step, bool ends) {
    char *shown = NULL;
    size_t shown_size, size = strlen(text), size_before_end;
    lt_text_view view = {.pen = {open_memstream(&shown, &shown_size), LT_LOOK_STYLED, WIDTH}};
    for (size_t at = 0, end; at < size; at = end) {
        for (end = LT_MIN(at + step, size); (text[end] & 0xc0) == 0x80;)
            end++;
        assert_int_equal(lt_text_view_add(&view, (lt_string){text + at, end - at}), 0);
    }
    size_before_end = (size_t)ftell(view.pen.out);
    assert_int_equal(lt_text_view_end(&view), 0);
    fclose(view.pen.out);
    shown[ends ? shown_size : size_before_end] = '\0';
    return shown;
}

static char *without_attributes(char *text) {
    char *out = text;
    for (const char *at = text; *at; at += *at == '\033' ? strcspn(at, "m") + 1 : 1)
        if (*at != '\033')
            *out++ = *at;
    *out = '\0';
    return text;
}

static void text_is_laid_out_alike_however_it_arrives(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"The quick brown fox jumps over the lazy dog.", "The quick brown fox\njumps over the lazy dog.\n"},
        {"Some **bold words here** and `a b` too.", "Some bold words here and\na b too.\n"},
        {"- one two three four five six\n  * seven\n\n10. eight nine ten eleven twelve\n",
         "• one two three four\n  five six\n  • seven\n\n10. eight nine ten\n    eleven twelve\n"},
        {"```c\nint a = *p * **q; /* a long `line` */\n\nb **c** d\n```\n\n**End**",
         "```c\nint a = *p * **q; /* a long `line` */\n\nb **c** d\n```\n\nEnd\n"},
        {"2*3*4 __init__ \\(x\\) <T>\n\n[1]: http://a.b\n", "2*3*4 __init__ \\(x\\) <T>\n\n[1]: http://a.b\n"},
        {"Take *.c files\nand src* too", "Take *.c files\nand src* too\n"},
        {"| a | **long** |\n|---|:-:|\n| 你好 | `x` |\n\nSo.", "a     long\n────  ────\n你好  x\n\nSo.\n"},
        {"| a | b |\n|---|---|\n| far too wide for this | terminal |",
         "| a | b |\n|---|---|\n| far too wide for this\n  | terminal |\n"},
        {"一二三四五六七八九十一二。三四", "一二三四五六七八九十一\n二。三四\n"},
        {"See http://example.test/a/very/long/path now", "See\nhttp://example.test/a/very/long/path now\n"},
        {"* * *\n\n---\na\033[2Jb\r\n", "* * *\n\n---\na␛[2Jb\n"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        for (size_t step = 1; step <= strlen(cases[i][0]); step++) {
            char *shown = without_attributes(draw(cases[i][0], step, true));
            assert_string_equal(shown, cases[i][1]);
            free(shown);
        }
    }
}

static void styles_become_attributes(void **state) {
    (void)state;
    char *shown = draw("# Title\n**a** *b* `c`\n```\nd\n```", 100, true);
    assert_string_equal(shown, DIM("#") " " BOLD("Title") "\n" BOLD("a") " " ITALIC("b") " " CODE("c") "\n" DIM(
                                   "```") "\n" CODE("d") "\n" DIM("```") "\n");
    free(shown);
}

static void only_what_may_still_change_is_held_back(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"one two thr", "one two"}, {"one **two three", "one"}, {"2 * 3 is six", "2 * 3 is"}, {"a\n| b |\n", "a\n"}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        char *shown = draw(cases[i][0], 1, false);
        assert_string_equal(shown, cases[i][1]);
        free(shown);
    }
    enum { ENDLESS = 40000 };
    char *word = calloc(ENDLESS + 1, 1), *shown = draw(memset(word, 'x', ENDLESS), 500, false);
    assert_in_range(strlen(shown), ENDLESS - 1000, ENDLESS);
    free(shown);
    free(word);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_laid_out_alike_however_it_arrives),
        cmocka_unit_test(styles_become_attributes),
        cmocka_unit_test(only_what_may_still_change_is_held_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
