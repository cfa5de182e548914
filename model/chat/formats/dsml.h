/* What the formats that call tools in DSML share: V3.2, V4 and V4.1. DSML is their XML-like markup, which escapes
 * nothing. */
#pragma once

#include "model/chat/writer.h"

/* An lt_call_syntax from the names of its three elements. */
#define LT_DSML_SYNTAX(block, invoke, parameter)                                                                       \
    {                                                                                                                  \
        .style = LT_CALL_STYLE_DSML, .lead = "\n\n", .open = LT_DSML_OPEN block ">\n",                                 \
        .before_name = LT_DSML_OPEN invoke " name=\"", .after_name = "\">\n",                                          \
        .after_arguments = LT_DSML_CLOSE invoke ">\n", .separator = "", .close = LT_DSML_CLOSE block ">",              \
        .block_open = LT_DSML_OPEN block ">", .block_close = LT_DSML_CLOSE block ">",                                  \
        .call_open = LT_DSML_OPEN invoke " name=\"", .call_close = LT_DSML_CLOSE invoke ">",                           \
        .parameter_open = LT_DSML_OPEN parameter " name=\"", .parameter_close = LT_DSML_CLOSE parameter ">",           \
    }

/* Writes each tool as a line of JSON between the two texts; nothing if there are none. */
void lt_dsml_declare_tools(const lt_writer *w, lt_tools tools, const char *before, const char *after);

/* Writes a finished reply from after its opening think tag to the end of its turn. */
void lt_dsml_write_assistant(const lt_writer *w, const lt_message *message, bool keeps_reasoning);
