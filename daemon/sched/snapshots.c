/* A snapshot is pinned, or in a queue that starts with the unused ones and goes on from the least recently used. */
#include "daemon/sched/snapshots.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "daemon/sched/pages.h"

typedef struct snapshot {
    int32_t page; /* LT_NO_PAGE if unused */
    int32_t pins;
    bool passing;
    TAILQ_ENTRY(snapshot) link;
} snapshot;

struct lt_snapshots {
    snapshot *all;
    snapshot **of_page;
    int32_t count;
    TAILQ_HEAD(, snapshot) queue;
};

lt_snapshots *lt_snapshots_new(int32_t count, int32_t pages) {
    lt_snapshots *snapshots = malloc(sizeof *snapshots);
    if (!snapshots)
        return NULL;
    *snapshots = (lt_snapshots){
        .all = calloc(count, sizeof(snapshot)), .of_page = calloc(pages, sizeof(snapshot *)), .count = count};
    if (!snapshots->all || !snapshots->of_page) {
        lt_snapshots_free(snapshots);
        return NULL;
    }
    TAILQ_INIT(&snapshots->queue);
    for (int32_t id = 0; id < count; id++) {
        snapshots->all[id].page = LT_NO_PAGE;
        TAILQ_INSERT_TAIL(&snapshots->queue, &snapshots->all[id], link);
    }
    return snapshots;
}

void lt_snapshots_free(lt_snapshots *snapshots) {
    if (!snapshots)
        return;
    free(snapshots->all);
    free(snapshots->of_page);
    free(snapshots);
}

int32_t lt_snapshots_of(const lt_snapshots *snapshots, int32_t page) {
    const snapshot *own = snapshots->of_page[page];
    return own ? (int32_t)(own - snapshots->all) : LT_NO_SNAPSHOT;
}

static void attach(lt_snapshots *snapshots, snapshot *moved, int32_t page) {
    if (moved->page != LT_NO_PAGE)
        snapshots->of_page[moved->page] = NULL;
    moved->page = page;
    if (page != LT_NO_PAGE)
        snapshots->of_page[page] = moved;
}

static void touch(lt_snapshots *snapshots, snapshot *used) {
    if (used->pins)
        return;
    TAILQ_REMOVE(&snapshots->queue, used, link);
    TAILQ_INSERT_TAIL(&snapshots->queue, used, link);
}

int32_t lt_snapshots_assign(lt_snapshots *snapshots, int32_t page, bool passing) {
    snapshot *own = snapshots->of_page[page];
    if (!own) {
        own = TAILQ_FIRST(&snapshots->queue);
        assert(own);
        attach(snapshots, own, page);
        own->passing = passing;
    }
    touch(snapshots, own);
    return lt_snapshots_of(snapshots, page);
}

void lt_snapshots_hold(lt_snapshots *snapshots, int32_t id) {
    if (snapshots->all[id].pins++ == 0)
        TAILQ_REMOVE(&snapshots->queue, &snapshots->all[id], link);
}

void lt_snapshots_release(lt_snapshots *snapshots, int32_t id) {
    snapshot *held = &snapshots->all[id];
    if (--held->pins > 0)
        return;
    if (held->page == LT_NO_PAGE)
        TAILQ_INSERT_HEAD(&snapshots->queue, held, link);
    else
        TAILQ_INSERT_TAIL(&snapshots->queue, held, link);
}

int32_t lt_snapshots_hold_unused(lt_snapshots *snapshots) {
    snapshot *oldest = TAILQ_FIRST(&snapshots->queue);
    assert(oldest);
    attach(snapshots, oldest, LT_NO_PAGE);
    oldest->passing = false;
    lt_snapshots_hold(snapshots, (int32_t)(oldest - snapshots->all));
    return (int32_t)(oldest - snapshots->all);
}

bool lt_snapshots_is_passing(const lt_snapshots *snapshots, int32_t page) {
    return snapshots->of_page[page]->passing;
}

void lt_snapshots_pin(lt_snapshots *snapshots, int32_t page) {
    snapshots->of_page[page]->passing = false;
    lt_snapshots_hold(snapshots, lt_snapshots_of(snapshots, page));
}

void lt_snapshots_unpin(lt_snapshots *snapshots, int32_t page) {
    lt_snapshots_release(snapshots, lt_snapshots_of(snapshots, page));
}

void lt_snapshots_drop(lt_snapshots *snapshots, int32_t page) {
    snapshot *own = snapshots->of_page[page];
    if (!own)
        return;
    int32_t id = lt_snapshots_of(snapshots, page);
    lt_snapshots_hold(snapshots, id);
    attach(snapshots, own, LT_NO_PAGE);
    lt_snapshots_release(snapshots, id);
}

void lt_snapshots_supersede(lt_snapshots *snapshots, int32_t page) {
    if (snapshots->of_page[page] && snapshots->of_page[page]->passing)
        lt_snapshots_drop(snapshots, page);
}

void lt_snapshots_move(lt_snapshots *snapshots, int32_t page, int32_t equal) {
    snapshot *own = snapshots->of_page[page], *other = snapshots->of_page[equal];
    if (own && other) {
        other->passing = false;
        touch(snapshots, other);
    } else if (own) {
        attach(snapshots, own, equal);
    }
}

void lt_snapshots_adopt(lt_snapshots *snapshots, int32_t page, int32_t id) {
    if (id < 0 || id >= snapshots->count || snapshots->all[id].page != LT_NO_PAGE)
        return;
    attach(snapshots, &snapshots->all[id], page);
    touch(snapshots, &snapshots->all[id]);
}
