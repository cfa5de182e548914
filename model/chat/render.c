#include "model/chat/render.h"

#include "model/chat/normalize.h"
#include "model/chat/writer.h"

int lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder, lt_reply_start *start,
                     lt_error *error) {
    lt_arena arena = {0};
    lt_turns turns;
    int status = lt_chat_normalize(format, chat, &arena, &turns, error);
    if (status == 0) {
        if (format->bos >= 0)
            lt_encoder_token(encoder, format->bos);
        *start = format->spec->render(&(lt_writer){
            .format = format,
            .encoder = encoder,
            .chat = &turns.chat,
            .messages = turns.chat.messages,
            .finished = turns.chat.message_count,
            .partial = turns.partial,
            .thought_closed = turns.thought_closed,
            .tools = lt_chat_tools(chat, chat->message_count),
            .thinking = turns.thinking,
        });
    }
    lt_arena_release(&arena);
    return status;
}
