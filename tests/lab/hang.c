/* Makes one folder hang for one process, as a network mount does whose server is gone.
 *   cc -O2 -shared -fPIC -o hang.so hang.c -ldl
 *   LD_PRELOAD=$PWD/hang.so HUNG_FOLDER=/mnt/shared PROGRAM
 * Only making a folder inside it hangs. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int mkdir(const char *path, mode_t mode) {
  const char *hung = getenv("HUNG_FOLDER");
  while (hung && strncmp(path, hung, strlen(hung)) == 0) pause();
  int (*real)(const char *, mode_t) = dlsym(RTLD_NEXT, "mkdir");
  return real(path, mode);
}
