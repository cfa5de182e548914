#include "model/chat/render.h"

#include "model/chat/writer.h"

lt_reply_start lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder) {
    lt_writer w = {
        .format = format,
        .encoder = encoder,
        .chat = chat,
        .messages = chat->messages,
        .finished = chat->message_count,
        .tools = lt_chat_tools(chat, chat->message_count),
        .thinking = format->thinks == LT_THINKS_ALWAYS || chat->thinking == LT_THINKING_ON,
    };
    /* A task, such as a title, is about the finished answer. */
    const lt_message *last = &chat->messages[w.finished - 1];
    if (last->role == LT_ROLE_ASSISTANT && !last->task && !chat->new_turn)
        w.partial = chat->messages[--w.finished];
    if (format->bos >= 0)
        lt_encoder_token(encoder, format->bos);
    return format->spec->render(&w);
}
