/* A chat's conversation in a file. Both return 0, or a negative errno after a complaint. A leading ~/ is the home. */
#pragma once

#include <latent/client.h>

/* The file is readable by its owner alone, and is replaced whole or not at all. */
int lt_chat_save(const latent_conversation *conversation, const char *path);

int lt_chat_load(latent_client *client, const char *path, latent_conversation **conversation);
