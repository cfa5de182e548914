/* The division of a limit among tenants. */
#include "base/integer.h"
#include "base/ledger.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>

#include <cmocka.h>

enum { LIMIT = 1200 };

static bool take_one(lt_account *account) {
    bool fits = lt_account_fits(account, LT_RESOURCE_BYTES, 1, LIMIT);
    lt_account_charge(account, LT_RESOURCE_BYTES, fits);
    return fits;
}

static size_t take_all(lt_account *account) {
    while (take_one(account))
        continue;
    return account->held[LT_RESOURCE_BYTES];
}

static void give_back_and_close(lt_account *account) {
    lt_account_refund(account, LT_RESOURCE_BYTES, account->held[LT_RESOURCE_BYTES]);
    lt_account_close(account);
}

static void each_greedy_tenant_leaves_as_much_as_it_takes(void **state) {
    (void)state;
    lt_ledger ledger = {0};
    lt_account *first = lt_account_open(&ledger, lt_string_of("a")),
               *second = lt_account_open(&ledger, lt_string_of("b"));
    lt_account *owner = lt_account_open(&ledger, lt_string_of(""));
    assert_int_equal(take_all(first), LIMIT / 2);
    assert_int_equal(take_all(second), LIMIT / 4);
    assert_int_equal(take_all(owner), LIMIT / 4);
    give_back_and_close(owner);
    give_back_and_close(second);
    give_back_and_close(first);
    assert_null(ledger.accounts);
}

static void tenants_that_come_and_go_end_with_equal_shares(void **state) {
    (void)state;
    lt_ledger ledger = {0};
    lt_account *accounts[3];
    for (size_t i = 0; i < LT_COUNT(accounts); i++)
        take_all(accounts[i] = lt_account_open(&ledger, (lt_string){"abc", i + 1}));
    for (size_t turn = 0; turn < LIMIT * LT_COUNT(accounts); turn++) {
        lt_account_refund(accounts[turn % LT_COUNT(accounts)], LT_RESOURCE_BYTES, 1);
        take_all(accounts[turn % LT_COUNT(accounts)]);
    }
    for (size_t i = 0; i < LT_COUNT(accounts); i++) {
        assert_in_range(accounts[i]->held[LT_RESOURCE_BYTES], LIMIT / 4 - 1, LIMIT / 4 + 1);
        give_back_and_close(accounts[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_greedy_tenant_leaves_as_much_as_it_takes),
        cmocka_unit_test(tenants_that_come_and_go_end_with_equal_shares),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
