/* /tokenize and /detokenize, in vLLM's shapes. */
#pragma once

#include "client/http/api.h"

extern const lt_api lt_vllm_tokenize, lt_vllm_detokenize;
