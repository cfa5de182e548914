/* OpenAI's Responses: its record, and the items and events that it writes. */
#pragma once

#include "client/http/api.h"

extern const lt_api lt_openai_responses;
