/* A request's body as JSON, in bounded memory. */
#pragma once

#include "base/slice.h"

/* An upper estimate of the memory that a body's objects, lists and values take once parsed, their text aside. It can be
 * 80 times the body's size, so it is found before parsing. */
size_t lt_body_tree_bytes(lt_string body);

/* How many copies of a body's text exist at most while it is parsed and sent, besides the body itself. */
enum { LT_BODY_TEXT_COPIES = 4 };

/* Makes malloc keep little of what is freed. Call it before any thread starts. */
void lt_body_tune_malloc(void);

/* After freeing so many bytes: if they are many, returns them to the system. */
void lt_body_return_memory(size_t freed_bytes);
