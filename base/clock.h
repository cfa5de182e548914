/* The monotonic clock, and deadlines on it. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t lt_monotonic_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int64_t lt_now_ms(void) {
    return lt_monotonic_us() / 1000;
}

static inline double lt_now_seconds(void) {
    return 1e-6 * (double)lt_monotonic_us();
}

/* A time of lt_now_seconds, for waits on CLOCK_MONOTONIC. */
static inline struct timespec lt_timespec_at(double seconds) {
    struct timespec at = {(time_t)seconds, 0};
    at.tv_nsec = (long)(1e9 * (seconds - (double)at.tv_sec));
    return at;
}

static inline int64_t lt_deadline_in(int timeout_ms) {
    return lt_monotonic_us() + (int64_t)timeout_ms * 1000;
}

/* Rounded up, so that a sleep of this length reaches the deadline. 0 once it has passed. */
static inline int lt_ms_until(int64_t deadline_us) {
    int64_t left_us = deadline_us - lt_monotonic_us();
    return left_us > 0 ? (int)((left_us + 999) / 1000) : 0;
}
