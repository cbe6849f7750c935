/* Skips so many bytes of its input, and copies the rest out through a buffer at some offset. Then it
 * prints a line, and with a third argument ends without flushing that. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static _Alignas(8) char buffer[128];
    char *start = buffer + atoi(argv[2]);
    if (read(0, buffer, atoi(argv[1])) < 0) return 1;
    ssize_t count = read(0, start, 100);
    if (count < 0 || write(1, start, count) != count) return 1;
    puts("end");
    if (argc > 3) _Exit(0);
    return 0;
}
