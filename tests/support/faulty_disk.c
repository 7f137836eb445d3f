/* Preloaded into a daemon, this makes a file system fail on demand. Reading NAME blocks while
 * $FAULTS/NAME.hang exists, and fails while $FAULTS/NAME.eio does. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static int has_fault(const char *path, const char *kind) {
  char flag[8192];
  if (!strstr(path, "/runs/")) return 0;
  snprintf(flag, sizeof flag, "%s%s.%s", getenv("FAULTS"), strrchr(path, '/'), kind);
  return access(flag, F_OK) == 0;
}

/* Reading a FIFO blocks without using the CPU, as a dead mount does. */
static int fails(const char *path) {
  char flag[8192], byte;
  while (has_fault(path, "hang")) {
    snprintf(flag, sizeof flag, "%s%s.hang", getenv("FAULTS"), strrchr(path, '/'));
    FILE *fifo = fopen(flag, "r+");
    if (fifo) {
      if (fread(&byte, 1, 1, fifo)) {}
      fclose(fifo);
    }
  }
  return has_fault(path, "eio") && (errno = EIO);
}

static int fd_fails(int fd) {
  char link[64], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && fails(path);
}

ssize_t pread64(int fd, void *buffer, size_t size, off64_t offset) {
  return fd_fails(fd) ? -1 : syscall(SYS_pread64, fd, buffer, size, offset);
}

ssize_t preadv64v2(int fd, const struct iovec *parts, int count, off64_t offset, int flags) {
  return fd_fails(fd) ? -1 : syscall(SYS_preadv2, fd, parts, count, offset, 0L, flags);
}

DIR *fdopendir(int fd) {
  DIR *(*real)(int) = dlsym(RTLD_NEXT, "fdopendir");
  return fd_fails(fd) ? NULL : real(fd);
}

DIR *opendir(const char *path) {
  DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
  DIR *directory = real(path);
  return directory && fails(path) ? NULL : directory;
}
