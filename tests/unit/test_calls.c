/* Tool calls out of a reply's stream, in each format's markup. */
#include "base/integer.h"
#include "model/chat/formats/formats.h"
#include "model/chat/tool_parser.h"
#include "tests/unit/toy_text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define BLOCK(inside) "\n\n<｜DSML｜tool_calls>\n" inside "</｜DSML｜tool_calls>"
#define INVOKE(name, inside) "<｜DSML｜invoke name=\"" name "\">\n" inside "\n</｜DSML｜invoke>\n"
#define OPEN_PARAMETER(key, string) "<｜DSML｜parameter name=\"" key "\" string=\"" string "\">"
#define PARAMETER(key, string, value) OPEN_PARAMETER(key, string) value "</｜DSML｜parameter>"
#define RUN(command) INVOKE("run", PARAMETER("cmd", "true", command))
#define V3_CALL(name, json) LT_CALL_BEGIN "function" LT_CALL_SEPARATOR name "\n```json\n" json "\n```" LT_CALL_END
#define V31_CALL(name, json) LT_CALL_BEGIN name LT_CALL_SEPARATOR json LT_CALL_END
#define CHATML_CALL(name, json) "<tool_call>\n{\"name\": \"" name "\", \"arguments\": " json "}\n</tool_call>"

typedef struct example {
    struct {
        const lt_chat_format *format;
        bool is_cut;
    };
    const char *stream;
    const char *text;  /* NULL for all of the stream */
    const char *calls; /* each as name(arguments) */
} example;

/* clang-format off */
#define IN(name) {&lt_format_##name, false}
#define CUT_IN(name) {&lt_format_##name, true}
/* clang-format on */

static const lt_tool tools[] = {{.name = {"run", 3}}, {.name = {"function", 8}}};
static const lt_chat chat = {.tools = {tools, LT_COUNT(tools)}};

typedef struct outcome {
    char text[2048], calls[2048];
} outcome;

static void add(char *all, lt_string more) {
    assert_true(strlen(all) + more.size < sizeof((outcome){0}.text));
    if (more.size)
        *(char *)mempcpy(all + strlen(all), more.data, more.size) = 0;
}

static void add_calls(outcome *seen, const lt_tool_call *calls, size_t count) {
    for (size_t i = 0; i < count; i++) {
        add(seen->calls, calls[i].name);
        add(seen->calls, lt_string_of("("));
        add(seen->calls, calls[i].arguments);
        add(seen->calls, lt_string_of(")"));
    }
}

static void expect(const outcome *seen, const example *wanted) {
    assert_string_equal(seen->text, wanted->text ? wanted->text : wanted->stream);
    assert_string_equal(seen->calls, wanted->calls);
}

/* The first piece has `first` bytes, and the others `rest`. */
static void check_split(const example *wanted, size_t first, size_t rest) {
    lt_call_parser *parser = lt_call_parser_new(wanted->format->calls, &chat);
    lt_string stream = lt_string_of(wanted->stream);
    outcome seen = {0};
    for (size_t at = 0, end = first; at < stream.size; at = end, end = LT_MIN(end + rest, stream.size)) {
        assert_int_equal(lt_call_parser_feed(parser, lt_string_slice(stream, at, end)), 0);
        add(seen.text, lt_call_parser_take_text(parser));
    }
    assert_int_equal(lt_call_parser_end(parser, wanted->is_cut), 0);
    add(seen.text, lt_call_parser_take_text(parser));
    size_t count;
    const lt_tool_call *calls = lt_call_parser_calls(parser, &count);
    add_calls(&seen, calls, count);
    lt_call_parser_free(parser);
    expect(&seen, wanted);
}

/* Through the reply decoder, one byte a token. Returns whether the ids can stand for the reply. */
static bool check_reply(const example *wanted, lt_reply_options options, lt_sampled_reply *sampled) {
    lt_text *text = toy_text_open((toy_folder){.chat_format = wanted->format->name});
    lt_reply *reply;
    assert_int_equal(lt_reply_new(text, &options, &reply, NULL), 0);
    outcome seen = {0};
    lt_reply_chunk chunk = {0};
    for (const char *at = wanted->stream; !chunk.stopped; at++) {
        int32_t token = *at == '\1' ? TOY_END_THINK : (uint8_t)*at;
        chunk = token ? lt_reply_push(reply, token) : wanted->is_cut ? lt_reply_cut(reply) : lt_reply_finish(reply);
        add(seen.text, chunk.answer);
        add_calls(&seen, chunk.calls, chunk.call_count);
        chunk.stopped |= !token;
    }
    bool is_verbatim = lt_reply_is_verbatim(reply, sampled);
    lt_reply_free(reply);
    lt_text_close(text);
    expect(&seen, wanted);
    return is_verbatim;
}

static void check_all(const example *examples, size_t count) {
    for (const example *wanted = examples; wanted < examples + count; wanted++) {
        size_t size = strlen(wanted->stream);
        for (size_t first = 0; first <= size; first++)
            check_split(wanted, first, size);
        check_split(wanted, 1, 1);
        if (wanted->format != &lt_format_chatml) /* the toy tokenizer lacks its markers */
            check_reply(wanted, (lt_reply_options){.chat = &chat}, &(lt_sampled_reply){0});
    }
}

#define CHECK(...)                                                                                                     \
    static const example examples[] = {__VA_ARGS__};                                                                   \
    (void)state;                                                                                                       \
    check_all(examples, LT_COUNT(examples))

/* clang-format off */
static void reads_each_generations_markup(void **state) {
    CHECK({IN(v4), "Sure.\n" BLOCK(RUN("ls") INVOKE("other", "")), "Sure.\n", "run({\"cmd\": \"ls\"})other({})"},
          {IN(v32), "\n\n<｜DSML｜function_calls>\n" RUN("ls") "</｜DSML｜function_calls>", "", "run({\"cmd\": \"ls\"})"},
          {IN(v3), "So" LT_CALLS_BEGIN V3_CALL("run", "{\"a\": \"```\"}") "\n" V3_CALL("function", "{}") LT_CALLS_END,
           "So", "run({\"a\": \"```\"})function({})"},
          {IN(r1), LT_CALLS_BEGIN V3_CALL("run", "") LT_CALLS_END "Done.", "Done.", "run({})"},
          {IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{\"a\":1}") V31_CALL("function", "{}") LT_CALLS_END,
           "", "run({\"a\":1})function({})"},
          {IN(chatml), "So\n" CHATML_CALL("run", "{\"a\":\"\\\"}</tool_call>\\\\\"}") "\n" CHATML_CALL("run", "\"{}\""),
           "So", "run({\"a\": \"\\\"}</tool_call>\\\\\"})run({})"});
}

static void values_arrive_exactly(void **state) {
    CHECK({IN(v4), BLOCK(RUN("make 2>&1") RUN("a < b") RUN("x </") RUN(" \"é\\\n<｜🦜 ")), "",
           "run({\"cmd\": \"make 2>&1\"})run({\"cmd\": \"a < b\"})run({\"cmd\": \"x </\"})"
           "run({\"cmd\": \" \\\"é\\\\\\n<｜🦜 \"})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("a", "false", "[1, 2.50]") "\n" PARAMETER("b", "true", "7") "\n"
                                             PARAMETER("c", "false", "oops") PARAMETER("d", "false", "99999999999999999999"))),
           "", "run({\"a\": [1, 2.50], \"b\": \"7\", \"c\": \"oops\", \"d\": 99999999999999999999})"});
}

static void a_call_without_its_wrapper_counts_if_its_tool_is_declared(void **state) {
    CHECK({IN(v4), "Now.\n\n" RUN("ls"), "Now.", "run({\"cmd\": \"ls\"})"},
          {IN(v4), RUN("ls") "</｜DSML｜tool_calls>", "", "run({\"cmd\": \"ls\"})"},
          {IN(v31), V31_CALL("run", "{}"), "", "run({})"},
          {IN(v4), INVOKE("other", ""), NULL, ""});
}

static void prose_stays_text(void **state) {
    CHECK({IN(v4), "Write <｜DSML｜invoke name=\"run\"> to call it.\n\n", NULL, ""},
          {IN(v4), "Write <｜DSML｜invoke name=\"run\">", NULL, ""},
          {IN(v4), "Say <｜DSML｜invoke name=\"run\">\n" OPEN_PARAMETER("cmd", "true") " and so on", NULL, ""},
          {IN(v4), "The tag <｜DSML｜tool_calls> opens a block.", NULL, ""},
          {IN(v4), "Like so:\n```\n" RUN("rm") "```\nor `" RUN("rm") "`", NULL, ""},
          {IN(v4), "a <\n\n\n<b <｜", NULL, ""},
          {IN(v31), LT_CALL_BEGIN " opens\na call", NULL, ""},
          {IN(chatml), "Use <tool_call></tool_call> or <tool_call>{\"name\": \"run\"} like so.", NULL, ""},
          {IN(v4), "<｜DSML｜invoke name=\"run\"> is it." BLOCK(RUN("ls")), "<｜DSML｜invoke name=\"run\"> is it.",
           "run({\"cmd\": \"ls\"})"});
}

static void a_malformed_call_is_dropped_alone(void **state) {
    CHECK({IN(v4), BLOCK(INVOKE("run", OPEN_PARAMETER("cmd", "true") "make 2>&1") RUN("ls")), "", "run({\"cmd\": \"ls\"})"},
          {IN(v4), "A" BLOCK(INVOKE("run", PARAMETER("cmd", "perhaps", "x"))), "A", ""},
          {IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{\"a\"") V31_CALL("run", "[]") V31_CALL("run", "{}") LT_CALLS_END,
           "", "run({})"},
          {IN(chatml), CHATML_CALL("run", "{a}") "<tool_call>{}</tool_call>", "", ""});
}
/* clang-format on */

static void a_cut_leaks_no_markup(void **state) {
    (void)state;
    char stream[] = "Sure." BLOCK(RUN("ls"));
    size_t closed = sizeof "Sure." BLOCK(RUN("ls")) - sizeof "\n</｜DSML｜tool_calls>";
    for (size_t size = strlen(stream); size >= strlen("Sure.\n\n<｜"); size--) {
        stream[size] = '\0';
        const char *calls = size >= closed ? "run({\"cmd\": \"ls\"})" : "";
        check_split(&(example){CUT_IN(v4), stream, "Sure.", calls}, 1, 1);
    }
}

static void without_tools_markup_is_text(void **state) {
    (void)state;
    const example kept = {IN(v4), RUN("ls"), NULL, ""};
    lt_sampled_reply sampled;
    assert_true(check_reply(&kept, (lt_reply_options){.chat = &(lt_chat){0}}, &sampled));
    lt_chat declined = {.tools = chat.tools, .tool_choice = LT_TOOLS_NONE};
    assert_true(check_reply(&kept, (lt_reply_options){.chat = &declined}, &sampled));
}

static void stop_strings_and_reasoning_leave_calls_alone(void **state) {
    (void)state;
    lt_string stop = lt_string_of("ls");
    lt_reply_options options = {.start = LT_REPLY_THINKING, .stops = &stop, .stop_count = 1, .chat = &chat};
    lt_sampled_reply sampled;
    const example whole = {IN(v4), RUN("no") "\1" BLOCK(RUN("ls")), "", "run({\"cmd\": \"ls\"})"};
    assert_true(check_reply(&whole, options, &sampled));
    assert_int_equal(sampled.thought, strlen(RUN("no")) + 1);
    assert_int_equal(sampled.count, strlen(whole.stream));
    assert_false(check_reply(&(example){IN(v4), "\1else" BLOCK(RUN("x")), "e", ""}, options, &sampled));
    assert_false(check_reply(&(example){CUT_IN(v4), "unfinished", "", ""}, options, &sampled));
    assert_false(check_reply(&(example){CUT_IN(v4), "\1a<｜DSML｜tool", "a", ""}, options, &sampled));
}

static void one_call_can_end_the_reply(void **state) {
    (void)state;
    lt_chat single = {.tools = chat.tools, .one_call = true};
    const example two = {IN(v4), BLOCK(RUN("a") RUN("b")), "", "run({\"cmd\": \"a\"})"};
    assert_false(check_reply(&two, (lt_reply_options){.chat = &single}, &(lt_sampled_reply){0}));
}

static void a_turn_tokenizes_only_what_is_new(void **state) {
    (void)state;
    lt_text *text = toy_text_open((toy_folder){.chat_format = "v3.2"});
    const lt_tool_call call = {.name = lt_string_of("run"), .arguments = lt_string_of("{\"a\": 1}")};
    const lt_message messages[] = {
        {.content = lt_string_of("aaaaa Hi")},
        {.role = LT_ROLE_ASSISTANT,
         .reasoning = lt_string_of("dropped later"),
         .content = lt_string_of("aaa"),
         .calls = &call,
         .call_count = 1},
        {.role = LT_ROLE_TOOL, .content = lt_string_of("Hi Hi")},
        {.content = lt_string_of("new")},
    };
    lt_memo memo = {0};
    for (size_t count = 3; count <= LT_COUNT(messages); count++) {
        lt_chat turn = {.messages = messages, .message_count = count, .thinking = LT_THINKING_ON};
        lt_prompt remembered, fresh;
        memo.tokenized_bytes = 0;
        assert_int_equal(lt_text_encode_turn(text, &turn, &memo, SIZE_MAX, &remembered, NULL), 0);
        assert_int_equal(lt_text_encode_chat(text, &turn, SIZE_MAX, &fresh, NULL), 0);
        assert_int_equal(remembered.tokens.count, fresh.tokens.count);
        assert_memory_equal(remembered.tokens.ids, fresh.tokens.ids, fresh.tokens.count * sizeof(int32_t));
        free(remembered.tokens.ids);
        free(fresh.tokens.ids);
    }
    assert_int_equal(memo.tokenized_bytes, strlen("new"));
    lt_memo_release(&memo);
    lt_text_close(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_each_generations_markup),
        cmocka_unit_test(values_arrive_exactly),
        cmocka_unit_test(a_call_without_its_wrapper_counts_if_its_tool_is_declared),
        cmocka_unit_test(prose_stays_text),
        cmocka_unit_test(a_malformed_call_is_dropped_alone),
        cmocka_unit_test(a_cut_leaks_no_markup),
        cmocka_unit_test(without_tools_markup_is_text),
        cmocka_unit_test(stop_strings_and_reasoning_leave_calls_alone),
        cmocka_unit_test(one_call_can_end_the_reply),
        cmocka_unit_test(a_turn_tokenizes_only_what_is_new),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
