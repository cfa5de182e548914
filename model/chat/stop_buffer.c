#include "model/chat/stop_buffer.h"

#include "base/integer.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

/* A Knuth-Morris-Pratt search that is fed one byte at a time. */
typedef struct lt_stop_search {
    char *pattern;
    uint16_t *fallback; /* [i]: how much still matches when the byte after i matched ones does not */
    size_t size, matched;
} search;

static size_t advance(const search *s, size_t matched, char byte) {
    while (matched > 0 && s->pattern[matched] != byte)
        matched = s->fallback[matched];
    return matched + (s->pattern[matched] == byte);
}

static int search_init(search *s, lt_string pattern) {
    s->pattern = malloc(pattern.size);
    s->fallback = calloc(pattern.size + 1, sizeof *s->fallback);
    if (!s->pattern || !s->fallback)
        return -ENOMEM;
    memcpy(s->pattern, pattern.data, pattern.size);
    s->size = pattern.size;
    for (size_t i = 1; i < pattern.size; i++)
        s->fallback[i + 1] = (uint16_t)advance(s, s->fallback[i], pattern.data[i]);
    return 0;
}

int lt_stop_buffer_init(lt_stop_buffer *buffer, const lt_string *stops, size_t count, size_t token_bytes) {
    if (!(buffer->stops = calloc(count + 1, sizeof *buffer->stops)))
        return -ENOMEM;
    size_t held = 0;
    while (buffer->stop_count < count) {
        lt_string stop = stops[buffer->stop_count];
        held = LT_MAX(held, stop.size);
        if (search_init(&buffer->stops[buffer->stop_count++], stop) < 0)
            return -ENOMEM;
    }
    /* Every byte of a token, and an unfinished character before it, may turn into U+FFFD. */
    return lt_buffer_reserve(&buffer->text, held + (token_bytes + 1) * strlen(LT_REPLACEMENT_CHARACTER));
}

void lt_stop_buffer_release(lt_stop_buffer *buffer) {
    for (size_t i = 0; i < buffer->stop_count; i++) {
        free(buffer->stops[i].pattern);
        free(buffer->stops[i].fallback);
    }
    free(buffer->stops);
    free(buffer->text.bytes);
}

bool lt_stop_buffer_put(lt_stop_buffer *buffer, lt_string character) {
    memcpy(buffer->text.bytes + buffer->text.size, character.data, character.size);
    buffer->text.size += character.size;
    size_t cut = 0;
    for (search *s = buffer->stops; s < buffer->stops + buffer->stop_count; s++) {
        for (size_t i = 0; i < character.size; i++)
            s->matched = advance(s, s->matched, character.data[i]);
        if (s->matched == s->size && buffer->ignores_stops)
            s->matched = s->fallback[s->size];
        if (s->matched == s->size && s->size > cut) {
            cut = s->size;
            buffer->found = (lt_string){s->pattern, s->size};
        }
    }
    buffer->text.size -= cut;
    for (size_t i = 0; i < buffer->stop_count && cut > 0; i++)
        buffer->stops[i].matched = 0;
    return cut > 0;
}

void lt_stop_buffer_compact(lt_stop_buffer *buffer) {
    buffer->text.size -= buffer->released;
    memmove(buffer->text.bytes, buffer->text.bytes + buffer->released, buffer->text.size);
    buffer->released = 0;
}

lt_string lt_stop_buffer_take(lt_stop_buffer *buffer, bool ended) {
    size_t held = 0;
    for (size_t i = 0; i < buffer->stop_count && !ended; i++)
        held = LT_MAX(held, buffer->stops[i].matched);
    buffer->released = buffer->text.size - held;
    return (lt_string){buffer->text.bytes, buffer->released};
}
