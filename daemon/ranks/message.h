/* Messages between rank 0 and another rank, over a stream socket. They hold structs as they lie in memory, so both ends
 * must be the same release: ranks of one host are the same file, and hosts compare their builds when they join. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "model/runner.h"

/* Raise it with any change to a message or to a struct in one. */
enum { LT_RANK_PROTOCOL_VERSION = 6 };

typedef enum lt_rank_message_kind {
    /* Between hosts, before a socket is handed to a rank. These three keep their numbers in every version. */
    LT_RANK_CHALLENGE,
    LT_RANK_JOIN_REQUEST,
    LT_RANK_JOIN_REPLY,

    /* From rank 0. */
    LT_RANK_LAYOUT,        /* an lt_layout, with which to load */
    LT_RANK_SUBMIT,        /* see steps.h */
    LT_RANK_SUBMIT_MASKED, /* the same, for a step with token masks */
    LT_RANK_COLLECT,       /* empty */
    LT_RANK_MASKS,         /* the token masks of the latest step, to a rank that samples masked sequences */
    LT_RANK_STOP,          /* an int32_t: the shutdown id under which to keep the pool, or 0 */
    LT_RANK_TRANSFERS,     /* an array of lt_transfer */
    LT_RANK_SLEEP,         /* empty; see daemon/engine/release.h */
    LT_RANK_WAKE,          /* likewise */

    /* To rank 0. */
    LT_RANK_DEVICE,      /* an lt_rank_device */
    LT_RANK_STAGE,       /* an lt_stage_name */
    LT_RANK_PROGRESS,    /* an lt_rank_progress */
    LT_RANK_READY,       /* an lt_rank_memory */
    LT_RANK_RESULTS,     /* see steps.h; the answer to COLLECT with --dp-attention */
    LT_RANK_FAILURE,     /* an lt_rank_failure */
    LT_RANK_KEPT_BLOCKS, /* see steps.h; before READY */
    LT_RANK_ANSWER,      /* an lt_rank_answer */
} lt_rank_message_kind;

typedef struct lt_rank_device {
    uint64_t free_bytes;
    uint64_t kept_bytes; /* that the store holds for the rank, and which are therefore not free */
    uint8_t uuid[16];
    int32_t is_gpu;
} lt_rank_device;

typedef struct lt_rank_progress {
    uint64_t done_bytes, total_bytes;
} lt_rank_progress;

typedef struct lt_rank_memory {
    uint64_t weight_bytes, kv_bytes, work_bytes, used_bytes;
    int32_t shutdown_id; /* see lt_fd_store_shutdown_id */
} lt_rank_memory;

/* To a transfer. */
typedef struct lt_rank_answer {
    int32_t id, status;
} lt_rank_answer;

typedef struct lt_rank_failure {
    int32_t status;
    lt_error error;
} lt_rank_failure;

/* Starts zeroed, and keeps its memory from one message to the next. Its pieces are aligned to 8 bytes. */
typedef struct lt_rank_message {
    struct {
        uint32_t kind, size;
    } head;
    char *body;
    size_t capacity;
    size_t received; /* of a message that is still arriving, with its head */
    size_t taken;
    bool is_broken; /* a put found no memory, or a take ran past the end */
} lt_rank_message;

enum { LT_MAX_RANK_MESSAGE_BYTES = 1 << 30 };

void lt_rank_message_begin(lt_rank_message *message, lt_rank_message_kind kind);
void lt_rank_message_put(lt_rank_message *message, const void *items, size_t count, size_t item_bytes);
/* The next piece, in place; NULL if the message has no such piece. */
void *lt_rank_message_take(lt_rank_message *message, int64_t count, size_t item_bytes);
/* Whether the message is of this kind and is one piece of this size, which has then been copied. */
bool lt_rank_message_read(const lt_rank_message *message, lt_rank_message_kind kind, void *body, size_t bytes);
void lt_rank_message_free(lt_rank_message *message);

/* Both wait until the socket has taken everything. */
int lt_rank_message_send(int fd, const lt_rank_message *message);
int lt_rank_send(int fd, lt_rank_message_kind kind, const void *body, size_t bytes);

/* 0 once a whole message is there, -ECONNRESET if the other end has gone, and -EMSGSIZE for more than `limit` bytes.
 * Without `waits` it may give -EAGAIN, and the next call goes on with the same message. */
int lt_rank_message_receive(int fd, lt_rank_message *message, size_t limit, bool waits);

/* Whether a failure only follows from that of another rank, whose own report says more. */
bool lt_is_lost_contact(int status);
