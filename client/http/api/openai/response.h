/* OpenAI's Chat Completions and Completions: their records, and the objects that their replies are made of. */
#pragma once

#include "client/http/api.h"

extern const lt_api lt_openai_chat, lt_openai_completions;
