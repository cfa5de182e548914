/* See fake_tiers.h. */
#include "tests/unit/fake_tiers.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MOST_SLOTS = 512 };

struct fake_tiers {
    lt_tiers *tiers;
    lt_tier_options options;
    fake_model *model;
    lt_block_label labels[LT_TIERS][LT_BLOCK_KINDS][MOST_SLOTS];
    fake_block blocks[LT_TIERS][LT_BLOCK_KINDS][MOST_SLOTS];
    lt_transfer open[LT_MAX_TRANSFERS], taken[LT_MAX_TRANSFERS];
    int32_t open_count;
    bool disk_hangs;
};

fake_tiers *fake_tiers_new(lt_tiers *tiers, const lt_tier_options *options, fake_model *model) {
    fake_tiers *fake = calloc(1, sizeof *fake);
    if (!fake)
        abort();
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        assert_true(options->slots[tier][LT_PAGE_BLOCK] <= MOST_SLOTS);
    fake->options = *options;
    fake_tiers_restart(fake, tiers, model);
    return fake;
}

void fake_tiers_free(fake_tiers *fake) {
    free(fake);
}

void fake_tiers_restart(fake_tiers *fake, lt_tiers *tiers, fake_model *model) {
    lt_kept_blocks kept;
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++) {
            kept.labels[tier][kind] = fake->labels[tier][kind];
            kept.count[tier][kind] = fake->options.slots[tier][kind];
        }
    }
    lt_tiers_restore(tiers, &kept);
    fake->tiers = tiers;
    fake->model = model;
    fake->open_count = 0;
}

void fake_tiers_hang_disk(fake_tiers *fake) {
    fake->disk_hangs = true;
}

bool fake_tiers_take(fake_tiers *fake) {
    bool has_given_up = false;
    int32_t count = lt_tiers_take_transfers(fake->tiers, fake->taken, &has_given_up);
    for (const lt_transfer *t = fake->taken; t < fake->taken + count; t++) {
        lt_transfer *open = fake->open;
        while (open < fake->open + fake->open_count && open->id != t->id)
            open++;
        assert_int_equal(open < fake->open + fake->open_count, t->cancels);
        fake->open_count += !t->cancels;
        *open = *t;
        if (!t->cancels && (t->from.tier == LT_DEVICE_TIER || t->to.tier == LT_DEVICE_TIER))
            fake_model_check_copy(fake->model, t->kind, t->to.tier == LT_DEVICE_TIER ? t->to.index : t->from.index,
                                  t->to.tier == LT_DEVICE_TIER);
    }
    return count > 0 || has_given_up;
}

static int copy(fake_tiers *fake, const lt_transfer *t, bool fails) {
    fake_block block;
    if (t->from.tier == LT_DEVICE_TIER) {
        fake_model_copy(fake->model, t->kind, t->from.index, &block, false);
    } else {
        assert_in_range(t->from.index, 0, fake->options.slots[t->from.tier][t->kind] - 1);
        const lt_block_label *label = &fake->labels[t->from.tier][t->kind][t->from.index];
        assert_true(lt_same_block(&label->key, &t->label.key));
        block = fake->blocks[t->from.tier][t->kind][t->from.index];
    }
    if (fails)
        return t->to.tier == LT_DEVICE_TIER ? -EBADMSG : -ENOSPC;
    if (t->to.tier == LT_DEVICE_TIER) {
        fake_model_copy(fake->model, t->kind, t->to.index, &block, true);
    } else {
        assert_in_range(t->to.index, 0, fake->options.slots[t->to.tier][t->kind] - 1);
        fake->labels[t->to.tier][t->kind][t->to.index] = t->label;
        fake->blocks[t->to.tier][t->kind][t->to.index] = block;
    }
    return 0;
}

bool fake_tiers_run_one(fake_tiers *fake, uint64_t random, bool fails) {
    for (int32_t i = 0; i < fake->open_count; i++) {
        lt_transfer *open = &fake->open[(random + i) % fake->open_count], t = *open;
        bool hangs = fake->disk_hangs && (t.from.tier == LT_DISK_TIER || t.to.tier == LT_DISK_TIER);
        if (hangs && !t.cancels)
            continue;
        *open = fake->open[--fake->open_count];
        int status = t.cancels && (hangs || random % 3) ? -ECANCELED : copy(fake, &t, fails);
        for (int32_t rank = 0; rank < fake->options.ranks; rank++)
            assert_true(lt_tiers_answer(fake->tiers, t.id, rank == 0 ? status : 0));
        return true;
    }
    return false;
}
