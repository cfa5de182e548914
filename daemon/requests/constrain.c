#include "daemon/requests/constrain.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/requests/transcript.h"

static bool mentions_strict(ProtobufCBinaryData tool) {
    static const char key[] = "\"strict\"";
    const uint8_t *at = tool.len ? memmem(tool.data, tool.len, key, strlen(key)) : NULL;
    size_t rest = at ? (size_t)(tool.data + tool.len - at) : 0;
    return at && memmem(at, LT_MIN(rest, sizeof "\"strict\" : true"), "true", strlen("true"));
}

bool lt_may_need_grammar(const Lt__Generate *given) {
    const Lt__Chat *chat = given->input->kind_case == LT__INPUT__KIND_CHAT ? given->input->chat : NULL;
    bool may = given->has_json_schema || given->has_regex || given->n_one_of > 0 ||
               (chat && (chat->tool_choice == LT__TOOL_CHOICE__REQUIRED || chat->n_allowed_tools > 0));
    for (size_t i = 0; chat && i < chat->n_tools && !may; i++)
        may = mentions_strict(chat->tools[i]);
    return may;
}

static int check_fields(const Lt__Generate *given, const lt_task *task, lt_error *error) {
    if (!!given->has_json_schema + !!given->has_regex + (given->n_one_of > 0) > 1)
        return lt_fail(error, -EINVAL, "a request may have only one of json_schema, regex and one_of");
    if (given->min_tokens < 0 || given->min_tokens > task->max_tokens)
        return lt_fail(error, -EINVAL, "min_tokens is %d, but must be from 0 to max_tokens", given->min_tokens);
    if (given->thinking_budget < 0)
        return lt_fail(error, -EINVAL, "thinking_budget is %d, but must be 0 or more", given->thinking_budget);
    return 0;
}

int lt_constrain(lt_request *request, const lt_request *first, lt_task *task, lt_reply_start start, const lt_chat *chat,
                 const lt_served *served) {
    const Lt__Generate *given = request->message->generate;
    int status = check_fields(given, task, &request->error);
    if (status < 0)
        return status;
    lt_string schema = lt_wire_string(given->json_schema), regex = lt_wire_string(given->regex);
    lt_reply_shape shape = {.schema = given->has_json_schema ? &schema : NULL,
                            .regex = given->has_regex ? &regex : NULL,
                            .one_of_count = given->n_one_of,
                            .chat = chat,
                            .start = start};
    bool has_grammar = lt_shape_field(&shape) != NULL;
    bool has_budget =
        given->has_thinking_budget && given->thinking_budget < task->max_tokens && start != LT_REPLY_PLAIN;
    if (!has_grammar && !has_budget && given->min_tokens == 0)
        return 0;
    request->must_be_whole = !lt_shape_is_free_text(&shape);
    /* Nothing can follow a complete answer, so its end cannot be ignored. */
    for (int32_t i = 0; request->must_be_whole && given->ignore_eos && i < served->generation.eos_count; i++)
        request->stop_tokens[task->stop_token_count++] = served->generation.eos[i];
    task->masked_tokens =
        has_grammar ? INT32_MAX : LT_MAX(given->min_tokens, has_budget ? given->thinking_budget + 1 : 0);

    lt_string *texts = first ? NULL : calloc(given->n_one_of + 1, sizeof *texts);
    for (size_t i = 0; texts && i < given->n_one_of; i++)
        texts[i] = lt_wire_string(given->one_of[i]);
    shape.one_of = texts;
    const lt_constraint_options options = {shape,
                                           given->min_tokens,
                                           task->stop_tokens,
                                           task->stop_token_count,
                                           .owner = {(const char *)&task->scope, sizeof task->scope},
                                           .thinking_budget = has_budget ? &given->thinking_budget : NULL,
                                           .ignores_eos = given->ignore_eos && !request->must_be_whole};
    if (first)
        request->constraint = lt_constraint_copy(first->constraint);
    else if (texts)
        status = lt_constraint_new(served->grammars, &options, &request->constraint, &request->error);
    free(texts);
    task->constraint = request->constraint;
    return status < 0 || request->constraint ? status : lt_fail(&request->error, -ENOMEM, "out of memory");
}
