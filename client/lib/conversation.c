/* The client's authoritative copy of a conversation. A turn sends only the messages that the daemon has not cached, so
 * a daemon that has lost its copy costs one long request and no failure. */
#include "client/lib/conversation.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "client/lib/error.h"
#include "ipc/message.h"

/* A saved conversation is this line and then a Chat message. */
#define FILE_KIND "latent conversation "
#define FILE_HEADER FILE_KIND "1\n"

struct latent_conversation {
    latent_client *client; /* NULL once that is closed */
    LIST_ENTRY(latent_conversation) link;
    uint64_t id;

    /* Each from lt_message_decode. Those from `length` on belong to the turn in flight. */
    Lt__ChatMessage **messages;
    size_t length, count, capacity;
    Lt__Chat *tools, *turn_tools; /* chats without messages, or NULL */

    size_t held;      /* the leading messages that the daemon has too; with any, it has the tools */
    uint64_t turn_id; /* of the request in flight, or 0 */
};

static int no_memory(latent_error *error) {
    return lt_client_fail(error, -ENOMEM, "out of memory");
}

/* NULL if memory runs out. */
static void *copy_of(const ProtobufCMessage *message) {
    ProtobufCMessage *copy = NULL;
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (bytes)
        lt_message_decode(message->descriptor, bytes, protobuf_c_message_pack(message, bytes), &copy);
    free(bytes);
    return copy;
}

static bool append(latent_conversation *conversation, const Lt__ChatMessage *message) {
    if (conversation->count == conversation->capacity) {
        size_t capacity = 2 * conversation->capacity + 8;
        Lt__ChatMessage **messages = reallocarray(conversation->messages, capacity, sizeof(void *));
        if (!messages)
            return false;
        conversation->messages = messages;
        conversation->capacity = capacity;
    }
    Lt__ChatMessage *copy = copy_of(&message->base);
    if (copy)
        conversation->messages[conversation->count++] = copy;
    return copy != NULL;
}

/* Adds the chat's messages and tools, to be settled by `commit` or by `keep_first`. */
static bool stage(latent_conversation *conversation, const Lt__Chat *chat) {
    for (size_t i = 0; i < chat->n_messages; i++)
        if (!append(conversation, chat->messages[i]))
            return false;
    Lt__Chat tools = LT__CHAT__INIT;
    tools.tools = chat->tools;
    tools.n_tools = chat->n_tools;
    return tools.n_tools == 0 || (conversation->turn_tools = copy_of(&tools.base));
}

static void commit(latent_conversation *conversation) {
    conversation->length = conversation->count;
    if (conversation->turn_tools) {
        lt_message_free(conversation->tools);
        conversation->tools = conversation->turn_tools;
        conversation->turn_tools = NULL;
    }
}

static void keep_first(latent_conversation *conversation, size_t length) {
    while (conversation->count > length)
        lt_message_free(conversation->messages[--conversation->count]);
    conversation->length = conversation->count;
    conversation->held = conversation->turn_tools ? 0 : LT_MIN(conversation->held, length);
    lt_message_free(conversation->turn_tools);
    conversation->turn_tools = NULL;
}

latent_conversation *latent_conversation_new(latent_client *client) {
    latent_conversation *conversation = calloc(1, sizeof *conversation);
    if (!conversation)
        return NULL;
    conversation->client = client;
    conversation->id = ++client->last_id;
    LIST_INSERT_HEAD(&client->conversations, conversation, link);
    return conversation;
}

static void leave_client(latent_conversation *conversation) {
    latent_client *client = conversation->client;
    if (conversation->turn_id) {
        lt_client_find_call(client, conversation->turn_id)->conversation = NULL;
        latent_cancel(client, conversation->turn_id);
    }
    Lt__Forget forget = LT__FORGET__INIT;
    forget.conversation = conversation->id;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_FORGET;
    wire.forget = &forget;
    lt_client_tell(client, &wire);
    LIST_REMOVE(conversation, link);
}

void latent_conversation_free(latent_conversation *conversation) {
    if (!conversation)
        return;
    if (conversation->client)
        leave_client(conversation);
    keep_first(conversation, 0);
    lt_message_free(conversation->tools);
    free(conversation->messages);
    free(conversation);
}

void lt_conversations_unhold(latent_client *client) {
    latent_conversation *conversation;
    LIST_FOREACH(conversation, &client->conversations, link) {
        conversation->held = 0;
    }
}

void lt_conversations_orphan(latent_client *client) {
    latent_conversation *conversation;
    LIST_FOREACH(conversation, &client->conversations, link) {
        conversation->client = NULL;
        conversation->turn_id = 0;
        keep_first(conversation, conversation->length);
    }
}

/* ---- Turns ---- */

static int check_idle(const latent_conversation *conversation, latent_error *error) {
    return conversation->turn_id ? lt_client_fail(error, -EINVAL, "the conversation has a turn in flight") : 0;
}

int lt_conversation_join(const latent_conversation *conversation, const Lt__Chat *turn, size_t first, Lt__Chat *joined,
                         latent_error *error) {
    Lt__ChatMessage **messages = calloc(conversation->length - first + turn->n_messages + 1, sizeof(void *));
    if (!messages)
        return no_memory(error);
    *joined = *turn;
    joined->messages = messages;
    joined->n_messages = 0;
    for (size_t i = first; i < conversation->length; i++)
        messages[joined->n_messages++] = conversation->messages[i];
    for (size_t i = 0; i < turn->n_messages; i++)
        messages[joined->n_messages++] = turn->messages[i];
    if (first == 0 && turn->n_tools == 0 && conversation->tools) {
        joined->tools = conversation->tools->tools;
        joined->n_tools = conversation->tools->n_tools;
    }
    return 0;
}

int lt_conversation_start_turn(latent_client *client, Lt__Request *request, lt_client_call call, latent_error *error) {
    latent_conversation *conversation = call.conversation;
    if (conversation->client != client)
        return lt_client_fail(error, -EINVAL, "the conversation belongs to another client");
    Lt__Generate generate = *request->generate;
    Lt__Input input = *generate.input;
    const Lt__Chat *given = input.chat;
    Lt__Chat chat;
    int result = check_idle(conversation, error);
    if (result || (result = lt_conversation_join(conversation, given, conversation->held, &chat, error)))
        return result;
    Lt__Turn turn = LT__TURN__INIT;
    turn.conversation = conversation->id;
    turn.kept = (uint32_t)conversation->held;
    input.chat = &chat;
    generate.input = &input;
    generate.turn = &turn;
    Lt__Request wire = *request;
    wire.generate = &generate;
    result = stage(conversation, given) ? lt_client_start(client, &wire, call, error) : no_memory(error);
    free(chat.messages);
    if (result)
        keep_first(conversation, conversation->length);
    else
        conversation->turn_id = request->id = wire.id;
    return result;
}

int lt_conversation_end_turn(latent_conversation *conversation, const Lt__Event *event, latent_error *error) {
    const Lt__Finish *finish = event && event->kind_case == LT__EVENT__KIND_FINISH ? event->finish : NULL;
    bool has_reply = finish && finish->reply, added = has_reply && append(conversation, finish->reply);
    conversation->turn_id = 0;
    conversation->held = finish ? finish->held : 0;
    if (added)
        commit(conversation);
    keep_first(conversation, conversation->length);
    return has_reply && !added ? no_memory(error) : 0;
}

/* ---- Reading and editing ---- */

size_t latent_conversation_length(const latent_conversation *conversation) {
    return conversation->length;
}

const char *latent_conversation_message(const latent_conversation *conversation, size_t index, const char **role,
                                        size_t *size) {
    if (index >= conversation->length)
        return NULL;
    const Lt__ChatMessage *message = conversation->messages[index];
    if (role)
        *role = message->role.len ? (const char *)message->role.data : "";
    if (size)
        *size = message->content.len;
    return message->content.len ? (const char *)message->content.data : "";
}

int latent_conversation_truncate(latent_conversation *conversation, size_t length, latent_error *error) {
    int result = check_idle(conversation, error);
    if (!result)
        keep_first(conversation, length);
    return result;
}

int latent_conversation_set_system(latent_conversation *conversation, const char *text, size_t size,
                                   latent_error *error) {
    int result = check_idle(conversation, error);
    if (result)
        return result;
    const char *role = "";
    latent_conversation_message(conversation, 0, &role, NULL);
    if (text) {
        Lt__ChatMessage message = LT__CHAT_MESSAGE__INIT;
        message.role = (ProtobufCBinaryData){strlen("system"), (uint8_t *)"system"};
        message.content = (ProtobufCBinaryData){size == LATENT_STRLEN ? strlen(text) : size, (uint8_t *)text};
        if (!append(conversation, &message))
            return no_memory(error);
    }
    Lt__ChatMessage **messages = conversation->messages;
    if (strcmp(role, "system") == 0) {
        lt_message_free(messages[0]);
        memmove(messages, messages + 1, --conversation->count * sizeof(void *));
    }
    if (text) {
        Lt__ChatMessage *added = messages[conversation->count - 1];
        memmove(messages + 1, messages, (conversation->count - 1) * sizeof(void *));
        messages[0] = added;
    }
    conversation->length = conversation->count;
    conversation->held = 0;
    return 0;
}

/* ---- Files ---- */

int latent_conversation_save(const latent_conversation *conversation, void **bytes, size_t *size, latent_error *error) {
    Lt__Chat chat = conversation->tools ? *conversation->tools : (Lt__Chat)LT__CHAT__INIT;
    chat.messages = conversation->messages;
    chat.n_messages = conversation->length;
    /* Fields are written in order, so this last one shows that a file was not cut short between two messages. */
    chat.has_parallel_tool_calls = true;
    size_t header = strlen(FILE_HEADER);
    uint8_t *file = malloc(header + lt__chat__get_packed_size(&chat));
    if (!file)
        return no_memory(error);
    *size = header + lt__chat__pack(&chat, mempcpy(file, FILE_HEADER, header));
    *bytes = file;
    return 0;
}

static bool starts_with(const void *bytes, size_t size, const char *start) {
    return size >= strlen(start) && memcmp(bytes, start, strlen(start)) == 0;
}

/* Whether digits and a newline follow FILE_KIND. They do not in a file whose line ends were converted. */
static bool has_version(const char *bytes, size_t size) {
    size_t end = strlen(FILE_KIND);
    while (end < size && bytes[end] >= '0' && bytes[end] <= '9')
        end++;
    return end > strlen(FILE_KIND) && end < size && bytes[end] == '\n';
}

int latent_conversation_load(latent_client *client, const void *bytes, size_t size, latent_conversation **conversation,
                             latent_error *error) {
    if (!starts_with(bytes, size, FILE_KIND))
        return lt_client_fail(error, -EINVAL, "this is not a saved conversation");
    if (!starts_with(bytes, size, FILE_HEADER))
        return has_version(bytes, size)
                   ? lt_client_fail(error, -ENOTSUP,
                                    "the conversation was saved in a format that needs a newer libclient")
                   : lt_client_fail(error, -EINVAL, "the saved conversation is damaged or cut short");
    ProtobufCMessage *decoded = NULL;
    size_t header = strlen(FILE_HEADER);
    int result = lt_message_decode(&lt__chat__descriptor, (const uint8_t *)bytes + header, size - header, &decoded);
    if (result == -ENOMEM)
        return no_memory(error);
    Lt__Chat *chat = (Lt__Chat *)decoded;
    if (result || !chat->has_parallel_tool_calls) {
        lt_message_free(chat);
        return lt_client_fail(error, -EINVAL, "the saved conversation is damaged or cut short");
    }
    latent_conversation *fresh = latent_conversation_new(client);
    bool whole = fresh && stage(fresh, chat);
    lt_message_free(chat);
    if (!whole) {
        latent_conversation_free(fresh);
        return no_memory(error);
    }
    commit(fresh);
    *conversation = fresh;
    return 0;
}
