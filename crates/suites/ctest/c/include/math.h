/* Errors are reported in `errno`, and there are no floating-point exceptions. */
#include_next <math.h>

#undef math_errhandling
#define math_errhandling MATH_ERRNO
