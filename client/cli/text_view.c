#include "client/cli/text_view.h"

#include "base/integer.h"
#include "client/cli/markdown.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { USUAL_WIDTH = 80 };

/* These bound the delay, and the work of parsing again for each token. Past them, markup may be shown as text. */
enum { MAX_HELD_BYTES = 400, MAX_TABLE_BYTES = 16 << 10, MAX_LINE_BYTES = 16 << 10, MAX_BLOCK_BYTES = 256 << 10 };

static size_t terminal_width(FILE *out, size_t otherwise) {
    struct winsize size;
    return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : otherwise;
}

lt_text_view lt_text_view_open(FILE *out, lt_look look, bool plain) {
    const char *no_color = getenv("NO_COLOR"), *kind = getenv("TERM");
    bool is_terminal = isatty(fileno(out)), is_dumb = (no_color && no_color[0]) || (kind && !strcmp(kind, "dumb"));
    return (lt_text_view){.pen = {.out = out,
                                  .look = is_terminal && !is_dumb ? look : LT_LOOK_UNSTYLED,
                                  .width = is_terminal && !plain ? USUAL_WIDTH : 0}};
}

static size_t line_end(lt_styled all, size_t at) {
    const char *feed = memchr(all.text + at, '\n', all.size - at);
    return feed ? (size_t)(feed - all.text) : all.size;
}

/* The first marker from `at` on that is text so far, but would open a span if its closing marker came. */
static size_t first_opener(lt_styled line, size_t at) {
    for (; at < line.size; at++) {
        const char *byte = line.text + at;
        bool is_text = !(line.styles[at] & (LT_MD_MARKUP | LT_MD_CODE_SPAN | LT_MD_CODE_BLOCK));
        if (is_text && line.size - at < MAX_HELD_BYTES &&
            (*byte == '`' || (*byte == '*' && byte[1] != ' ') || (*byte == '[' && !strchr(byte, ']'))))
            break;
    }
    return at;
}

/* How much of the growing last line can be drawn: the words before its last, up to a span that is still open. */
static size_t settled_size(lt_styled line, size_t drawn) {
    size_t settled = drawn, limit = lt_styled_has_text(line) ? first_opener(line, drawn) : 0;
    for (size_t end; (end = lt_layout_word_end(line, settled)) <= limit; settled = end)
        if (end + strspn(line.text + end, " \t") == line.size)
            break;
    return line.size - settled > 2 * (size_t)MAX_HELD_BYTES ? line.size : settled;
}

/* The end of the lines from `at` on that start with a bar; `at` if there are none. */
static size_t table_end(lt_styled all, size_t at) {
    for (size_t bar; (bar = at + strspn(all.text + at, " ")) < all.size;) {
        if (all.text[bar] != '|' || all.styles[bar] & LT_MD_CODE_BLOCK)
            break;
        at = LT_MIN(line_end(all, at) + 1, all.size);
    }
    return at;
}

static void draw(lt_text_view *view, lt_styled all, bool is_final) {
    while (view->drawn < all.size) {
        size_t start = view->line_start, rows_end = view->drawn == start ? table_end(all, start) : start;
        if (rows_end > start && all.size - start < MAX_TABLE_BYTES) {
            if (!is_final && rows_end + strspn(all.text + rows_end, " ") == all.size)
                return;
            if (lt_layout_draw_table(&view->pen, lt_styled_slice(all, start, rows_end))) {
                view->drawn = view->line_start = rows_end;
                continue;
            }
        }
        size_t end = line_end(all, view->drawn), from = view->drawn - start;
        lt_styled line = lt_styled_slice(all, start, end);
        size_t to = end < all.size || is_final ? line.size : settled_size(line, from);
        lt_layout_draw(&view->pen, line, from, to);
        view->drawn = start + to;
        view->line_open = view->drawn > start;
        if (end == all.size)
            return;
        fputc('\n', view->pen.out);
        view->drawn = view->line_start = end + 1;
        view->pen.column = 0;
        view->line_open = false;
    }
}

/* Drops the text that later parses do not need: all before an unindented paragraph that follows a blank line. */
static void forget_drawn(lt_text_view *view, lt_styled all) {
    size_t at = view->line_start;
    bool starts_block = at >= 2 && at < view->drawn && !memcmp(all.text + at - 2, "\n\n", 2) &&
                        !strchr(" \t`~", all.text[at]) && !(all.styles[at] & LT_MD_CODE_BLOCK);
    size_t dropped = starts_block || at > MAX_BLOCK_BYTES ? at : 0;
    if (view->drawn - at > MAX_LINE_BYTES)
        dropped = view->line_start = view->drawn - 1;
    memmove(view->text.bytes, view->text.bytes + dropped, view->text.size -= dropped);
    view->line_start -= dropped;
    view->drawn -= dropped;
}

static int lay_out(lt_text_view *view, bool is_final) {
    if (lt_buffer_reserve(&view->text, 1) < 0 || lt_buffer_reserve(&view->styles, view->text.size + 1) < 0)
        return -ENOMEM;
    view->text.bytes[view->text.size] = '\0';
    lt_markdown_styles(lt_buffer_view(&view->text), (uint8_t *)view->styles.bytes);
    const lt_styled all = {view->text.bytes, (uint8_t *)view->styles.bytes, view->text.size};
    view->pen.width = terminal_width(view->pen.out, view->pen.width);
    draw(view, all, is_final);
    forget_drawn(view, all);
    return 0;
}

static int append_harmless(lt_buffer *buffer, lt_string text) {
    char *bytes = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&bytes, &size);
    if (out)
        lt_write_harmless(out, text.data, text.size);
    int result = out && fclose(out) == 0 ? lt_buffer_append(buffer, (lt_string){bytes, size}) : -ENOMEM;
    free(bytes);
    return result;
}

static int flush(const lt_text_view *view, int result) {
    return fflush(view->pen.out) != 0 ? -errno : result;
}

int lt_text_view_add(lt_text_view *view, lt_string text) {
    if (text.size == 0)
        return 0;
    if (view->pen.width)
        return flush(view, append_harmless(&view->text, text) < 0 ? -ENOMEM : lay_out(view, false));
    bool is_dimmed = view->pen.look == LT_LOOK_DIMMED;
    fputs(is_dimmed ? "\033[2m" : "", view->pen.out);
    lt_write_harmless(view->pen.out, text.data, text.size);
    fputs(is_dimmed ? "\033[0m" : "", view->pen.out);
    view->line_open = text.data[text.size - 1] != '\n';
    return flush(view, 0);
}

int lt_text_view_end(lt_text_view *view) {
    int result = view->text.size ? lay_out(view, true) : 0;
    if (view->line_open)
        fputc('\n', view->pen.out);
    lt_buffer_release(&view->text);
    lt_buffer_release(&view->styles);
    *view = (lt_text_view){.pen = {.out = view->pen.out, .look = view->pen.look, .width = view->pen.width}};
    return flush(view, result);
}
