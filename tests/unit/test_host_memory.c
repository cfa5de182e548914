/* The limits of cgroups, in a made-up /proc and /sys. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>
#include <ftw.h>

#include "base/host_memory.h"
#include "base/paths.h"

static void write_file(const char *root, const char *folder, const char *name, const char *text) {
    lt_path path = lt_path_in(root, folder);
    assert_int_equal(lt_make_folders(path.text, 0700), 0);
    FILE *file = fopen(lt_path_in(path.text, name).text, "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void the_lowest_limit_above_the_process_counts(void **state) {
    (void)state;
    char root[] = "/tmp/latent-test-XXXXXX";
    assert_non_null(mkdtemp(root));
    assert_int_equal(lt_host_memory_limit(root), sysconf(_SC_PHYS_PAGES) * getpagesize());
    write_file(root, "proc/self", "cgroup", "1:name=systemd:/other\n0::/a.slice/b.service\n");
    write_file(root, "sys/fs/cgroup/a.slice/b.service", "memory.max", "max\n");
    write_file(root, "sys/fs/cgroup/a.slice/c.service", "memory.max", "1\n");
    write_file(root, "sys/fs/cgroup/a.slice/b.service", "memory.high", "3000\n");
    assert_int_equal(lt_host_memory_limit(root), 3000);
    write_file(root, "sys/fs/cgroup/a.slice", "memory.max", "2000\n");
    assert_int_equal(lt_host_memory_limit(root), 2000);
    write_file(root, "sys/fs/cgroup", "memory.max", "1000\n"); /* as in a container */
    assert_int_equal(lt_host_memory_limit(root), 1000);
    nftw(root, remove_entry, 8, FTW_DEPTH);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_lowest_limit_above_the_process_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
