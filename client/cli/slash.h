/* What is typed at the chat's prompt: a message, or a command such as /retry. */
#pragma once

#include "client/cli/session.h"

/* Acts on the line, which it may change. Returns LT_CLI_GO_ON, or the exit status with which the chat ends. */
int lt_chat_handle_line(lt_chat_session *talk, char *line);
