/* A game that embeds the edge. Usage: game CONFIG FOLDER
 * It plays over raw TCP, and prints what the server sends. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tideover.h"

static void misuse_is_an_error_and_no_crash(void) {
    char error[16];
    assert(tideover_start("[[proxi]]", "", error, sizeof error) == NULL);
    assert(strcmp(error, "config:1:3: unk") == 0);
    assert(tideover_start(NULL, NULL, NULL, 0) == NULL);
    assert(tideover_port(NULL, 0) == 0);
    tideover_network_changed(NULL);
    tideover_stop(NULL);
}

static FILE *dial(uint16_t port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int server = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(server, (struct sockaddr *)&address, sizeof address) == 0);
    return fdopen(server, "r");
}

static void ask(FILE *server, const char *line) {
    char answer[256];
    assert(dprintf(fileno(server), "%s\n", line) > 0);
    assert(fgets(answer, sizeof answer, server) != NULL);
    fputs(answer, stdout);
}

int main(int count, char **arguments) {
    assert(count == 3);
    misuse_is_an_error_and_no_crash();

    char error[256];
    tideover_edge *edge = tideover_start(arguments[1], arguments[2], error, sizeof error);
    if (edge == NULL) {
        fprintf(stderr, "%s\n", error);
        return 1;
    }
    assert(tideover_port(edge, 1) == 0);

    FILE *server = dial(tideover_port(edge, 0));
    ask(server, "buy sword");
    tideover_network_changed(edge);
    ask(server, "buy shield");
    dprintf(fileno(server), "save\n");
    fclose(server);
    tideover_stop(edge);
    return 0;
}
