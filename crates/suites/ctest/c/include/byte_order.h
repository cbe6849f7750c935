/* The end of each header that defines the byte order on Linux, and not in wasi-libc. */
#include <bits/alltypes.h>

#if (defined _BSD_SOURCE || defined _GNU_SOURCE) && !defined BYTE_ORDER
#undef BIG_ENDIAN
#undef LITTLE_ENDIAN
#undef PDP_ENDIAN
#define __PDP_ENDIAN 3412
#define BIG_ENDIAN __BIG_ENDIAN
#define LITTLE_ENDIAN __LITTLE_ENDIAN
#define PDP_ENDIAN __PDP_ENDIAN
#define BYTE_ORDER __BYTE_ORDER
#endif
