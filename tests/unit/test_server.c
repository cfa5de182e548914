/* The I/O loop under both pollers. The tests turn it by hand and play its clients with ipc/, in one thread. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/integer.h"
#include "daemon/io/server.h"
#include "ipc/channel.h"
#include "ipc/control.h"

enum { PATIENCE_MS = 30000 };

typedef struct peer {
    int socket;
    lt_channel channel;
    lt_connection *connection; /* the server's end */
} peer;

static lt_poller_kind poller_kind;

static struct {
    char folder[32], path[64];
    lt_server_options options;
    lt_server *server;
    bool turn_away;
    lt_connection *newest;
    uid_t uid;
    int opened, closed, drained, requests, log_lines;
    char log[512];
} world;

static void *on_opened(void *context, lt_connection *connection, uid_t uid) {
    (void)context;
    world.opened++;
    world.newest = connection;
    world.uid = uid;
    return world.turn_away ? NULL : connection;
}

/* Answers everything with an error, the shortest event to write. */
static void on_request(void *context, void *client, Lt__Request *request) {
    (void)context;
    world.requests++;
    lt_connection_send_error(client, request->id, LT__ERROR_CODE__UNSUPPORTED, "heard");
    lt_message_free(request);
}

static void on_drained(void *context, void *client) {
    (void)context;
    assert_false(lt_connection_congested(client));
    world.drained++;
}

static void on_closed(void *context, void *client) {
    (void)context;
    lt_connection_send_error(client, 0, LT__ERROR_CODE__UNAVAILABLE, "too late, but harmless");
    world.closed++;
}

static void on_log(void *context, int priority, const char *line) {
    (void)context;
    (void)priority;
    world.log_lines++;
    snprintf(world.log, sizeof world.log, "%s", line);
}

static int set_up(void **state) {
    (void)state;
    memset(&world, 0, sizeof world);
    snprintf(world.folder, sizeof world.folder, "/tmp/latent-test-XXXXXX");
    if (!mkdtemp(world.folder))
        return -1;
    snprintf(world.path, sizeof world.path, "%s/socket", world.folder);
    world.options = (lt_server_options){.socket_path = world.path,
                                        .poller = poller_kind,
                                        .callbacks = {on_opened, on_request, on_drained, on_closed, on_log}};
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    lt_server_free(world.server);
    unlink(world.path);
    return rmdir(world.folder);
}

static void start(void) {
    int result = lt_server_new(&world.options, &world.server, NULL);
    if (poller_kind == LT_POLLER_IO_URING && (result == -EPERM || result == -ENOSYS || result == -EINVAL))
        skip();
    assert_int_equal(result, 0);
}

static void turn(int timeout_ms) {
    assert_int_equal(lt_server_turn(world.server, timeout_ms, NULL), 0);
}

#define TURN_UNTIL(condition)                                                                                          \
    for (int64_t give_up_us = lt_deadline_in(PATIENCE_MS); !(condition); turn(1))                                      \
    assert_true(lt_ms_until(give_up_us) > 0)

static int turns_within(int duration_ms) {
    int turns = 0;
    for (int64_t end_us = lt_deadline_in(duration_ms); lt_ms_until(end_us) > 0; turns++)
        turn(lt_ms_until(end_us));
    return turns;
}

static bool readable(int socket) {
    return poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, 0) == 1;
}

static int open_socket(int type, bool listening) {
    struct sockaddr_un address;
    assert_int_equal(lt_socket_address(world.path, &address), 0);
    int fd = socket(AF_UNIX, type, 0);
    if (listening)
        assert_true(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
    else
        assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static int dial(void) {
    return open_socket(SOCK_SEQPACKET, false);
}

static lt_welcome await_welcome(int socket, int *memfd) {
    TURN_UNTIL(readable(socket));
    lt_welcome welcome;
    assert_int_equal(lt_welcome_receive(socket, &welcome, memfd), 0);
    assert_int_equal(welcome.daemon.major, LT_PROTOCOL_MAJOR);
    return welcome;
}

static peer finish_joining(int socket) {
    int memfd;
    lt_welcome welcome = await_welcome(socket, &memfd);
    assert_int_equal(welcome.verdict, LT_ACCEPTED);
    peer client = {.socket = socket, .connection = world.newest};
    assert_int_equal(lt_channel_attach(&client.channel, memfd, welcome.ring_bytes), 0);
    close(memfd);
    return client;
}

static peer join(void) {
    int socket = dial();
    assert_int_equal(lt_hello_send(socket), 0);
    return finish_joining(socket);
}

static void leave(peer *client) {
    close(client->socket);
    lt_channel_destroy(&client->channel);
}

static void ring_if_owed(peer *client) {
    if (lt_channel_owes_doorbell(&client->channel))
        lt_doorbell_ring(client->socket);
}

static void ask(peer *client, uint64_t id) {
    Lt__Request request = LT__REQUEST__INIT;
    request.id = id;
    assert_int_equal(lt_channel_send(&client->channel, &request.base), 0);
    ring_if_owed(client);
}

/* Looks at the ring only after a doorbell, so that a missing one fails the test. */
static void expect_event(peer *client, uint64_t id, Lt__ErrorCode code) {
    const uint8_t *bytes;
    size_t size;
    int received;
    while ((received = lt_channel_receive(&client->channel, &bytes, &size)) == 0) {
        ring_if_owed(client);
        TURN_UNTIL(readable(client->socket));
        assert_int_equal(lt_doorbell_clear(client->socket), 0);
        assert_int_equal(lt_channel_flush(&client->channel), 0);
        assert_int_equal(lt_channel_arm(&client->channel), 0);
    }
    assert_int_equal(received, 1);
    ProtobufCMessage *message;
    assert_int_equal(lt_message_decode(&lt__event__descriptor, bytes, size, &message), 0);
    assert_int_equal(((Lt__Event *)message)->id, id);
    assert_int_equal(((Lt__Event *)message)->error->code, code);
    lt_message_free(message);
}

static void expect_service(peer *client) {
    ask(client, 42);
    expect_event(client, 42, LT__ERROR_CODE__UNSUPPORTED);
}

static void expect_hang_up(int socket, const char *logged) {
    TURN_UNTIL(lt_doorbell_clear(socket) == -ECONNRESET);
    assert_non_null(strstr(world.log, logged));
}

static void serves_a_client_from_hello_to_close(void **state) {
    (void)state;
    start();
    assert_string_equal(lt_server_poller_name(world.server), poller_kind == LT_POLLER_EPOLL ? "epoll" : "io_uring");
    /* Each client reuses the descriptor of the one before. */
    for (int i = 1; i <= 50; i++) {
        peer client = join();
        assert_int_equal(world.uid, geteuid());
        expect_service(&client);
        leave(&client);
        TURN_UNTIL(world.closed == i);
    }
    assert_int_equal(world.log_lines, 0);
}

static void accepts_a_newer_minor_version_and_refuses_another_major(void **state) {
    (void)state;
    start();
    lt_hello longer[2] = {{LT_PROTOCOL_MAGIC, LT_PROTOCOL_MAJOR, .minor = 99, .features = UINT64_MAX}};
    int socket = dial(), memfd;
    assert_int_equal(send(socket, longer, sizeof longer, 0), sizeof longer);
    peer newer = finish_joining(socket);
    expect_service(&newer);
    leave(&newer);

    longer[0].major++;
    socket = dial();
    assert_int_equal(send(socket, longer, sizeof longer, 0), sizeof longer);
    assert_int_equal(await_welcome(socket, &memfd).verdict, LT_WRONG_VERSION);
    assert_int_equal(memfd, -1);
    expect_hang_up(socket, "another version");
    assert_int_equal(world.opened, 1);
    close(socket);
}

static void drops_strangers_and_the_silent(void **state) {
    (void)state;
    world.options.handshake_timeout_ms = 50;
    start();
    peer good = join();
    const char *const greetings[] = {"GET / HTTP/1.1\r\n\r\n", "LTNT", ""};
    for (size_t i = 0; i < LT_COUNT(greetings); i++) {
        int socket = dial();
        size_t size = strlen(greetings[i]);
        assert_true(size == 0 || send(socket, greetings[i], size, 0) > 0);
        while (world.log_lines <= (int)i)
            turn(-1); /* the deadline alone must end the sleep */
        expect_hang_up(socket, size ? "another protocol" : "no hello");
        close(socket);
    }
    expect_service(&good);
    leave(&good);
}

static void tells_a_client_that_is_turned_away(void **state) {
    (void)state;
    world.turn_away = true;
    start();
    int socket = dial(), memfd;
    assert_int_equal(lt_hello_send(socket), 0);
    assert_int_equal(await_welcome(socket, &memfd).verdict, LT_NO_ROOM);
    expect_hang_up(socket, "");
    assert_int_equal(world.closed, 0);
    close(socket);
}

static void a_violation_closes_only_its_client(void **state) {
    (void)state;
    start();
    peer good = join();
    const char *const reasons[] = {"index", "index", "size limit", "malformed"};
    for (size_t i = 0; i < LT_COUNT(reasons); i++) {
        peer bad = join();
        if (i == 0) {
            bad.channel.out.control->sides[LT_PRODUCER].index = LT_RING_BYTES + 1;
        } else if (i == 1) {
            bad.channel.in.control->sides[LT_CONSUMER].index = 1;
            ask(&bad, 1);
        } else {
            uint32_t record[] = {i == 2 ? LT_MAX_MESSAGE_BYTES + 1 : 4, UINT32_MAX};
            lt_ring_write(&bad.channel.out, record, sizeof record);
        }
        lt_doorbell_ring(bad.socket);
        expect_hang_up(bad.socket, reasons[i]);
        assert_int_equal(world.closed, i + 1);
        leave(&bad);
        expect_service(&good);
    }
    leave(&good);
}

static void survives_random_bytes_in_shared_memory(void **state) {
    (void)state;
    start();
    peer good = join();
    unsigned seed = 5;
    for (int trial = 1; trial <= 200; trial++) {
        peer bad = join();
        for (uint64_t id = 0; id < 8; id++)
            ask(&bad, id);
        for (int i = 0; i < 6; i++) {
            bad.channel.out.data[rand_r(&seed) % 104] = (uint8_t)rand_r(&seed);
            size_t word = (size_t)rand_r(&seed) % 32; /* one in four is a control word */
            ((uint8_t *)bad.channel.memory)[word * 128 + (size_t)rand_r(&seed) % 4] = (uint8_t)rand_r(&seed);
            turn(0);
            lt_doorbell_ring(bad.socket);
        }
        expect_service(&good);
        leave(&bad);
        TURN_UNTIL(world.closed == trial);
    }
    leave(&good);
}

static void a_request_too_costly_to_decode_fails_alone(void **state) {
    (void)state;
    start();
    static ProtobufCBinaryData stops[500000];
    Lt__Input input = LT__INPUT__INIT;
    Lt__Generate generate = LT__GENERATE__INIT;
    generate.input = &input;
    generate.stop = stops;
    generate.n_stop = LT_COUNT(stops);
    Lt__Request request = LT__REQUEST__INIT;
    request.id = 9;
    request.kind_case = LT__REQUEST__KIND_GENERATE;
    request.generate = &generate;
    peer client = join();
    assert_int_equal(lt_channel_send(&client.channel, &request.base), 0);
    expect_event(&client, 9, LT__ERROR_CODE__TOO_LARGE);
    expect_service(&client);
    leave(&client);
}

static void a_flood_of_requests_is_spread_over_turns(void **state) {
    (void)state;
    start();
    peer client = join();
    for (uint64_t id = 0; id < 1000; id++)
        ask(&client, id);
    TURN_UNTIL(world.requests > 0);
    assert_true(world.requests < 100);
    while (world.requests < 1000)
        turn(-1); /* the rest needs no further doorbell */
    for (uint64_t id = 0; id < 1000; id++)
        expect_event(&client, id, LT__ERROR_CODE__UNSUPPORTED);
    leave(&client);
}

static void a_turn_rings_each_sleeping_client_once(void **state) {
    (void)state;
    start();
    static peer clients[300]; /* more than one batch of the poller */
    for (size_t i = 0; i < LT_COUNT(clients); i++)
        clients[i] = join();
    for (int step = 0; step < 2; step++) {
        for (size_t i = 0; i < 3 * LT_COUNT(clients); i++)
            lt_connection_send_error(clients[i / 3].connection, i, LT__ERROR_CODE__INTERNAL, "");
        turn(0);
        for (size_t i = 0; i < LT_COUNT(clients); i++) {
            char bell;
            /* Nobody went back to sleep after the first step. */
            assert_int_equal(recv(clients[i].socket, &bell, 1, MSG_DONTWAIT), step == 0 ? 1 : -1);
            assert_false(readable(clients[i].socket));
        }
    }
    for (size_t i = 0; i < LT_COUNT(clients); i++)
        leave(&clients[i]);
    TURN_UNTIL(world.closed == LT_COUNT(clients));
}

static void a_client_that_stops_reading_stalls_only_itself_and_loses_nothing(void **state) {
    (void)state;
    start();
    peer slow = join(), good = join();
    enum { EVENTS = 100000 };
    for (uint64_t id = 0; id < EVENTS; id++)
        lt_connection_send_error(slow.connection, id, LT__ERROR_CODE__INTERNAL, "kept");
    assert_true(lt_connection_congested(slow.connection));
    assert_false(lt_connection_congested(good.connection));
    ask(&slow, EVENTS);
    expect_service(&good);
    assert_in_range(turns_within(50), 1, 5);
    assert_int_equal(world.requests, 1); /* its new request waits too */
    assert_int_equal(world.drained, 0);

    for (uint64_t id = 0; id < EVENTS; id++)
        expect_event(&slow, id, LT__ERROR_CODE__INTERNAL);
    expect_event(&slow, EVENTS, LT__ERROR_CODE__UNSUPPORTED);
    assert_int_equal(world.drained, 1);
    leave(&slow);
    leave(&good);
}

static void a_full_backlog_closes_the_connection(void **state) {
    (void)state;
    world.options.backlog_bytes = 1000;
    start();
    peer client = join();
    for (uint64_t id = 0; id < 10000; id++)
        lt_connection_send_error(client.connection, id, LT__ERROR_CODE__INTERNAL, "");
    assert_int_equal(world.closed, 0);
    expect_hang_up(client.socket, "stopped reading");
    assert_int_equal(world.closed, 1);
    assert_int_equal(world.log_lines, 1);
    leave(&client);
}

static void expect_refusal(lt_verdict verdict) {
    int socket = dial(), memfd;
    assert_int_equal(lt_hello_send(socket), 0);
    assert_int_equal(await_welcome(socket, &memfd).verdict, verdict);
    assert_int_equal(memfd, -1);
    close(socket);
}

static void a_user_has_only_so_many_connections_silent_ones_included(void **state) {
    (void)state;
    world.options.user_connections = 2;
    start();
    peer first = join();
    int silent = dial();
    for (int i = 0; i < 20; i++)
        expect_refusal(LT_USER_CONNECTIONS);
    assert_int_equal(world.log_lines, 1);
    assert_non_null(strstr(world.log, "user-connections"));
    expect_service(&first);
    leave(&first);
    TURN_UNTIL(world.closed == 1);
    peer next = join();
    leave(&next);
    close(silent);
}

static void one_user_at_the_limits_leaves_room_for_another(void **state) {
    (void)state;
    enum { NOBODY = 65534 };
    world.options.user_connections = 1;
    world.options.user_bytes = 3 * (size_t)LT_RING_BYTES;
    start();
    if (chmod(world.folder, 0711) < 0 || chmod(world.path, 0666) < 0 || seteuid(NOBODY) < 0 || getuid() != 0)
        skip();
    int socket = dial();
    assert_int_equal(seteuid(0), 0);
    assert_int_equal(lt_hello_send(socket), 0);
    peer other = finish_joining(socket);
    assert_int_equal(world.uid, NOBODY);
    peer own = join();
    expect_refusal(LT_USER_CONNECTIONS);
    expect_service(&other);
    leave(&own);
    leave(&other);
}

static void a_user_has_only_so_much_memory(void **state) {
    (void)state;
    world.options.user_bytes = 5 * (size_t)LT_RING_BYTES;
    start();
    peer asker = join(), deaf = join();
    expect_refusal(LT_USER_MEMORY);

    static uint8_t text[1 << 20];
    Lt__Input input = LT__INPUT__INIT;
    input.kind_case = LT__INPUT__KIND_TEXT;
    input.text = (ProtobufCBinaryData){sizeof text, text};
    Lt__Tokenize tokenize = LT__TOKENIZE__INIT;
    tokenize.input = &input;
    Lt__Request request = LT__REQUEST__INIT;
    request.id = 9;
    request.kind_case = LT__REQUEST__KIND_TOKENIZE;
    request.tokenize = &tokenize;
    assert_int_equal(lt_channel_send(&asker.channel, &request.base), 0);
    expect_event(&asker, 9, LT__ERROR_CODE__OVERLOADED);
    expect_service(&asker);
    assert_int_equal(world.requests, 1);

    for (uint64_t id = 0; id < 10000; id++)
        lt_connection_send_error(deaf.connection, id, LT__ERROR_CODE__INTERNAL, "");
    expect_hang_up(deaf.socket, "user-memory");
    peer next = join();
    leave(&next);
    leave(&deaf);
    leave(&asker);
}

static void *wake_later(void *server) {
    usleep(20000);
    lt_server_wake(server);
    return NULL;
}

static void count_call(void *calls) {
    ++*(int *)calls;
}

static void sleeps_until_woken_or_a_watched_descriptor_is_readable(void **state) {
    (void)state;
    start();
    int fd = eventfd(0, 0), calls = 0;
    assert_int_equal(lt_server_watch(world.server, fd, count_call, &calls, NULL), 0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, wake_later, world.server), 0);
    turn(-1);
    pthread_join(thread, NULL);
    assert_in_range(turns_within(50), 1, 5);
    assert_int_equal(calls, 0);

    eventfd_t value = 1;
    eventfd_write(fd, value);
    TURN_UNTIL(calls == 3); /* for as long as it stays readable */
    eventfd_read(fd, &value);
    turn(0);
    assert_int_equal(calls, 3);
    close(fd);
}

static void waits_without_spinning_when_descriptors_run_out(void **state) {
    (void)state;
    start();
    peer good = join();
    int socket = dial(), lowest_free = dup(socket);
    close(lowest_free);
    assert_int_equal(lt_hello_send(socket), 0);
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free, usual.rlim_max});
    int turns = turns_within(350);
    expect_service(&good);
    setrlimit(RLIMIT_NOFILE, &usual);

    assert_in_range(turns, 1, 30);
    assert_int_equal(world.log_lines, 1);
    assert_non_null(strstr(world.log, strerror(EMFILE)));
    peer patient = finish_joining(socket);
    expect_service(&patient);
    leave(&patient);
    leave(&good);
}

static void leaves_a_live_socket_and_other_files_alone(void **state) {
    (void)state;
    start();
    lt_server *second = NULL;
    lt_error error;
    assert_int_equal(lt_server_new(&world.options, &second, &error), -EADDRINUSE);
    assert_non_null(strstr(error.message, world.path));
    peer client = join();
    expect_service(&client);

    lt_server_free(world.server);
    world.server = NULL;
    assert_int_equal(world.closed, 1);
    assert_int_equal(lt_doorbell_clear(client.socket), -ECONNRESET);
    leave(&client);
    assert_int_equal(access(world.path, F_OK), -1);

    close(creat(world.path, 0600));
    assert_int_equal(lt_server_new(&world.options, &second, &error), -EEXIST);
    assert_int_equal(access(world.path, F_OK), 0);
}

static void takes_over_at_once_from_a_killed_server(void **state) {
    (void)state;
    for (int trial = 0; trial < 5; trial++) {
        pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0) {
            if (lt_server_new(&world.options, &world.server, NULL) == 0)
                lt_server_turn(world.server, 0, NULL);
            raise(SIGKILL);
        }
        assert_int_equal(waitpid(child, NULL, 0), child);
        start();
        peer client = join();
        expect_service(&client);
        leave(&client);
        lt_server_free(world.server);
        world.server = NULL;
    }
}

static void serves_an_inherited_socket_of_the_right_type(void **state) {
    (void)state;
    world.options.socket_path = NULL;
    world.options.listen_fd = open_socket(SOCK_STREAM, true);
    lt_server_options wrong = world.options;
    wrong.poller = LT_POLLER_AUTO;
    lt_error error;
    assert_int_equal(lt_server_new(&wrong, &world.server, &error), -EPROTOTYPE);
    assert_non_null(strstr(error.message, "ListenSequentialPacket"));
    close(world.options.listen_fd);
    unlink(world.path);

    world.options.listen_fd = open_socket(SOCK_SEQPACKET, true);
    int socket = dial(); /* the connection that activates the service */
    assert_int_equal(lt_hello_send(socket), 0);
    start();
    peer client = finish_joining(socket);
    expect_service(&client);
    leave(&client);
    lt_server_free(world.server);
    world.server = NULL;
    assert_int_equal(access(world.path, F_OK), 0);
}

/* Forbids io_uring to this thread alone, in the way of a container runtime's filter, and starts the server. */
static void *start_without_io_uring(void *filtered) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {LT_COUNT(rules), rules};
    *(bool *)filtered =
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
    lt_server_new(&world.options, &world.server, NULL);
    return NULL;
}

static void falls_back_to_epoll_and_says_so_once(void **state) {
    (void)state;
    world.options.poller = LT_POLLER_AUTO;
    bool filtered = false;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, start_without_io_uring, &filtered), 0);
    pthread_join(thread, NULL);
    if (!filtered)
        skip();
    assert_string_equal(lt_server_poller_name(world.server), "epoll");
    peer client = join();
    expect_service(&client);
    leave(&client);
    assert_int_equal(world.log_lines, 1);
    assert_non_null(strstr(world.log, "using epoll"));
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(serves_a_client_from_hello_to_close),
        TEST(accepts_a_newer_minor_version_and_refuses_another_major),
        TEST(drops_strangers_and_the_silent),
        TEST(tells_a_client_that_is_turned_away),
        TEST(a_violation_closes_only_its_client),
        TEST(survives_random_bytes_in_shared_memory),
        TEST(a_request_too_costly_to_decode_fails_alone),
        TEST(a_flood_of_requests_is_spread_over_turns),
        TEST(a_turn_rings_each_sleeping_client_once),
        TEST(a_client_that_stops_reading_stalls_only_itself_and_loses_nothing),
        TEST(a_full_backlog_closes_the_connection),
        TEST(a_user_has_only_so_many_connections_silent_ones_included),
        TEST(one_user_at_the_limits_leaves_room_for_another),
        TEST(a_user_has_only_so_much_memory),
        TEST(sleeps_until_woken_or_a_watched_descriptor_is_readable),
        TEST(waits_without_spinning_when_descriptors_run_out),
        TEST(leaves_a_live_socket_and_other_files_alone),
        TEST(takes_over_at_once_from_a_killed_server),
        TEST(serves_an_inherited_socket_of_the_right_type),
    };
    const struct CMUnitTest fallback[] = {TEST(falls_back_to_epoll_and_says_so_once)};
    alarm(300); /* a sleep that never ends is a failure too */
    poller_kind = LT_POLLER_IO_URING;
    int failures = cmocka_run_group_tests_name("io_uring", tests, NULL, NULL);
    poller_kind = LT_POLLER_EPOLL;
    failures += cmocka_run_group_tests_name("epoll", tests, NULL, NULL);
    return failures + cmocka_run_group_tests(fallback, NULL, NULL);
}
