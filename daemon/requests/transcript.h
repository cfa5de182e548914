/* A chat decoded from protobuf messages, which owns its strings. One thread at a time may use it. */
#pragma once

#include "base/arena.h"
#include "model/chat/text.h"
#include "proto/latent.pb-c.h"

/* Starts zeroed. */
typedef struct lt_transcript {
    lt_chat chat;
    lt_message *messages; /* the chat's */
    size_t capacity;
    lt_arena arena;
    uint64_t fingerprint;
} lt_transcript;

void lt_transcript_release(lt_transcript *transcript);

/* Adds the messages and takes the settings. The tools stay if `given` has none. Sampled ids are used only if they carry
 * this lt_text_fingerprint. After a failure the transcript may only be released. */
int lt_transcript_read(lt_transcript *transcript, const Lt__Chat *given, uint64_t fingerprint, lt_error *error);
int lt_transcript_add(lt_transcript *transcript, const Lt__ChatMessage *given, lt_error *error);

static inline lt_string lt_wire_string(ProtobufCBinaryData bytes) {
    return (lt_string){bytes.len ? (const char *)bytes.data : "", bytes.len};
}

static inline ProtobufCBinaryData lt_wire_bytes(lt_string text) {
    return (ProtobufCBinaryData){text.size, (uint8_t *)text.data};
}
