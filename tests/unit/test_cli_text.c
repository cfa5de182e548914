/* The `latent` command's handling of text: harmless output, input lines, and names from the hub. */
#include "base/integer.h"
#include "client/common/lines.h"
#include "client/common/terminal.h"
#include "hub/listing.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static char *harmless(const char *text, size_t size) {
    char *shown = NULL;
    size_t shown_size;
    FILE *out = open_memstream(&shown, &shown_size);
    lt_write_harmless(out, text, size);
    fclose(out);
    assert_int_equal(strlen(shown), shown_size);
    return shown;
}

static void controls_become_visible(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"tab\tand\nline, 你好 🦜 \\033", "tab\tand\nline, 你好 🦜 \\033"},
        {"\033[2J\a\b\x7f", "␛[2J␇␈␡"},
        {"one\r\ntwo\rthree", "one\ntwothree"},
        {"\xc2\x9b"
         "31m\xc2\xa0",
         "\ufffd31m\u00a0"},
        {"\x9b\xc0\x9b\xe4\xbd", "\ufffd\ufffd\ufffd\ufffd\ufffd"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        char *shown = harmless(cases[i][0], strlen(cases[i][0]));
        assert_string_equal(shown, cases[i][1]);
        free(shown);
    }
}

static void no_pair_of_bytes_gives_a_control(void **state) {
    (void)state;
    for (int pair = 0; pair < 1 << 16; pair++) {
        char *shown = harmless((char[]){(char)(pair >> 8), (char)pair}, 2);
        for (const unsigned char *at = (unsigned char *)shown; *at; at++) {
            assert_true((*at >= ' ' && *at != 0x7f) || *at == '\n' || *at == '\t');
            assert_false(at[0] == 0xc2 && at[1] < 0xa0);
        }
        free(shown);
    }
}

/* Feeds `input` through a pipe, `step` bytes a read, and lists the lines as NUMBER:TEXT, with ! for one too long. */
static void check_lines(const char *input, size_t step, const char *expected) {
    int fds[2];
    assert_int_equal(pipe(fds), 0);
    lt_lines lines = {.fd = fds[0], .max_line_bytes = 8};
    char listed[256] = "";
    for (size_t at = 0, size = strlen(input); !lines.ended; at += step) {
        if (at < size)
            assert_true(write(fds[1], input + at, LT_MIN(step, size - at)) > 0);
        else
            close(fds[1]);
        assert_int_equal(lt_lines_read(&lines), 0);
        for (lt_line line; lt_lines_next(&lines, &line);)
            snprintf(listed + strlen(listed), sizeof listed - strlen(listed), "%zu:%.*s%s ", line.number,
                     (int)line.size, line.text, line.too_long ? "!" : "");
        assert_in_range(lines.end - lines.start, 0, lines.max_line_bytes);
    }
    assert_string_equal(listed, expected);
    lt_lines_free(&lines);
    close(fds[0]);
}

static void lines_are_the_same_however_they_arrive(void **state) {
    (void)state;
    for (size_t step = 1; step < 40; step++) {
        check_lines("", step, "");
        check_lines("\ufeffone\r\n\r\n \t\ntwo\nthree", step, "1:one 4:two 5:three ");
        check_lines("12345678\n123456789\nnext\n12345678901234567890", step, "1:12345678 2:! 3:next 4:! ");
    }
}

static void names_cannot_leave_their_folder(void **state) {
    (void)state;
    assert_true(lt_hub_is_repo("deepseek-ai/DeepSeek-V3.1_x"));
    static const char *const repos[] = {"", "a", "a/", "/a", "a/b/c", "../a", "a/..", "./a", "a/b?c", "a b/c"};
    for (size_t i = 0; i < LT_COUNT(repos); i++)
        assert_false(lt_hub_is_repo(repos[i]));

    assert_true(lt_hub_is_wanted("model-00001-of-000163.safetensors"));
    assert_true(lt_hub_is_wanted("chat_template.jinja"));
    static const char *const files[] = {
        "",          "../a.safetensors",  "/a.safetensors",           "a/b.safetensors", ".safetensors",
        "README.md", "pytorch_model.bin", "consolidated.safetensors", "a\n.safetensors", "onnx/config.json",
    };
    for (size_t i = 0; i < LT_COUNT(files); i++)
        assert_false(lt_hub_is_wanted(files[i]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(controls_become_visible),
        cmocka_unit_test(no_pair_of_bytes_gives_a_control),
        cmocka_unit_test(lines_are_the_same_however_they_arrive),
        cmocka_unit_test(names_cannot_leave_their_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
