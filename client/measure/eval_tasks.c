#include "client/measure/eval_tasks.h"

#include "base/integer.h"
#include "client/measure/eval_math.h"

#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHOICES = 4, CHOICE_ORDERS = 24 };

typedef struct language {
    const char *file, *answer_word, *prompt;
} language;

static const language languages[] = {
    {"mgsm_en", "Answer",
     "{question}\n\nWork through this step by step. End with a line of the form \"Answer: N\", where N is a whole "
     "number."},
    {"mgsm_bn", "উত্তর",
     "{question}\n\nধাপে ধাপে সমাধান করুন। শেষ লাইনে \"উত্তর: N\" লিখুন, যেখানে N হলো 0-9 অঙ্কে লেখা একটি পূর্ণসংখ্যা।"},
    {"mgsm_de", "Antwort",
     "{question}\n\nLöse die Aufgabe Schritt für Schritt. Schließe mit einer Zeile der Form \"Antwort: N\", wobei N "
     "eine ganze Zahl ist."},
    {"mgsm_es", "Respuesta",
     "{question}\n\nResuélvelo paso a paso. Termina con una línea de la forma \"Respuesta: N\", donde N es un número "
     "entero."},
    {"mgsm_fr", "Réponse",
     "{question}\n\nRaisonnez étape par étape. Terminez par une ligne de la forme \"Réponse: N\", où N est un nombre "
     "entier."},
    {"mgsm_ja", "答え",
     "{question}\n\n順を追って解いてください。最後の行には「答え: N」の形で書いてください。Nは整数です。"},
    {"mgsm_ru", "Ответ",
     "{question}\n\nРешите задачу по шагам. Закончите строкой вида \"Ответ: N\", где N — целое число."},
    {"mgsm_sw", "Jibu",
     "{question}\n\nTatua hatua kwa hatua. Malizia kwa mstari wa \"Jibu: N\", ambapo N ni nambari kamili."},
    {"mgsm_te", "సమాధానం", "{question}\n\nదశలవారీగా పరిష్కరించండి. చివరి పంక్తిలో \"సమాధానం: N\" అని రాయండి, ఇక్కడ N ఒక పూర్ణాంకం."},
    {"mgsm_th", "คำตอบ", "{question}\n\nจงแก้โจทย์ทีละขั้นตอน แล้วจบด้วยบรรทัด \"คำตอบ: N\" โดยที่ N เป็นจำนวนเต็ม"},
    {"mgsm_zh", "答案", "{question}\n\n请逐步解答，并在最后一行写出“答案: N”，其中 N 是整数。"},
};

static const char *text_at(const json_t *row, const char *key) {
    const char *text = json_string_value(json_object_get(row, key));
    return text ? text : "";
}

static const language *language_of(const json_t *row) {
    const char *name = basename(text_at(row, "file"));
    for (size_t i = 0; i < LT_COUNT(languages); i++)
        if (strstr(name, languages[i].file))
            return &languages[i];
    return &languages[0];
}

/* order[place] is 0 for the right answer, and from 1 for the wrong ones. */
static void order_choices(uint64_t draw, size_t order[CHOICES]) {
    draw %= CHOICE_ORDERS;
    for (size_t i = 0; i < CHOICES; draw /= ++i) {
        size_t other = draw % (i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

static void write_choices(FILE *out, lt_eval_question question) {
    size_t order[CHOICES];
    order_choices(question.draw, order);
    const json_t *wrong = json_object_get(question.row, "wrong");
    for (size_t i = 0; i < CHOICES; i++)
        fprintf(out, "%s%c) %s", i ? "\n" : "", (int)('A' + i),
                order[i] ? json_string_value(json_array_get(wrong, order[i] - 1)) : text_at(question.row, "answer"));
}

static bool take(const char **at, const char *word) {
    bool found = !strncmp(*at, word, strlen(word));
    *at += found ? strlen(word) : 0;
    return found;
}

json_t *lt_eval_task_ask(const lt_eval_task *task, const char *prompt, lt_eval_question question) {
    if (!prompt)
        prompt = task->prompt ? task->prompt : language_of(question.row)->prompt;
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    while (*prompt) {
        if (take(&prompt, "{question}"))
            fputs(text_at(question.row, "question"), out);
        else if (task->has_choices && take(&prompt, "{choices}"))
            write_choices(out, question);
        else
            fputc(*prompt++, out);
    }
    json_t *message = ferror(out) | fclose(out) ? NULL : json_stringn(text, size);
    free(text);
    return message;
}

static void keep(char answer[LT_EVAL_ANSWER_BYTES], const char *text, size_t size) {
    snprintf(answer, LT_EVAL_ANSWER_BYTES, "%.*s", size < LT_EVAL_ANSWER_BYTES ? (int)size : 0, text);
}

/* Keeps the first group of the pattern's last match, if there is one. */
static void keep_last_match(char answer[LT_EVAL_ANSWER_BYTES], const char *pattern, const char *text) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED) != 0)
        return;
    regoff_t size = (regoff_t)strlen(text);
    for (regmatch_t found[2] = {{0, size}}; regexec(&compiled, text, 2, found, REG_STARTEND) == 0;) {
        keep(answer, text + found[1].rm_so, (size_t)(found[1].rm_eo - found[1].rm_so));
        found[0] = (regmatch_t){found[0].rm_eo, size};
    }
    regfree(&compiled);
}

static const char *after_last(const char *text, const char *word) {
    const char *after = NULL;
    for (const char *found = strstr(text, word); found; found = strstr(after, word))
        after = found + strlen(word);
    return after;
}

/* Removes commas, dollar signs and a final full stop. */
static void tidy_number(char *number) {
    char *end = number;
    for (const char *at = number; *at; at++)
        if (*at != ',' && *at != '$')
            *end++ = *at;
    end -= end > number && end[-1] == '.';
    *end = '\0';
}

/* These are lm-evaluation-harness's rules, quirks included, so that its thresholds carry over. */
static void mark_gsm8k(lt_eval_question question, const char *reply, lt_eval_marks *marks) {
    static const char *const patterns[] = {"#### (-?[0-9.,]+)", "(-?[$0-9.,]{2,}|-?[0-9]+)"};
    keep_last_match(marks->expected, patterns[0], text_at(question.row, "answer"));
    tidy_number(marks->expected);
    for (size_t i = 0; i < LT_COUNT(patterns); i++) {
        keep_last_match(marks->given[i], patterns[i], reply);
        tidy_number(marks->given[i]);
        marks->is_right[i] = !strcmp(marks->given[i], marks->expected);
    }
}

static void mark_mgsm(lt_eval_question question, const char *reply, lt_eval_marks *marks) {
    static const char number[] = "([0-9]+(,[0-9]+)*([.][0-9]+)?)";
    keep_last_match(marks->expected, number, text_at(question.row, "answer"));
    const char *tail = after_last(reply, language_of(question.row)->answer_word);
    keep_last_match(marks->given[0], number, tail ? tail : "");
    tidy_number(marks->expected);
    tidy_number(marks->given[0]);
    marks->is_right[0] = marks->given[0][0] && strtod(marks->given[0], NULL) == strtod(marks->expected, NULL);
}

static void keep_last_box(char answer[LT_EVAL_ANSWER_BYTES], const char *reply) {
    const char *box = after_last(reply, "\\boxed{");
    size_t size = 0;
    for (int depth = 1; box && box[size]; size++) {
        if (box[size] == '\\' && box[size + 1]) {
            size++;
        } else if ((depth += (box[size] == '{') - (box[size] == '}')) == 0) {
            keep(answer, box, size);
            return;
        }
    }
}

static void mark_gpqa(lt_eval_question question, const char *reply, lt_eval_marks *marks) {
    size_t order[CHOICES];
    order_choices(question.draw, order);
    for (size_t i = 0; i < CHOICES; i++)
        if (order[i] == 0)
            marks->expected[0] = (char)('A' + i);
    char box[LT_EVAL_ANSWER_BYTES] = "";
    keep_last_box(box, reply);
    keep_last_match(marks->given[0], "\\b([A-D])\\b", box);
    keep_last_match(marks->given[0], "[Aa]nswer[* ]*:[*$( \n]*([A-D])\\b", reply);
    marks->is_right[0] = marks->given[0][0] == marks->expected[0];
}

static void mark_math(lt_eval_question question, const char *reply, lt_eval_marks *marks) {
    const char *expected = text_at(question.row, "answer");
    keep(marks->expected, expected, strlen(expected));
    keep_last_match(marks->given[0], "Answer[* ]*:[* ]*([^\n]*[^\n* ])", reply);
    keep_last_box(marks->given[0], reply);
    marks->is_right[0] = lt_math_equal(marks->given[0], marks->expected);
}

static const lt_eval_task tasks[] = {
    {"perplexity", .metrics = {"perplexity"}},
    {"gsm8k",
     {"strict", "flexible"},
     lt_eval_parse_jsonl,
     "{question}\n\nWork through this step by step. End with a line of the form \"#### N\", where N is a number.",
     .takes_examples = true,
     .mark = mark_gsm8k},
    {"mgsm", {"accuracy"}, lt_eval_parse_tsv, .mark = mark_mgsm},
    {"gpqa",
     {"accuracy"},
     lt_eval_parse_gpqa,
     "{question}\n\n{choices}\n\nReason about this, then end with a line of the form \"Answer: X\", where X is A, B, C "
     "or D.",
     .has_choices = true,
     .mark = mark_gpqa},
    {"aime",
     {"accuracy"},
     lt_eval_parse_jsonl,
     "{question}\n\nWork through this step by step. The answer is a whole number from 0 to 999; give it in \\boxed{}.",
     .mark = mark_math},
    {"math500",
     {"accuracy"},
     lt_eval_parse_jsonl,
     "{question}\n\nWork through this step by step, and give the result in \\boxed{}.",
     .mark = mark_math},
};

const lt_eval_task *lt_eval_task_named(const char *name) {
    for (size_t i = 0; i < LT_COUNT(tasks); i++)
        if (!strcmp(tasks[i].name, name))
            return &tasks[i];
    return NULL;
}
