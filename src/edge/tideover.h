/* tideover's edge, inside a game. docs/embedding.md says how to build the library. */

#ifndef TIDEOVER_H
#define TIDEOVER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Any thread may use an edge, until tideover_stop is called. A NULL edge is ignored. */
typedef struct tideover_edge tideover_edge;

/* Starts an edge on a thread of its own, and returns once its listeners are bound.
 *
 * `config` is TOML text. `folder` is a writable folder, in which its relative paths are resolved.
 * Both are UTF-8 that ends in NUL, and neither is kept.
 *
 * On failure it returns NULL. Unless `error` is NULL, it then writes the cause there as a string
 * of at most `error_size` bytes, the NUL included. */
tideover_edge *tideover_start(const char *config, const char *folder, char *error, size_t error_size);

/* The real port of a listener, counted from 0 in the order of the config. 0 if there is none. */
uint16_t tideover_port(const tideover_edge *edge, size_t listener);

/* Says that the device has another network, or that the app woke. It does not block. */
void tideover_network_changed(const tideover_edge *edge);

/* Lets what the game has sent leave, for up to three seconds, then ends its sessions and frees the edge. */
void tideover_stop(tideover_edge *edge);

#ifdef __cplusplus
}
#endif

#endif
