/* Anthropic's Messages and its count_tokens: their records, and the events and errors that they write. */
#pragma once

#include "client/http/api.h"

extern const lt_api lt_anthropic_messages, lt_anthropic_count_tokens;
