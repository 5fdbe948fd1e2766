// Preloaded, it prints the path of every file and folder that the process has flushed to disk.
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    char link[64], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    int length = readlink(link, path, sizeof path), result = syscall(SYS_fsync, descriptor);
    if (result == 0 && length > 0) dprintf(STDOUT_FILENO, "%.*s\n", length, path);
    return result;
}
