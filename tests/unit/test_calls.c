/* Tool calls out of a reply's stream, in each format's markup. */
#include "base/integer.h"
#include "model/chat/formats/formats.h"
#include "model/chat/tool_parser.h"
#include "tests/unit/toy_text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define THINK "\2"
#define END_THINK "\1"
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

static const lt_property properties[] = {{{"cmd", 3}, true}, {{"n", 1}, false}};
static const lt_tool tools[] = {{.name = {"run", 3}, .properties = properties, .property_count = 2},
                                {.name = {"function", 8}},
                                {.name = {"exact", 5}, .strict = true}};
static const lt_chat chat = {.tools = {tools, LT_COUNT(tools)}};

typedef struct outcome {
    char text[2048], reasoning[2048], calls[2048];
    char fragments[2048]; /* of the call with `index` */
    size_t index;
} outcome;

static void add(char *all, lt_string more) {
    assert_true(strlen(all) + more.size < sizeof((outcome){0}.text));
    if (more.size)
        *(char *)mempcpy(all + strlen(all), more.data, more.size) = 0;
}

static void add_deltas(outcome *seen, const lt_call_delta *deltas, size_t count) {
    for (const lt_call_delta *delta = deltas; count > 0; delta++, count--) {
        if (delta->index != seen->index)
            *seen->fragments = 0;
        seen->index = delta->index;
        add(seen->fragments, delta->fragment);
        if (delta->arguments.size == 0)
            continue;
        assert_true(lt_string_equal(delta->arguments, lt_string_of(seen->fragments)));
        add(seen->calls, delta->name);
        add(seen->calls, lt_string_of("("));
        add(seen->calls, delta->arguments);
        add(seen->calls, lt_string_of(")"));
    }
}

static void take(lt_call_parser *parser, outcome *seen) {
    const lt_call_delta *deltas;
    size_t count;
    add(seen->text, lt_call_parser_take_text(parser));
    assert_int_equal(lt_call_parser_take_deltas(parser, &deltas, &count), 0);
    add_deltas(seen, deltas, count);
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
        take(parser, &seen);
    }
    assert_int_equal(lt_call_parser_end(parser, wanted->is_cut), 0);
    take(parser, &seen);
    lt_call_parser_free(parser);
    expect(&seen, wanted);
}

/* Through the reply decoder, one byte a token, with THINK and END_THINK for the tags' tokens. Returns whether the ids
 * can stand for the reply. */
static bool decode(const example *wanted, lt_reply_options options, lt_sampled_reply *sampled, outcome *seen) {
    lt_text *text = toy_text_open((toy_folder){.chat_format = wanted->format->name});
    lt_reply *reply;
    assert_int_equal(lt_reply_new(text, &options, &reply, NULL), 0);
    lt_reply_chunk chunk = {0};
    for (const char *at = wanted->stream; !chunk.stopped; at++) {
        int32_t token = *at == *END_THINK ? TOY_END_THINK : *at == *THINK ? TOY_THINK : (uint8_t)*at;
        chunk = token ? lt_reply_push(reply, token) : wanted->is_cut ? lt_reply_cut(reply) : lt_reply_finish(reply);
        add(seen->reasoning, chunk.reasoning);
        add(seen->text, chunk.answer);
        add_deltas(seen, chunk.deltas, chunk.delta_count);
        chunk.stopped |= !token;
    }
    bool is_verbatim = lt_reply_is_verbatim(reply, sampled);
    lt_reply_free(reply);
    lt_text_close(text);
    expect(seen, wanted);
    return is_verbatim;
}

static bool check_reply(const example *wanted, lt_reply_options options, lt_sampled_reply *sampled) {
    return decode(wanted, options, sampled, &(outcome){0});
}

static void check_reasoning(lt_reply_options options, example wanted, const char *reasoning) {
    outcome seen = {0};
    decode(&wanted, options, &(lt_sampled_reply){0}, &seen);
    assert_string_equal(seen.reasoning, reasoning);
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
          {IN(v41), "\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"n::f\">\n<｜DSML｜ parameter name=\"a\" string=\"false\">1"
                    "</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>", "", "n::f({\"a\": 1})"},
          {IN(v32), "\n\n<｜DSML｜function_calls>\n" RUN("ls") "</｜DSML｜function_calls>", "", "run({\"cmd\": \"ls\"})"},
          {IN(v3), "So" LT_CALLS_BEGIN V3_CALL("run", "{\"a\": \"```\"}") "\n" V3_CALL("function", "{}") LT_CALLS_END,
           "So", "run({\"a\": \"```\"})function({})"},
          {IN(r1), LT_CALLS_BEGIN V3_CALL("run", "") LT_CALLS_END "Done.", "Done.", "run({})"},
          {IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{\"a\":1}") V31_CALL("function", "{}") LT_CALLS_END,
           "", "run({\"a\":1})function({})"},
          {IN(chatml), "So\n" CHATML_CALL("run", "{\"a\":\"\\\"}</tool_call>\\\\\"}") "\n" CHATML_CALL("run", "\"{}\""),
           "So", "run({\"a\":\"\\\"}</tool_call>\\\\\"})run({})"});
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

#define LS "run({\"cmd\": \"ls\"})"
#define OPEN_RUN "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"run\">\n"

static void misspelt_dsml_is_read(void **state) {
    CHECK({IN(v4), BLOCK("<｜DSML｜invoke name=\"function\"/>\n<｜DSML｜invoke name=\"other\" />"), "", "function({})other({})"},
          {IN(v4), "<｜DSML｜toolcalls>\n" RUN("ls") "</｜DSML｜tool_calls", "", LS},
          {IN(v4), "<｜DSML｜tool>" RUN("ls") "</｜DSML｜function_calls>", "", LS},
          {IN(v32), "<｜DSML｜tool_calls\n" RUN("ls") "</｜DSML｜invoke>\n</｜DSML｜tool_calls></｜DSML｜tool_calls>", "", LS},
          {IN(v4), "<｜｜DSML｜｜ calls>\n<|DSML| invoke name='run'>\n<|DSML|parameter string=\"true\" name=cmd>ls"
                   "</|DSML|parameter></|DSML|invoke></|DSML|calls>", "", LS},
          {IN(v4), BLOCK("<invoke name=\"run\"><parameter name=\"cmd\"><b>7</b></parameter>\n"
                         "<｜DSML｜parameter name=\"n\">7</｜DSML｜parameter></invoke>"),
           "", "run({\"cmd\": \"<b>7</b>\", \"n\": 7})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("cmd", "perhaps", "7"))), "", "run({\"cmd\": \"7\"})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("cmd", "true", "ls") "\nThat is all.")), "", LS},
          {IN(v4), BLOCK(INVOKE("run", "{\"cmd\": \"ls\"}")), "", LS});
}

static void missing_closing_tags_are_made_up_for(void **state) {
    CHECK({IN(v4), BLOCK(INVOKE("run", OPEN_PARAMETER("cmd", "true") "ls") RUN("ls")), "", LS LS},
          {IN(v4), BLOCK(INVOKE("run", OPEN_PARAMETER("cmd", "true") "ls</parameter>")), "", LS},
          {IN(v4), BLOCK(INVOKE("run", OPEN_PARAMETER("cmd", "true") "ls</｜DSML｜param>")), "", LS},
          {IN(v4), BLOCK(INVOKE("run", OPEN_PARAMETER("n", "false") "1\n" PARAMETER("cmd", "true", "</parameter>\n"))),
           "", "run({\"n\": 1, \"cmd\": \"</parameter>\\n\"})"},
          {IN(v4), OPEN_RUN PARAMETER("cmd", "true", "ls") "\n" RUN("ls"), "", LS LS},
          {IN(v4), OPEN_RUN PARAMETER("cmd", "true", "ls") "</｜DSML｜tool_calls>", "", LS},
          {IN(v4), OPEN_RUN PARAMETER("cmd", "true", "ls"), "", LS},
          {IN(v31), LT_CALLS_BEGIN LT_CALL_BEGIN "run" LT_CALL_SEPARATOR "{\"cmd\": \"ls\"}" LT_CALLS_END, "", LS},
          {IN(chatml), "<tool_call>{\"name\": \"run\", \"arguments\": {\"cmd\": \"ls\"}\n"
                       "<tool_call>{\"name\": \"run\", \"parameters\": {\"cmd\": \"ls\"}}}", "", LS LS});
}

static void arguments_leave_their_envelope(void **state) {
    CHECK({IN(v4), BLOCK(INVOKE("run", PARAMETER("arguments", "false", "{\"cmd\": \"ls\"}"))
                         INVOKE("run", PARAMETER("input", "true", " {\"cmd\": \"ls\"}\n"))
                         INVOKE("function", PARAMETER("arguments", "false", "{ }"))), "", LS LS "function({})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("input", "false", "{\"x\": 1}")) INVOKE("run", PARAMETER("input", "true", "7"))
                         INVOKE("exact", PARAMETER("input", "false", "{}"))),
           "", "run({\"input\": {\"x\": 1}})run({\"input\": \"7\"})exact({\"input\": {}})"});
}

static void json_is_repaired(void **state) {
    CHECK({IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{\"a\": \"x\ny\t\\d\\'\\users\\u00e9\", \"b\": [1, ], \n}") LT_CALLS_END,
           "", "run({\"a\": \"x\\ny\\t\\\\d'\\\\users\\u00e9\", \"b\": [1]})"},
          {IN(v3), LT_CALLS_BEGIN V3_CALL("run", "{\"a\": [{}") V31_CALL("run", "{}}") LT_CALLS_END, "", "run({\"a\": [{}\n]})run({})"},
          {IN(v3), LT_CALLS_BEGIN V31_CALL("run", "{}") LT_CALLS_END, "", "run({})"},
          {IN(chatml), "<tool_call>{\"arguments\": {\"cmd\": \"l\ns\"}, \"name\": \"run\",}</tool_call>", "", "run({\"cmd\": \"l\\ns\"})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("n", "false", "[\"a\nb\",]") PARAMETER("m", "false", "[\"a\"b\"]"))),
           "", "run({\"n\": [\"a\\nb\"], \"m\": \"[\\\"a\\\"b\\\"]\"})"});
}

static void a_streamed_value_may_still_be_mended_or_become_a_string(void **state) {
    CHECK({IN(v4), BLOCK(INVOKE("run", PARAMETER("n", "false", "\n[[1, \"é \"] \n") PARAMETER("m", "false", "{\"a\": 1}, "))),
           "", "run({\"n\": [[1, \"é \"]], \"m\": {\"a\": 1}})"},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("n", "false", "[1] or [2]") PARAMETER("m", "false", "[3]")) RUN("ls")),
           "", "run({\"n\": \"[1] or [2]\", \"m\": [3]})" LS},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("n", "false", "[\"a\\") PARAMETER("m", "false", "{\"a\": True}"))),
           "", "run({\"n\": \"[\\\"a\\\\\", \"m\": \"{\\\"a\\\": True}\"})"},
          {IN(v4), INVOKE("run", PARAMETER("n", "false", "[1 2]")), "", "run({\"n\": \"[1 2]\"})"});
}

static void an_unreadable_call_is_text(void **state) {
    CHECK({IN(v4), "A" BLOCK(INVOKE("run", "<｜DSML｜parameter>x</｜DSML｜parameter>")), NULL, ""},
          {IN(v4), BLOCK(INVOKE("run", PARAMETER("n", "false", "1") "<arg name=\"cmd\">ls</arg>")), NULL, ""},
          {IN(v4), BLOCK(INVOKE("run", "cmd: ls")), NULL, ""},
          {IN(v4), BLOCK(RUN("echo </｜DSML｜parameter> done")), NULL, ""},
          {IN(v4), BLOCK(RUN("cat <<END\n" RUN("rm") "END")), NULL, ""},
          {IN(v4), OPEN_RUN OPEN_PARAMETER("cmd", "true") "rm -r /tm", NULL, ""},
          {IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{\"a\": \"b") LT_CALLS_END, NULL, ""},
          {IN(v31), LT_CALLS_BEGIN V31_CALL("run", "{}") V31_CALL("run", "[]") V31_CALL("run", "{}") LT_CALLS_END,
           V31_CALL("run", "[]"), "run({})run({})"},
          {IN(chatml), CHATML_CALL("run", "{a}") "<tool_call>{}</tool_call>", NULL, ""},
          {IN(chatml), CHATML_CALL("run", "{\"a\": 1}, \"b\": 2}"), NULL, ""},
          /* The grammar has not seen this call, so nothing has held it to its schema. */
          {IN(v4), BLOCK("<｜DSML｜ invoke name=\"exact\">\n</｜DSML｜invoke>"), NULL, ""});
}

static void stray_markup_is_dropped(void **state) {
    CHECK({IN(v4), "</｜DSML｜parameter></｜DSML｜invoke>Done.</｜DSML｜tool_calls>", "Done.", ""},
          {IN(v4), "A" BLOCK("") " B", "A B", ""},
          {IN(v31), "Done." LT_CALL_END LT_CALLS_END, "Done.", ""},
          {IN(v4), "It ends with `</｜DSML｜invoke>`.", NULL, ""});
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
    const example whole = {IN(v4), RUN("no") END_THINK BLOCK(RUN("ls")), "", "run({\"cmd\": \"ls\"})"};
    assert_true(check_reply(&whole, options, &sampled));
    assert_int_equal(sampled.thought, strlen(RUN("no")) + 1);
    assert_int_equal(sampled.count, strlen(whole.stream));
    assert_false(check_reply(&(example){IN(v4), END_THINK "else" BLOCK(RUN("x")), "e", ""}, options, &sampled));
    assert_false(check_reply(&(example){CUT_IN(v4), "unfinished", "", ""}, options, &sampled));
    assert_false(check_reply(&(example){CUT_IN(v4), END_THINK "a<｜DSML｜tool", "a", ""}, options, &sampled));
}

static void one_call_can_end_the_reply(void **state) {
    (void)state;
    lt_chat single = {.tools = chat.tools, .one_call = true};
    const example two = {IN(v4), BLOCK(RUN("a") RUN("b")), "", "run({\"cmd\": \"a\"})"};
    assert_false(check_reply(&two, (lt_reply_options){.chat = &single}, &(lt_sampled_reply){0}));
}

static void arguments_stream_as_they_are_written(void **state) {
    (void)state;
    static const example begun[] = {
        {IN(v41),
         "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"exact\">\n<｜DSML｜ parameter name=\"a\" string=\"false\">[1, \"b",
         "", "{\"a\": [1, \"b"},
        {IN(v4), OPEN_RUN OPEN_PARAMETER("cmd", "true") "a\n\"b</", "", "{\"cmd\": \"a\\n\\\"b"},
        {IN(v4), OPEN_RUN OPEN_PARAMETER("n", "false") " [ {\"a\": \"b\nc ", "", "{\"n\": [ {\"a\": \"b\\nc"},
        {IN(v4), OPEN_RUN PARAMETER("m", "false", "7") OPEN_PARAMETER("n", "false") "[-1, 2,", "",
         "{\"m\": 7, \"n\": [-1, 2"},
        /* The object around it stays open, or a client could run a call that is never finished. */
        {IN(v4), OPEN_RUN OPEN_PARAMETER("n", "false") "[1]} ", "", "{\"n\": [1]"},
        /* These will be strings, or may be. */
        {IN(v4), OPEN_RUN OPEN_PARAMETER("n", "false") "{'a': \"b", "", ""},
        {IN(v4), OPEN_RUN OPEN_PARAMETER("n", "false") "12 [1", "", ""},
        {IN(v4), OPEN_RUN OPEN_PARAMETER("cmd", "false") "[1", "", ""},
        {IN(v3), LT_CALLS_BEGIN LT_CALL_BEGIN "function" LT_CALL_SEPARATOR "run\n```json\n{\"a\":[1", "", "{\"a\":[1"},
        {IN(chatml), "<tool_call>\n{\"name\": \"run\", \"arguments\": {\"a\": \"b", "", "{\"a\": \"b"},
    };
    for (const example *wanted = begun; wanted < begun + LT_COUNT(begun); wanted++) {
        lt_call_parser *parser = lt_call_parser_new(wanted->format->calls, &chat);
        outcome seen = {0};
        assert_int_equal(lt_call_parser_feed(parser, lt_string_of(wanted->stream)), 0);
        take(parser, &seen);
        assert_string_equal(seen.fragments, wanted->calls);
        lt_call_parser_free(parser);
    }
}

static void calls_that_end_the_reasoning_count(void **state) {
    (void)state;
    lt_reply_options options = {.start = LT_REPLY_THINKING, .chat = &chat};
    check_reasoning(options, (example){IN(v4), "Hm." BLOCK(RUN("ls") RUN("ls")), "", LS LS}, "Hm.");
    check_reasoning(options, (example){IN(v4), "Hm." BLOCK(RUN("ls")) "\n" END_THINK "\n", "", LS}, "Hm.");
    check_reasoning(options, (example){IN(v4), BLOCK(RUN("rm")) " No." BLOCK(RUN("ls")), "", LS},
                    BLOCK(RUN("rm")) " No.");
    check_reasoning(options, (example){IN(v4), BLOCK(RUN("rm")) END_THINK "No.", "No.", ""}, BLOCK(RUN("rm")));
    check_reasoning(options, (example){IN(v4), OPEN_RUN END_THINK BLOCK(RUN("ls")), "", LS}, OPEN_RUN);
    check_reasoning(options, (example){CUT_IN(v4), BLOCK(RUN("rm")), "", ""}, BLOCK(RUN("rm")));
    check_reasoning(options,
                    (example){IN(v4), "Hm." BLOCK(RUN("ls") INVOKE("exact", "")) END_THINK,
                              BLOCK(RUN("ls") INVOKE("exact", "")), ""},
                    "Hm.");
    check_reasoning(options, (example){IN(v4), BLOCK(INVOKE("run", "<parameter>")), NULL, ""}, "");
    check_reasoning(options, (example){IN(v4), BLOCK(INVOKE("run", "<parameter>")) END_THINK "A", "A", ""},
                    BLOCK(INVOKE("run", "<parameter>")));
    options.chat = &(lt_chat){.tools = chat.tools, .one_call = true};
    check_reasoning(options, (example){IN(v4), BLOCK(RUN("ls") RUN("rm")), "", LS}, "");
}

static void think_tags_in_an_answer(void **state) {
    (void)state;
    const lt_message question = {.content = {"q", 1}};
    for (size_t count = 0; count <= 1; count++) {
        lt_chat asked = {.messages = &question, .message_count = 1, .tools = {tools, count}};
        lt_reply_options options = {.chat = &asked};
        check_reasoning(options, (example){IN(v3), THINK "\nHm." END_THINK "\n\nA", "A", ""}, "Hm.");
        check_reasoning(options, (example){IN(v4), END_THINK "\nA" END_THINK "\n" THINK "B" END_THINK "C", "A\nC", ""},
                        "B");
        check_reasoning(options,
                        (example){IN(v4), "A " THINK END_THINK " `" END_THINK, "A <think></think> `</think>", ""}, "");
        check_reasoning(options, (example){IN(v4), "```\n" THINK "A", "```\n<think>A", ""}, "");
        if (count > 0)
            check_reasoning(options, (example){IN(v4), BLOCK(RUN(END_THINK)), "", "run({\"cmd\": \"</think>\"})"}, "");
        options.is_constrained = true;
        check_reasoning(options, (example){IN(v4), "\"" END_THINK "\"", "\"</think>\"", ""}, "");
    }
}

static void only_allowed_tools_are_called(void **state) {
    (void)state;
    lt_chat narrowed = {.tools = chat.tools, .allowed_tools = &tools[1].name, .allowed_tool_count = 1};
    lt_reply_options options = {.chat = &narrowed};
    check_reasoning(options, (example){IN(v4), BLOCK(RUN("ls") INVOKE("other", "")), NULL, ""}, "");
    check_reasoning(options, (example){IN(v4), BLOCK(INVOKE("function", "")), "", "function({})"}, "");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_each_generations_markup),
        cmocka_unit_test(values_arrive_exactly),
        cmocka_unit_test(a_call_without_its_wrapper_counts_if_its_tool_is_declared),
        cmocka_unit_test(prose_stays_text),
        cmocka_unit_test(misspelt_dsml_is_read),
        cmocka_unit_test(missing_closing_tags_are_made_up_for),
        cmocka_unit_test(arguments_leave_their_envelope),
        cmocka_unit_test(json_is_repaired),
        cmocka_unit_test(a_streamed_value_may_still_be_mended_or_become_a_string),
        cmocka_unit_test(an_unreadable_call_is_text),
        cmocka_unit_test(stray_markup_is_dropped),
        cmocka_unit_test(arguments_stream_as_they_are_written),
        cmocka_unit_test(calls_that_end_the_reasoning_count),
        cmocka_unit_test(think_tags_in_an_answer),
        cmocka_unit_test(only_allowed_tools_are_called),
        cmocka_unit_test(a_cut_leaks_no_markup),
        cmocka_unit_test(without_tools_markup_is_text),
        cmocka_unit_test(stop_strings_and_reasoning_leave_calls_alone),
        cmocka_unit_test(one_call_can_end_the_reply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
