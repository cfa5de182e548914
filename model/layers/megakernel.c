/* Offers a step of one token to the back end as a single operation. */
#include "kernels/solo.h"

#include "model/layers/decoder.h"

bool lt_run_solo(const lt_pass *p) {
    const lt_model_config *c = p->config;
    const lt_weights *weights = &p->model->weights;
    if (!p->ops->solo || p->batch.rows != 1 || p->model->group || lt_is_sparse(p) ||
        c->num_hidden_layers > LT_SOLO_LAYERS)
        return false;
    lt_solo_params solo = {.batch = p->batch,
                           .residual = p->buffers->residual,
                           .angles = p->buffers->angles,
                           .interleaved = c->rope_interleave,
                           .key_row = weights->key_row,
                           .eps = c->rms_norm_eps,
                           .latent_eps = LT_LATENT_NORM_EPS,
                           .scale = lt_model_softmax_scale(c),
                           .route = lt_route_of(p, &weights->layers[c->num_hidden_layers - 1]),
                           .layer_count = c->num_hidden_layers};
    for (int32_t i = 0; i < c->num_hidden_layers; i++) {
        const lt_layer_weights *w = &weights->layers[i];
        if (w->shared_down.count || w->qkv_bias || w->o_bias)
            return false;
        solo.layers[i] = (lt_solo_layer){.attention_norm = w->attention_norm,
                                         .q_norm = w->q_norm,
                                         .k_norm = w->k_norm,
                                         .ffn_norm = w->ffn_norm,
                                         .qkv = w->qkv,
                                         .q_b = w->q_b,
                                         .absorb_key = w->absorb_key,
                                         .absorb_value = w->absorb_value,
                                         .o = w->o,
                                         .router = w->router,
                                         .router_bias = w->router_bias,
                                         .gate_up = w->gate_up,
                                         .down = w->down,
                                         .cache = lt_latent_cache(p->model, i)};
    }
    return p->ops->solo(p->backend, &solo);
}
