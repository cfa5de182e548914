/* Which page each snapshot belongs to. A snapshot is a slot's state at the end of its page, so it is found through the
 * page, by those who may share that, and is worth nothing once the page is reused. It holds ids only. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { LT_NO_SNAPSHOT = -1 };

typedef struct lt_snapshots lt_snapshots;

/* NULL when memory runs out. */
lt_snapshots *lt_snapshots_new(int32_t count, int32_t pages);
void lt_snapshots_free(lt_snapshots *snapshots);

int32_t lt_snapshots_of(const lt_snapshots *snapshots, int32_t page);

/* The page's snapshot, for the caller to save into. If it has none, it gets an unused one, or failing that the one that
 * has gone unused longest; not all may be pinned. A passing one is wanted only until the next page has one. */
int32_t lt_snapshots_assign(lt_snapshots *snapshots, int32_t page, bool passing);

/* The page must have a snapshot. While it is pinned it is not evicted, and afterwards it counts as just used. */
void lt_snapshots_pin(lt_snapshots *snapshots, int32_t page);
void lt_snapshots_unpin(lt_snapshots *snapshots, int32_t page);

/* For copies to and from the tiers. A snapshot that is held may lose its page, but keeps its content. */
void lt_snapshots_hold(lt_snapshots *snapshots, int32_t id);
void lt_snapshots_release(lt_snapshots *snapshots, int32_t id);
/* Holds one that belongs to no page, evicting one as lt_snapshots_assign does. */
int32_t lt_snapshots_hold_unused(lt_snapshots *snapshots);

/* The page must have a snapshot. */
bool lt_snapshots_is_passing(const lt_snapshots *snapshots, int32_t page);

/* These do nothing for a page without a snapshot. */

void lt_snapshots_drop(lt_snapshots *snapshots, int32_t page);
/* Drops a passing one, unless a second sequence has had a use for it. */
void lt_snapshots_supersede(lt_snapshots *snapshots, int32_t page);
/* Hands it to a page of equal content, unless that has one. */
void lt_snapshots_move(lt_snapshots *snapshots, int32_t page, int32_t equal);

/* Gives a page a snapshot that was loaded, or that it had in an earlier process, if that id is valid and unused. */
void lt_snapshots_adopt(lt_snapshots *snapshots, int32_t page, int32_t id);
