/* Conversations in files, which several chats may share. A leading ~/ in a path is the home folder. Functions return
 * 0, or a negative errno after a complaint. */
#pragma once

#include "base/file.h"

#include <jansson.h>
#include <latent/client.h>

/* The files of one chat. */
typedef struct lt_chat_files {
    latent_client *client;
    json_t *hashes; /* of each file's content when this chat last read or wrote it, by its real path */
} lt_chat_files;

/* A file that is locked for saving. It holds a saved conversation, or nothing. */
typedef struct lt_chat_file {
    lt_chat_files *files;
    lt_file_lock lock;
    char real_path[PATH_MAX];
    json_int_t hash;
    latent_conversation *conversation; /* NULL if the file is empty */
    bool changed_elsewhere;            /* since this chat last read or wrote it */
} lt_chat_file;

int lt_chat_load(lt_chat_files *files, const char *path, latent_conversation **conversation);

/* Waits for other chats to close the file, or for Ctrl-C. Refuses a file that has any other content. */
int lt_chat_file_open(lt_chat_files *files, const char *path, lt_chat_file *file);
void lt_chat_file_close(lt_chat_file *file);

bool lt_chat_file_is_at(const lt_chat_file *file, const char *path);

/* Notes the file's content as seen, so that it no longer counts as changed elsewhere. */
void lt_chat_file_acknowledge(lt_chat_file *file);

/* Replaces the file with one that its owner alone can read. Close it next. */
int lt_chat_file_save(lt_chat_file *file, const latent_conversation *conversation);

/* Creates a private file, or replaces this chat's own earlier export unless it has been edited. */
int lt_chat_write_export(lt_chat_files *files, const char *path, lt_string text);
