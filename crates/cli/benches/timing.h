#pragma once
#include <algorithm>
#include <chrono>

#include "../../../examples/common.h"

// In seconds by the wall clock, up to the end of a wait for the device. The first run doesn't count.
// At least five follow, and more for 50 ms.
template <typename Work> double median_time(Work work) {
    std::vector<double> times;
    double total = 0;
    for (int run = 0; times.size() < 5 || (total < 0.05 && times.size() < 101); ++run) {
        const auto start = std::chrono::steady_clock::now();
        work();
        CHECK(cudaGetLastError());
        CHECK(cudaDeviceSynchronize());
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        if (run > 0) times.push_back(took.count()), total += took.count();
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}
