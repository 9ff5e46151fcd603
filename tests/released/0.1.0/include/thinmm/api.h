/* Linkage and compiler attributes shared by the public headers. */
#ifndef THINMM_API_H
#define THINMM_API_H

#if defined(__GNUC__)
#define TMM_API __attribute__((visibility("default")))
#define TMM_NODISCARD __attribute__((warn_unused_result))
#else
#define TMM_API
#define TMM_NODISCARD
#endif

#ifdef __cplusplus
#define TMM_BEGIN_DECLS extern "C" {
#define TMM_END_DECLS }
#else
#define TMM_BEGIN_DECLS
#define TMM_END_DECLS
#endif

#endif
