#include "client/http/journal.h"

#include "base/buffer.h"
#include "base/journal.h"
#include "client/common/terminal.h"

#include <ctype.h>
#include <stdio.h>
#include <syslog.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

enum { MAX_FIELDS = 20, FIELD_BYTES = 320 };

typedef struct entry {
    lt_buffer message;
    char fields[MAX_FIELDS][FIELD_BYTES];
    struct iovec parts[MAX_FIELDS + 1];
    int count;
} entry;

/* Adds KEY=VALUE to the message, and the field LATENT_KEY. An empty value adds nothing. */
static void add(entry *self, const char *key, const char *value) {
    if (!*value)
        return;
    lt_buffer_print(&self->message, strchr(value, ' ') ? "%s%s=\"%s\"" : "%s%s=%s", self->count ? " " : "", key, value);
    char *field = self->fields[self->count];
    snprintf(field, FIELD_BYTES, "LATENT_%s=%s", key, value);
    for (char *at = field; *at != '='; at++)
        *at = (char)toupper((unsigned char)*at);
    self->parts[self->count++] = (struct iovec){field, strlen(field)};
}

static void add_number(entry *self, const char *key, double value, int decimals) {
    char text[32];
    snprintf(text, sizeof text, "%.*f", decimals, value);
    add(self, key, text);
}

static void add_reply(entry *self, const lt_http_outcome *outcome) {
    char reasons[64] = "", *end = reasons;
    for (int i = 0; i < LT_FINISH_REASONS; i++)
        if (outcome->finishes[i])
            end = stpcpy(stpcpy(end, end > reasons ? "," : ""), lt_finish_reasons[i]);
    add(self, "finish", reasons);
    if (outcome->usage.prompt_tokens) {
        add_number(self, "prompt_tokens", outcome->usage.prompt_tokens, 0);
        add_number(self, "cached_tokens", outcome->usage.cached_tokens, 0);
        add_number(self, "generated_tokens", outcome->usage.completion_tokens, 0);
    }
    if (outcome->first_token_seconds > 0) {
        add_number(self, "queue_ms", 1000 * outcome->queue_seconds, 1);
        add_number(self, "first_token_ms", 1000 * outcome->first_token_seconds, 1);
    }
}

static int priority_of(const lt_http_outcome *outcome) {
    if (outcome->status >= 400)
        return outcome->status >= 500 ? LOG_ERR : LOG_WARNING;
    return outcome->is_probe ? LOG_DEBUG : LOG_INFO;
}

static void send_to_journal(entry *self, int priority) {
    char *field = self->fields[self->count];
    self->parts[self->count++] = (struct iovec){field, (size_t)snprintf(field, FIELD_BYTES, "PRIORITY=%d", priority)};
    self->parts[self->count++] = (struct iovec){self->message.bytes, self->message.size};
    sd_journal_sendv(self->parts, self->count);
}

void lt_journal_request(const lt_http_outcome *outcome) {
    bool has_journal = lt_stderr_is_journal();
    entry self = {0};
    lt_buffer_put(&self.message, has_journal ? "MESSAGE=" : "");
    add(&self, "caller", *outcome->caller ? outcome->caller : "-");
    add(&self, "address", outcome->address);
    add(&self, "route", *outcome->path ? outcome->path : outcome->route);
    add(&self, "model", outcome->model);
    add_number(&self, "status", outcome->status, 0);
    add(&self, "cause", outcome->cause);
    add(&self, "param", outcome->param);
    add_reply(&self, outcome);
    add_number(&self, "total_ms", 1000 * outcome->seconds, 1);
    if (has_journal && !self.message.failed)
        send_to_journal(&self, priority_of(outcome));
    else if (!self.message.failed)
        lt_complain("%.*s", (int)self.message.size, self.message.bytes);
    lt_buffer_release(&self.message);
}
