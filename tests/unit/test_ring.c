/* The byte ring: wrap-around, impossible indices, and the sleep protocol between two processes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/integer.h"
#include "ipc/control.h"
#include "ipc/ring.h"

enum { CAPACITY = 64, STRESS_BYTES = 1 << 20, LOST_WAKE_UP_MS = 60000 };

typedef struct shared {
    lt_ring_control control;
    uint8_t data[CAPACITY];
} shared;

/* Starts both indices just short of 2^32, so that they wrap too. */
static lt_ring open_ring(shared *memory, lt_ring_side side) {
    lt_ring ring = {&memory->control, memory->data, CAPACITY, side, .index = UINT32_MAX - 100};
    memory->control.sides[side].index = ring.index;
    return ring;
}

static void fills_and_empties_across_the_end(void **state) {
    (void)state;
    shared memory = {0};
    lt_ring producer = open_ring(&memory, LT_PRODUCER), consumer = open_ring(&memory, LT_CONSUMER);
    for (size_t size = 0; size <= CAPACITY; size++) {
        uint8_t sent[CAPACITY], received[CAPACITY];
        for (size_t i = 0; i < CAPACITY; i++)
            sent[i] = (uint8_t)(size * 7 + i);
        lt_ring_write(&producer, sent, size);
        assert_int_equal(lt_ring_available(&producer), CAPACITY - size);
        assert_int_equal(lt_ring_available(&consumer), size);
        lt_ring_read(&consumer, received, size);
        assert_memory_equal(sent, received, size);
        assert_int_equal(lt_ring_available(&consumer), 0);
    }
}

static void refuses_impossible_indices(void **state) {
    (void)state;
    shared memory = {0};
    lt_ring producer = open_ring(&memory, LT_PRODUCER), consumer = open_ring(&memory, LT_CONSUMER);
    const uint32_t distances[] = {CAPACITY + 1, 1U << 31, UINT32_MAX};
    for (size_t i = 0; i < LT_COUNT(distances); i++) {
        memory.control.sides[LT_PRODUCER].index = consumer.index + distances[i];
        memory.control.sides[LT_CONSUMER].index = producer.index - distances[i];
        assert_int_equal(lt_ring_available(&consumer), -EPROTO);
        assert_int_equal(lt_ring_available(&producer), -EPROTO);
    }
}

static void rings_once_and_only_for_a_sleeper(void **state) {
    (void)state;
    shared memory = {0};
    lt_ring producer = open_ring(&memory, LT_PRODUCER), consumer = open_ring(&memory, LT_CONSUMER);
    lt_ring_write(&producer, "a", 1);
    assert_false(lt_ring_owes_doorbell(&producer));
    assert_int_equal(lt_ring_arm(&consumer), 1);
    assert_false(lt_ring_owes_doorbell(&producer));
    lt_ring_write(&producer, "b", 1);
    assert_true(lt_ring_owes_doorbell(&producer));
    lt_ring_write(&producer, "c", 1);
    assert_false(lt_ring_owes_doorbell(&producer));
}

static uint8_t stream_byte(size_t position) {
    return (uint8_t)((position * 2654435761U) >> 13);
}

/* Passes the stream in pieces of random size. The ring is so small that both sides are always about to sleep, and a
 * single lost wake-up stops them for good. */
static bool pump(lt_ring *ring, int socket, unsigned seed) {
    for (size_t position = 0; position < STRESS_BYTES;) {
        ssize_t available = lt_ring_available(ring);
        if (available == 0)
            available = lt_ring_arm(ring);
        if (available < 0)
            return false;
        if (available == 0) {
            if (poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, LOST_WAKE_UP_MS) != 1)
                return false;
            if (lt_doorbell_clear(socket) && lt_ring_available(ring) == 0)
                return false;
            continue;
        }
        size_t size = LT_MIN((size_t)available, STRESS_BYTES - position);
        size = 1 + (size_t)rand_r(&seed) % size;
        uint8_t piece[CAPACITY];
        if (ring->side == LT_CONSUMER)
            lt_ring_read(ring, piece, size);
        for (size_t i = 0; i < size; i++) {
            if (ring->side == LT_CONSUMER && piece[i] != stream_byte(position + i))
                return false;
            piece[i] = stream_byte(position + i);
        }
        if (ring->side == LT_PRODUCER)
            lt_ring_write(ring, piece, size);
        position += size;
        if (lt_ring_owes_doorbell(ring))
            lt_doorbell_ring(socket);
    }
    return true;
}

static void two_processes_lose_no_byte_and_no_wake_up(void **state) {
    (void)state;
    shared *memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    lt_ring producer = open_ring(memory, LT_PRODUCER), consumer = open_ring(memory, LT_CONSUMER);
    int sockets[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        _exit(!pump(&producer, sockets[0], 1));
    bool consumed = pump(&consumer, sockets[1], 2);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(consumed);
    assert_int_equal(status, 0);
    close(sockets[0]);
    close(sockets[1]);
    munmap(memory, sizeof *memory);
}

typedef struct race {
    shared memory;
    alignas(128) _Atomic uint32_t arrivals;
    _Atomic bool rung, over;
} race;

/* A barrier for two that spins, so that both leave it within nanoseconds when each has a core. */
static void meet(race *track, uint32_t *meetings) {
    *meetings += 1;
    track->arrivals++;
    for (int spins = 0; track->arrivals < 2 * *meetings; spins++)
        if (spins > 20000)
            usleep(50);
}

static void dawdle(unsigned *seed) {
    for (volatile int left = rand_r(seed) % 512; left > 0; left--)
        continue;
}

static void *race_to_publish(void *context) {
    race *track = context;
    lt_ring producer = open_ring(&track->memory, LT_PRODUCER);
    uint32_t meetings = 0;
    unsigned seed = 6;
    for (meet(track, &meetings); !track->over; meet(track, &meetings)) {
        dawdle(&seed);
        lt_ring_write(&producer, "a", 1);
        track->rung = lt_ring_owes_doorbell(&producer);
        meet(track, &meetings);
        /* Reset from here, so that the consumer's next store to it misses its cache and stays buffered for longer. */
        track->memory.control.sides[LT_CONSUMER].waiting = 0;
    }
    return NULL;
}

/* A stream rarely hits the few nanoseconds in which a missing fence loses a wake-up; this aims at them. */
static void a_consumer_that_races_to_sleep_sees_the_byte_or_is_rung(void **state) {
    (void)state;
    static race track;
    lt_ring consumer = open_ring(&track.memory, LT_CONSUMER);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, race_to_publish, &track), 0);
    uint32_t meetings = 0, lost = 0;
    unsigned seed = 7;
    int64_t end_us = lt_deadline_in(1000);
    for (meet(&track, &meetings); !track.over; meet(&track, &meetings)) {
        dawdle(&seed);
        ssize_t seen = lt_ring_arm(&consumer);
        meet(&track, &meetings);
        lost += seen == 0 && !track.rung;
        uint8_t byte;
        lt_ring_read(&consumer, &byte, 1);
        track.over = lt_ms_until(end_us) == 0;
    }
    pthread_join(thread, NULL);
    assert_int_equal(lost, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fills_and_empties_across_the_end),
        cmocka_unit_test(refuses_impossible_indices),
        cmocka_unit_test(rings_once_and_only_for_a_sleeper),
        cmocka_unit_test(two_processes_lose_no_byte_and_no_wake_up),
        cmocka_unit_test(a_consumer_that_races_to_sleep_sees_the_byte_or_is_rung),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
