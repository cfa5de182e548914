#include "client/common/terminal.h"

#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

enum { CONTROL_PICTURES = 0x2400, DELETE_PICTURE = 0x2421, REPLACEMENT = 0xfffd };
enum { LOGGED_PROGRESS_SECONDS = 5 };

static bool progress_on_screen;
static double progress_logged_at;

static utf8proc_int32_t stand_in(utf8proc_int32_t character) {
    if (character < 0 || (character >= 0x80 && character < 0xa0))
        return REPLACEMENT;
    if (character < ' ' && character != '\n' && character != '\t')
        return CONTROL_PICTURES + character;
    return character == 0x7f ? DELETE_PICTURE : character;
}

void lt_write_harmless(FILE *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate((const utf8proc_uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &character);
        at += length > 0 ? (size_t)length : 1;
        if (character == '\r')
            continue;
        utf8proc_uint8_t bytes[4];
        fwrite(bytes, 1, (size_t)utf8proc_encode_char(stand_in(character), bytes), out);
    }
}

void lt_complain(const char *format, ...) {
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    lt_progress_clear();
    fflush(stdout); /* in a log of both, the complaint comes after what led to it */
    /* One write for the line, so that the lines of several threads do not mix. */
    char line[4 * sizeof message];
    FILE *out = fmemopen(line, sizeof line, "w");
    if (!out)
        return;
    lt_write_harmless(out, message, strlen(message));
    fputc('\n', out);
    fclose(out);
    fprintf(stderr, "latent: %s", line);
}

void lt_progress_show(const char *format, ...) {
    bool terminal = isatty(STDERR_FILENO);
    if (progress_logged_at == 0)
        progress_logged_at = lt_cli_seconds();
    if (!terminal && lt_cli_seconds() - progress_logged_at < LOGGED_PROGRESS_SECONDS)
        return;
    char line[256];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    /* Wrapping is off meanwhile, since a line that wrapped could not be rewritten. */
    fputs(terminal ? "\r\033[?7l" : "", stderr);
    lt_write_harmless(stderr, line, strlen(line));
    fputs(terminal ? "\033[K\033[?7h" : "\n", stderr);
    progress_on_screen = terminal;
    progress_logged_at = lt_cli_seconds();
}

void lt_progress_clear(void) {
    if (progress_on_screen)
        fputs("\r\033[K", stderr);
    progress_on_screen = false;
}

double lt_cli_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
