/* What a turn costs the host before scheduling, beside the same chat sent whole. It runs the daemon's own code in this
 * process, from packing the message to the finished sequence, so it needs a tokenizer and no daemon. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/requests/conversation.h"
#include "daemon/requests/quota.h"
#include "ipc/message.h"
#include "tests/bench/serving/serving.h"

enum { TOOLS = 16, MAX_ROUNDS = 4096, REPEATS = 101, RESULT_WORDS = 100, CACHE_BYTES = 64 << 20 };
static const double TARGET_MS = 1;

/* An agent's history: a question, then rounds of a call and its result. */
typedef struct history {
    Lt__ChatMessage *messages[2 * MAX_ROUNDS + 1];
    size_t count;
    ProtobufCBinaryData tools[TOOLS];
    lt_arena arena;
} history;

typedef struct host {
    lt_config config;
    lt_served served;
    lt_quotas quotas;
    lt_conversations conversations;
    int32_t prompt_tokens; /* of the last request */
} host;

static void require(bool condition, const char *complaint) {
    if (condition)
        return;
    fprintf(stderr, "%s\n", complaint);
    exit(1);
}

static void *new_message(lt_arena *arena, const ProtobufCMessageDescriptor *type) {
    void *message = lt_arena_new(arena, 1, type->sizeof_message);
    require(message, "out of memory");
    protobuf_c_message_init(type, message);
    return message;
}

static ProtobufCBinaryData prose(lt_arena *arena, const char *before, int words, const char *after) {
    static const char *const list[] = {"the",    "build", "failed", "in",   "src/main.c", "because", "a",    "header",
                                       "passed", "tests", "of",     "line", "returns",    "42",      "when", "file"};
    char text[4096];
    int size = snprintf(text, sizeof text, "%s", before);
    for (int i = 0; i < words; i++)
        size += snprintf(text + size, sizeof text - size, " %s", list[lrand48() % LT_COUNT(list)]);
    snprintf(text + size, sizeof text - size, "%s", after);
    lt_string kept = lt_string_of(text);
    require(lt_arena_keep(arena, &kept), "out of memory");
    return lt_wire_bytes(kept);
}

static Lt__ChatMessage *add_message(history *past, const char *role, int words) {
    Lt__ChatMessage *message = new_message(&past->arena, &lt__chat_message__descriptor);
    message->role = lt_wire_bytes(lt_string_of(role));
    message->content = prose(&past->arena, "", words, ".");
    return past->messages[past->count++] = message;
}

/* The calls come as text, which costs more than sampled ids would. */
static void add_round(history *past) {
    Lt__ToolCall **calls = lt_arena_new(&past->arena, 1, sizeof(void *));
    require(calls, "out of memory");
    calls[0] = new_message(&past->arena, &lt__tool_call__descriptor);
    calls[0]->name = lt_wire_bytes(lt_string_of("tool0"));
    calls[0]->arguments = prose(&past->arena, "{\"command\": \"", 8, "\"}");
    Lt__ChatMessage *message = add_message(past, "assistant", 60);
    message->details = new_message(&past->arena, &lt__message_details__descriptor);
    message->details->tool_calls = calls;
    message->details->n_tool_calls = 1;
    add_message(past, "tool", RESULT_WORDS);
}

static void evict_caches(void) {
    static volatile char memory[CACHE_BYTES];
    for (size_t i = 0; i < sizeof memory; i += 64)
        memory[i]++;
}

static lt_request *receive(host *self, const Lt__Request *wire) {
    uint8_t *bytes = malloc(lt__request__get_packed_size(wire));
    ProtobufCMessage *decoded = NULL;
    require(bytes && !lt_message_decode(&lt__request__descriptor, bytes, lt__request__pack(wire, bytes), &decoded),
            "the request is too large");
    free(bytes);
    lt_request *request = lt_request_new((Lt__Request *)decoded, 0);
    require(request, "out of memory");
    require(!lt_quota_open(&self->quotas, &self->config, request, &request->error) &&
                !lt_turn_begin(&self->conversations, request),
            request->error.message);
    lt_request_prepare(request, &self->served);
    if (!request->refusal)
        lt_quota_recharge(&self->config, request);
    require(!request->refusal, request->error.message);
    return request;
}

/* Sends the messages from `kept` on, and returns the milliseconds until the sequence was ready. */
static double send_chat(host *self, history *past, bool is_turn, size_t kept) {
    Lt__Chat chat = LT__CHAT__INIT;
    chat.messages = past->messages + kept;
    chat.n_messages = past->count - kept;
    chat.tools = past->tools;
    chat.n_tools = kept ? 0 : TOOLS;
    Lt__Input input = LT__INPUT__INIT;
    input.kind_case = LT__INPUT__KIND_CHAT;
    input.chat = &chat;
    Lt__Turn turn = LT__TURN__INIT;
    turn.kept = (uint32_t)kept;
    Lt__Generate generate = LT__GENERATE__INIT;
    generate.input = &input;
    generate.turn = is_turn ? &turn : NULL;
    generate.has_max_tokens = true;
    generate.max_tokens = 4096;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_GENERATE;
    wire.generate = &generate;

    double start = lt_bench_seconds();
    lt_request *request = receive(self, &wire);
    double ms = 1e3 * (lt_bench_seconds() - start);

    self->prompt_tokens = request->sequence->task.prompt_tokens;
    if (is_turn)
        lt_turn_end(request, &(Lt__Finish){.reason = LT__FINISH_REASON__CANCELLED});
    lt_quota_close(request);
    lt_quota_release(request);
    lt_request_free(request);
    return ms;
}

bool lt_bench_turn(const char *model, int32_t history_tokens) {
    static host self = {.config = {.user_requests = 1, .user_request_mib = 1024}, .served.info.max_context = INT32_MAX};
    static history past;
    lt_error error;
    require(lt_text_open(model, NULL, &self.served.text, &error) == 0, error.message);
    self.served.info.vocab = lt_text_vocab(self.served.text);
    require((self.served.token_cache = lt_token_cache_new(CACHE_BYTES)), "out of memory");
    self.conversations.config = &self.config;
    for (int i = 0; i < TOOLS; i++) {
        char head[64];
        snprintf(head, sizeof head, "{\"name\": \"tool%d\", \"description\": \"", i);
        past.tools[i] = prose(&past.arena, head, 40,
                              "\", \"parameters\": {\"type\": \"object\", \"properties\": "
                              "{\"command\": {\"type\": \"string\"}}}}");
    }
    add_message(&past, "user", 50);
    for (size_t kept = 0; self.prompt_tokens < history_tokens && past.count < 2 * (size_t)MAX_ROUNDS;
         kept = past.count) {
        add_round(&past);
        send_chat(&self, &past, true, kept);
    }

    double turns[REPEATS], wholes[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        past.count--;
        add_message(&past, "tool", RESULT_WORDS);
        evict_caches();
        turns[i] = send_chat(&self, &past, true, past.count - 1);
        int32_t turn_tokens = self.prompt_tokens;
        evict_caches();
        wholes[i] = send_chat(&self, &past, false, 0);
        require(self.prompt_tokens == turn_tokens, "the two prompts differ");
    }
    double turn_ms = lt_bench_median(turns, REPEATS);
    printf("%s: %d tokens in %zu messages, %d tools; a result of %d words is new\n",
           lt_text_format_name(self.served.text), self.prompt_tokens, past.count, TOOLS, RESULT_WORDS);
    printf("a turn %.3f ms (target %g), the whole chat %.3f ms; medians of %d with cold caches\n", turn_ms, TARGET_MS,
           lt_bench_median(wholes, REPEATS), REPEATS);
    lt_conversations_release(&self.conversations);
    lt_token_cache_free(self.served.token_cache);
    lt_text_close(self.served.text);
    lt_arena_release(&past.arena);
    return turn_ms < TARGET_MS;
}
