// Prints the seconds that the host takes to open a file, to append a line to one, and to read the clock.
#include <chrono>
#include <cstdio>
#include <fcntl.h>
#include <sys/time.h>
#include <unistd.h>

__global__ void nothing() {}

template <typename Call> static void time_of(Call call) {
    const int CALLS = 20000;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < CALLS; i++) call();
    printf("%g\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / CALLS);
}

int main(int, char **argv) {
    nothing<<<1, 1>>>();
    const int file = open(argv[1], O_WRONLY | O_CREAT | O_APPEND, 0600);
    timeval now;
    time_of([&] { close(open(argv[1], O_RDONLY)); });
    time_of([&] { return write(file, "a line\n", 7); });
    time_of([&] { gettimeofday(&now, nullptr); });
}
