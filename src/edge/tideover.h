/* tideover's edge, inside a game. docs/embedding.md says how to build the library. */

#ifndef TIDEOVER_H
#define TIDEOVER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Any thread may call these functions. Strings are UTF-8 that ends in NUL, and none is kept. */

/* Writes to `buffer` the URL that the game dials in place of `url`, which is a ws, wss, http or
 * https URL, and returns 0. It does not wait for the network. The result is at most 32 bytes
 * longer than `url`.
 *
 * On failure it returns -1 and writes the cause to `buffer`. The game then dials `url` itself. */
int tideover_wrap(const char *url, char *buffer, size_t size);

enum {
    TIDEOVER_DIRECT = 0,     /* The game reaches its server as it would without tideover. */
    TIDEOVER_IDLE = 1,       /* There is no link, and the game has no connection that needs one. */
    TIDEOVER_CONNECTING = 2, /* The link is being made, or waits out an outage. */
    TIDEOVER_UDP = 3,        /* The link is up over UDP. */
    TIDEOVER_TCP = 4         /* The link is up over TCP. */
};

/* Returns the state of the link for a URL that tideover_wrap was given, or gave. Unless
 * `microseconds` is NULL, it gets the smoothed round trip, or 0 if the link is not up. */
int tideover_link_status(const char *url, uint32_t *microseconds);

/* Gives later calls of tideover_wrap a writable folder. After a crash, the next run then ends the
 * old sessions at once. Without it, no file is written. */
void tideover_use_folder(const char *folder);

/* Say that the app is about to be suspended, and that it is back. They do not block. */
void tideover_pause(void);
void tideover_resume(void);

/* Lets what the game has sent to its wrapped URLs leave, for up to three seconds, then ends their
 * sessions. A later tideover_wrap starts afresh. */
void tideover_shutdown(void);

/* Moves the oldest line of the log to `buffer` and returns 1, or returns 0 if there is none. The
 * last 100 lines are kept, and a line that does not fit is cut. */
int tideover_read_log(char *buffer, size_t size);

/* The rest is for an edge that is set up in TOML.
 *
 * Any thread may use an edge, until tideover_stop is called. A NULL edge does no harm. */
typedef struct tideover_edge tideover_edge;

/* Starts an edge on a thread of its own, and returns once its listeners are bound.
 *
 * `config` is TOML text. `folder` is a writable folder, in which its relative paths are resolved.
 *
 * On failure it returns NULL. Unless `error` is NULL, it then writes the cause there as a string
 * of at most `error_size` bytes, the NUL included. */
tideover_edge *tideover_start(const char *config, const char *folder, char *error, size_t error_size);

/* The real port of a listener, counted from 0 in the order of the config. 0 if there is none. */
uint16_t tideover_port(const tideover_edge *edge, size_t listener);

/* Says that the device has another network, or that the app woke. It does not block.
 * For the wrapped URLs, pass NULL. */
void tideover_network_changed(const tideover_edge *edge);

/* Lets what the game has sent leave, for up to three seconds, then ends its sessions and frees the edge. */
void tideover_stop(tideover_edge *edge);

#ifdef __cplusplus
}
#endif

#endif
