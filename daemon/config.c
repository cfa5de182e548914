/* One table of settings drives the flags, the file's keys and the help. */
#include "daemon/config.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <grp.h>
#include <ini.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/ranks/settings.h"
#include "model/chat/text.h"

#define DEFAULT_FILE "/etc/latent/latentd.conf"
#define FILE_VERSION "1"

typedef struct setting setting;

struct setting {
    const char *name;
    const char *argument; /* for the help; NULL for a switch, whose flag alone means "on" */
    const char *initial;
    /* The message continues "NAME: ". */
    int (*parse)(const setting *self, const char *value, lt_config *config, lt_error *error);
    size_t offset;
    const char *help;
    const char *const *words; /* for parse_word, indexed by their values */
    float lowest, highest;    /* for parse_real */
};

static void *field_of(const setting *self, lt_config *config) {
    return (char *)config + self->offset;
}

static bool read_number(const char *text, int *number) {
    char *end;
    long long value = strtoll(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || value > INT_MAX)
        return false;
    *number = (int)value;
    return true;
}

static int parse_text(const setting *self, const char *value, lt_config *config, lt_error *error) {
    if (!*value || snprintf(field_of(self, config), PATH_MAX, "%s", value) >= PATH_MAX)
        return lt_fail(error, -EINVAL, "the value must have 1 to %d bytes", PATH_MAX - 1);
    return 0;
}

static int parse_chat_format(const setting *self, const char *value, lt_config *config, lt_error *error) {
    int status = lt_text_check_format(value, error);
    return status < 0 ? status : parse_text(self, value, config, error);
}

static int parse_count(const setting *self, const char *value, lt_config *config, lt_error *error) {
    int *count = field_of(self, config);
    if (!read_number(value, count) || *count < 1)
        return lt_fail(error, -EINVAL, "'%s' is not a whole number from 1 to %d", value, INT_MAX);
    return 0;
}

static int parse_number(const setting *self, const char *value, lt_config *config, lt_error *error) {
    if (!read_number(value, field_of(self, config)))
        return lt_fail(error, -EINVAL, "'%s' is not a whole number from 0 to %d", value, INT_MAX);
    return 0;
}

static int parse_size(const setting *self, const char *value, lt_config *config, lt_error *error) {
    if (strcmp(value, "auto") != 0)
        return parse_count(self, value, config, error);
    *(int *)field_of(self, config) = 0;
    return 0;
}

static int parse_memory(const setting *self, const char *value, lt_config *config, lt_error *error) {
    if (strcmp(value, "auto") != 0)
        return parse_number(self, value, config, error);
    *(int *)field_of(self, config) = LT_AUTO_MIB;
    return 0;
}

static int parse_number_or_off(const setting *self, const char *value, lt_config *config, lt_error *error) {
    return parse_number(self, strcmp(value, "off") == 0 ? "0" : value, config, error);
}

static int parse_text_or_off(const setting *self, const char *value, lt_config *config, lt_error *error) {
    *(char *)field_of(self, config) = '\0';
    return strcmp(value, "off") == 0 ? 0 : parse_text(self, value, config, error);
}

static int parse_word(const setting *self, const char *value, lt_config *config, lt_error *error) {
    for (int i = 0; self->words[i]; i++) {
        if (strcmp(value, self->words[i]) == 0) {
            *(int *)field_of(self, config) = i;
            return 0;
        }
    }
    return lt_fail(error, -EINVAL, "'%s' is not one of %s", value, self->argument ? self->argument : "on|off");
}

static int parse_real(const setting *self, const char *value, lt_config *config, lt_error *error) {
    char *end;
    float *real = field_of(self, config), number = strtof(value, &end);
    bool is_whole = strcmp(self->argument, "N") == 0, is_auto = strcmp(value, "auto") == 0;
    if (!is_auto && (end == value || *end || !(number >= self->lowest && number <= self->highest) ||
                     (is_whole && number != floorf(number))))
        return lt_fail(error, -EINVAL, "'%s' is not auto or a %snumber from %g to %.8g", value,
                       is_whole ? "whole " : "", self->lowest, self->highest);
    *real = is_auto ? NAN : number;
    return 0;
}

static int parse_effort(const setting *self, const char *value, lt_config *config, lt_error *error) {
    return lt_effort_parse(lt_string_of(strcmp(value, "auto") == 0 ? "none" : value), field_of(self, config), error);
}

static bool read_gpus(const char *list, lt_config *config) {
    for (char *end; config->gpu_count < LT_MAX_RANKS; list = end + 1) {
        long long index = strtoll(list, &end, 10);
        if (!isdigit((unsigned char)*list) || index > INT_MAX)
            return false;
        config->gpus[config->gpu_count++] = (int)index;
        if (*end != ',')
            return !*end;
    }
    return false;
}

static int parse_device(const setting *self, const char *value, lt_config *config, lt_error *error) {
    static const char numbered[] = "cuda:";
    bool has_list = strncmp(value, numbered, strlen(numbered)) == 0;
    config->gpu_count = 0;
    if (strcmp(value, "auto") == 0)
        config->device = LT_DEVICE_AUTO;
    else if (strcmp(value, "cpu") == 0)
        config->device = LT_DEVICE_CPU;
    else if (strcmp(value, "cuda") == 0 || (has_list && read_gpus(value + strlen(numbered), config)))
        config->device = LT_DEVICE_CUDA;
    else if (config->gpu_count == LT_MAX_RANKS)
        return lt_fail(error, -EINVAL, "at most %d GPUs can be named", LT_MAX_RANKS);
    else
        return lt_fail(error, -EINVAL, "'%s' is not one of %s", value, self->argument);
    return 0;
}

static int parse_cache_group(const setting *self, const char *value, lt_config *config, lt_error *error) {
    (void)self;
    int number = 0;
    config->shares_cache = strcmp(value, "off") != 0;
    if (config->shares_cache && !read_number(value, &number)) {
        const struct group *group = getgrnam(value);
        if (!group)
            return lt_fail(error, -EINVAL, "there is no group '%s'", value);
        number = (int)group->gr_gid;
    }
    config->cache_group = (gid_t)number;
    return 0;
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define AT(field) offsetof(lt_config, field)

static const char *const kv_dtypes[] = {[LT_F32] = "f32", [LT_BF16] = "bf16", [LT_FP8] = "fp8", NULL};
static const char *const quantizations[] = {
    [LT_QUANTIZE_OFF] = "off", [LT_QUANTIZE_FP8] = "fp8", [LT_QUANTIZE_NVFP4] = "nvfp4", NULL};
static const char *const activations[] = {[LT_ACTIVATIONS_AUTO] = "auto",
                                          [LT_ACTIVATIONS_BF16] = "bf16",
                                          [LT_ACTIVATIONS_FP8] = "fp8",
                                          [LT_ACTIVATIONS_NVFP4] = "nvfp4",
                                          NULL};
static const char *const pollers[] = {
    [LT_POLLER_AUTO] = "auto", [LT_POLLER_IO_URING] = "io_uring", [LT_POLLER_EPOLL] = "epoll", NULL};
static const char *const draft_counts[] = {"0", "1", "2", "3", "4", "5", [LT_MTP_AUTO] = "auto", NULL};
static const char *const off_on[] = {"off", "on", NULL};

static const setting settings[] = {
    {"model", "DIR", NULL, parse_text, AT(model), .help = "a Hugging Face model folder"},
    {"socket", "PATH", "/run/latent/latentd.sock", parse_text, AT(socket), .help = "where to listen"},
    {"device", "auto|cpu|cuda|cuda:N,...", "auto", parse_device, .help = "auto takes the CPU if no GPU is usable"},
    {"kv-dtype", "fp8|bf16|f32", "fp8", parse_word, AT(kv_dtype), "the KV cache's type; f32 is for the CPU only",
     .words = kv_dtypes},
    {"kv-tokens", "N", "auto", parse_size, AT(kv_tokens), .help = "the size of the KV pool"},
    {"max-context", "N", "auto", parse_size, AT(max_context), .help = "the most tokens of a prompt and its reply"},
    {"max-batch", "N", "auto", parse_size, AT(max_batch), .help = "the most requests that run together"},
    {"prefill-chunk", "N", "auto", parse_size, AT(prefill_chunk), .help = "the most tokens of a prompt in one step"},
    {"prefix-cache", "on|off", "on", parse_word, AT(prefix_cache), "reuse the KV of earlier requests", .words = off_on},
    {"kv-host-memory", "MIB|auto", "auto", parse_memory, AT(kv_host_mib),
     .help = "the prefix cache in host memory; auto is a quarter with a GPU, 0 is off"},
    {"kv-disk", "DIR", "off", parse_text_or_off, AT(kv_disk), .help = "keep the prefix cache in this folder too"},
    {"kv-disk-size", "MIB", "102400", parse_count, AT(kv_disk_mib), .help = "the most that it takes there"},
    {"idle-sleep", "SECONDS", "off", parse_number_or_off, AT(idle_sleep_s),
     .help = "free the GPUs' memory after so long without a request"},
    {"graphs", "on|off", "on", parse_word, AT(graphs), "run decode steps as CUDA graphs", .words = off_on},
    {"kernels", "tuned|portable", "tuned", parse_word, AT(portable_kernels), "portable leaves out the Hopper kernels",
     .words = WORDS("tuned", "portable")},
    {"activations", "auto|bf16|fp8|nvfp4", "auto", parse_word, AT(activations), "rounding before quantised GEMMs",
     .words = activations},
    {"quantize", "off|fp8|nvfp4", "off", parse_word, AT(quantize), "quantise while loading; nvfp4 is for experts",
     .words = quantizations},
    {"engram", "auto|gpu|host", "auto", parse_word, AT(tables), "where V4.1's Engram tables lie",
     .words = WORDS("auto", "gpu", "host")},
    {"synthetic-weights", NULL, "off", parse_word, AT(synthetic_weights), "random weights, for benchmarks",
     .words = off_on},
    {"synthetic-layers", "N", "auto", parse_size, AT(synthetic_layers), .help = "make only the first N layers"},
    {"check-finite", NULL, "off", parse_word, AT(check_finite), "log where a NaN or an infinity first appears; slow",
     .words = off_on},
    {"chat-format", "NAME", "auto", parse_chat_format, AT(chat_format),
     .help = "v2, v3, r1, v3.1, v3.2, v4, v4-0731, v4.1, v4.1-1017 or chatml"},
    {"default-temperature", "X", "auto", parse_real, AT(defaults.temperature),
     "for requests that give none; auto is the model's", .highest = 100},
    {"default-top-p", "X", "auto", parse_real, AT(defaults.top_p), "likewise", .highest = 1},
    {"default-top-k", "N", "auto", parse_real, AT(defaults.top_k), "likewise; 0 is off", .highest = 1 << 24},
    {"default-min-p", "X", "auto", parse_real, AT(defaults.min_p), "likewise", .highest = 1},
    {"default-repetition-penalty", "X", "auto", parse_real, AT(defaults.repetition_penalty), "likewise",
     .lowest = 0.01F, .highest = 100},
    {"default-max-tokens", "N", "auto", parse_size, AT(defaults.max_tokens),
     .help = "likewise; auto is the context limit"},
    {"default-thinking", "on|off", "off", parse_word, AT(defaults.thinking), "where the model has the choice",
     .words = off_on},
    {"default-reasoning-effort", "NAME|N", "auto", parse_effort, AT(defaults.effort),
     .help = "for requests that think and give none"},
    {"stall-timeout", "SECONDS", "300", parse_count, AT(stall_timeout_s),
     .help = "how long a client may leave its replies unread"},
    {"drain-timeout", "SECONDS", "10", parse_number, AT(drain_timeout_s), .help = "how long a stop waits for requests"},
    {"step-timeout", "SECONDS", "auto", parse_size, AT(step_timeout_s),
     .help = "how long a step may take before it counts as hung"},
    {"crash-reuses", "N", "3", parse_number, AT(crash_reuses),
     .help = "how many crashes the same loaded weights may outlive"},
    {"user-connections", "N", "auto", parse_size, AT(user_connections), .help = "the most connections of one uid"},
    {"user-memory", "MIB", "1024", parse_count, AT(user_memory_mib),
     .help = "the most shared memory and message buffers of one uid"},
    {"user-requests", "N", "8192", parse_count, AT(user_requests), .help = "the most requests in flight of one uid"},
    {"user-request-memory", "MIB", "1024", parse_count, AT(user_request_mib),
     .help = "the most memory for one uid's requests"},
    {"shared-cache-group", "GROUP", "off", parse_cache_group, .help = "its members share one prefix cache"},
    {"poller", "auto|io_uring|epoll", "auto", parse_word, AT(poller), "how to wait for clients", .words = pollers},
    {"mtp", "auto|0|1|2|3|4|5", "auto", parse_word, AT(mtp), "tokens drafted in each step, by the MTP layer or DSpark",
     .words = draft_counts},
    {"tp", "N", "auto", parse_size, AT(tp), .help = "ranks in all; auto is one for each GPU named"},
    {"ep", "N", "auto", parse_size, AT(ep), .help = "1, or as --tp to give each rank whole experts"},
    {"dp-attention", NULL, "off", parse_word, AT(dp_attention), "each rank has its own requests and KV pool",
     .words = off_on},
    {"one-rank", NULL, "off", parse_word, AT(one_rank), "run one rank's share without collectives, for benchmarks",
     .words = off_on},
    {"collectives", "auto|nccl|simulated", "auto", parse_word, AT(collectives),
     "auto adds peer memory; simulated is for --one-rank", .words = WORDS("auto", "nccl", "simulated")},
    {"hosts", "N", "1", parse_count, AT(hosts), .help = "how many hosts the ranks are spread over"},
    {"host-index", "N", "0", parse_number, AT(host_index), .help = "which of them this is; 0 is the coordinator"},
    {"coordinator", "HOST:PORT", NULL, parse_text, AT(coordinator), .help = "where host 0 waits for the others"},
    {"secret-file", "FILE", NULL, parse_text, AT(secret_file), .help = "holds the secret that the hosts share"},
};

enum { SETTING_COUNT = LT_COUNT(settings) };

const char *lt_config_kv_dtype_name(const lt_config *config) {
    return kv_dtypes[config->kv_dtype];
}

const char *lt_config_activations_name(const lt_config *config) {
    return activations[config->activations];
}

const char *lt_config_mtp_name(const lt_config *config) {
    return draft_counts[config->mtp];
}

const char *lt_config_quantize_name(const lt_config *config) {
    return quantizations[config->quantize];
}

/* Those that shape a rank's weights, its pool or the collectives of its steps. */
static const char *const shared_settings[] = {
    "hosts",        "ep",          "dp-attention",  "kv-dtype",          "kv-tokens",
    "max-context",  "max-batch",   "prefill-chunk", "prefix-cache",      "graphs",
    "kernels",      "activations", "quantize",      "synthetic-weights", "synthetic-layers",
    "check-finite", "mtp",         "engram"};

void lt_config_print_shared(const lt_config *config, FILE *out) {
    fprintf(out, "--tp=%d\n", config->ranks);
    for (size_t i = 0; i < LT_COUNT(shared_settings); i++) {
        const setting *s = settings;
        while (strcmp(s->name, shared_settings[i]) != 0)
            s++;
        int value = *(const int *)((const char *)config + s->offset);
        if (s->words || value == 0)
            fprintf(out, "--%s=%s\n", s->name, s->words ? s->words[value] : "auto");
        else
            fprintf(out, "--%s=%d\n", s->name, value);
    }
}

void lt_config_print_help(FILE *out) {
    fputs("Usage: latentd --model DIR [FLAG]...\n"
          "Keeps a model and its KV cache loaded, and serves local programs through shared memory.\n\n",
          out);
    for (const setting *s = settings; s < settings + SETTING_COUNT; s++) {
        char flag[64];
        snprintf(flag, sizeof flag, "--%s %s", s->name, s->argument ? s->argument : "");
        fprintf(out, "  %-34s %s", flag, s->help);
        if (s->initial && s->argument)
            fprintf(out, " [%s]", s->initial);
        fputc('\n', out);
    }
    fprintf(out, "  %-34s %s\n", "--config FILE", "has these flags as keys; a flag wins [" DEFAULT_FILE "]");
    fputs("  --help, --version\n", out);
}

/* ---- The file ---- */

typedef struct file_reader {
    FILE *file;
    int line;
    int status; /* of the first mistake, at `line` */
    char value[INI_MAX_LINE];
    lt_config *config;
    lt_error *error;
} file_reader;

/* Without its quotes and the comment after it. inih knows neither quotes nor '#' there. */
static void take_value(const char *line, char *value, size_t size) {
    const char *start = line + strcspn(line, "=:");
    start += *start != '\0';
    start += strspn(start, " \t");
    const char *end = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;
    if (end && strchr("#;", end[1 + strspn(end + 1, " \t\r\n")])) {
        start++;
    } else {
        for (end = start; *end && !(end > line && strchr("#;", *end) && isblank((unsigned char)end[-1]));)
            end++;
        while (end > start && isspace((unsigned char)end[-1]))
            end--;
    }
    snprintf(value, size, "%.*s", (int)(end - start), start);
}

/* inih would split a long line in two, and take an indented line for more of the value above it. */
static char *read_line(char *line, int size, void *context) {
    file_reader *reader = context;
    if (reader->status < 0 || !fgets(line, size, reader->file))
        return NULL;
    reader->line++;
    if (!strchr(line, '\n') && !feof(reader->file)) {
        reader->status = lt_fail(reader->error, -EINVAL, "the line is longer than %d bytes", size - 2);
        return NULL;
    }
    take_value(line, reader->value, sizeof reader->value);
    const char *start = line + strspn(line, " \t");
    return memmove(line, start, strlen(start) + 1);
}

static int apply_key(const char *name, const char *value, lt_config *config, lt_error *error) {
    if (strcmp(name, "version") == 0) {
        if (strcmp(value, FILE_VERSION) != 0)
            return lt_fail(error, -EINVAL, "version is %s, but this latentd reads version " FILE_VERSION, value);
        return 0;
    }
    for (const setting *s = settings; s < settings + SETTING_COUNT; s++) {
        if (strcmp(name, s->name) == 0) {
            int status = s->parse(s, value, config, error);
            return status < 0 ? lt_fail(error, status, "%s: %s", name, error->message) : 0;
        }
    }
    return lt_fail(error, -EINVAL, "unknown key '%s'", name);
}

static int read_key(void *context, const char *section, const char *name, const char *value) {
    file_reader *reader = context;
    (void)value;
    if (*section)
        reader->status =
            lt_fail(reader->error, -EINVAL, "'%s' is under [%s], but there are no sections", name, section);
    else
        reader->status = apply_key(name, reader->value, reader->config, reader->error);
    return 1;
}

/* The default file, for a NULL `path`, may be absent. */
static int read_file(const char *path, lt_config *config, lt_error *error) {
    const char *name = path ? path : DEFAULT_FILE;
    file_reader reader = {.file = fopen(name, "re"), .config = config, .error = error};
    if (!reader.file)
        return !path && errno == ENOENT ? 0 : lt_fail(error, -EINVAL, "cannot open %s: %m", name);
    int malformed_line = ini_parse_stream(read_line, &reader, read_key, &reader);
    if (ferror(reader.file))
        reader.status = lt_fail(error, -EIO, "cannot read %s: %m", name);
    else if (malformed_line)
        reader.status = lt_fail(error, -EINVAL, "%s:%d: expected 'key = value'", name, malformed_line);
    else if (reader.status < 0)
        lt_error_set(error, "%s:%d: %s", name, reader.line, error->message);
    fclose(reader.file);
    return reader.status;
}

/* ---- The flags ---- */

typedef struct flags {
    const char *values[SETTING_COUNT];
    const char *file;
    lt_action action;
} flags;

static int read_flags(int argc, char **argv, flags *given, lt_error *error) {
    enum { CONFIG = 256, HELP, VERSION, FIRST_SETTING };
    struct option options[SETTING_COUNT + 4] = {
        [SETTING_COUNT] = {"config", required_argument, NULL, CONFIG},
        {"help", no_argument, NULL, HELP},
        {"version", no_argument, NULL, VERSION},
    };
    for (int i = 0; i < SETTING_COUNT; i++)
        options[i] = (struct option){settings[i].name, settings[i].argument ? required_argument : optional_argument,
                                     NULL, FIRST_SETTING + i};
    optind = 0;
    for (int code, at = 1; (code = getopt_long(argc, argv, "+:h", options, NULL)) != -1; at = optind) {
        if (code >= FIRST_SETTING)
            given->values[code - FIRST_SETTING] = optarg ? optarg : "on";
        else if (code == CONFIG)
            given->file = optarg;
        else if (code == HELP || code == 'h')
            given->action = LT_ACTION_HELP;
        else if (code == VERSION)
            given->action = LT_ACTION_VERSION;
        else if (code == ':')
            return lt_fail(error, -EINVAL, "%s needs a value", argv[at]);
        else
            return lt_fail(error, -EINVAL, "unknown flag %s", argv[at]);
    }
    return optind < argc ? lt_fail(error, -EINVAL, "unexpected argument '%s'", argv[optind]) : 0;
}

static int check_together(lt_config *config, lt_error *error) {
    if (!*config->model)
        return lt_fail(error, -EINVAL, "no model: give --model DIR, or set 'model' in " DEFAULT_FILE);
    if (config->kv_dtype == LT_F32 && config->device == LT_DEVICE_CUDA)
        return lt_fail(error, -EINVAL, "--kv-dtype f32 works only with --device cpu");
    if (*config->kv_disk && !config->prefix_cache)
        return lt_fail(error, -EINVAL, "--kv-disk needs --prefix-cache on");
    if (config->synthetic_layers && !config->synthetic_weights)
        return lt_fail(error, -EINVAL, "--synthetic-layers needs --synthetic-weights");
    return lt_resolve_rank_settings(config, error);
}

int lt_config_read(int argc, char **argv, lt_config *config, lt_error *error) {
    flags given = {0};
    int status = read_flags(argc, argv, &given, error);
    *config = (lt_config){.action = given.action};
    if (status < 0 || given.action != LT_ACTION_SERVE)
        return status;

    for (const setting *s = settings; s < settings + SETTING_COUNT; s++)
        if (s->initial && (status = s->parse(s, s->initial, config, error)) < 0)
            return status;
    if ((status = read_file(given.file, config, error)) < 0)
        return status;
    for (int i = 0; i < SETTING_COUNT; i++)
        if (given.values[i] && (status = settings[i].parse(&settings[i], given.values[i], config, error)) < 0)
            return lt_fail(error, status, "--%s: %s", settings[i].name, error->message);
    return check_together(config, error);
}
