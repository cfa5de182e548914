/* `latent-model quantize`: the folder around the converted shards. It is built under a temporary name beside its final
 * one, and renamed once everything is on the disk. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/version.h"
#include "model/arch/arch.h"
#include "model/tool/commands.h"
#include "model/tool/convert.h"
#include "model/weights/dtypes.h"

static const char usage[] =
    "Usage: latent-model quantize DIR OUT --format fp8|nvfp4\n"
    "Writes the new model folder OUT, with the weights that `latentd --quantize` would make of DIR.\n"
    "DIR is in BF16 or in block FP8.\n"
    "\n"
    "  --format fp8    every linear layer in DeepSeek's FP8 blocks\n"
    "  --format nvfp4  the experts in ModelOpt's NVFP4, and the other linear layers in FP8 blocks\n"
    "  --help          show this\n";

typedef struct task {
    const char *from;
    char to[PATH_MAX];
    lt_quantize format;
    lt_model_source source;
    int folder;
    int shown_percent;
} task;

static atomic_bool interrupted;

static void interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

static void note(void *context, const char *line) {
    (void)context;
    fprintf(stderr, "latent-model: %s\n", line);
}

/* A terminal gets one line that is redrawn, and a log a line for every tenth. */
static bool show_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    task *t = context;
    int percent = (int)(done_bytes * 100 / total_bytes);
    if (percent != t->shown_percent) {
        bool terminal = isatty(STDERR_FILENO);
        if (terminal || percent / 10 != t->shown_percent / 10)
            fprintf(stderr, "latent-model: %3d%% of %s%c", percent, lt_size(total_bytes).text,
                    terminal && percent < 100 ? '\r' : '\n');
        t->shown_percent = percent;
    }
    return !interrupted;
}

/* ---- The other files ---- */

/* Takes over `document`, which is NULL if memory ran out. */
static int write_json(const task *t, const char *name, json_t *document, lt_error *error) {
    char *text = json_dumps(document, JSON_INDENT(2));
    json_decref(document);
    if (!text)
        return lt_fail(error, -ENOMEM, "out of memory");
    int file = openat(t->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool written = file >= 0 && dprintf(file, "%s\n", text) >= 0 && fsync(file) == 0;
    int status = written ? 0 : lt_fail(error, -EIO, "cannot write %s: %s", name, strerror(errno));
    if (file >= 0)
        close(file);
    free(text);
    return status;
}

/* The head, and the linear layers that are written in a format from `low` to `high`. */
static json_t *modules_in(const lt_model_source *source, lt_dtype low, lt_dtype high) {
    const lt_tensor head = {.name = source->config.arch->naming->head, .expert = LT_NO_EXPERT};
    json_t *names = json_pack("[s]", lt_name_of_module(&head).text);
    for (size_t i = 0; i < source->inventory.count; i++) {
        const lt_tensor *tensor = &source->inventory.tensors[i];
        lt_dtype format = LT_MAX(tensor->format, tensor->dtype);
        if (tensor->stored && tensor->kind == LT_LINEAR && format >= low && format <= high &&
            json_array_append_new(names, json_string(lt_name_of_module(tensor).text))) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

static int write_config(const task *t, lt_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/config.json", t->from);
    json_error_t fault;
    json_t *config = json_load_file(path, 0, &fault);
    if (!config)
        return lt_fail(error, -EINVAL, "%s: %s", path, fault.text);
    json_t *blocks = json_pack("{s:s, s:s, s:s, s:[ii], s:o}", "quant_method", "fp8", "fmt", "e4m3",
                               "activation_scheme", "dynamic", "weight_block_size", LT_SCALE_BLOCK, LT_SCALE_BLOCK,
                               "modules_to_not_convert", modules_in(&t->source, LT_BF16, LT_BF16));
    if (json_object_set_new(config, "quantization_config", blocks) ||
        (t->source.config.arch->has_fp4_experts && json_object_set_new(config, "expert_dtype", json_string("fp8")))) {
        json_decref(config);
        config = NULL;
    }
    return write_json(t, "config.json", config, error);
}

static int write_modelopt_config(const task *t, lt_error *error) {
    json_t *config = json_pack("{s:{s:s, s:s}, s:{s:s, s:n, s:i, s:o}}", "producer", "name", "latent-model", "version",
                               LT_VERSION, "quantization", "quant_algo", "NVFP4", "kv_cache_quant_algo", "group_size",
                               LT_NVFP4_GROUP, "exclude_modules", modules_in(&t->source, LT_BF16, LT_FP8));
    return write_json(t, "hf_quant_config.json", config, error);
}

static int write_weights(task *t, lt_error *error) {
    json_t *weight_map = json_object();
    int status = lt_convert(&(lt_conversion){&t->source, t->folder, show_progress, t}, weight_map, error);
    if (!status)
        status = write_json(t, "model.safetensors.index.json",
                            json_pack("{s:{s:I}, s:O}", "metadata", "total_size",
                                      (json_int_t)lt_converted_bytes(&t->source), "weight_map", weight_map),
                            error);
    json_decref(weight_map);
    return status;
}

/* Links are followed, as a snapshot in the hub's cache needs. Whatever is not a file is passed over. */
static int copy_file(const task *t, int from_folder, const char *name, lt_error *error) {
    struct stat about;
    if (fstatat(from_folder, name, &about, 0) == 0 && !S_ISREG(about.st_mode))
        return 0;
    int from = openat(from_folder, name, O_RDONLY | O_CLOEXEC);
    int to = from < 0 ? -1 : openat(t->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    ssize_t sent = to < 0 ? -1 : 1;
    while (sent > 0)
        sent = sendfile(to, from, NULL, INT_MAX);
    int status = sent == 0 && fsync(to) == 0 ? 0 : lt_fail(error, -EIO, "cannot copy %s: %s", name, strerror(errno));
    if (from >= 0)
        close(from);
    if (to >= 0)
        close(to);
    return status;
}

/* The tokenizer, the licence and the like; not weights in any format, nor the files that describe them. */
static int copy_other_files(const task *t, lt_error *error) {
    static const char left_behind[] =
        "@(.*|config.json|hf_quant_config.json|*.index.json|*.@(safetensors|bin|pt|pth|gguf|onnx))";
    DIR *listing = opendir(t->from);
    if (!listing)
        return lt_fail(error, -EIO, "cannot list %s: %s", t->from, strerror(errno));
    int status = 0;
    for (const struct dirent *entry; !status && (entry = readdir(listing));)
        if (fnmatch(left_behind, entry->d_name, FNM_EXTMATCH) != 0)
            status = copy_file(t, dirfd(listing), entry->d_name, error);
    closedir(listing);
    return status;
}

/* ---- The folder ---- */

/* config.json comes last, so that what a killed run leaves behind cannot be taken for a model. */
static int fill_folder(task *t, lt_error *error) {
    struct statvfs disk;
    uint64_t needed = lt_converted_bytes(&t->source);
    if (fstatvfs(t->folder, &disk) == 0 && disk.f_blocks && (uint64_t)disk.f_bavail * disk.f_frsize < needed)
        return lt_fail(error, -ENOSPC, "the output needs %s, and its disk has %s free", lt_size(needed).text,
                       lt_size((uint64_t)disk.f_bavail * disk.f_frsize).text);
    int status = copy_other_files(t, error);
    if (!status)
        status = write_weights(t, error);
    if (!status && t->format == LT_QUANTIZE_NVFP4)
        status = write_modelopt_config(t, error);
    return status ? status : write_config(t, error);
}

static void remove_folder(const char *path) {
    DIR *listing = opendir(path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    if (listing)
        closedir(listing);
    rmdir(path);
}

static int write_folder(task *t, lt_error *error) {
    char partial[PATH_MAX + 16];
    snprintf(partial, sizeof partial, "%s.partial-XXXXXX", t->to);
    if (!mkdtemp(partial))
        return lt_fail(error, -EIO, "cannot create %s: %s", t->to, strerror(errno));
    mode_t mask = umask(0);
    umask(mask);
    t->folder = open(partial, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int status =
        t->folder >= 0 ? fill_folder(t, error) : lt_fail(error, -EIO, "cannot open %s: %s", partial, strerror(errno));
    if (!status && fchmod(t->folder, 0777 & ~mask) != 0)
        status = lt_fail(error, -EIO, "cannot create %s: %s", t->to, strerror(errno));
    if (!status)
        status = lt_file_commit(t->folder, partial, t->to, error);
    if (t->folder >= 0)
        close(t->folder);
    if (status)
        remove_folder(partial);
    return status;
}

static int plan(task *t, lt_error *error) {
    struct stat existing;
    if (lstat(t->to, &existing) == 0)
        return lt_fail(error, -EEXIST, "%s exists already", t->to);
    lt_runner_options options = {.model_dir = t->from, .drafter = true};
    int status = lt_source_open(&t->source, &options, &(lt_reporter){.log = note}, error);
    if (status)
        return status;
    for (size_t i = 0; i < t->source.inventory.count; i++)
        if (lt_is_4bit(t->source.inventory.tensors[i].format))
            return lt_fail(error, -ENOTSUP, "%s is in %s already", t->from,
                           t->source.inventory.tensors[i].format == LT_NVFP4 ? "NVFP4" : "FP4");
    if (t->source.config.scale_block != LT_SCALE_BLOCK)
        return lt_fail(error, -ENOTSUP, "%s has FP8 in blocks of 32, which cannot be converted", t->from);
    if (t->format == LT_QUANTIZE_NVFP4 && !t->source.config.n_routed_experts)
        return lt_fail(error, -ENOTSUP, "only experts take NVFP4, and %s has none: use --format fp8", t->from);
    status = lt_source_plan(&t->source, t->format, t->source.has_drafter, error);
    if (!status && !lt_source_is_rounded(&t->source))
        return lt_fail(error, -EINVAL, "%s is in FP8 already", t->from);
    return status;
}

enum { CARRY_ON = -1 };

/* Returns an exit status, or CARRY_ON. */
static int parse_arguments(int argc, char **argv, task *t) {
    static const struct option options[] = {
        {"format", required_argument, NULL, 'f'}, {"help", no_argument, NULL, 'h'}, {0}};
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) == EOF;
        if (option != 'f')
            return 2;
        if (strcmp(optarg, "fp8") != 0 && strcmp(optarg, "nvfp4") != 0) {
            fprintf(stderr, "latent-model: unknown format \"%s\": use fp8 or nvfp4\n", optarg);
            return 2;
        }
        t->format = strcmp(optarg, "fp8") == 0 ? LT_QUANTIZE_FP8 : LT_QUANTIZE_NVFP4;
    }
    if (argc - optind != 2 || t->format == LT_QUANTIZE_OFF || !*argv[optind + 1]) {
        fputs(usage, stderr);
        return 2;
    }
    t->from = argv[optind];
    snprintf(t->to, sizeof t->to, "%s", argv[optind + 1]);
    for (size_t length = strlen(t->to); length > 1 && t->to[length - 1] == '/'; length--)
        t->to[length - 1] = '\0';
    return CARRY_ON;
}

/* The temporary folder must be removed however the run ends. A signal that was ignored, as under nohup, stays so. */
static void catch_signals(void) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < LT_COUNT(endings); i++)
        if (signal(endings[i], interrupt) == SIG_IGN)
            signal(endings[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
}

int lt_quantize_main(int argc, char **argv) {
    task t = {0};
    int exit_status = parse_arguments(argc, argv, &t);
    if (exit_status != CARRY_ON)
        return exit_status;
    lt_error error;
    int status = plan(&t, &error);
    if (!status) {
        catch_signals();
        status = write_folder(&t, &error);
    }
    if (status)
        note(NULL, error.message);
    lt_source_close(&t.source);
    return status ? 1 : 0;
}
