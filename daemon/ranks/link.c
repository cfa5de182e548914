/* A message is its kind, its size and its bytes. */
#include "daemon/ranks/link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { ALIGNMENT = 8 };

static bool reserve(lt_parcel *parcel, size_t bytes) {
    if (parcel->body && bytes <= parcel->capacity)
        return true;
    size_t capacity = LT_MAX(bytes, 2 * parcel->capacity) + ALIGNMENT;
    char *body = bytes <= LT_MAX_PARCEL_BYTES ? realloc(parcel->body, capacity) : NULL;
    if (!body)
        return false;
    parcel->body = body;
    parcel->capacity = capacity;
    return true;
}

void lt_parcel_begin(lt_parcel *parcel, lt_parcel_kind kind) {
    *parcel = (lt_parcel){.head.kind = kind, .body = parcel->body, .capacity = parcel->capacity};
}

void lt_parcel_put(lt_parcel *parcel, const void *items, size_t count, size_t item_bytes) {
    size_t bytes = count * item_bytes, padded = LT_ROUND_UP(bytes, ALIGNMENT);
    parcel->is_broken |= !reserve(parcel, parcel->head.size + padded);
    if (parcel->is_broken || bytes == 0)
        return;
    char *place = parcel->body + parcel->head.size;
    memcpy(place, items, bytes);
    memset(place + bytes, 0, padded - bytes);
    parcel->head.size += (uint32_t)padded;
}

void *lt_parcel_take(lt_parcel *parcel, int64_t count, size_t item_bytes) {
    size_t padded = LT_ROUND_UP((size_t)count * item_bytes, ALIGNMENT);
    parcel->is_broken |= count < 0 || count > LT_MAX_PARCEL_BYTES || padded > parcel->head.size - parcel->taken;
    if (parcel->is_broken)
        return NULL;
    parcel->taken += padded;
    return parcel->body + parcel->taken - padded;
}

bool lt_parcel_read(const lt_parcel *parcel, lt_parcel_kind kind, void *body, size_t bytes) {
    if (parcel->head.kind != kind || parcel->head.size != bytes)
        return false;
    memcpy(body, parcel->body, bytes);
    return true;
}

void lt_parcel_free(lt_parcel *parcel) {
    free(parcel->body);
    *parcel = (lt_parcel){0};
}

int lt_link_send(int fd, const lt_parcel *parcel) {
    if (parcel->is_broken)
        return -ENOMEM;
    struct iovec parts[] = {{(void *)&parcel->head, sizeof parcel->head}, {parcel->body, parcel->head.size}};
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

int lt_link_say(int fd, lt_parcel_kind kind, const void *body, size_t bytes) {
    return lt_link_send(fd, &(lt_parcel){.head = {kind, (uint32_t)bytes}, .body = (char *)body});
}

/* Fills `place` with the message's bytes from `start` to `end`. */
static int receive_part(int fd, lt_parcel *parcel, void *place, size_t start, size_t end, bool waits) {
    while (parcel->received < end) {
        ssize_t got =
            recv(fd, (char *)place + (parcel->received - start), end - parcel->received, waits ? 0 : MSG_DONTWAIT);
        if (got == 0)
            return -ECONNRESET;
        if (got < 0 && errno != EINTR)
            return -errno;
        parcel->received += (size_t)LT_MAX(got, 0);
    }
    return 0;
}

int lt_link_receive(int fd, lt_parcel *parcel, size_t limit, bool waits) {
    size_t head = sizeof parcel->head;
    int status = receive_part(fd, parcel, &parcel->head, 0, head, waits);
    if (status < 0)
        return status;
    if (parcel->head.size > limit)
        return -EMSGSIZE;
    if (!reserve(parcel, parcel->head.size))
        return -ENOMEM;
    if ((status = receive_part(fd, parcel, parcel->body, head, head + parcel->head.size, waits)) < 0)
        return status;
    parcel->received = parcel->taken = 0;
    parcel->is_broken = false;
    return 0;
}

bool lt_is_lost_contact(int status) {
    return status == -ECONNRESET || status == -ECONNABORTED || status == -EPIPE;
}
