#include "client/cli/signals.h"

#include "base/integer.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static void (*volatile cleanups[2])(void);
static int queue[2] = {-1, -1};

static void install(int number, void (*handler)(int), struct sigaction *previous) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigfillset(&action.sa_mask);
    sigaction(number, NULL, previous);
    if (previous->sa_handler != SIG_IGN) /* as under nohup */
        sigaction(number, &action, NULL);
}

static void clean_up_and_die(int number) {
    for (size_t i = LT_COUNT(cleanups); i-- > 0;)
        if (cleanups[i])
            cleanups[i]();
    signal(number, SIG_DFL);
    raise(number);
}

void lt_signals_add_cleanup(void (*cleanup)(void)) {
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTERM};
    static size_t count;
    assert(count < LT_COUNT(cleanups));
    cleanups[count++] = cleanup;
    struct sigaction previous;
    for (size_t i = 0; count == 1 && i < LT_COUNT(fatal); i++)
        install(fatal[i], clean_up_and_die, &previous);
}

static void enqueue(int number) {
    int saved = errno;
    unsigned char byte = (unsigned char)number;
    (void)!write(queue[1], &byte, 1);
    errno = saved;
}

void lt_signals_divert(int number, struct sigaction *previous) {
    if (queue[0] >= 0 || pipe2(queue, O_CLOEXEC | O_NONBLOCK) == 0)
        install(number, enqueue, previous);
    else
        sigaction(number, NULL, previous);
}

int lt_signals_fd(void) {
    return queue[0];
}

int lt_signals_take(void) {
    unsigned char byte;
    return read(queue[0], &byte, 1) == 1 ? byte : 0;
}
