/* A message is its kind, its size and its bytes. */
#include "daemon/ranks/message.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { ALIGNMENT = 8 };

static bool reserve(lt_rank_message *message, size_t bytes) {
    if (message->body && bytes <= message->capacity)
        return true;
    size_t capacity = LT_MAX(bytes, 2 * message->capacity) + ALIGNMENT;
    char *body = bytes <= LT_MAX_RANK_MESSAGE_BYTES ? realloc(message->body, capacity) : NULL;
    if (!body)
        return false;
    message->body = body;
    message->capacity = capacity;
    return true;
}

void lt_rank_message_begin(lt_rank_message *message, lt_rank_message_kind kind) {
    *message = (lt_rank_message){.head.kind = kind, .body = message->body, .capacity = message->capacity};
}

void lt_rank_message_put(lt_rank_message *message, const void *items, size_t count, size_t item_bytes) {
    size_t bytes = count * item_bytes, padded = LT_ROUND_UP(bytes, ALIGNMENT);
    message->is_broken |= !reserve(message, message->head.size + padded);
    if (message->is_broken || bytes == 0)
        return;
    char *place = message->body + message->head.size;
    memcpy(place, items, bytes);
    memset(place + bytes, 0, padded - bytes);
    message->head.size += (uint32_t)padded;
}

void *lt_rank_message_take(lt_rank_message *message, int64_t count, size_t item_bytes) {
    size_t padded = LT_ROUND_UP((size_t)count * item_bytes, ALIGNMENT);
    message->is_broken |=
        count < 0 || count > LT_MAX_RANK_MESSAGE_BYTES || padded > message->head.size - message->taken;
    if (message->is_broken)
        return NULL;
    message->taken += padded;
    return message->body + message->taken - padded;
}

bool lt_rank_message_read(const lt_rank_message *message, lt_rank_message_kind kind, void *body, size_t bytes) {
    if (message->head.kind != kind || message->head.size != bytes)
        return false;
    memcpy(body, message->body, bytes);
    return true;
}

void lt_rank_message_free(lt_rank_message *message) {
    free(message->body);
    *message = (lt_rank_message){0};
}

int lt_rank_message_send(int fd, const lt_rank_message *message) {
    if (message->is_broken)
        return -ENOMEM;
    struct iovec parts[] = {{(void *)&message->head, sizeof message->head}, {message->body, message->head.size}};
    while (parts[0].iov_len + parts[1].iov_len > 0) {
        ssize_t sent = sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = LT_COUNT(parts)}, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return -errno;
        for (struct iovec *part = parts; sent > 0 && part < parts + LT_COUNT(parts); part++) {
            size_t done = LT_MIN((size_t)sent, part->iov_len);
            *part = (struct iovec){(char *)part->iov_base + done, part->iov_len - done};
            sent -= (ssize_t)done;
        }
    }
    return 0;
}

int lt_rank_send(int fd, lt_rank_message_kind kind, const void *body, size_t bytes) {
    return lt_rank_message_send(fd, &(lt_rank_message){.head = {kind, (uint32_t)bytes}, .body = (char *)body});
}

/* Fills `place` with the message's bytes from `start` to `end`. */
static int receive_part(int fd, lt_rank_message *message, void *place, size_t start, size_t end, bool waits) {
    while (message->received < end) {
        ssize_t got =
            recv(fd, (char *)place + (message->received - start), end - message->received, waits ? 0 : MSG_DONTWAIT);
        if (got == 0)
            return -ECONNRESET;
        if (got < 0 && errno != EINTR)
            return -errno;
        message->received += (size_t)LT_MAX(got, 0);
    }
    return 0;
}

int lt_rank_message_receive(int fd, lt_rank_message *message, size_t limit, bool waits) {
    size_t head = sizeof message->head;
    int status = receive_part(fd, message, &message->head, 0, head, waits);
    if (status < 0)
        return status;
    if (message->head.size > limit)
        return -EMSGSIZE;
    if (!reserve(message, message->head.size))
        return -ENOMEM;
    if ((status = receive_part(fd, message, message->body, head, head + message->head.size, waits)) < 0)
        return status;
    message->received = message->taken = 0;
    message->is_broken = false;
    return 0;
}

bool lt_is_lost_contact(int status) {
    return status == -ECONNRESET || status == -ECONNABORTED || status == -EPIPE;
}
