/* The handshake between hosts has three messages: a challenge, a join request and its reply. The last two end in an
 * HMAC of their content and of a nonce that the other end chose. The coordinator signs no reply to a request with a
 * wrong HMAC. */
#include "daemon/ranks/handshake.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "daemon/ranks/message.h"

/* The coordinator handles one join request at a time, so a host may have to wait for others. */
enum { ACCEPT_TIMEOUT_MS = 2000, JOIN_TIMEOUT_MS = 10000, NONCE_BYTES = 32, MAC_BYTES = 32 };

static const char magic[16] = "latentd ranks";

/* The same in every version. */
typedef struct challenge {
    char magic[16];
    uint32_t version;
    uint8_t nonce[NONCE_BYTES];
} challenge;

typedef struct join_request {
    uint8_t echoed_nonce[NONCE_BYTES], nonce[NONCE_BYTES];
    lt_rank_socket_id socket_id;
    char compatibility[LT_COMPATIBILITY_BYTES];
    uint8_t mac[MAC_BYTES];
} join_request;

typedef struct join_reply {
    uint8_t echoed_nonce[NONCE_BYTES];
    int32_t status;
    lt_error refusal;
    uint8_t mac[MAC_BYTES];
} join_reply;

/* Computes a message's HMAC. Requests and replies differ in length, so neither's can pass for the other's. */
static bool sign(const lt_compatibility *compatibility, const void *message, size_t bytes, uint8_t mac[MAC_BYTES]) {
    return HMAC(EVP_sha256(), compatibility->key, sizeof compatibility->key, message, bytes - MAC_BYTES, mac, NULL) !=
           NULL;
}

/* A signed message starts with the nonce that it answers, and ends with its HMAC. */
static bool is_signed(const lt_compatibility *compatibility, const void *message, size_t bytes,
                      const uint8_t nonce[NONCE_BYTES]) {
    uint8_t mac[MAC_BYTES];
    return sign(compatibility, message, bytes, mac) && memcmp(message, nonce, NONCE_BYTES) == 0 &&
           CRYPTO_memcmp(mac, (const uint8_t *)message + bytes - MAC_BYTES, MAC_BYTES) == 0;
}

/* Receives one message of this kind and size in time; -EPROTO for any other. */
static int await(int fd, lt_rank_message_kind kind, void *body, size_t bytes, int patience_ms) {
    lt_rank_message message = {0};
    int64_t deadline_ms = lt_now_ms() + patience_ms;
    int status;
    while ((status = lt_rank_message_receive(fd, &message, bytes, false)) == -EAGAIN) {
        int64_t left_ms = deadline_ms - lt_now_ms();
        if (left_ms <= 0) {
            status = -ETIMEDOUT;
            break;
        }
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)left_ms);
    }
    if (status == -EMSGSIZE || (status == 0 && !lt_rank_message_read(&message, kind, body, bytes)))
        status = -EPROTO;
    lt_rank_message_free(&message);
    return status;
}

int lt_handshake_accept(int fd, const lt_compatibility *compatibility, lt_rank_socket_check *check, void *context,
                        lt_rank_socket_id *socket_id, lt_error *error) {
    challenge offer = {.version = LT_RANK_PROTOCOL_VERSION};
    memcpy(offer.magic, magic, sizeof magic);
    arc4random_buf(offer.nonce, NONCE_BYTES);
    join_request request;
    int status = lt_rank_send(fd, LT_RANK_CHALLENGE, &offer, sizeof offer);
    if (status < 0 || (status = await(fd, LT_RANK_JOIN_REQUEST, &request, sizeof request, ACCEPT_TIMEOUT_MS)) < 0)
        return lt_fail(error, status, "it did not answer as this version of latentd does: %s", strerror(-status));

    join_reply reply = {0};
    if (is_signed(compatibility, &request, sizeof request, offer.nonce)) {
        request.compatibility[LT_COMPATIBILITY_BYTES - 1] = '\0';
        reply.status = lt_compatibility_compare(compatibility->text, request.compatibility, &reply.refusal);
        if (reply.status == 0)
            reply.status = check(context, request.socket_id, &reply.refusal);
        memcpy(reply.echoed_nonce, request.nonce, NONCE_BYTES);
        sign(compatibility, &reply, sizeof reply, reply.mac);
    } else {
        reply.status = lt_fail(&reply.refusal, -EACCES, "its secret is not the coordinator's");
    }
    status = lt_rank_send(fd, LT_RANK_JOIN_REPLY, &reply, sizeof reply);
    if (reply.status < 0)
        return lt_fail(error, reply.status, "%s", reply.refusal.message);
    *socket_id = request.socket_id;
    return status < 0 ? lt_fail(error, status, "it left: %s", strerror(-status)) : 0;
}

static int unanswered(int status, lt_error *error) {
    if (status == -EPROTO)
        return lt_fail(error, status, "what listens there is not latentd");
    return lt_fail(error, -EAGAIN, "the coordinator does not answer: %s", strerror(-status));
}

int lt_handshake_join(int fd, const lt_compatibility *compatibility, lt_rank_socket_id socket_id, lt_error *error) {
    challenge offer = {0};
    int status = await(fd, LT_RANK_CHALLENGE, &offer, sizeof offer, JOIN_TIMEOUT_MS);
    if (status < 0 || memcmp(offer.magic, magic, sizeof magic) != 0)
        return unanswered(status < 0 ? status : -EPROTO, error);
    if (offer.version != LT_RANK_PROTOCOL_VERSION)
        return lt_fail(error, -EPROTO, "the coordinator speaks version %u between ranks, and this latentd version %d",
                       offer.version, LT_RANK_PROTOCOL_VERSION);

    join_request own = {.socket_id = socket_id};
    memcpy(own.echoed_nonce, offer.nonce, NONCE_BYTES);
    arc4random_buf(own.nonce, NONCE_BYTES);
    memcpy(own.compatibility, compatibility->text, LT_COMPATIBILITY_BYTES);
    sign(compatibility, &own, sizeof own, own.mac);
    join_reply reply = {0};
    if ((status = lt_rank_send(fd, LT_RANK_JOIN_REQUEST, &own, sizeof own)) < 0 ||
        (status = await(fd, LT_RANK_JOIN_REPLY, &reply, sizeof reply, JOIN_TIMEOUT_MS)) < 0)
        return unanswered(status, error);
    if (!is_signed(compatibility, &reply, sizeof reply, own.nonce))
        return lt_fail(error, -EACCES, "this host's secret is not the coordinator's");
    return reply.status ? lt_fail(error, -EPERM, "%.*s", (int)sizeof reply.refusal - 1, reply.refusal.message) : 0;
}
