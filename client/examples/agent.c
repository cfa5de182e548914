/* Lets the model look at the clock. In a conversation, each round sends only the tools' results.
 *
 *     cc agent.c $(pkg-config --cflags --libs latent-client) && ./a.out "What time is it?"
 */
#include <latent/client.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MAX_ROUNDS = 4 };

static const char clock_tool[] = "{\"name\": \"clock\", \"description\": \"Tells the local date and time\","
                                 " \"parameters\": {\"type\": \"object\", \"properties\": {}}}";

/* `user` points to the next turn's request, which the first call creates. */
static int on_event(const latent_event *event, void *user) {
    latent_request **next = (latent_request **)user;
    fwrite(event->text, 1, event->text_size, stdout);
    if (event->type == LATENT_EVENT_TOOL_CALL) {
        const latent_tool_call *call = event->tool_call;
        char result[64] = "There is no such tool.";
        time_t now = time(NULL);
        if (strcmp(call->name, "clock") == 0)
            strftime(result, sizeof result, "%A %Y-%m-%d %H:%M", localtime(&now));
        printf("[%s %s: %s]\n", call->name, call->arguments, result);
        *next = *next ? *next : latent_request_new();
        latent_request_add_message(*next, "tool", result, LATENT_STRLEN);
        latent_request_set_tool_call_id(*next, call->id);
    }
    return fflush(stdout);
}

int main(int argc, char **argv) {
    latent_client *client = NULL;
    latent_error error;
    if (latent_connect(NULL, &client, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    latent_conversation *conversation = latent_conversation_new(client);
    latent_request *request = latent_request_new();
    latent_request_add_message(request, "user", argc > 1 ? argv[1] : "What time is it?", LATENT_STRLEN);
    latent_request_add_tool(request, clock_tool, LATENT_STRLEN);

    int failed = 0;
    for (int round = 0; request && round < MAX_ROUNDS && !failed; round++) {
        latent_request *next = NULL;
        latent_request_set_conversation(request, conversation);
        latent_request_set_temperature(request, 0);
        latent_request_set_max_tokens(request, 256);
        failed = latent_generate(client, request, on_event, &next, &error) != 0;
        latent_request_free(request);
        request = next;
    }
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        putchar('\n');

    latent_request_free(request);
    latent_conversation_free(conversation);
    latent_close(client);
    return failed;
}
