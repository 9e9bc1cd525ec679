/* A game that wraps its URL, for Unix and Windows. Usage: wrapped URL [FOLDER]
 * It opens a WebSocket and obeys the server, as ../script.rs describes. */

#define _POSIX_C_SOURCE 200809L

#ifdef _WIN32
#include <winsock2.h>
#include <ws2tcpip.h>
#else
#include <arpa/inet.h>
#include <sys/socket.h>
typedef int SOCKET;
#endif

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "tideover.h"

enum { TEXT = 0x81, CLOSE = 0x88, LONGEST = 125 };

static void misuse_is_an_error_and_no_crash(const char *url) {
    char buffer[128];
    assert(tideover_wrap("ftp://example.com", buffer, sizeof buffer) == -1);
    assert(strstr(buffer, "ftp") != NULL);
    assert(tideover_read_log(buffer, 5) == 1 && strcmp(buffer, "WARN") == 0);
    assert(tideover_wrap(NULL, NULL, 0) == -1);
    assert(tideover_wrap(url, buffer, 8) == -1);
    assert(tideover_link_status(NULL, NULL) == TIDEOVER_DIRECT);
    tideover_shutdown();
    tideover_pause();
    tideover_shutdown();
}

static void read_all(SOCKET server, char *bytes, int length) {
    for (int got; length > 0; bytes += got, length -= got) {
        got = (int)recv(server, bytes, length, 0);
        assert(got > 0);
    }
}

static SOCKET dial(const char *url) {
    char host[16], path[64], text[512];
    unsigned short port;
    assert(sscanf(url, "ws://%15[^:]:%hu%63s", host, &port, path) == 3);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    assert(inet_pton(AF_INET, host, &address.sin_addr) == 1);
    SOCKET server = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(server, (struct sockaddr *)&address, sizeof address) == 0);
    int length = snprintf(text, sizeof text,
                          "GET %s HTTP/1.1\r\nHost: %s:%hu\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
                          "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
                          path, host, port);
    assert(send(server, text, length, 0) == length);
    memset(text, 0, sizeof text);
    for (length = 0; strstr(text, "\r\n\r\n") == NULL; length++) read_all(server, text + length, 1);
    if (strstr(text, " 101 ") == NULL) {
        while (tideover_read_log(text, sizeof text)) fprintf(stderr, "%s\n", text);
        assert(!"the upgrade was refused");
    }
    return server;
}

/* The mask is all zeros, which leaves the text as it is. */
static void send_frame(SOCKET server, int kind, const char *text) {
    int length = (int)strlen(text);
    char frame[6 + LONGEST] = {(char)kind, (char)(0x80 | length)};
    memcpy(frame + 6, text, length);
    assert(send(server, frame, 6 + length, 0) == 6 + length);
}

static void read_text(SOCKET server, char *text) {
    unsigned char head[2];
    read_all(server, (char *)head, 2);
    assert(head[0] == TEXT && head[1] <= LONGEST);
    read_all(server, text, head[1]);
    text[head[1]] = 0;
}

int main(int count, char **arguments) {
    assert(count >= 2);
#ifdef _WIN32
    WSADATA winsock;
    assert(WSAStartup(MAKEWORD(2, 2), &winsock) == 0);
#endif
    misuse_is_an_error_and_no_crash(arguments[1]);
    if (count == 3) tideover_use_folder(arguments[2]);

    char url[LONGEST + 1], text[LONGEST + 1];
    assert(tideover_wrap(arguments[1], url, sizeof url) == 0);
    SOCKET server = dial(url);
    for (read_text(server, text); strcmp(text, "quit") != 0; read_text(server, text)) {
        if (strcmp(text, "pause") == 0) tideover_pause();
        if (strcmp(text, "resume") == 0) tideover_resume();
        if (strcmp(text, "network") == 0) tideover_network_changed(NULL);
        if (strcmp(text, "url") == 0) strcpy(text, url);
        if (strcmp(text, "log") == 0) tideover_read_log(text, sizeof text);
        if (strcmp(text, "status") == 0) {
            static const char *const states[] = {"Direct", "Idle", "Connecting", "Udp", "Tcp"};
            uint32_t microseconds;
            int state = tideover_link_status(url, &microseconds);
            snprintf(text, sizeof text, "%s %s", states[state], microseconds > 0 ? "measured" : "unmeasured");
        }
        send_frame(server, TEXT, text);
    }
    send_frame(server, TEXT, "save");
    send_frame(server, CLOSE, "");
    tideover_shutdown();
    return 0;
}
