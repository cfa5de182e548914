/* DeepSeek-V2: plain-text roles, no tools and no reasoning. */
#include "model/chat/formats/formats.h"
#include "model/chat/writer.h"

static lt_reply_start render(const lt_writer *w) {
    for (const lt_message *message = w->messages; message < w->messages + w->finished; message++) {
        if (message->role != LT_ROLE_ASSISTANT) {
            lt_write_markup(w, message->role == LT_ROLE_SYSTEM ? "" : "User: ");
            lt_write_text(w, message->content);
            lt_write_markup(w, "\n\n");
            continue;
        }
        lt_write_markup(w, "Assistant:");
        if (!lt_write_sampled_answer(w, message)) {
            lt_write_markup(w, " ");
            lt_write_text(w, message->content);
        }
        lt_encoder_token(w->encoder, w->format->end_of_turn);
    }
    lt_write_markup(w, w->partial.content.size > 0 ? "Assistant: " : "Assistant:");
    return lt_open_reply(w, "");
}

static bool detect(const lt_model_metadata *metadata) {
    if (*metadata->chat_template)
        return strstr(metadata->chat_template, "User: ") != NULL;
    return strcmp(metadata->model_type, "deepseek_v2") == 0;
}

const lt_chat_format lt_format_v2 = {
    .name = "v2",
    .detect = detect,
    .bos = LT_DEEPSEEK_BOS,
    .end_of_turn = LT_DEEPSEEK_EOS,
    .render = render,
};
