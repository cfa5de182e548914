#include "model/chat/template.h"

#include <ctype.h>
#include <string.h>

static bool is_name_character(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

bool lt_template_mentions(const char *template, const char *name) {
    for (const char *at = template; (at = strstr(at, name)); at++)
        if ((at == template || !is_name_character(at[-1])) && !is_name_character(at[strlen(name)]))
            return true;
    return false;
}
