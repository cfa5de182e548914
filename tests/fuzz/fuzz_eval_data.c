/* A data set's file, through the reader of each format. */
#include "client/measure/eval_data.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_eval_parser *const parsers[] = {lt_eval_parse_jsonl, lt_eval_parse_tsv, lt_eval_parse_gpqa, NULL};
    json_t *text = memchr(data, 0, size) ? NULL : json_stringn((const char *)data, size);
    for (lt_eval_parser *const *parse = parsers; text && *parse; parse++) {
        json_t *rows = json_array();
        lt_error error;
        int result = (*parse)("file", text, rows, &error);
        for (size_t i = 0; result == 0 && i < json_array_size(rows); i++)
            REQUIRE(json_string_length(json_object_get(json_array_get(rows, i), "answer")) > 0);
        json_decref(rows);
    }
    json_decref(text);
    return 0;
}
