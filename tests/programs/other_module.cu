// The kernels that shared_variable.cu uses on its variable.
__global__ void add_stored(int **slot, int amount) { **slot += amount; }
__global__ void add_before(int *end, int amount) { end[-1] += amount; }

void add_twice(int **slot, int *end, int amount) {
    add_stored<<<1, 1>>>(slot, amount);
    add_before<<<1, 1>>>(end, amount);
}
