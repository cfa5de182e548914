/* A temporary model folder that holds only a config.json. */
#pragma once

/* The published dimensions of DeepSeek-V2-Lite and of V4-Flash's first layers, and small models of both kinds of
 * attention. */
extern const char config_v2_lite[], config_v4_flash[], config_small_v3[], config_small_qwen2[];

/* `changes` are JSON members, with ' for ", that replace those of `base`. The path lasts until the next call. */
const char *config_folder(const char *base, const char *changes);

/* A cmocka teardown. */
int config_folder_remove(void **state);
