/* Whether a program's log is systemd's journal. */
#pragma once

#include <stdbool.h>

bool lt_stderr_is_journal(void);
