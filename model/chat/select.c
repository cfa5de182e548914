#include "model/chat/select.h"

#include "base/integer.h"
#include "model/chat/formats/formats.h"

#include <errno.h>
#include <strings.h>

/* In the order in which they are tried. */
static const lt_chat_format *const formats[] = {&lt_format_v41_1017, &lt_format_v41, &lt_format_v4_0731, &lt_format_v4,
                                                &lt_format_chatml,   &lt_format_v32, &lt_format_v31,     &lt_format_r1,
                                                &lt_format_v3,       &lt_format_v2};

int lt_format_find(const char *name, const lt_chat_format **spec, lt_error *error) {
    *spec = NULL;
    if (!name || strcasecmp(name, "auto") == 0)
        return 0;
    for (size_t i = 0; i < LT_COUNT(formats); i++) {
        if (strcasecmp(name, formats[i]->name) == 0) {
            *spec = formats[i];
            return 0;
        }
    }
    lt_error list = {"auto"};
    for (size_t i = LT_COUNT(formats); i-- > 0;)
        lt_error_set(&list, "%s%s%s", list.message, i > 0 ? ", " : " or ", formats[i]->name);
    return lt_fail(error, -EINVAL, "unknown chat format \"%s\": use %s", name, list.message);
}

static const lt_chat_format *detect(const lt_model_metadata *metadata, lt_error *why_none) {
    for (size_t i = 0; i < LT_COUNT(formats); i++)
        if (formats[i]->detect(metadata))
            return formats[i];
    return lt_fail(why_none, NULL, "the model has %s: send a raw prompt, or name a format with --chat-format",
                   *metadata->chat_template ? "a chat template of no known format" : "no chat template");
}

static int32_t marker_id(const lt_model_metadata *metadata, const char *text) {
    return lt_vocabulary_marker(metadata->vocabulary, lt_string_of(text));
}

/* Returns the first marker that the format needs and the tokenizer lacks, or NULL. */
static const char *find_markers(lt_format *format, const lt_model_metadata *metadata) {
    const lt_chat_format *spec = format->spec;
    for (size_t i = 0; i < LT_COUNT(spec->role_markers); i++)
        if (spec->role_markers[i] && marker_id(metadata, spec->role_markers[i]) < 0)
            return spec->role_markers[i];
    int32_t end_of_turn = marker_id(metadata, spec->end_of_turn);
    format->end_of_turn = end_of_turn >= 0 ? end_of_turn : metadata->eos;
    format->bos = !spec->bos ? -1 : metadata->bos >= 0 ? metadata->bos : marker_id(metadata, spec->bos);
    return spec->bos && format->bos < 0 ? spec->bos : format->end_of_turn < 0 ? spec->end_of_turn : NULL;
}

int lt_format_select(lt_format *format, const lt_model_metadata *metadata, lt_error *error) {
    const lt_chat_format *named;
    if (lt_format_find(metadata->name, &named, error) < 0)
        return -EINVAL;
    format->spec = named ? named : detect(metadata, &format->why_none);
    if (!format->spec)
        return 0;
    const char *missing = find_markers(format, metadata);
    if (missing) {
        lt_error_set(named ? error : &format->why_none, "the chat format %s needs the token %s, which the model lacks",
                     format->spec->name, missing);
        format->spec = NULL;
        return named ? -EINVAL : 0;
    }
    format->thinks = format->spec->thinks;
    if (format->spec->adapt && format->spec->adapt(format, metadata) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    return 0;
}
