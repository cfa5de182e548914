/* Takes the tool calls out of a reply as it streams. The result does not depend on where the stream is split.
 *
 * Text is held while it may be the start of a call, and comes out unchanged once it cannot be. Without its wrapper, a
 * call must name a declared tool and stand outside backticks. The mistakes that models commonly make in the markup are
 * repaired, and a call that still cannot be read comes out as text. The sources are in calls/. */
#pragma once

#include "model/chat/format.h"

typedef struct lt_call_parser lt_call_parser;

/* Copies what it needs of the chat's tools. NULL if memory runs out. */
lt_call_parser *lt_call_parser_new(const lt_call_syntax *syntax, const lt_chat *chat);
void lt_call_parser_free(lt_call_parser *parser);

/* Both return 0 or -ENOMEM. The bytes must add up to UTF-8. `is_cut` says that the model had more to say, and drops an
 * unfinished call. */
int lt_call_parser_feed(lt_call_parser *parser, lt_string bytes);
int lt_call_parser_end(lt_call_parser *parser, bool is_cut);

/* What is fed between these two is reasoning. Calls in it count only if nothing else follows them in the reply. It may
 * begin only before any tag of a call. */
void lt_call_parser_begin_reasoning(lt_call_parser *parser);
void lt_call_parser_end_reasoning(lt_call_parser *parser);

/* What was found since the last take; it lasts until the parser is next fed. Whole characters in give whole ones out.
 */
lt_string lt_call_parser_take_text(lt_call_parser *parser);
lt_string lt_call_parser_take_reasoning(lt_call_parser *parser);
int lt_call_parser_take_deltas(lt_call_parser *parser, const lt_call_delta **deltas, size_t *count);

/* Whether a call has begun so far, and whether the next bytes would be part of one. */
bool lt_call_parser_has_begun(const lt_call_parser *parser);
bool lt_call_parser_is_in_call(const lt_call_parser *parser);

/* Whether the reply has as many calls as the chat allows. */
bool lt_call_parser_is_full(const lt_call_parser *parser);

/* After the end: whether any markup was repaired, dropped or left open. */
bool lt_call_parser_altered_any(const lt_call_parser *parser);

/* Some tokenizers flag these tokens special. Dropping them would destroy a call, or the text that speaks of one. */
bool lt_is_call_markup(lt_string token);
