#include "client/cli/markdown.h"

#include <md4c.h>

enum { STYLE_BITS = 8 };

typedef struct styler {
    lt_string text;
    uint8_t *styles;
    int depths[STYLE_BITS]; /* how many open blocks and spans have each flag */
} styler;

static int nest(styler *self, unsigned style, int change) {
    for (int bit = 0; bit < STYLE_BITS; bit++)
        self->depths[bit] += style >> bit & 1 ? change : 0;
    return 0;
}

static unsigned block_style(MD_BLOCKTYPE type) {
    return type == MD_BLOCK_H || type == MD_BLOCK_TH ? LT_MD_BOLD
           : type == MD_BLOCK_CODE                   ? LT_MD_CODE_BLOCK
           : type == MD_BLOCK_TABLE                  ? LT_MD_TABLE
                                                     : 0;
}

static unsigned span_style(MD_SPANTYPE type) {
    return type == MD_SPAN_STRONG ? LT_MD_BOLD
           : type == MD_SPAN_EM   ? LT_MD_ITALIC
           : type == MD_SPAN_A    ? LT_MD_LINK
           : type == MD_SPAN_CODE ? LT_MD_CODE_SPAN
                                  : 0;
}

static int enter_block(MD_BLOCKTYPE type, void *detail, void *self) {
    (void)detail;
    return nest(self, block_style(type), 1);
}

static int leave_block(MD_BLOCKTYPE type, void *detail, void *self) {
    (void)detail;
    return nest(self, block_style(type), -1);
}

static int enter_span(MD_SPANTYPE type, void *detail, void *self) {
    (void)detail;
    return nest(self, span_style(type), 1);
}

static int leave_span(MD_SPANTYPE type, void *detail, void *self) {
    (void)detail;
    return nest(self, span_style(type), -1);
}

/* md4c passes pointers into the source, except for the line breaks and indentation that it makes up. */
static int on_text(MD_TEXTTYPE type, const MD_CHAR *text, MD_SIZE size, void *context) {
    (void)type;
    styler *self = context;
    uintptr_t offset = (uintptr_t)text - (uintptr_t)self->text.data;
    if (offset >= self->text.size || size > self->text.size - offset)
        return 0;
    int style = 0;
    for (int bit = 0; bit < STYLE_BITS; bit++)
        style |= (self->depths[bit] > 0) << bit;
    memset(self->styles + offset, style, size);
    return 0;
}

void lt_markdown_styles(lt_string text, uint8_t *styles) {
    static const MD_PARSER parser = {
        .flags = MD_FLAG_TABLES | MD_FLAG_NOHTML,
        .enter_block = enter_block,
        .leave_block = leave_block,
        .enter_span = enter_span,
        .leave_span = leave_span,
        .text = on_text,
    };
    memset(styles, LT_MD_MARKUP, text.size);
    if (md_parse(text.data, (MD_SIZE)text.size, &parser, &(styler){.text = text, .styles = styles}) != 0)
        memset(styles, 0, text.size);
}
