/* Makes a disk hang for one process, as a network mount does whose server is gone.
 *   cc -O2 -shared -fPIC -o hang.so hang.c -ldl
 *   LD_PRELOAD=$PWD/hang.so HUNG_FOLDER=/mnt/shared PROGRAM    # making a folder inside it hangs
 *   LD_PRELOAD=$PWD/hang.so HUNG_FLUSHES=1 PROGRAM             # every flush hangs */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int mkdir(const char *path, mode_t mode) {
  const char *hung = getenv("HUNG_FOLDER");
  while (hung && strncmp(path, hung, strlen(hung)) == 0) pause();
  int (*real)(const char *, mode_t) = dlsym(RTLD_NEXT, "mkdir");
  return real(path, mode);
}

int fsync(int descriptor) {
  while (getenv("HUNG_FLUSHES")) pause();
  return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) { return fsync(descriptor); }
