#include "client/cli/editor.h"

#include "base/file.h"
#include "base/integer.h"
#include "base/paths.h"
#include "client/cli/signals.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

#define PASTE_MODE_ON "\033[?2004h"
#define PASTE_MODE_OFF "\033[?2004l"
#define PASTE_BEGINS L"\033[200~"
#define PASTE_ENDS L"\033[201~"

enum { HISTORY_MESSAGES = 1000 };

struct lt_editor {
    EditLine *line;
    History *history;
    char history_path[PATH_MAX]; /* empty if history is not kept */
    bool interrupted;
};

/* These are static so that the handler of a fatal signal can restore the terminal. */
static struct termios usual_mode;
static volatile sig_atomic_t editing;

static void send_to_terminal(const char *sequence) {
    if (isatty(STDERR_FILENO))
        (void)!write(STDERR_FILENO, sequence, strlen(sequence));
}

static void begin_editing(lt_editor *editor) {
    editing = true;
    el_resize(editor->line);
    el_set(editor->line, EL_PREP_TERM, 1);
    send_to_terminal(PASTE_MODE_ON);
}

static void end_editing(lt_editor *editor) {
    send_to_terminal(PASTE_MODE_OFF);
    el_set(editor->line, EL_PREP_TERM, 0);
    editing = false;
}

static void restore_terminal(void) {
    if (!editing)
        return;
    send_to_terminal(PASTE_MODE_OFF "\n");
    tcsetattr(STDIN_FILENO, TCSANOW, &usual_mode);
}

static lt_editor *editor_of(EditLine *line) {
    lt_editor *editor = NULL;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static void handle_signal(lt_editor *editor, int number) {
    if (number == SIGINT) {
        editor->interrupted = true;
    } else if (number == SIGWINCH) {
        el_resize(editor->line);
    } else if (number == SIGTSTP) {
        end_editing(editor);
        kill(getpid(), SIGSTOP);
        begin_editing(editor);
        el_set(editor->line, EL_REFRESH);
    }
}

/* libedit's source of input: 1 with a character, 0 at the end, -1 after Ctrl-C. */
static int read_character(EditLine *line, wchar_t *character) {
    lt_editor *editor = editor_of(line);
    mbstate_t state = {0};
    while (!editor->interrupted) {
        struct pollfd fds[] = {{lt_signals_fd(), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
        if (poll(fds, LT_COUNT(fds), -1) < 0 || fds[0].revents) {
            handle_signal(editor, lt_signals_take());
            continue;
        }
        char byte;
        if (read(STDIN_FILENO, &byte, 1) != 1)
            return 0;
        size_t size = mbrtowc(character, &byte, 1, &state);
        if (size == (size_t)-1)
            *character = 0xfffd;
        if (size != (size_t)-2)
            return 1;
    }
    errno = EINTR;
    return -1;
}

/* Turns every kind of line end into a line feed. libedit has the terminal swap CR and LF, so a pair comes either way
 * round. */
static void unify_line_ends(wchar_t *text) {
    wchar_t *out = text;
    for (; *text; text++) {
        bool line_end = *text == L'\r' || *text == L'\n';
        if (line_end && text[1] == (*text == L'\r' ? L'\n' : L'\r'))
            text++;
        *out++ = line_end ? L'\n' : *text;
    }
    *out = L'\0';
}

/* Inserts all that the terminal marks as pasted, so that none of it acts as a key. */
static unsigned char insert_paste(EditLine *line, wint_t key) {
    (void)key;
    wchar_t *text = NULL, character;
    size_t length = 0, mark_length = wcslen(PASTE_ENDS);
    FILE *paste = open_wmemstream(&text, &length);
    if (!paste)
        return CC_ERROR;
    bool ended = false;
    while (!ended && read_character(line, &character) == 1) {
        if (character)
            fputwc(character, paste);
        ended = character == L'~' && fflush(paste) == 0 && length >= mark_length &&
                !wmemcmp(text + length - mark_length, PASTE_ENDS, mark_length);
    }
    if (fclose(paste) == 0 && ended) {
        text[length - mark_length] = L'\0';
        unify_line_ends(text);
        el_winsertstr(line, text);
    }
    free(text);
    return CC_REFRESH;
}

static unsigned char insert_line_feed(EditLine *line, wint_t key) {
    (void)key;
    el_winsertstr(line, L"\n");
    return CC_REFRESH;
}

static char *prompt(EditLine *line) {
    (void)line;
    return ">>> ";
}

static void bind_keys(EditLine *line) {
    static const wchar_t *const bindings[][2] = {
        {PASTE_BEGINS, L"insert-paste"}, {L"\033\n", L"insert-line-feed"},
        {L"^R", L"em-inc-search-prev"},  {L"^W", L"ed-delete-prev-word"},
        {L"^I", L"ed-insert"},           {L"\033[3~", L"ed-delete-next-char"},
        {L"\033[1;5C", L"em-next-word"}, {L"\033[1;5D", L"ed-prev-word"},
    };
    el_wset(line, EL_EDITOR, L"emacs");
    el_wset(line, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
    el_wset(line, EL_ADDFN, L"insert-line-feed", L"Begin a new line of the message", insert_line_feed);
    for (size_t i = 0; i < LT_COUNT(bindings); i++)
        el_wset(line, EL_BIND, bindings[i][0], bindings[i][1], NULL);
}

static History *new_history(void) {
    History *messages = history_init();
    HistEvent event;
    if (messages) {
        history(messages, &event, H_SETSIZE, HISTORY_MESSAGES);
        history(messages, &event, H_SETUNIQUE, 1);
    }
    return messages;
}

static void load_history(lt_editor *editor) {
    char folder[PATH_MAX];
    HistEvent event;
    if (lt_user_path("XDG_STATE_HOME", ".local/state", "", folder) < 0 || lt_make_folders(folder, 0700) < 0 ||
        snprintf(editor->history_path, PATH_MAX, "%shistory", folder) >= PATH_MAX)
        editor->history_path[0] = '\0';
    else
        history(editor->history, &event, H_LOAD, editor->history_path);
}

/* libedit would write over the file in place, and needs a stream with a descriptor, so it gets a file in memory. */
static void save_history(History *messages, const char *path) {
    FILE *out = fdopen(memfd_create("history", MFD_CLOEXEC), "w");
    if (!out)
        return;
    HistEvent event;
    long size = history(messages, &event, H_SAVE_FP, out) >= 0 && fflush(out) == 0 ? ftell(out) : 0;
    char *text = size > 0 ? mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fileno(out), 0) : MAP_FAILED;
    if (text != MAP_FAILED) {
        lt_file_replace(path, (lt_string){text, (size_t)size}, LT_FILE_PRIVATE, NULL);
        munmap(text, (size_t)size);
    }
    fclose(out);
}

/* Adds to what the file holds now, since other chats add to it too. A failure costs only this message. */
static void append_to_history_file(const char *path, const char *message) {
    lt_file_lock lock;
    if (lt_file_lock_take(&lock, path, true, NULL) < 0)
        return;
    History *all = new_history();
    if (all) {
        HistEvent event;
        history(all, &event, H_LOAD, path);
        history(all, &event, H_ENTER, message);
        save_history(all, path);
        history_end(all);
    }
    lt_file_lock_release(&lock);
}

lt_editor *lt_editor_new(bool keep_history) {
    setlocale(LC_CTYPE, "C.UTF-8");
    tcgetattr(STDIN_FILENO, &usual_mode);
    lt_editor *editor = calloc(1, sizeof *editor);
    if (!editor || !(editor->history = new_history()) || !(editor->line = el_init("latent", stdin, stderr, stderr))) {
        lt_editor_free(editor);
        return NULL;
    }
    lt_signals_add_cleanup(restore_terminal);
    if (keep_history)
        load_history(editor);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_GETCFN, read_character);
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_HIST, history, editor->history);
    bind_keys(editor->line);
    return editor;
}

void lt_editor_free(lt_editor *editor) {
    if (editor && editor->line)
        el_end(editor->line);
    if (editor && editor->history)
        history_end(editor->history);
    free(editor);
}

char *lt_editor_read(lt_editor *editor) {
    struct sigaction on_resize, on_suspend;
    lt_signals_divert(SIGWINCH, &on_resize);
    lt_signals_divert(SIGTSTP, &on_suspend);
    editor->interrupted = false;
    begin_editing(editor);
    int size;
    const char *typed = el_gets(editor->line, &size);
    end_editing(editor);
    sigaction(SIGWINCH, &on_resize, NULL);
    sigaction(SIGTSTP, &on_suspend, NULL);

    if (editor->interrupted) {
        fputs("^C\nCtrl-D or /exit leaves.\n", stderr);
        return strdup("");
    }
    size_t length = typed ? strlen(typed) : 0;
    if (length == 0 || typed[length - 1] != '\n') { /* a line that a hang-up cut short is not sent */
        fputc('\n', stderr);
        return NULL;
    }
    char *message = strndup(typed, length - 1);
    HistEvent event;
    if (message && message[0] && history(editor->history, &event, H_ENTER, message) > 0 && editor->history_path[0])
        append_to_history_file(editor->history_path, message);
    return message;
}
