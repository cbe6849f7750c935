/* Skips so many bytes of its input, and copies the rest out through a buffer at some offset. Then it
 * prints a line, which a third argument keeps from getting out: by `_Exit`, or by `close`. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Firmware may have its own. Nothing here calls it. */
int setvbuf(FILE *file, char *buffer, int mode, size_t size) { abort(); }

int main(int argc, char **argv) {
    static _Alignas(8) char buffer[128];
    char *start = buffer + atoi(argv[2]);
    if (read(0, buffer, atoi(argv[1])) < 0) return 1;
    ssize_t count = read(0, start, 100);
    if (count < 0 || write(1, start, count) != count) return 1;
    puts("end");
    if (argc > 3 && argv[3][0] == '_') _Exit(0);
    if (argc > 3) return close(1) || close(1) != -1 || write(1, "x", 1) != -1 || close(0) || read(0, start, 1) != -1;
    return 0;
}
