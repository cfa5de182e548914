/* Each pass rewrites a copy of the message array in place, in time that is linear in its size. */
#include "model/chat/normalize.h"

#include "base/integer.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>

#define PARAGRAPH_BREAK "\n\n"

typedef struct normalizer {
    const lt_format *format;
    lt_arena *arena;
    lt_message *messages, *scratch; /* arrays of the same size */
    size_t count;
    bool out_of_memory;
} normalizer;

/* ---- Merging ---- */

static void *allocate(normalizer *n, size_t count, size_t item_bytes) {
    void *items = lt_arena_new(n->arena, count, item_bytes);
    n->out_of_memory |= !items;
    return items;
}

static size_t joined_size(size_t size, lt_string more) {
    return size + more.size + strlen(PARAGRAPH_BREAK);
}

/* `text` points into `room`, which is large enough. */
static void add_paragraph(char *room, lt_string *text, lt_string more) {
    if (more.size == 0)
        return;
    char *end = room + text->size;
    if (text->size > 0)
        end = mempcpy(end, PARAGRAPH_BREAK, strlen(PARAGRAPH_BREAK));
    end = mempcpy(end, more.data, more.size);
    *text = (lt_string){room, (size_t)(end - room)};
}

/* One message with the texts, calls and tools of `count` adjacent ones, and the role and task of the last. */
static lt_message merge(normalizer *n, const lt_message *run, size_t count) {
    if (count == 1)
        return *run;
    size_t content_size = 0, reasoning_size = 0, call_count = 0, tool_count = 0;
    for (const lt_message *part = run; part < run + count; part++) {
        content_size = joined_size(content_size, part->content);
        reasoning_size = joined_size(reasoning_size, part->reasoning);
        call_count += part->call_count;
        tool_count += part->tools.count;
    }
    char *content = allocate(n, content_size, 1), *reasoning = allocate(n, reasoning_size, 1);
    lt_tool_call *calls = allocate(n, call_count, sizeof *calls);
    lt_tool *tools = allocate(n, tool_count, sizeof *tools);
    lt_message whole = {.role = run[count - 1].role, .task = run[count - 1].task, .calls = calls, .tools.items = tools};
    for (const lt_message *part = run; part < run + count && !n->out_of_memory; part++) {
        add_paragraph(content, &whole.content, part->content);
        add_paragraph(reasoning, &whole.reasoning, part->reasoning);
        for (size_t i = 0; i < part->call_count; i++)
            calls[whole.call_count++] = part->calls[i];
        for (size_t i = 0; i < part->tools.count; i++)
            tools[whole.tools.count++] = part->tools.items[i];
    }
    return whole;
}

/* Merges each run of messages of this role. A task ends a run. */
static void merge_runs(normalizer *n, lt_chat_role role) {
    size_t kept = 0;
    for (size_t start = 0, end; start < n->count; start = end) {
        end = start + 1;
        while (end < n->count && n->messages[start].role == role && n->messages[end].role == role &&
               !n->messages[end - 1].task)
            end++;
        n->messages[kept++] = merge(n, n->messages + start, end - start);
    }
    n->count = kept;
}

/* ---- Thoughts typed into the content ---- */

typedef enum typed_thought { NO_THOUGHT, OPEN_THOUGHT, CLOSED_THOUGHT } typed_thought;

/* Moves a thought that opens the content to the reasoning. A lone closing tag there is an empty thought. */
static typed_thought split_thought(lt_message *message) {
    lt_string rest = lt_string_trim_start(message->content, LT_WHITE_SPACE), thought;
    if (message->reasoning.size > 0 || message->sampled.ids ||
        (!lt_string_skip(&rest, LT_THINK_OPEN) && !lt_string_starts_with(rest, LT_THINK_CLOSE)))
        return NO_THOUGHT;
    bool is_closed = lt_string_split(rest, LT_THINK_CLOSE, &thought, &rest);
    message->reasoning = lt_string_trim_start(thought, "\n");
    message->content = lt_string_trim_start(rest, "\n");
    return is_closed ? CLOSED_THOUGHT : OPEN_THOUGHT;
}

/* A finished message whose thought never closed keeps it as text, since the format might drop it otherwise. */
static void split_finished_thoughts(normalizer *n, size_t finished) {
    for (size_t i = 0; i < finished; i++) {
        lt_message split = n->messages[i];
        bool is_in_run = (i > 0 && n->messages[i - 1].role == LT_ROLE_ASSISTANT) ||
                         (i + 1 < n->count && n->messages[i + 1].role == LT_ROLE_ASSISTANT);
        if (split.role == LT_ROLE_ASSISTANT && (is_in_run || !n->format->spec->cuts_typed_reasoning) &&
            split_thought(&split) == CLOSED_THOUGHT)
            n->messages[i] = split;
    }
}

/* ---- Results ---- */

/* Gives each call the first result with its id, and then the calls without one the remaining results in order. `places`
 * gets indexes into `after`, the messages up to the assistant's next. Returns how many calls have a result. */
static size_t match_results(const lt_message *caller, const lt_message *after, size_t count, size_t *places,
                            bool *is_placed) {
    size_t matched = 0;
    for (size_t call = 0; call < caller->call_count; call++)
        places[call] = SIZE_MAX;
    for (int by_id = 1; by_id >= 0; by_id--) {
        for (size_t i = 0; i < count && matched < caller->call_count; i++) {
            if (after[i].role != LT_ROLE_TOOL || (by_id && after[i].tool_call_id.size == 0))
                continue;
            for (size_t call = 0; call < caller->call_count && !is_placed[i]; call++) {
                if (places[call] != SIZE_MAX ||
                    (by_id && !lt_string_equal(caller->calls[call].id, after[i].tool_call_id)))
                    continue;
                places[call] = i;
                is_placed[i] = true;
                matched++;
            }
        }
    }
    return matched;
}

/* How much of a text an error message quotes. */
static int quoted_size(lt_string text) {
    return (int)lt_utf8_valid_prefix(lt_string_slice(text, 0, LT_MIN(text.size, 100)));
}

/* Puts the results first, and whatever came between them afterwards. A later message may pass over all the calls. */
static int order_results_of(normalizer *n, lt_message *caller, size_t count, lt_error *error) {
    if (caller->call_count > LT_MAX_TOOL_CALLS)
        return lt_fail(error, -EINVAL, "a turn of the assistant has %zu tool_calls; the limit is %d",
                       caller->call_count, LT_MAX_TOOL_CALLS);
    lt_message *after = caller + 1;
    size_t places[LT_MAX_TOOL_CALLS], placed = 0;
    bool *is_placed = allocate(n, count, sizeof *is_placed);
    if (!is_placed)
        return 0;
    size_t matched = match_results(caller, after, count, places, is_placed);
    if (matched == 0 && count > 0)
        return 0;
    for (size_t call = 0; call < caller->call_count; call++) {
        const lt_tool_call *wanted = &caller->calls[call];
        if (places[call] == SIZE_MAX)
            return lt_fail(error, -EINVAL,
                           "a tool's result is missing for the call \"%.*s\" of %.*s: each call needs one",
                           quoted_size(wanted->id), wanted->id.size ? wanted->id.data : "", quoted_size(wanted->name),
                           wanted->name.data);
        n->scratch[placed++] = after[places[call]];
    }
    for (int results = 1; results >= 0; results--)
        for (size_t i = 0; i < count; i++)
            if (!is_placed[i] && (after[i].role == LT_ROLE_TOOL) == results)
                n->scratch[placed++] = after[i];
    memcpy(after, n->scratch, count * sizeof *after);
    return 0;
}

static int order_results(normalizer *n, lt_error *error) {
    int status = 0;
    for (size_t start = 0, end; start < n->count && status == 0; start = end) {
        end = start + 1;
        while (end < n->count && n->messages[end].role != LT_ROLE_ASSISTANT)
            end++;
        if (n->messages[start].call_count > 0)
            status = order_results_of(n, &n->messages[start], end - start - 1, error);
    }
    return status;
}

/* ---- System messages ---- */

/* V4 was trained with a developer who asks the question, which shows in that the assistant speaks next. */
static void map_developer_role(normalizer *n) {
    for (size_t i = 0; i < n->count; i++) {
        bool is_answered = i + 1 == n->count || n->messages[i + 1].role == LT_ROLE_ASSISTANT;
        bool asks =
            n->format->spec->developer_asks && is_answered && (i == 0 || n->messages[i - 1].role != LT_ROLE_TOOL);
        if (n->messages[i].role == LT_ROLE_DEVELOPER)
            n->messages[i].role = asks ? LT_ROLE_USER : LT_ROLE_SYSTEM;
    }
}

static void move_system_messages_first(normalizer *n) {
    size_t placed = 0;
    for (int system = 1; system >= 0; system--)
        for (size_t i = 0; i < n->count; i++)
            if ((n->messages[i].role == LT_ROLE_SYSTEM) == system)
                n->scratch[placed++] = n->messages[i];
    memcpy(n->messages, n->scratch, placed * sizeof *n->messages);
}

/* A note between results and the reply to them keeps its role, so that it does not count as a new question. */
static void fold_late_system_messages(normalizer *n) {
    for (size_t i = 1; i < n->count; i++) {
        bool user_follows = i + 1 < n->count && n->messages[i + 1].role == LT_ROLE_USER;
        if (n->messages[i].role == LT_ROLE_SYSTEM && (n->messages[i - 1].role != LT_ROLE_TOOL || user_follows))
            n->messages[i].role = LT_ROLE_USER;
    }
    merge_runs(n, LT_ROLE_USER);
}

static void place_system_messages(normalizer *n) {
    lt_late_system rule = n->format->spec->late_system;
    if (rule == LT_SYSTEM_MOVES_FIRST)
        move_system_messages_first(n);
    if (rule != LT_SYSTEM_STAYS)
        merge_runs(n, LT_ROLE_SYSTEM);
    if (rule == LT_SYSTEM_JOINS_USER)
        fold_late_system_messages(n);
}

/* ---- The whole ---- */

/* Without a word on thinking, asking for effort or beginning a thought turns it on. */
static bool decide_thinking(const lt_format *format, const lt_turns *turns, typed_thought typed) {
    if (format->thinks != LT_THINKS_ON_REQUEST)
        return format->thinks == LT_THINKS_ALWAYS;
    bool has_reasoning = turns->partial.reasoning.size > 0;
    if (typed == OPEN_THOUGHT || (typed == CLOSED_THOUGHT && has_reasoning))
        return true;
    return lt_chat_asks_to_think(&turns->chat) || (has_reasoning && turns->chat.thinking == LT_THINKING_DEFAULT);
}

int lt_chat_normalize(const lt_format *format, const lt_chat *chat, lt_arena *arena, lt_turns *turns, lt_error *error) {
    normalizer n = {.format = format, .arena = arena, .count = chat->message_count};
    n.messages = allocate(&n, n.count, sizeof *n.messages);
    n.scratch = allocate(&n, n.count, sizeof *n.scratch);
    if (n.out_of_memory)
        return lt_fail(error, -ENOMEM, "out of memory");
    memcpy(n.messages, chat->messages, n.count * sizeof *n.messages);

    /* A task, such as a title, is about the finished answer. */
    lt_message *last = &n.messages[n.count - 1];
    bool continues = last->role == LT_ROLE_ASSISTANT && !last->task && !chat->new_turn;
    typed_thought typed = NO_THOUGHT;
    if (format->thinks != LT_THINKS_NEVER) {
        typed = continues ? split_thought(last) : NO_THOUGHT;
        split_finished_thoughts(&n, n.count - continues);
    }
    map_developer_role(&n);
    merge_runs(&n, LT_ROLE_ASSISTANT);
    int status = order_results(&n, error);
    place_system_messages(&n);
    if (n.out_of_memory)
        return lt_fail(error, -ENOMEM, "out of memory");

    *turns = (lt_turns){.chat = *chat};
    if (continues)
        turns->partial = n.messages[--n.count];
    turns->chat.messages = n.messages;
    turns->chat.message_count = n.count;
    turns->thought_closed = typed == CLOSED_THOUGHT || turns->partial.content.size > 0;
    turns->thinking = decide_thinking(format, turns, typed);
    return status;
}
