/* Turns a request's message into a sequence. */
#include "daemon/requests/request.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/requests/constrain.h"
#include "daemon/requests/conversation.h"
#include "daemon/requests/input.h"
#include "daemon/requests/validate.h"

enum {
    SMALL_TEXT_BYTES = 512,
    SMALL_LIST_ENTRIES = 16384,
    SMALL_BIAS_ENTRIES = 256,
    MAX_PROMPT_TOP_ENTRIES = 2 << 20, /* keeps a prompt's top log-probabilities within one message */
    MAX_CHOICE_TOKENS = 64 << 20,     /* of all choices' copies of the prompt */
    /* A prompt that does not fit is still counted, up to twice the context and so many more tokens. */
    OVERFLOW_SLACK_TOKENS = 1 << 16,
};

lt_request *lt_request_new(Lt__Request *message, uid_t uid) {
    lt_request *request = calloc(1, sizeof *request);
    if (!request)
        return NULL;
    STAILQ_INIT(&request->other_choices);
    STAILQ_INIT(&request->followers);
    request->choices = 1;
    request->id = message->id;
    request->uid = uid;
    request->message = message;
    /* Values out of range are refused when the request is prepared. */
    const Lt__Generate *given = message->kind_case == LT__REQUEST__KIND_GENERATE ? message->generate : NULL;
    ProtobufCBinaryData tenant = given ? given->tenant : message->tokenize->tenant;
    if (tenant.len <= LT_MAX_TENANT_BYTES)
        request->tenant = lt_wire_string(tenant);
    if (given && given->choices > 1 && given->choices <= LT_MAX_CHOICES)
        request->choices = given->choices;
    return request;
}

static void free_choice(lt_request *request) {
    lt_message_free(request->message);
    lt_sequence_free(request->sequence);
    if (request->reply)
        lt_reply_free(request->reply);
    lt_constraint_free(request->constraint);
    lt_turn_free(request->turn);
    free(request->tokenized.ids);
    free(request->detokenized);
    free(request->biases);
    free(request);
}

void lt_request_free(lt_request *request) {
    for (lt_request *choice; (choice = STAILQ_FIRST(&request->other_choices));) {
        STAILQ_REMOVE_HEAD(&request->other_choices, queue_link);
        free_choice(choice);
    }
    free_choice(request);
}

static bool is_small_input(const Lt__Input *input) {
    switch (input->kind_case) {
    case LT__INPUT__KIND_TOKENS:
        return input->tokens->n_ids <= SMALL_LIST_ENTRIES;
    case LT__INPUT__KIND_PROMPT:
        return input->prompt.len + input->suffix.len <= SMALL_TEXT_BYTES;
    case LT__INPUT__KIND_TEXT:
        return input->text.len <= SMALL_TEXT_BYTES;
    case LT__INPUT__KIND_CHAT: {
        size_t bytes = 0;
        for (size_t i = 0; i < input->chat->n_messages && bytes <= SMALL_TEXT_BYTES; i++) {
            const Lt__ChatMessage *message = input->chat->messages[i];
            if (message->details)
                return false;
            bytes += message->role.len + message->content.len + message->reasoning_content.len + 1;
        }
        return bytes <= SMALL_TEXT_BYTES && input->chat->n_tools == 0;
    }
    default:
        return true;
    }
}

bool lt_request_is_small(const lt_request *request) {
    const Lt__Request *message = request->message;
    if (message->kind_case == LT__REQUEST__KIND_TOKENIZE)
        return !message->tokenize->decode && is_small_input(message->tokenize->input);
    if (lt_may_need_grammar(message->generate) || (message->generate->turn && message->generate->turn->kept > 0))
        return false;
    return request->choices == 1 && is_small_input(message->generate->input) &&
           message->generate->n_logit_bias <= SMALL_BIAS_ENTRIES;
}

bool lt_request_compiles(const lt_request *request) {
    return request->message->kind_case == LT__REQUEST__KIND_GENERATE && lt_may_need_grammar(request->message->generate);
}

static int open_reply(lt_request *request, const lt_text *text, lt_reply_start start, const lt_chat *chat) {
    const Lt__Generate *given = request->message->generate;
    lt_error *error = &request->error;
    if (!text)
        return given->n_stop ? lt_fail(error, -ENOTSUP, "stop needs a tokenizer, and this model has none") : 0;
    lt_string stops[LT_MAX_STOP_STRINGS];
    if (given->n_stop > LT_COUNT(stops))
        return lt_fail(error, -EINVAL, "stop has %zu strings; the limit is %d", given->n_stop, LT_MAX_STOP_STRINGS);
    for (size_t i = 0; i < given->n_stop; i++)
        stops[i] = lt_wire_string(given->stop[i]);
    lt_reply_options options = {.start = start, .stops = stops, .stop_count = given->n_stop, .chat = chat};
    options.is_constrained = request->must_be_whole;
    options.min_tokens = given->min_tokens;
    return lt_reply_new(text, &options, &request->reply, error);
}

static int make_sequence(lt_request *request, lt_task *task, const lt_prompt *prompt, const lt_chat *chat,
                         const lt_served *served) {
    lt_error *error = &request->error;
    if (prompt->tokens.count == 0)
        return lt_fail(error, -EINVAL, "the prompt has no tokens");
    /* Encoded text is checked too: a tokenizer may know ids that its model does not. */
    int status = lt_validate_ids("tokens", prompt->tokens.ids, prompt->tokens.count, served->info.vocab, error);
    for (size_t i = 0; served->info.image_token && i < prompt->tokens.count && status == 0; i++)
        if (prompt->tokens.ids[i] == served->info.image_token)
            status = lt_fail(error, -ENOTSUP,
                             "images are not supported, and the prompt has the image token %d at position %zu",
                             served->info.image_token, i);
    if (status == 0)
        status = open_reply(request, served->text, prompt->reply_start, chat);
    if (status < 0)
        return status;
    task->prompt = prompt->tokens.ids;
    task->prompt_tokens = (int32_t)prompt->tokens.count;
    return lt_sequence_new(task, served->info.max_context, &request->sequence, error);
}

/* Encodes the prompt, and refuses it with its length if it does not fit. */
static int encode_prompt(lt_request *request, const lt_task *task, const lt_served *served, lt_transcript *transcript,
                         lt_prompt *prompt) {
    const Lt__Input *input = request->message->generate->input;
    int32_t context = served->info.max_context;
    size_t limit = 2 * (size_t)context + OVERFLOW_SLACK_TOKENS;
    int status = lt_input_encode(request, served, limit, transcript, prompt);
    bool is_listed = input->kind_case == LT__INPUT__KIND_TOKENS;
    size_t count = is_listed ? input->tokens->n_ids : status == -E2BIG ? limit : prompt->tokens.count;
    request->overflow_tokens = (uint32_t)count;
    request->overflow_is_longer = status == -E2BIG && !is_listed;
    if (status == -E2BIG || (status == 0 && count > (size_t)context))
        return lt_fail(&request->error, -E2BIG,
                       "the prompt has %s%zu tokens, and is longer than the context of %d tokens",
                       request->overflow_is_longer ? "over " : "", count, context);
    if (status == 0 && count * request->choices > MAX_CHOICE_TOKENS)
        return lt_fail(&request->error, -EMSGSIZE, "the choices times the prompt's %zu tokens may be %d at most", count,
                       MAX_CHOICE_TOKENS);
    if (status == 0 && count * task->prompt_top_logprobs > MAX_PROMPT_TOP_ENTRIES)
        return lt_fail(&request->error, -EMSGSIZE,
                       "the top log-probabilities asked for times the prompt's %zu tokens may be %d at most", count,
                       MAX_PROMPT_TOP_ENTRIES);
    return status;
}

static int prepare_choice(lt_request *request, const lt_request *first, lt_task *task, const lt_prompt *prompt,
                          const lt_chat *chat, const lt_served *served) {
    request->wants_logprobs = request->message->generate->logprobs;
    int status = lt_constrain(request, first, task, prompt->reply_start, chat, served);
    return status < 0 ? status : make_sequence(request, task, prompt, chat, served);
}

/* The first choice alone scores and echoes the prompt. */
static int add_choice(lt_request *first, int32_t index, const lt_prompt *prompt, const lt_chat *chat,
                      const lt_served *served) {
    lt_request *choice = lt_request_new(first->message, first->uid);
    if (!choice)
        return lt_fail(&first->error, -ENOMEM, "out of memory");
    STAILQ_INSERT_TAIL(&first->other_choices, choice, queue_link);
    choice->tenant = first->tenant;
    choice->choice = index;
    choice->choices = 1;
    lt_task task = {0};
    int status = lt_validate_generate(choice, served, &task);
    task.scope = first->sequence->task.scope;
    task.sampling.seed = first->sequence->task.sampling.seed + index;
    task.score_prompt = false;
    if (status == 0)
        status = prepare_choice(choice, first, &task, prompt, chat, served);
    choice->message = NULL; /* it was borrowed */
    if (status < 0)
        first->error = choice->error;
    return status;
}

static int prepare_generate(lt_request *request, const lt_served *served) {
    request->wants_prompt_ids = request->message->generate->echo_prompt;
    lt_task task;
    int status = lt_validate_generate(request, served, &task);
    if (status < 0)
        return status;
    lt_prompt prompt = {0};
    lt_transcript own = {0}, *transcript = request->turn ? lt_turn_transcript(request->turn) : &own;
    status = encode_prompt(request, &task, served, transcript, &prompt);
    if (status == 0)
        status = prepare_choice(request, NULL, &task, &prompt, &transcript->chat, served);
    for (int32_t i = 1; i < request->choices && status == 0; i++)
        status = add_choice(request, i, &prompt, &transcript->chat, served);
    free(prompt.tokens.ids);
    lt_transcript_release(&own);
    return status;
}

void lt_request_prepare(lt_request *request, const lt_served *served) {
    bool generates = request->message->kind_case == LT__REQUEST__KIND_GENERATE;
    request->refusal = generates ? prepare_generate(request, served) : lt_input_tokenize(request, served);
    lt_message_free(request->message);
    request->message = NULL;
}
