/* Atomic replacement and locking of files, and the reader of users' JSON. */
#include "base/file.h"
#include "base/integer.h"
#include "base/json_text.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

static int enter_scratch(void **state) {
    char *folder = *state = strdup("/tmp/latent-test-XXXXXX");
    umask(022);
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

static int leave_scratch(void **state) {
    int result = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static int put(const char *path, const char *text, lt_file_access access) {
    return lt_file_replace(path, lt_string_of(text), access, NULL);
}

static void assert_holds(const char *path, const char *text) {
    char *bytes;
    size_t size;
    assert_int_equal(lt_file_read(path, 1 << 20, &bytes, &size, NULL), 0);
    assert_string_equal(bytes, text);
    free(bytes);
}

static mode_t mode_of(const char *path) {
    struct stat facts;
    assert_int_equal(lstat(path, &facts), 0);
    return facts.st_mode;
}

static void keeps_the_mode_unless_private(void **state) {
    (void)state;
    assert_int_equal(put("a", "one", LT_FILE_USUAL), 0);
    assert_int_equal(mode_of("a") & 0777, 0644);
    chmod("a", 0660);
    assert_int_equal(put("a", "two", LT_FILE_USUAL), 0);
    assert_int_equal(mode_of("a") & 0777, 0660);
    assert_int_equal(put("a", "3", LT_FILE_PRIVATE), 0);
    assert_int_equal(mode_of("a") & 0777, 0600);
    assert_holds("a", "3");
}

static void writes_through_links_even_dangling_ones(void **state) {
    (void)state;
    assert_int_equal(mkdir("in", 0777) | symlink("in/second", "first") | symlink("target", "in/second"), 0);
    assert_int_equal(put("first", "one", LT_FILE_USUAL) | put("first", "two", LT_FILE_USUAL), 0);
    assert_true(S_ISLNK(mode_of("first")) && S_ISLNK(mode_of("in/second")));
    assert_holds("in/target", "two");
    assert_int_equal(symlink("loop", "loop"), 0);
    assert_int_equal(put("loop", "x", LT_FILE_USUAL), -ELOOP);
}

static void a_full_disk_leaves_the_old_file_and_no_draft(void **state) {
    (void)state;
    assert_int_equal(put("a", "old", LT_FILE_USUAL), 0);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, usual.rlim_max});
    int result = put("a", "more than four bytes", LT_FILE_USUAL);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(result, -EFBIG);
    assert_holds("a", "old");
    glob_t drafts;
    assert_int_equal(glob(".latent*", 0, NULL, &drafts), GLOB_NOMATCH);
}

static void an_open_descriptor_is_appended_to(void **state) {
    (void)state;
    assert_int_equal(put("log", "one,", LT_FILE_USUAL), 0);
    int fd = open("log", O_WRONLY | O_APPEND | O_CLOEXEC);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", fd);
    assert_int_equal(put(path, "two,", LT_FILE_USUAL), 0);
    assert_int_equal(write(fd, "3", 1), 1);
    close(fd);
    assert_holds("log", "one,two,3");
}

static void wrong_paths_show_before_the_work(void **state) {
    (void)state;
    assert_int_equal(lt_file_check_replaceable("absent/a", NULL), -ENOENT);
    assert_int_equal(lt_file_check_replaceable("", NULL), -ENOENT);
    assert_int_equal(lt_file_check_replaceable(".", NULL), -EISDIR);
    assert_int_equal(lt_file_check_replaceable("new", NULL), 0);
    assert_int_equal(access("new", F_OK), -1);
}

static void a_lock_excludes_others_and_leaves_nothing(void **state) {
    (void)state;
    lt_file_lock first, second;
    assert_int_equal(lt_file_lock_take(&first, "a", false, NULL), 0);
    assert_int_equal(lt_file_lock_take(&second, "./a", false, NULL), -EWOULDBLOCK);
    lt_file_lock_release(&first);
    assert_int_equal(access("a", F_OK), -1);
    assert_int_equal(lt_file_lock_take(&second, "a", false, NULL) | put("a", "kept", LT_FILE_PRIVATE), 0);
    lt_file_lock_release(&second);
    assert_holds("a", "kept");
}

static void json_is_read_as_clients_write_it(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"\xef\xbb\xbf[1]", "[1]"},
        {"\"a\\u0000b\"", "\"a\\u0000b\""},
        {"\"cut \\ud83d\"", "\"cut \\uFFFD\""},
        {"\"\\uDE00\\ud83d\\ud83d\\ude00\"", "\"\\uFFFD\\uFFFD\\uD83D\\uDE00\""},
        {"[\"\\\\ud83d\", \"\\ud83d\\n\"]", "[\"\\\\ud83d\", \"\\uFFFD\\n\"]"},
        {"[1, 100000000000000000000, \"\\udc00\"]", "[1, 1e20, \"\\uFFFD\"]"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        json_t *value = lt_json_read(lt_string_of(cases[i][0]), NULL);
        char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
        assert_non_null(text);
        assert_string_equal(text, cases[i][1]);
        free(text);
        json_decref(value);
    }
}

static void bad_json_is_refused_with_its_cause(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{\"a\": 1, \"a\": 2}", "duplicate object key near '\"a\"' at byte 12"},
        {"\"caf\xe9\"", "must be UTF-8"},
        {"[NaN]", "near 'NaN'"},
        {"\"\\ud83", "at byte 6"},
        {"", "at byte 0"},
    };
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        lt_error error;
        assert_null(lt_json_read(lt_string_of(cases[i][0]), &error));
        if (!strstr(error.message, cases[i][1]))
            fail_msg("%s", error.message);
    }
}

#define IN_SCRATCH(test) cmocka_unit_test_setup_teardown(test, enter_scratch, leave_scratch)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_SCRATCH(keeps_the_mode_unless_private),
        IN_SCRATCH(writes_through_links_even_dangling_ones),
        IN_SCRATCH(a_full_disk_leaves_the_old_file_and_no_draft),
        IN_SCRATCH(an_open_descriptor_is_appended_to),
        IN_SCRATCH(wrong_paths_show_before_the_work),
        IN_SCRATCH(a_lock_excludes_others_and_leaves_nothing),
        cmocka_unit_test(json_is_read_as_clients_write_it),
        cmocka_unit_test(bad_json_is_refused_with_its_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
