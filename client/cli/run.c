/* `latent run`: finds or fetches the model, and chats with a private daemon. */
#include "base/integer.h"
#include "client/cli/chat.h"
#include "client/cli/private_daemon.h"
#include "client/cli/pull.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"
#include "hub/listing.h"
#include "hub/models.h"

#include <stdlib.h>

/* The flags that are passed on to latentd, which validates them. */
static const struct {
    const char *flag, *value_name, *help;
} daemon_flags[] = {
    {"--device", "NAME", "auto (the default), cpu or cuda"},
    {"--max-context", "N", "the longest conversation, in tokens"},
    {"--kv-tokens", "N", "the size of the KV cache"},
    {"--kv-dtype", "TYPE", "fp8 (the default), bf16 or f32"},
    {"--quantize", "FORMAT", "quantise while loading: fp8 or nvfp4"},
    {"--chat-format", "NAME", "the prompt format, where the model's template is not recognised"},
};
enum { DAEMON_FLAG_COUNT = LT_COUNT(daemon_flags) };

static int chat_privately(const char *model, const char *revision, const char *const values[DAEMON_FLAG_COUNT],
                          const lt_chat_settings *settings) {
    lt_hub hub;
    lt_cli_hub_init(&hub);
    lt_path folder;
    lt_error error;
    if (lt_models_obtain(&hub, model, revision, &folder, &error) < 0) {
        lt_complain("%s", error.message);
        return LT_CLI_FAILED;
    }
    const char *flags[2 * DAEMON_FLAG_COUNT + 3] = {"--model", folder.text};
    for (size_t i = 0, count = 2; i < DAEMON_FLAG_COUNT; i++) {
        if (values[i]) {
            flags[count++] = daemon_flags[i].flag;
            flags[count++] = values[i];
        }
    }
    latent_client *client = lt_private_daemon_start(flags);
    int status = client ? lt_cli_chat(client, settings) : LT_CLI_FAILED;
    if (client && status != LT_CLI_OK)
        lt_private_daemon_explain_end();
    latent_close(client);
    lt_private_daemon_stop();
    return status;
}

int lt_command_run(int argc, char **argv) {
    lt_chat_settings settings;
    lt_cli_option chat_options[LT_CHAT_OPTION_COUNT + 1], options[DAEMON_FLAG_COUNT + 2] = {0};
    lt_chat_options(&settings, chat_options);
    const char *values[DAEMON_FLAG_COUNT] = {0};
    for (size_t i = 0; i < DAEMON_FLAG_COUNT; i++)
        options[i] = (lt_cli_option){daemon_flags[i].flag + 2, daemon_flags[i].value_name, daemon_flags[i].help,
                                     .text = &values[i]};
    const char *revision = NULL;
    options[DAEMON_FLAG_COUNT] = (lt_cli_option)LT_CLI_REVISION_OPTION(&revision);
    const lt_cli_syntax syntax = {
        .operands = "MODEL [TEXT]",
        .description =
            "Starts a private daemon and chats with it. MODEL is a folder, or OWNER/NAME on the Hugging Face\n"
            "hub, which is downloaded the first time. With TEXT or piped input, it gives one answer and ends.",
        .min_operands = 1,
        .max_operands = 2,
        .options = chat_options,
        .more_options = options,
    };
    char **operands;
    int status = lt_cli_parse(&syntax, argc, argv, &operands);
    if (status != LT_CLI_GO_ON)
        return status;
    if (revision && !lt_hub_is_revision(revision))
        return lt_cli_wrong_call(argv[0], "'%s' is not the name of a branch, tag or commit", revision);
    status = lt_chat_read_question(&settings, operands[1]);
    if (status == LT_CLI_GO_ON)
        status = chat_privately(operands[0], revision, values, &settings);
    free(settings.question);
    return status;
}
