#include "daemon/requests/conversation.h"

#include <errno.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "daemon/requests/quota.h"

/* Beyond this many, a connection's conversations are sent whole with each turn. */
enum { MAX_CONVERSATIONS = 1024 };

typedef struct lt_conversation {
    uint64_t id;
    lt_transcript transcript;
    /* The account that pays for it between turns. */
    lt_account *quota;
    size_t charged_bytes;
    LIST_ENTRY(lt_conversation) link;
} lt_conversation;

struct lt_turn {
    lt_conversations *owner;
    lt_conversation *conversation; /* NULL once it is back in `owner` */

    /* The reply. */
    lt_buffer answer, reasoning;
    lt_buffer calls; /* pointers to Lt__ToolCall, in `arena` */
    lt_arena arena;
    Lt__ChatMessage message;
    Lt__MessageDetails details;
    Lt__Sampled sampled;
};

static void free_conversation(lt_conversation *conversation) {
    if (!conversation)
        return;
    lt_transcript_release(&conversation->transcript);
    free(conversation);
}

static lt_conversation *detach(lt_conversations *conversations, uint64_t id) {
    lt_conversation *conversation = LIST_FIRST(&conversations->list);
    while (conversation && conversation->id != id)
        conversation = LIST_NEXT(conversation, link);
    if (conversation) {
        LIST_REMOVE(conversation, link);
        conversations->count--;
    }
    return conversation;
}

static void discard(lt_conversation *conversation) {
    if (conversation)
        lt_quota_refund(conversation->quota, conversation->charged_bytes);
    free_conversation(conversation);
}

void lt_conversations_forget(lt_conversations *conversations, uint64_t id) {
    discard(detach(conversations, id));
}

void lt_conversations_release(lt_conversations *conversations) {
    for (lt_conversation *conversation, *next = LIST_FIRST(&conversations->list); (conversation = next);) {
        next = LIST_NEXT(conversation, link);
        discard(conversation);
    }
}

/* The conversation cut down to the messages that the turn builds on, or a new one. */
static int resume(lt_conversations *conversations, const Lt__Turn *given, lt_request *request) {
    lt_conversation *conversation = detach(conversations, given->conversation);
    size_t held = conversation ? conversation->transcript.chat.message_count : 0;
    if (given->kept > 0 && given->kept <= held) {
        lt_quota_take_over(request, conversation->quota, conversation->charged_bytes);
        conversation->transcript.chat.message_count = given->kept;
        request->turn->conversation = conversation;
        return 0;
    }
    discard(conversation);
    if (given->kept > 0)
        return lt_fail(&request->error, -EINVAL, "the turn builds on %u messages, but latentd holds %zu", given->kept,
                       held);
    if (!(conversation = calloc(1, sizeof *conversation)))
        return lt_fail(&request->error, -ENOMEM, "out of memory");
    conversation->id = given->conversation;
    request->turn->conversation = conversation;
    return 0;
}

int lt_turn_begin(lt_conversations *conversations, lt_request *request) {
    const Lt__Request *message = request->message;
    const Lt__Turn *given = message->kind_case == LT__REQUEST__KIND_GENERATE ? message->generate->turn : NULL;
    if (!given)
        return 0;
    if (message->generate->input->kind_case != LT__INPUT__KIND_CHAT)
        return lt_fail(&request->error, -EINVAL, "a conversation's turn needs messages");
    if (!(request->turn = calloc(1, sizeof *request->turn)))
        return lt_fail(&request->error, -ENOMEM, "out of memory");
    request->turn->owner = conversations;
    return resume(conversations, given, request);
}

void lt_turn_free(lt_turn *turn) {
    if (!turn)
        return;
    free_conversation(turn->conversation);
    free(turn->answer.bytes);
    free(turn->reasoning.bytes);
    free(turn->calls.bytes);
    lt_arena_release(&turn->arena);
    free(turn);
}

lt_transcript *lt_turn_transcript(lt_turn *turn) {
    return &turn->conversation->transcript;
}

size_t lt_turn_bytes(const lt_turn *turn) {
    const lt_conversation *conversation = turn->conversation;
    return sizeof *conversation + conversation->transcript.arena.bytes +
           conversation->transcript.capacity * sizeof(lt_message);
}

bool lt_turn_note_text(lt_turn *turn, const lt_reply_chunk *chunk) {
    return lt_buffer_append(&turn->answer, chunk->answer) == 0 &&
           lt_buffer_append(&turn->reasoning, chunk->reasoning) == 0;
}

static bool copy_to_arena(lt_arena *arena, ProtobufCBinaryData *bytes) {
    lt_string text = lt_wire_string(*bytes);
    bool kept = lt_arena_keep(arena, &text);
    *bytes = lt_wire_bytes(text);
    return kept;
}

bool lt_turn_note_call(lt_turn *turn, const Lt__ToolCall *call) {
    Lt__ToolCall *copy = lt_arena_new(&turn->arena, 1, sizeof *copy);
    if (!copy)
        return false;
    *copy = *call;
    return copy_to_arena(&turn->arena, &copy->id) && copy_to_arena(&turn->arena, &copy->name) &&
           copy_to_arena(&turn->arena, &copy->arguments) &&
           lt_buffer_append(&turn->calls, (lt_string){(const char *)&copy, sizeof(void *)}) == 0;
}

static Lt__ChatMessage *write_reply(lt_turn *turn, const lt_request *request) {
    Lt__ChatMessage *message = &turn->message;
    lt__chat_message__init(message);
    message->role = lt_wire_bytes(lt_string_of(lt_chat_role_name(LT_ROLE_ASSISTANT)));
    message->content = lt_wire_bytes(lt_buffer_view(&turn->answer));
    message->has_reasoning_content = turn->reasoning.size > 0;
    message->reasoning_content = lt_wire_bytes(lt_buffer_view(&turn->reasoning));
    message->details = &turn->details;
    lt__message_details__init(&turn->details);
    turn->details.tool_calls = (Lt__ToolCall **)turn->calls.bytes;
    turn->details.n_tool_calls = turn->calls.size / sizeof(void *);
    lt_sampled_reply sampled;
    if (lt_reply_is_verbatim(request->reply, &sampled)) {
        turn->details.sampled = &turn->sampled;
        lt__sampled__init(&turn->sampled);
        turn->sampled.ids = request->sequence->tokens + request->sequence->task.prompt_tokens;
        turn->sampled.n_ids = sampled.count;
        turn->sampled.thought = (uint32_t)sampled.thought;
        turn->sampled.vocabulary = turn->conversation->transcript.fingerprint;
    }
    return message;
}

void lt_turn_end(lt_request *request, Lt__Finish *finish) {
    lt_turn *turn = request->turn;
    lt_conversation *conversation = turn->conversation;
    lt_conversations *owner = turn->owner;
    if (finish->reason == LT__FINISH_REASON__STOP || turn->answer.size > 0 || turn->calls.size > 0) {
        finish->reply = write_reply(turn, request);
        if (lt_transcript_add(&conversation->transcript, finish->reply, &request->error) < 0)
            return;
    }
    /* A client may have run two turns under one id. */
    lt_conversations_forget(owner, conversation->id);
    conversation->charged_bytes = lt_turn_bytes(turn);
    if (owner->count == MAX_CONVERSATIONS ||
        !(conversation->quota = lt_quota_hold(owner->config, request, conversation->charged_bytes)))
        return;
    LIST_INSERT_HEAD(&owner->list, conversation, link);
    owner->count++;
    turn->conversation = NULL;
    finish->has_held = true;
    finish->held = (uint32_t)conversation->transcript.chat.message_count;
}
