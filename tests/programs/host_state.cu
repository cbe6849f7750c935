// host_state HABIT [COMMAND]: four steps on the device, between which the host keeps state that a restart must get right.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <fcntl.h>
#include <fstream>
#include <random>
#include <string>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>
#include <thread>
#include <unistd.h>
#include <vector>

const int STEPS = 4;

__host__ __device__ unsigned next(unsigned x) { return x * 1664525u + 1013904223u; }

__global__ void step(unsigned *state) { *state = next(*state); }

__global__ void say(unsigned *state) { printf("kernel %u\n", *state = next(*state)); }

struct Item {
    int *value, *neighbour;
};

__global__ void link(Item *items, int newest) { items[newest].neighbour = items[newest].value + 1; }

static unsigned *state_with(unsigned seed) {
    unsigned *state;
    cudaMalloc(&state, sizeof seed);
    cudaMemcpy(state, &seed, sizeof seed, cudaMemcpyHostToDevice);
    return state;
}

static unsigned fetch(unsigned *state) {
    unsigned value;
    cudaMemcpy(&value, state, sizeof value, cudaMemcpyDeviceToHost);
    return value;
}

// COMMAND runs after each step, with its number in $1.
static void files(const char *command) {
    std::fstream counter("counter");
    unsigned seed = 0;
    counter >> seed;
    unsigned *state = state_with(seed);
    char *mapped = (char *)mmap(nullptr, 4, PROT_READ | PROT_WRITE, MAP_SHARED, open("mapped", O_RDWR), 0);
    std::ofstream buffered("buffered", std::ios::app);
    for (int i = 0; i < STEPS; i++) {
        say<<<1, 1>>>(state);
        printf("before the wait\n");
        unsigned value = fetch(state);
        printf("step %d\n", i);
        counter.clear();
        counter.seekp(0) << value << std::endl;
        buffered << value << "\n";
        mapped[i]++;
        fflush(stdout);
        if (system(("set -- " + std::to_string(i) + "; " + command).c_str())) exit(1);
    }
}

static unsigned from_every_source() {
    using namespace std::chrono;
    unsigned parts[4];
    timeval now;
    gettimeofday(&now, nullptr);
    FILE *file = fopen("/dev/urandom", "r");
    if (getrandom(&parts[0], 4, 0) + fread(&parts[1], 1, 4, file) + read(fileno(file), &parts[2], 4) != 12) exit(1);
    std::thread([&] { parts[3] = steady_clock::now().time_since_epoch().count(); }).join();
    rusage usage;
    tms ticks;
    timespec of_thread;
    getrusage(RUSAGE_SELF, &usage), clock_gettime(CLOCK_THREAD_CPUTIME_ID, &of_thread);
    parts[0] += usage.ru_utime.tv_usec + usage.ru_stime.tv_usec + usage.ru_minflt + times(&ticks) + of_thread.tv_nsec;
    return parts[0] + parts[1] + parts[2] + parts[3] + now.tv_usec + time(nullptr) + clock() + getpid() + std::random_device()();
}

// Each step takes a new seed, and a wait must last as long in a restart.
static void seeds() {
    unsigned wanted = 0, *state = state_with(0), *seed = state_with(0);
    cudaEvent_t events[2];
    for (cudaEvent_t &event : events) cudaEventCreate(&event);
    for (int i = 0; i < STEPS; i++) {
        std::mutex mutex;
        std::unique_lock<std::mutex> lock(mutex);
        std::condition_variable is_done;
        std::thread worker([&] { usleep(10000), std::lock_guard<std::mutex>{mutex}, is_done.notify_one(); });
        if (is_done.wait_for(lock, std::chrono::seconds(2)) == std::cv_status::timeout) exit(1);
        lock.unlock(), worker.join();
        float milliseconds;
        cudaEventRecord(events[0]), step<<<1, 1>>>(state), cudaEventRecord(events[1]), cudaEventSynchronize(events[1]);
        cudaEventElapsedTime(&milliseconds, events[0], events[1]);
        unsigned value = from_every_source() + unsigned(milliseconds * 1e6);
        cudaMemcpy(seed, &value, sizeof value, cudaMemcpyHostToDevice);
        printf("seed %u\n", value);
        wanted = next(wanted);
    }
    bool knows_itself = std::ifstream("/proc/" + std::to_string(getpid()) + "/status").good();
    puts(fetch(state) == wanted && knows_itself ? "right" : "wrong");
}

// $PADDING moves the heap, as the driver's allocations do.
static void pointers(bool is_managed) {
    void *volatile padding = malloc(1 + atoi(getenv("PADDING") ?: "0"));
    int *values = new int[2 * STEPS], total = 0;
    Item *items, copies[STEPS];
    if (is_managed) cudaMallocManaged(&items, sizeof copies);
    else cudaMalloc(&items, sizeof copies);
    for (int i = 0; i < STEPS; i++) {
        values[2 * i] = i + 1, values[2 * i + 1] = 10;
        Item item = {&values[2 * i], nullptr};
        if (is_managed) items[i] = item;
        else cudaMemcpy(&items[i], &item, sizeof item, cudaMemcpyHostToDevice);
        link<<<1, 1>>>(items, i);
        cudaMemcpy(copies, items, sizeof copies, cudaMemcpyDefault);
        for (int j = 0; j <= i; j++)
            if (copies[j].value == &values[2 * j]) total += *copies[j].value + *copies[j].neighbour;
    }
    printf("total %d\n", total);
    free(padding);
}

static void pool() {
    unsigned *state;
    cudaMallocAsync(&state, sizeof *state, 0);
    cudaMemset(state, 0, sizeof *state);
    step<<<1, 1>>>(state);
    cudaDeviceReset();
    if (system("[ -z $STOP ] || { kill $PPID; sleep 30; }") == -1) exit(1);
    printf("%u\n", fetch(state));
}

static void racing_threads() {
    std::vector<std::thread> threads;
    for (unsigned *state : {state_with(1), state_with(2), state_with(3)})
        threads.emplace_back([=] {
            for (int i = 0; i < 200; i++) step<<<1, 1>>>(state), fetch(state);
        });
    for (std::thread &thread : threads) thread.join();
}

int main(int, char **argv) {
    const std::string habit = argv[1];
    if (habit == "files") files(argv[2]);
    if (habit == "seeds") seeds();
    if (habit == "pointers" || habit == "managed_pointers") pointers(habit != "pointers");
    if (habit == "pool") pool();
    if (habit == "racing_threads") racing_threads();
    if (habit == "unlogged_seed") {
        std::string text;
        std::ifstream("/proc/sys/kernel/random/uuid") >> text;
        step<<<1, 1>>>(state_with(std::hash<std::string>()(text)));
    }
}
