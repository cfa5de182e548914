/* Holds a conversation through libclient for test_conversations.py. It obeys one command a line, with its argument
 * after a space, and answers each with lines of "key value" and then "end". */
#include <latent/client.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static latent_client *client;
static latent_conversation *conversation;
static latent_request *request;
static long cancel_after = -1; /* tokens */

static void print_ids(const char *key, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        printf("%s %d\n", key, ids[i]);
}

static int on_event(const latent_event *event, void *user) {
    (void)user;
    print_ids(event->type == LATENT_EVENT_PROMPT ? "prompt" : "tokens", event->tokens, event->token_count);
    if (event->tool_call)
        printf("id %s\n", event->tool_call->id);
    if (event->tool_delta)
        printf("delta %s %u %s %s\n", event->tool_delta->id, event->tool_delta->index, event->tool_delta->name,
               event->tool_delta->arguments);
    if (event->type == LATENT_EVENT_FINISH && event->text_size > 0)
        printf("text %s\n", event->text);
    if (event->usage)
        printf("finish %s\ncached %u\n", event->finish_reason, event->usage->cached_tokens);
    return event->type == LATENT_EVENT_TOKENS && cancel_after > 0 && --cancel_after == 0;
}

static int take_turn(const char *how, latent_error *error) {
    int32_t *ids = NULL;
    size_t count = 0;
    latent_request_set_conversation(request, conversation);
    latent_request_set_temperature(request, 0);
    latent_request_set_echo_prompt(request, true);
    int result = !strcmp(how, "tokenize") ? latent_tokenize(client, request, &ids, &count, error)
                 : !strcmp(how, "submit") ? latent_submit(client, request, on_event, NULL, NULL, error)
                                          : latent_generate(client, request, on_event, NULL, error);
    print_ids("prompt", ids, count);
    free(ids);
    latent_request_free(request);
    request = latent_request_new();
    return result;
}

/* The ids of a prompt with a suffix, and then their text, both blocking and submitted. */
static int fill_in(const char *suffix, latent_error *error) {
    int32_t *ids = NULL;
    char *text = NULL;
    size_t count = 0, size = 0;
    latent_request *middle = latent_request_new();
    latent_request_set_prompt(middle, "a", 1);
    latent_request_set_suffix(middle, suffix, LATENT_STRLEN);
    int result = latent_tokenize(client, middle, &ids, &count, error);
    if (!result && !(result = latent_detokenize(client, ids, count, &text, &size, error))) {
        print_ids("prompt", ids, count);
        printf("text %.*s\n", (int)size, text);
        latent_submit_tokenize(client, middle, on_event, NULL, NULL, error);
        latent_submit_detokenize(client, ids, count, on_event, NULL, NULL, error);
    }
    while (!result && latent_in_flight(client) > 0)
        result = latent_wait(client, -1, error);
    latent_request_free(middle);
    free(ids);
    free(text);
    return result;
}

static int detokenize(int32_t id, latent_error *error) {
    char *text = NULL;
    int result = latent_detokenize(client, &id, 1, &text, &(size_t){0}, error);
    printf("text %s\n", text ? text : "");
    free(text);
    return result;
}

static int print_token(int32_t id, latent_error *error) {
    latent_vocabulary *vocabulary = NULL;
    int result = latent_get_vocabulary(client, &vocabulary, error);
    size_t size = 0;
    const char *text = result ? "" : latent_vocabulary_token(vocabulary, id, &size);
    printf("text %.*s\n", (int)size, text);
    latent_vocabulary_free(vocabulary);
    return result;
}

static int obey(const char *command, const char *argument, latent_error *error) {
    long number = strtol(argument, NULL, 10);
    if (!strcmp(command, "generate") || !strcmp(command, "tokenize") || !strcmp(command, "submit"))
        return take_turn(command, error);
    if (!strcmp(command, "token"))
        return print_token((int32_t)number, error);
    if (!strcmp(command, "detokenize"))
        return detokenize((int32_t)number, error);
    if (!strcmp(command, "fill"))
        return fill_in(argument, error);
    if (!strcmp(command, "truncate"))
        return latent_conversation_truncate(conversation, (size_t)number, error);
    if (!strcmp(command, "instruct"))
        return latent_conversation_set_system(conversation, *argument ? argument : NULL, LATENT_STRLEN, error);
    if (!strcmp(command, "renew")) {
        latent_conversation_free(conversation);
        conversation = latent_conversation_new(client);
    } else if (!strcmp(command, "declare")) {
        latent_request_add_tool(request, argument, LATENT_STRLEN);
    } else if (!strcmp(command, "answers")) {
        latent_request_set_tool_call_id(request, argument);
    } else if (!strcmp(command, "reasoning")) {
        latent_request_set_reasoning(request, argument, LATENT_STRLEN);
    } else if (!strcmp(command, "force")) {
        latent_request_set_tool_choice(request, LATENT_TOOLS_REQUIRED, argument);
    } else if (!strcmp(command, "think")) {
        latent_request_set_thinking(request, true);
    } else if (!strcmp(command, "limit")) {
        latent_request_set_max_tokens(request, (int32_t)number);
    } else if (!strcmp(command, "stop")) {
        latent_request_add_stop(request, argument, LATENT_STRLEN);
    } else if (!strcmp(command, "cancel")) {
        cancel_after = number;
    } else {
        latent_request_add_message(request, command, argument, LATENT_STRLEN);
    }
    return 0;
}

int main(void) {
    if (latent_connect(NULL, &client, NULL))
        return 1;
    conversation = latent_conversation_new(client);
    request = latent_request_new();
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0; fflush(stdout)) {
        char *rest = line, *command = strsep(&rest, " \n"), *argument = strsep(&rest, "\n");
        latent_error error;
        if (obey(command, argument ? argument : "", &error) < 0)
            printf("error %s: %s\n", error.code, error.message);
        printf("length %zu\nend\n", latent_conversation_length(conversation));
    }
    free(line);
    latent_request_free(request);
    latent_close(client);
    latent_conversation_free(conversation);
    return 0;
}
