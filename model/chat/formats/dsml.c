#include "model/chat/formats/dsml.h"

void lt_dsml_declare_tools(const lt_writer *w, lt_tools tools, const char *before, const char *after) {
    if (tools.count == 0)
        return;
    lt_write_markup(w, before);
    for (size_t i = 0; i < tools.count; i++) {
        lt_write_text(w, tools.items[i].function);
        lt_write_markup(w, "\n");
    }
    lt_write_markup(w, after);
}

/* Writes up to the end of the turn, through the token cache: a conversation would otherwise parse the arguments of all
 * its calls in every turn. */
static void write_text_and_calls(const lt_writer *w, const lt_message *message) {
    lt_segment segment = {.key = lt_segment_key_of(message->content)};
    for (size_t i = 0; i < message->call_count; i++)
        segment.key = lt_segment_key_with(lt_segment_key_with(segment.key, message->calls[i].name),
                                          lt_call_arguments(&message->calls[i]));
    if (lt_encoder_add_cached(w->encoder, &segment))
        return;
    lt_write_text(w, message->content);
    lt_write_markup(w, w->format->spec->calls->lead);
    lt_write_calls(w, message);
    lt_encoder_token(w->encoder, w->format->end_of_turn);
    lt_encoder_cache(w->encoder, &segment);
}

void lt_dsml_write_assistant(const lt_writer *w, const lt_message *message, bool keeps_reasoning) {
    if (keeps_reasoning && !lt_write_sampled_thought(w, message)) {
        lt_write_text(w, message->reasoning);
        lt_write_markup(w, LT_THINK_CLOSE);
    }
    if (!message->sampled.ids && message->call_count > 0) {
        write_text_and_calls(w, message);
        return;
    }
    if (!lt_write_sampled_answer(w, message))
        lt_write_text(w, message->content);
    lt_encoder_token(w->encoder, w->format->end_of_turn);
}
