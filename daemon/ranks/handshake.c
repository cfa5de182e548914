/* Three messages: a challenge, an application and a verdict. The last two end in an HMAC of their content and of a
 * nonce that the other end chose. The coordinator signs nothing for a stranger. */
#include "daemon/ranks/handshake.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "daemon/ranks/message.h"

/* The coordinator hears one application at a time, so an applicant may have to wait for others. */
enum { ADMIT_PATIENCE_MS = 2000, APPLY_PATIENCE_MS = 10000, NONCE_BYTES = 32, PROOF_BYTES = 32 };

static const char magic[16] = "latentd ranks";

/* The same in every version. */
typedef struct challenge {
    char magic[16];
    uint32_t version;
    uint8_t nonce[NONCE_BYTES];
} challenge;

typedef struct application {
    uint8_t answers[NONCE_BYTES], nonce[NONCE_BYTES];
    lt_seat seat;
    char terms[LT_COMPATIBILITY_BYTES];
    uint8_t proof[PROOF_BYTES];
} application;

typedef struct verdict {
    uint8_t answers[NONCE_BYTES];
    int32_t status;
    lt_error refusal;
    uint8_t proof[PROOF_BYTES];
} verdict;

/* The two kinds of message differ in length, so neither's proof can pass for the other's. */
static bool prove(const lt_compatibility *terms, const void *message, size_t bytes, uint8_t proof[PROOF_BYTES]) {
    return HMAC(EVP_sha256(), terms->key, sizeof terms->key, message, bytes - PROOF_BYTES, proof, NULL) != NULL;
}

/* A signed message starts with the nonce that it answers, and ends with its proof. */
static bool is_proven(const lt_compatibility *terms, const void *message, size_t bytes,
                      const uint8_t nonce[NONCE_BYTES]) {
    uint8_t proof[PROOF_BYTES];
    return prove(terms, message, bytes, proof) && memcmp(message, nonce, NONCE_BYTES) == 0 &&
           CRYPTO_memcmp(proof, (const uint8_t *)message + bytes - PROOF_BYTES, PROOF_BYTES) == 0;
}

/* -EPROTO for any other message. */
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

int lt_handshake_admit(int fd, const lt_compatibility *terms, lt_seat_check *check, void *context, lt_seat *seat,
                       lt_error *error) {
    challenge question = {.version = LT_RANK_PROTOCOL_VERSION};
    memcpy(question.magic, magic, sizeof magic);
    arc4random_buf(question.nonce, NONCE_BYTES);
    application applicant;
    int status = lt_rank_send(fd, LT_RANK_CHALLENGE, &question, sizeof question);
    if (status < 0 || (status = await(fd, LT_RANK_APPLICATION, &applicant, sizeof applicant, ADMIT_PATIENCE_MS)) < 0)
        return lt_fail(error, status, "it did not answer as this version of latentd does: %s", strerror(-status));

    verdict answer = {0};
    if (is_proven(terms, &applicant, sizeof applicant, question.nonce)) {
        applicant.terms[LT_COMPATIBILITY_BYTES - 1] = '\0';
        answer.status = lt_compatibility_compare(terms->text, applicant.terms, &answer.refusal);
        if (answer.status == 0)
            answer.status = check(context, applicant.seat, &answer.refusal);
        memcpy(answer.answers, applicant.nonce, NONCE_BYTES);
        prove(terms, &answer, sizeof answer, answer.proof);
    } else {
        answer.status = lt_fail(&answer.refusal, -EACCES, "its secret is not the coordinator's");
    }
    status = lt_rank_send(fd, LT_RANK_VERDICT, &answer, sizeof answer);
    if (answer.status < 0)
        return lt_fail(error, answer.status, "%s", answer.refusal.message);
    *seat = applicant.seat;
    return status < 0 ? lt_fail(error, status, "it left: %s", strerror(-status)) : 0;
}

static int unanswered(int status, lt_error *error) {
    if (status == -EPROTO)
        return lt_fail(error, status, "what listens there is not latentd");
    return lt_fail(error, -EAGAIN, "the coordinator does not answer: %s", strerror(-status));
}

int lt_handshake_apply(int fd, const lt_compatibility *terms, lt_seat seat, lt_error *error) {
    challenge question = {0};
    int status = await(fd, LT_RANK_CHALLENGE, &question, sizeof question, APPLY_PATIENCE_MS);
    if (status < 0 || memcmp(question.magic, magic, sizeof magic) != 0)
        return unanswered(status < 0 ? status : -EPROTO, error);
    if (question.version != LT_RANK_PROTOCOL_VERSION)
        return lt_fail(error, -EPROTO, "the coordinator speaks version %u between ranks, and this latentd version %d",
                       question.version, LT_RANK_PROTOCOL_VERSION);

    application own = {.seat = seat};
    memcpy(own.answers, question.nonce, NONCE_BYTES);
    arc4random_buf(own.nonce, NONCE_BYTES);
    memcpy(own.terms, terms->text, LT_COMPATIBILITY_BYTES);
    prove(terms, &own, sizeof own, own.proof);
    verdict answer = {0};
    if ((status = lt_rank_send(fd, LT_RANK_APPLICATION, &own, sizeof own)) < 0 ||
        (status = await(fd, LT_RANK_VERDICT, &answer, sizeof answer, APPLY_PATIENCE_MS)) < 0)
        return unanswered(status, error);
    if (!is_proven(terms, &answer, sizeof answer, own.nonce))
        return lt_fail(error, -EACCES, "this host's secret is not the coordinator's");
    return answer.status ? lt_fail(error, -EPERM, "%.*s", (int)sizeof answer.refusal - 1, answer.refusal.message) : 0;
}
