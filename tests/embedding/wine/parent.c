/* Starts an edge as a desktop game would, and exits without stopping it. It fails if the edge ends first. */
#include <stdio.h>
#include <windows.h>

int main(void) {
    char command[128];
    snprintf(command, sizeof command, "tideover.exe edge ws://127.0.0.1:1/play --parent %lu", GetCurrentProcessId());
    STARTUPINFOA startup = {.cb = sizeof startup};
    PROCESS_INFORMATION edge;
    if (!CreateProcessA(NULL, command, NULL, NULL, TRUE, 0, NULL, NULL, &startup, &edge)) return 1;
    return WaitForSingleObject(edge.hProcess, 10000) == WAIT_TIMEOUT ? 0 : 1;
}
