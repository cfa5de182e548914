/* The text side of a model folder: its tokenizer, prompt format and generation defaults. It needs no weights.
 * Once open it never changes, so any number of threads may use it at once. */
#pragma once

#include "base/chat.h"
#include "model/chat/detokenize.h"
#include "model/chat/generation.h"
#include "model/tokenizer/cache.h"

/* `chat_format` overrides the folder's own; NULL or "auto" for none. A folder with no known format opens, and refuses
 * only lt_text_encode_chat. */
int lt_text_open(const char *dir, const char *chat_format, lt_text **text, lt_error *error);
void lt_text_close(lt_text *text);

/* For checking a flag early: -EINVAL, listing the names, unless lt_text_open would take this one. */
int lt_text_check_format(const char *chat_format, lt_error *error);

/* As --chat-format names it, or "none". */
const char *lt_text_format_name(const lt_text *text);

/* Why some chats are refused, if the folder's template writes other text than its format; otherwise NULL. */
const char *lt_text_template_difference(const lt_text *text);

/* Whether a chat may turn thinking on. */
bool lt_text_can_think(const lt_text *text);

/* Its end-of-sequence ids are those of config.json, generation_config.json and the format's end of turn. */
const lt_generation *lt_text_generation(const lt_text *text);

/* Equal for two models only if the ids of one's replies can stand in the other's prompts. */
uint64_t lt_text_fingerprint(const lt_text *text);

/* One more than the highest id that has text. A model may have more logits than this. */
int32_t lt_text_vocab(const lt_text *text);

/* A token's own bytes, which need not be whole UTF-8; empty for an id without text. */
lt_string lt_text_token(const lt_text *text, int32_t token);

typedef struct lt_prompt {
    lt_token_list tokens;       /* the caller frees tokens.ids */
    lt_reply_start reply_start; /* for lt_reply_options */
    size_t tokenized_bytes;     /* of the text that no cache had */
} lt_prompt;

/* The encoders fill `prompt` only on success. They fail with -E2BIG as soon as it is certain that there are more
 * than `max_tokens` ids (SIZE_MAX for no limit), and with -EINVAL for text that is not UTF-8 or messages that the
 * format cannot express. */

/* The text as it is: control markers are recognised and no BOS is added. */
int lt_text_encode(const lt_text *text, lt_string input, size_t max_tokens, lt_prompt *prompt, lt_error *error);

/* The same, with a BOS first if the model wants one and it is not there. */
int lt_text_encode_raw(const lt_text *text, lt_string input, size_t max_tokens, lt_prompt *prompt, lt_error *error);

/* Either of those two, but the text between two markers is not tokenized again if the user's cache, which may be NULL,
 * has it. */
int lt_text_encode_raw_cached(const lt_text *text, lt_string input, bool adds_bos, const lt_cache_user *cache,
                              size_t max_tokens, lt_prompt *prompt, lt_error *error);

/* A fill-in-the-middle prompt, in which markers stay text. A model without the tokens for it gives -ENOTSUP, or takes
 * an empty suffix as none. */
int lt_text_encode_fim(const lt_text *text, lt_string prefix, lt_string suffix, size_t max_tokens, lt_prompt *prompt,
                       lt_error *error);

/* Through the model's format. A marker typed into a message stays text. */
int lt_text_encode_chat(const lt_text *text, const lt_chat *chat, size_t max_tokens, lt_prompt *prompt,
                        lt_error *error);

/* The same, but what is in the user's cache is not rendered and tokenized again. `cache` may be NULL. */
int lt_text_encode_cached(const lt_text *text, const lt_chat *chat, const lt_cache_user *cache, size_t max_tokens,
                          lt_prompt *prompt, lt_error *error);

/* All the ids' text, control tokens included, as valid UTF-8 with a final NUL that `*size` leaves out. The caller
 * frees `*output`. */
int lt_text_decode(const lt_text *text, const int32_t *tokens, size_t count, char **output, size_t *size,
                   lt_error *error);
