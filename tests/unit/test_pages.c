/* The page pool and the prefix cache. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/sched/pages.h"
#include "kernels/formats.h"

static const lt_scope owner = {.uid = 1000};
static const int32_t ones[LT_PAGE_TOKENS] = {1}, twos[LT_PAGE_TOKENS] = {2}, threes[LT_PAGE_TOKENS] = {3};

static int32_t fill(lt_pages *pages, int32_t parent, const int32_t *tokens) {
    return lt_pages_publish(pages, &owner, parent, tokens, lt_pages_take(pages));
}

/* A pool of one page has one bucket, so every key collides. */
static void a_hit_compares_the_whole_key(void **state) {
    (void)state;
    lt_pages *pages = lt_pages_new(1, LT_PAGE_TOKENS, 0, 7);
    int32_t page = fill(pages, LT_NO_PAGE, ones);
    const int32_t last_differs[LT_PAGE_TOKENS] = {1, [LT_PAGE_TOKENS - 1] = 9};
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, last_differs), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &owner, page, ones), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &(lt_scope){.uid = 1001}, LT_NO_PAGE, ones), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &(lt_scope){.uid = 1000, .tenant_bytes = 1, .tenant = "a"}, LT_NO_PAGE, ones),
                     LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &(lt_scope){.uid = 1000, .tenant_bytes = 1}, LT_NO_PAGE, ones), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, ones), page);
    lt_pages_free(pages);
}

static void eviction_takes_empty_pages_then_the_oldest_tail(void **state) {
    (void)state;
    lt_pages *pages = lt_pages_new(5, LT_PAGE_TOKENS, 0, 7);
    int32_t held = fill(pages, LT_NO_PAGE, threes);
    int32_t touched = fill(pages, LT_NO_PAGE, twos);
    int32_t chain[2] = {fill(pages, LT_NO_PAGE, ones)};
    chain[1] = fill(pages, chain[0], twos);
    lt_pages_release(pages, &touched, 1);
    lt_pages_release(pages, chain, 2);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, twos), touched);
    lt_pages_hold(pages, &touched, 1);
    lt_pages_release(pages, &touched, 1);

    assert_int_equal(lt_pages_available(pages), 4);
    assert_int_equal(lt_pages_take(pages), 4);
    assert_int_equal(lt_pages_take(pages), chain[1]);
    assert_int_equal(lt_pages_take(pages), chain[0]);
    assert_int_equal(lt_pages_take(pages), touched);
    assert_int_equal(lt_pages_available(pages), 0);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, ones), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, threes), held);
    lt_pages_free(pages);
}

static void a_recycled_page_does_not_inherit_children(void **state) {
    (void)state;
    lt_pages *pages = lt_pages_new(2, LT_PAGE_TOKENS, 0, 7);
    int32_t parent = fill(pages, LT_NO_PAGE, ones);
    fill(pages, parent, twos);
    lt_pages_release(pages, &parent, 1);
    assert_int_equal(fill(pages, LT_NO_PAGE, threes), parent);
    assert_int_equal(lt_pages_find(pages, &owner, parent, twos), LT_NO_PAGE);
    lt_pages_free(pages);
}

static void equal_pages_merge(void **state) {
    (void)state;
    lt_pages *pages = lt_pages_new(2, LT_PAGE_TOKENS, 0, 7);
    int32_t first = fill(pages, LT_NO_PAGE, ones);
    assert_int_equal(fill(pages, LT_NO_PAGE, ones), first);
    lt_pages_release(pages, &first, 1);
    assert_int_equal(lt_pages_available(pages), 1);
    lt_pages_release(pages, &first, 1);
    assert_int_equal(lt_pages_available(pages), 2);
    lt_pages_free(pages);
}

static void a_restored_cache_keeps_its_chains_but_not_the_last_page(void **state) {
    (void)state;
    lt_pages *pages = lt_pages_new(4, LT_PAGE_TOKENS, 0, 7);
    int32_t held = fill(pages, LT_NO_PAGE, threes);
    int32_t chain[3] = {fill(pages, LT_NO_PAGE, ones)};
    chain[1] = fill(pages, chain[0], twos);
    chain[2] = fill(pages, chain[1], threes);
    assert_int_equal(chain[2], 3);
    lt_pages_release(pages, chain, 3);
    size_t bytes;
    void *saved = lt_pages_save(pages, &bytes);
    lt_pages_free(pages);

    pages = lt_pages_new(4, LT_PAGE_TOKENS, 0, 8);
    assert_int_equal(lt_pages_restore(pages, saved, bytes), 3);
    assert_int_equal(lt_pages_restore(pages, saved, bytes), 0);
    free(saved);
    assert_int_equal(lt_pages_available(pages), 4);
    int32_t fresh = fill(pages, LT_NO_PAGE, twos);
    assert_int_equal(fresh, chain[2]);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, threes), held);
    assert_int_equal(lt_pages_find(pages, &owner, LT_NO_PAGE, ones), chain[0]);
    assert_int_equal(lt_pages_find(pages, &owner, fresh, twos), LT_NO_PAGE);
    assert_int_equal(lt_pages_find(pages, &owner, chain[0], twos), chain[1]);
    assert_int_equal(lt_pages_find(pages, &owner, chain[1], threes), LT_NO_PAGE);
    lt_pages_free(pages);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hit_compares_the_whole_key),
        cmocka_unit_test(eviction_takes_empty_pages_then_the_oldest_tail),
        cmocka_unit_test(a_recycled_page_does_not_inherit_children),
        cmocka_unit_test(equal_pages_merge),
        cmocka_unit_test(a_restored_cache_keeps_its_chains_but_not_the_last_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
