/* Gathers the daemon's figures. They hold nothing of any client's text. */
#include "daemon/status.h"

#include "base/version.h"

static void describe_served(Lt__Status *status, const lt_served *served, lt_scheduler_stats stats) {
    const lt_runner_info *info = &served->info;
    status->ready = true;
    status->device = (char *)served->device;
    status->device_name = (char *)served->device_name;
    status->model_type = (char *)info->model_type;
    status->model_fingerprint = (char *)served->model_fingerprint;
    status->vocab_size = info->vocab;
    status->max_context = info->max_context;
    status->max_batch = info->slots * served->pools;
    status->prefill_chunk = info->prefill_chunk;
    status->graphs = served->graphs;
    status->tuned_attention = info->tuned_attention;
    status->weight_bytes = served->memory.weight_bytes;
    status->kv_bytes = served->memory.kv_bytes;
    status->work_bytes = served->memory.work_bytes;
    status->device_bytes_used = served->memory.used_bytes;
    status->has_tp = status->has_ep = status->has_dp_attention = status->has_gpus = true;
    status->tp = served->layout.ranks;
    status->ep = served->layout.expert_parallel ? served->layout.ranks : 1;
    status->dp_attention = served->layout.dp_attention;
    status->gpus = served->gpus;
    status->running = stats.running;
    status->queued += stats.waiting;
    status->kv_tokens_total = (uint64_t)served->pools * info->pages * info->page_tokens;
    status->kv_tokens_held = (uint64_t)stats.held_pages * info->page_tokens;
    status->has_drafts = status->has_drafted_tokens = status->has_accepted_tokens = true;
    status->drafts = stats.drafts;
    status->drafted_tokens = stats.drafted_tokens;
    status->accepted_tokens = stats.accepted_tokens;
    status->counters->preemptions = stats.preemptions;
    status->counters->has_evicted_tokens = true;
    status->counters->evicted_tokens = stats.evicted_pages * info->page_tokens;
}

static Lt__CacheTier describe_tier(const lt_served *served, const lt_tiers_stats *stats, lt_tier which) {
    const lt_tier_stats *own = &stats->tier[which];
    Lt__CacheTier tier = LT__CACHE_TIER__INIT;
    tier.bytes = served->tier_bytes[which];
    tier.tokens_total = own->pages * served->info.page_tokens;
    tier.tokens_held = own->held_pages * served->info.page_tokens;
    tier.hit_tokens = own->hit_pages * served->info.page_tokens;
    tier.pending_writes = own->unwritten_blocks;
    return tier;
}

static Lt__Histogram describe_times(const lt_time_histogram *times) {
    Lt__Histogram histogram = LT__HISTOGRAM__INIT;
    histogram.bounds = (double *)lt_time_bounds;
    histogram.n_bounds = LT_COUNT(lt_time_bounds);
    histogram.counts = (uint64_t *)times->counts;
    histogram.n_counts = LT_COUNT(times->counts);
    histogram.sum = times->seconds;
    return histogram;
}

static Lt__Counters describe_counters(const lt_metrics *metrics) {
    Lt__Counters counters = LT__COUNTERS__INIT;
    counters.requests = metrics->requests;
    counters.refused_requests = metrics->refused_requests;
    counters.prompt_tokens = metrics->prompt_tokens;
    counters.cached_tokens = metrics->cached_tokens;
    counters.generated_tokens = metrics->generated_tokens;
    return counters;
}

void lt_send_status(lt_connection *connection, uint64_t request_id, const lt_status_source *source) {
    const lt_config *config = source->config;
    Lt__Status status = LT__STATUS__INIT;
    status.version = LT_VERSION;
    status.model = (char *)config->model;
    status.kv_dtype = (char *)lt_config_kv_dtype_name(config);
    status.quantize = (char *)lt_config_quantize_name(config);
    status.activations = (char *)lt_config_activations_name(config);
    if (source->served && source->served->info.max_drafts)
        status.mtp = (char *)lt_config_mtp_name(config);
    status.synthetic_weights = config->synthetic_weights;
    status.has_synthetic_layers = status.has_hosts = status.has_one_rank = true;
    status.synthetic_layers = config->synthetic_layers;
    status.hosts = config->hosts;
    status.one_rank = config->one_rank;
    status.prefix_cache = config->prefix_cache;
    status.load_progress = lt_engine_load_progress(source->engine);
    status.clients = source->clients;
    status.queued = source->unscheduled;
    Lt__Counters counters = describe_counters(source->metrics);
    Lt__Histogram first_token = describe_times(&source->metrics->first_token);
    Lt__Histogram later_tokens = describe_times(&source->metrics->later_tokens);
    status.counters = &counters;
    status.first_token_seconds = &first_token;
    status.token_seconds = &later_tokens;
    Lt__CacheTier host, disk;
    if (source->served) {
        lt_scheduler_stats stats = lt_engine_describe(source->engine);
        describe_served(&status, source->served, stats);
        host = describe_tier(source->served, &stats.tiers, LT_HOST_TIER);
        disk = describe_tier(source->served, &stats.tiers, LT_DISK_TIER);
        status.kv_host = &host;
        status.kv_disk = &disk;
        lt_sleep_state state = lt_engine_sleep_state(source->engine);
        status.has_asleep = status.has_awaits_wake = true;
        status.awaits_wake = source->awaits_wake;
        status.asleep = state == LT_ASLEEP || state == LT_WAKING;
        status.device_bytes_used = state == LT_ASLEEP ? 0 : status.device_bytes_used;
    }

    Lt__Event event = LT__EVENT__INIT;
    event.id = request_id;
    event.kind_case = LT__EVENT__KIND_STATUS;
    event.status = &status;
    lt_connection_send(connection, &event);
}
