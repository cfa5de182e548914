#include "client/cli/layout.h"

#include "base/integer.h"
#include "client/cli/markdown.h"

#include <ctype.h>
#include <utf8proc.h>

enum { TAB_COLUMNS = 8, MAX_TABLE_COLUMNS = 32, MAX_MARKER_BYTES = 8 };

/* A pen during one call, with what it has worked out about the line. */
typedef struct stroke {
    lt_pen *pen;
    lt_styled line;
    bool hides_emphasis;
    size_t prefix_bytes; /* of the indentation and markers that open the line */
    unsigned style;      /* whose attributes are on */
} stroke;

lt_styled lt_styled_slice(lt_styled whole, size_t from, size_t to) {
    return (lt_styled){whole.text + from, whole.styles + from, to - from};
}

bool lt_styled_has_text(lt_styled text) {
    for (size_t at = 0; at < text.size; at++)
        if (text.styles[at] != LT_MD_MARKUP)
            return true;
    return false;
}

static bool is_blank(lt_styled line, size_t at) {
    return at < line.size && (line.text[at] == ' ' || line.text[at] == '\t');
}

static bool is_markup(lt_styled line, size_t at, char marker) {
    return at < line.size && line.text[at] == marker && line.styles[at] == LT_MD_MARKUP;
}

static size_t skip_blanks(lt_styled line, size_t at) {
    while (is_blank(line, at))
        at++;
    return at;
}

/* Returns the character's size in bytes. */
static size_t decode(lt_styled line, size_t at, utf8proc_int32_t *character) {
    utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)line.text + at, (utf8proc_ssize_t)(line.size - at), character);
    return size > 0 ? (size_t)size : 1;
}

/* Chinese and Japanese have no spaces, and may be wrapped before any letter. */
static bool is_wide_letter(lt_styled line, size_t at) {
    utf8proc_int32_t character;
    decode(line, at, &character);
    return character >= 0 && utf8proc_charwidth(character) == 2 && utf8proc_category(character) == UTF8PROC_CATEGORY_LO;
}

size_t lt_layout_word_end(lt_styled line, size_t at) {
    size_t start = at = skip_blanks(line, at);
    while (at < line.size && !is_blank(line, at) && (at == start || !is_wide_letter(line, at)))
        at += decode(line, at, &(utf8proc_int32_t){0});
    return at;
}

/* ---- Which markers are shown ---- */

/* Whether the asterisk or backtick at `at` opens or closes a span with one of the `styles`. Within a word, as in
 * 2*3*4, it is more likely meant as text. */
static bool delimits(lt_styled line, size_t at, unsigned styles) {
    size_t start = at, end = at;
    while (start > 0 && at - start < MAX_MARKER_BYTES && is_markup(line, start - 1, line.text[at]))
        start--;
    while (end - at < MAX_MARKER_BYTES && is_markup(line, end, line.text[at]))
        end++;
    bool has_before = start > 0, has_after = end < line.size;
    if (line.text[at] == '*' && has_before && has_after && isalnum((unsigned char)line.text[start - 1]) &&
        isalnum((unsigned char)line.text[end]))
        return false;
    while (start > 0 && at - start < MAX_MARKER_BYTES && line.styles[start - 1] == LT_MD_MARKUP &&
           !is_blank(line, start - 1))
        start--;
    while (end < line.size && end - at < MAX_MARKER_BYTES && line.styles[end] == LT_MD_MARKUP && !is_blank(line, end))
        end++;
    return (start > 0 && line.styles[start - 1] & styles) || (end < line.size && line.styles[end] & styles);
}

static bool is_emphasis_marker(lt_styled line, size_t at) {
    return is_markup(line, at, '*') && delimits(line, at, LT_MD_BOLD | LT_MD_ITALIC);
}

static bool is_hidden(const stroke *self, size_t at) {
    if (self->pen->look != LT_LOOK_STYLED)
        return false;
    if (is_markup(self->line, at, '`'))
        return delimits(self->line, at, LT_MD_CODE_SPAN);
    return self->hides_emphasis && is_emphasis_marker(self->line, at);
}

static stroke begin(lt_pen *pen, lt_styled line) {
    stroke self = {.pen = pen, .line = line};
    /* Asterisks that do not pair up within the line, as in a list of *.c and src*, are shown. */
    size_t runs = 0;
    for (size_t at = 0; at < line.size; at++)
        runs += is_emphasis_marker(line, at) && (at == 0 || !is_markup(line, at - 1, '*'));
    self.hides_emphasis = runs % 2 == 0;
    for (size_t at = 0; at < line.size && (is_blank(line, at) || line.styles[at] == LT_MD_MARKUP); at++) {
        if (!strchr(" \t#>|*+-.)0123456789", line.text[at]))
            break;
        self.prefix_bytes = is_blank(line, at) ? at + 1 : self.prefix_bytes;
    }
    return self;
}

/* A line of markers alone is a rule. */
static bool is_bullet(const stroke *self, size_t at) {
    lt_styled line = self->line;
    return at < self->prefix_bytes && strchr("*+-", line.text[at]) && is_blank(line, at + 1) &&
           skip_blanks(line, 0) == at && lt_styled_has_text(line);
}

/* ---- Drawing ---- */

static void set_style(stroke *self, unsigned style) {
    static const struct {
        unsigned styles;
        const char *code;
    } attributes[] = {
        {LT_MD_MARKUP, "\033[2m"},
        {LT_MD_BOLD, "\033[1m"},
        {LT_MD_ITALIC, "\033[3m"},
        {LT_MD_LINK, "\033[4m"},
        {LT_MD_CODE_SPAN | LT_MD_CODE_BLOCK, "\033[36m"},
    };
    FILE *out = self->pen->out;
    if (style == self->style || !out)
        return;
    if (self->style)
        fputs("\033[0m", out);
    for (size_t i = 0; i < LT_COUNT(attributes); i++)
        if (style & attributes[i].styles)
            fputs(attributes[i].code, out);
    self->style = style;
}

static unsigned style_at(const stroke *self, size_t at) {
    unsigned style = self->line.styles[at] & ~LT_MD_TABLE;
    if (self->pen->look != LT_LOOK_STYLED)
        return self->pen->look == LT_LOOK_DIMMED ? LT_MD_MARKUP : 0;
    return style == LT_MD_MARKUP && is_blank(self->line, at) ? 0 : style;
}

static void put(stroke *self, size_t from, size_t to) {
    lt_pen *pen = self->pen;
    for (size_t at = from, size; at < to; at += size) {
        utf8proc_int32_t character;
        size = decode(self->line, at, &character);
        if (is_hidden(self, at))
            continue;
        set_style(self, style_at(self, at));
        if (pen->out && is_bullet(self, at))
            fputs("•", pen->out);
        else if (pen->out)
            fwrite(self->line.text + at, 1, size, pen->out);
        pen->column += character == '\t' ? TAB_COLUMNS - pen->column % TAB_COLUMNS
                                         : (size_t)utf8proc_charwidth(LT_MAX(character, 0));
    }
}

/* The column that the cursor would have after these bytes. */
static size_t measure(const stroke *self, size_t column, size_t from, size_t to) {
    lt_pen pen = {.look = self->pen->look, .column = column};
    stroke dry = *self;
    dry.pen = &pen;
    put(&dry, from, to);
    return pen.column;
}

void lt_layout_draw(lt_pen *pen, lt_styled line, size_t from, size_t to) {
    stroke self = begin(pen, line);
    size_t indent = LT_MIN(measure(&self, 0, 0, self.prefix_bytes), pen->width / 2);
    for (size_t at = from, end; at < to; at = end) {
        size_t word = skip_blanks(line, at);
        end = LT_MIN(lt_layout_word_end(line, at), to);
        /* Spaces at the line's end, and a word that is wider than the terminal, are left to the terminal. */
        bool may_wrap = word < end && (word > at || is_wide_letter(line, word)) &&
                        !(line.styles[word] & LT_MD_CODE_BLOCK) && word > self.prefix_bytes;
        if (may_wrap && pen->column > indent && measure(&self, pen->column, at, end) > pen->width) {
            set_style(&self, 0);
            fprintf(pen->out, "\n%*s", (int)indent, "");
            pen->column = indent;
            at = word;
        }
        put(&self, at, end);
        pen->column = pen->column > pen->width ? (pen->column - 1) % pen->width + 1 : pen->column;
    }
    set_style(&self, 0);
}

/* ---- Tables ---- */

/* Takes the next cell of a row, trimmed. False at the row's end. */
static bool next_cell(lt_styled row, size_t *at, lt_styled *cell) {
    size_t start = skip_blanks(row, skip_blanks(row, *at) + 1), end = start;
    if (start >= row.size)
        return false;
    while (end < row.size && !is_markup(row, end, '|'))
        end++;
    *at = end;
    while (end > start && is_blank(row, end - 1))
        end--;
    *cell = lt_styled_slice(row, start, end);
    return true;
}

static lt_styled next_row(lt_styled rows, size_t *at) {
    const char *feed = memchr(rows.text + *at, '\n', rows.size - *at);
    size_t start = *at, end = feed ? (size_t)(feed - rows.text) : rows.size;
    *at = end + 1;
    return lt_styled_slice(rows, start, end);
}

static void draw_cell(lt_pen *pen, lt_styled cell) {
    stroke self = begin(pen, cell);
    self.prefix_bytes = 0;
    put(&self, 0, cell.size);
    set_style(&self, 0);
}

/* The second row, of dashes, becomes a rule. */
static void draw_row(lt_pen *pen, lt_styled row, const size_t *widths, bool is_rule) {
    size_t at = 0, end_column = 0;
    lt_styled cell;
    for (size_t i = 0; next_cell(row, &at, &cell); end_column += widths[i++] + 2) {
        fprintf(pen->out, "%*s", (int)(end_column - LT_MIN(pen->column, end_column)), "");
        pen->column = end_column + (is_rule ? widths[i] : 0);
        for (size_t dashes = 0; is_rule && dashes < widths[i]; dashes++)
            fputs("─", pen->out);
        if (!is_rule)
            draw_cell(pen, cell);
    }
    fputc('\n', pen->out);
    pen->column = 0;
}

bool lt_layout_draw_table(lt_pen *pen, lt_styled rows) {
    size_t widths[MAX_TABLE_COLUMNS] = {0}, total = 0, number = 0;
    bool is_table = false;
    for (size_t at = 0; at < rows.size; number++) {
        lt_styled row = next_row(rows, &at), cell;
        for (size_t i = 0, in_row = 0; next_cell(row, &in_row, &cell); i++) {
            if (i == MAX_TABLE_COLUMNS)
                return false;
            lt_pen ruler = {.look = pen->look};
            draw_cell(&ruler, cell);
            widths[i] = LT_MAX(widths[i], number == 1 ? 1 : ruler.column);
        }
        if (number == 1 && lt_styled_has_text(row))
            return false;
        for (size_t i = 0; number == 0 && i < row.size; i++)
            is_table |= row.styles[i] & LT_MD_TABLE;
    }
    for (size_t i = 0; i < MAX_TABLE_COLUMNS; i++)
        total += widths[i] ? widths[i] + 2 : 0;
    if (!is_table || number < 2 || total > pen->width + 2)
        return false;
    number = 0;
    for (size_t at = 0; at < rows.size; number++)
        draw_row(pen, next_row(rows, &at), widths, number == 1);
    return true;
}
