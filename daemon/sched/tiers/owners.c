/* Clients can invent any number of tenants, so each level has a search tree by key and a heap by size. */
#include "daemon/sched/tiers/owners.h"

#include <search.h>
#include <stdlib.h>

static int compare_keys(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static lt_owner *find_child(lt_owner *parent, uint64_t key) {
    lt_owner **found = tfind(&key, &parent->index, compare_keys);
    return found ? *found : NULL;
}

static void put(lt_owner *child, int32_t place) {
    child->parent->heap[place] = child;
    child->place = place;
}

/* Restores the heap after a change to the child's size or place. */
static void sift(lt_owner *child) {
    lt_owner **heap = child->parent->heap;
    int32_t at = child->place, count = child->parent->children;
    for (; at > 0 && heap[(at - 1) / 2]->blocks < child->blocks; at = (at - 1) / 2)
        put(heap[(at - 1) / 2], at);
    for (int32_t below; (below = 2 * at + 1) < count; at = below) {
        below += below + 1 < count && heap[below + 1]->blocks > heap[below]->blocks;
        if (heap[below]->blocks <= child->blocks)
            break;
        put(heap[below], at);
    }
    put(child, at);
}

static lt_owner *new_child(lt_owner *parent, uint64_t key) {
    if (parent->children == parent->capacity) {
        lt_owner **heap = (lt_owner **)realloc((void *)parent->heap, (2 * parent->capacity + 1) * sizeof(lt_owner *));
        if (!heap)
            return NULL;
        parent->heap = heap;
        parent->capacity = 2 * parent->capacity + 1;
    }
    lt_owner *child = malloc(sizeof *child);
    if (child)
        *child = (lt_owner){.key = key, .parent = parent};
    if (!child || !tsearch(child, &parent->index, compare_keys)) {
        free(child);
        return NULL;
    }
    TAILQ_INIT(&child->slots);
    put(child, parent->children++);
    return child;
}

static lt_owner *add_to_child(lt_owner *parent, uint64_t key) {
    lt_owner *child = find_child(parent, key);
    if (!child && !(child = new_child(parent, key)))
        return NULL;
    child->blocks++;
    sift(child);
    return child;
}

static void remove_from(lt_owner *child) {
    if (--child->blocks > 0) {
        sift(child);
        return;
    }
    lt_owner *parent = child->parent, *last = parent->heap[--parent->children];
    if (last != child) {
        last->place = child->place;
        sift(last);
    }
    tdelete(child, &parent->index, compare_keys);
    free((void *)child->heap);
    free(child);
}

lt_owner *lt_owners_add(lt_owner *root, uint32_t uid, uint64_t tenant) {
    lt_owner *user = add_to_child(root, uid), *owner = user ? add_to_child(user, tenant) : NULL;
    if (user && !owner)
        remove_from(user);
    return owner;
}

void lt_owners_remove(lt_owner *tenant) {
    lt_owner *user = tenant->parent;
    remove_from(tenant);
    remove_from(user);
}

/* The child with this key wins a tie. */
static lt_owner *largest_child(lt_owner *parent, uint64_t key) {
    lt_owner *own = find_child(parent, key);
    return own && own->blocks >= parent->heap[0]->blocks ? own : parent->heap[0];
}

lt_owner *lt_owners_victim(lt_owner *root, uint32_t uid, uint64_t tenant) {
    return root->children ? largest_child(largest_child(root, uid), tenant) : NULL;
}

static void free_with_children(void *owner) {
    lt_owners_free(owner);
    free(owner);
}

void lt_owners_free(lt_owner *root) {
    tdestroy(root->index, free_with_children);
    free((void *)root->heap);
}
