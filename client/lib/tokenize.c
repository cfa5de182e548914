#include "client/lib/tokenize.h"

#include <errno.h>
#include <stdlib.h>

#include "client/lib/conversation.h"
#include "client/lib/error.h"
#include "client/lib/request.h"

static int send_request(latent_client *client, Lt__Tokenize *tokenize, lt_client_call call, uint64_t *id,
                        latent_error *error) {
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_TOKENIZE;
    wire.tokenize = tokenize;
    int result = lt_client_start(client, &wire, call, error);
    if (!result && id)
        *id = wire.id;
    return result;
}

int lt_client_tokenize(latent_client *client, const latent_request *request, lt_client_call call, uint64_t *id,
                       latent_error *error) {
    Lt__Generate *generate;
    int result = lt_client_request_message(request, &generate, error);
    if (result)
        return result;
    const latent_conversation *conversation = lt_client_request_conversation(request);
    Lt__Input input = *generate->input;
    Lt__Chat whole = LT__CHAT__INIT;
    if (conversation) {
        if ((result = lt_conversation_join(conversation, input.chat, 0, &whole, error)))
            return result;
        input.chat = &whole;
    }
    Lt__Tokenize tokenize = LT__TOKENIZE__INIT;
    tokenize.input = &input;
    tokenize.has_tenant = generate->has_tenant;
    tokenize.tenant = generate->tenant;
    tokenize.has_cache_salt = generate->has_cache_salt;
    tokenize.cache_salt = generate->cache_salt;
    result = send_request(client, &tokenize, call, id, error);
    free(whole.messages);
    return result;
}

int lt_client_detokenize(latent_client *client, const int32_t *tokens, size_t count, lt_client_call call, uint64_t *id,
                         latent_error *error) {
    if (!tokens && count > 0)
        return lt_client_fail(error, -EINVAL, "tokens is NULL");
    Lt__TokenList list = LT__TOKEN_LIST__INIT;
    list.ids = (int32_t *)tokens;
    list.n_ids = count;
    Lt__Input input = LT__INPUT__INIT;
    input.kind_case = LT__INPUT__KIND_TOKENS;
    input.tokens = &list;
    Lt__Tokenize tokenize = LT__TOKENIZE__INIT;
    tokenize.input = &input;
    tokenize.has_decode = tokenize.decode = true;
    return send_request(client, &tokenize, call, id, error);
}

int latent_submit_tokenize(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                           uint64_t *request_id, latent_error *error) {
    client->has_submitted = true;
    return lt_client_tokenize(client, request, (lt_client_call){.callback = callback, .user = user}, request_id, error);
}

int latent_submit_detokenize(latent_client *client, const int32_t *tokens, size_t count, latent_callback *callback,
                             void *user, uint64_t *request_id, latent_error *error) {
    client->has_submitted = true;
    lt_client_call call = {.callback = callback, .user = user};
    return lt_client_detokenize(client, tokens, count, call, request_id, error);
}
