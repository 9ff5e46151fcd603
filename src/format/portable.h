/* Marks a function in a header that both C and device code call. */
#ifndef TMM_FORMAT_PORTABLE_H
#define TMM_FORMAT_PORTABLE_H

#ifdef __CUDACC__
#define TMM_PORTABLE __host__ __device__ inline
#else
#define TMM_PORTABLE static inline
#endif

#endif
