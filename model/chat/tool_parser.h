/* Takes the tool calls out of an answer as it streams. The result does not depend on where the stream is split.
 *
 * Text is held while it may be the start of a call, and comes out unchanged once it cannot be. A call counts when its
 * markup has closed. Without its wrapper, it must also name a declared tool and stand outside backticks. What is
 * certainly a call but is malformed, or is cut off, is dropped. */
#pragma once

#include "model/chat/format.h"

typedef struct lt_call_parser lt_call_parser;

/* NULL if memory runs out. */
lt_call_parser *lt_call_parser_new(const lt_call_syntax *syntax, const lt_chat *chat);
void lt_call_parser_free(lt_call_parser *parser);

/* Both return 0 or -ENOMEM. The bytes must add up to UTF-8. `is_cut` says that the model had more to say. */
int lt_call_parser_feed(lt_call_parser *parser, lt_string bytes);
int lt_call_parser_end(lt_call_parser *parser, bool is_cut);

/* The text found since the last take; it lasts until the parser is next fed. Whole characters in give whole ones out.
 */
lt_string lt_call_parser_take_text(lt_call_parser *parser);

/* All calls so far, without ids. The array lasts until the parser is next fed. */
const lt_tool_call *lt_call_parser_calls(const lt_call_parser *parser, size_t *count);

/* After the end: whether markup was dropped or left open. */
bool lt_call_parser_dropped_any(const lt_call_parser *parser);

/* Some tokenizers flag these tokens special. Dropping them would destroy a call, or the text that speaks of one. */
bool lt_is_call_markup(lt_string token);
