#include "client/lib/status_json.h"

static json_t *count(uint64_t value) {
    return json_integer((json_int_t)value);
}

double lt_status_acceptance(const latent_status *status) {
    return (double)status->accepted_tokens / (double)status->drafted_tokens;
}

static json_t *tier_to_json(const latent_cache_tier *tier) {
    return json_pack("{so so so so so}", "bytes", count(tier->bytes), "tokens_total", count(tier->tokens_total),
                     "tokens_held", count(tier->tokens_held), "hit_tokens", count(tier->hit_tokens), "pending_writes",
                     count(tier->pending_writes));
}

json_t *lt_status_to_json(const latent_status *status) {
    json_t *json = json_object();
    json_object_set_new(json, "ready", json_boolean(status->ready));
    json_object_set_new(json, "model", json_string(status->model));
    json_object_set_new(json, "device", json_string(status->device));
    json_object_set_new(json, "kv_dtype", json_string(status->kv_dtype));
    json_object_set_new(json, "max_context", count(status->max_context));
    json_object_set_new(json, "clients", count(status->clients));
    json_object_set_new(json, "running", count(status->running));
    json_object_set_new(json, "queued", count(status->queued));
    json_object_set_new(json, "kv_tokens_total", count(status->kv_tokens_total));
    json_object_set_new(json, "kv_tokens_held", count(status->kv_tokens_held));
    json_object_set_new(json, "version", json_string(status->version));
    json_object_set_new(json, "load_progress", json_real(status->load_progress));
    json_object_set_new(json, "model_type", json_string(status->model_type));
    json_object_set_new(json, "model_fingerprint", json_string(status->model_fingerprint));
    json_object_set_new(json, "vocab_size", count(status->vocab_size));
    json_object_set_new(json, "synthetic_weights", json_boolean(status->synthetic_weights));
    json_object_set_new(json, "quantize", json_string(status->quantize));
    json_object_set_new(json, "device_name", json_string(status->device_name));
    json_object_set_new(json, "graphs", json_boolean(status->graphs));
    json_object_set_new(json, "tuned_attention", json_boolean(status->tuned_attention));
    json_object_set_new(json, "prefix_cache", json_boolean(status->prefix_cache));
    json_object_set_new(json, "max_batch", count(status->max_batch));
    json_object_set_new(json, "prefill_chunk", count(status->prefill_chunk));
    json_object_set_new(json, "weight_bytes", count(status->weight_bytes));
    json_object_set_new(json, "kv_bytes", count(status->kv_bytes));
    json_object_set_new(json, "work_bytes", count(status->work_bytes));
    json_object_set_new(json, "device_bytes_used", count(status->device_bytes_used));
    json_object_set_new(json, "activations", json_string(status->activations));
    json_object_set_new(json, "mtp", json_string(status->mtp));
    json_object_set_new(json, "drafts", count(status->drafts));
    json_object_set_new(json, "drafted_tokens", count(status->drafted_tokens));
    json_object_set_new(json, "accepted_tokens", count(status->accepted_tokens));
    json_object_set_new(json, "acceptance",
                        status->drafted_tokens ? json_real(lt_status_acceptance(status)) : json_null());
    json_object_set_new(json, "requests", count(status->requests));
    json_object_set_new(json, "refused_requests", count(status->refused_requests));
    json_object_set_new(json, "preemptions", count(status->preemptions));
    json_object_set_new(json, "prompt_tokens", count(status->prompt_tokens));
    json_object_set_new(json, "cached_tokens", count(status->cached_tokens));
    json_object_set_new(json, "generated_tokens", count(status->generated_tokens));
    json_object_set_new(json, "tp", count(status->tp));
    json_object_set_new(json, "ep", count(status->ep));
    json_object_set_new(json, "dp_attention", json_boolean(status->dp_attention));
    json_object_set_new(json, "gpus", count(status->gpus));
    json_object_set_new(json, "hosts", count(status->hosts));
    json_object_set_new(json, "one_rank", json_boolean(status->one_rank));
    json_object_set_new(json, "synthetic_layers", count(status->synthetic_layers));
    json_object_set_new(json, "asleep", json_boolean(status->asleep));
    json_object_set_new(json, "kv_host", tier_to_json(&status->kv_host));
    json_object_set_new(json, "kv_disk", tier_to_json(&status->kv_disk));
    return json;
}
