/* A back end's operations around the collectives, which only a group gives out. */
#pragma once

#include "kernels/comm/group.h"
#include "tests/kernels/harness.h"

static inline const lt_exchange_ops *kt_exchange_ops(lt_backend *backend) {
    lt_group *group = NULL;
    assert_int_equal(lt_group_open(backend, 0, 2, NULL, &group, NULL), 0);
    const lt_exchange_ops *ops = group->ops;
    lt_group_close(group);
    return ops;
}
