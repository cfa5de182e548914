/* The renderer that V4 and V4.1 share. */
#pragma once

#include "model/chat/formats/dsml.h"
#include "model/chat/formats/formats.h"

typedef struct lt_v4_dialect {
    const char *tool_instructions;
    const char *system_marker;   /* opens a late system message; NULL if that is a paragraph of the user's turn */
    bool results_keep_reasoning; /* they do not count as the user's last turn, before which reasoning is dropped */
} lt_v4_dialect;

/* The text before the tools' schemas, from the names of DSML's three elements. */
/* clang-format off */
#define LT_V4_TOOL_INSTRUCTIONS(block, invoke, parameter) \
    "\n\n## Tools\n\n" \
    "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \"" \
    LT_DSML_OPEN block ">\" block like the following:\n\n" \
    LT_DSML_OPEN block ">\n" \
    LT_DSML_OPEN invoke " name=\"$TOOL_NAME\">\n" \
    LT_DSML_OPEN parameter " name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE" \
    LT_DSML_CLOSE parameter ">\n" \
    "...\n" \
    LT_DSML_CLOSE invoke ">\n" \
    LT_DSML_OPEN invoke " name=\"$TOOL_NAME2\">\n" \
    "...\n" \
    LT_DSML_CLOSE invoke ">\n" \
    LT_DSML_CLOSE block ">\n\n" \
    "String parameters should be specified as is and set `string=\"true\"`. For all other types (numbers, booleans, " \
    "arrays, objects), pass the value in JSON format and set `string=\"false\"`.\n\n" \
    "If thinking_mode is enabled (triggered by " LT_THINK_OPEN "), you MUST output your complete reasoning inside " \
    LT_THINK_OPEN "..." LT_THINK_CLOSE " BEFORE any tool calls or final response.\n\n" \
    "Otherwise, output directly after " LT_THINK_CLOSE " with tool calls or final response.\n\n" \
    "### Available Tool Schemas\n\n"
/* clang-format on */

/* The part of a record that all releases have. */
#define LT_V4_RECORD                                                                                                   \
    LT_DEEPSEEK_MARKERS, .has_message_tools = true, .has_tasks = true, .thinks = LT_THINKS_ON_REQUEST,                 \
                         .has_think_switch = true

/* Writes from the opening system text on. */
lt_reply_start lt_render_v4_family(const lt_writer *w, const lt_v4_dialect *dialect);
