/* How many blocks of a tier each uid and each of its tenants has, and who gives one up when the tier is full: the uid
 * with the most, and of that the tenant with the most. Nobody can therefore push another below its own size. */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

/* The root, a uid or a tenant. The root starts zeroed, and the others exist while they have blocks. */
typedef struct lt_owner {
    uint64_t key; /* first, for the index */
    struct lt_owner *parent;
    int32_t blocks;
    TAILQ_HEAD(, lt_tier_slot) slots; /* of a tenant, from the least recently used */

    void *index;            /* of the children, by key */
    struct lt_owner **heap; /* of the children, a max-heap by blocks */
    int32_t children, capacity;
    int32_t place; /* in the parent's heap */
} lt_owner;

/* Counts one more block, and returns its tenant; NULL when memory runs out. */
lt_owner *lt_owners_add(lt_owner *root, uint32_t uid, uint64_t tenant);

/* Counts one block less, and frees the tenant with its last. */
void lt_owners_remove(lt_owner *tenant);

/* The tenant that makes room for a block of this uid and tenant, which is itself if nobody has more. NULL if there are
 * no blocks. */
lt_owner *lt_owners_victim(lt_owner *root, uint32_t uid, uint64_t tenant);

void lt_owners_free(lt_owner *root);
