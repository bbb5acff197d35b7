/* berth/onnxruntime.h: a manager on the host as ONNX Runtime's allocator for the CPU.
 *
 * Berth needs neither the runtime's header nor its library: it calls the runtime through the table
 * that the caller gives, which may be of any version from 17 on. The runtime's own errors are
 * BERTH_ERR_DEVICE, with its message. A request that the manager refuses fails the run with
 * std::bad_alloc, as under the runtime's own allocator. As there, the run may hang instead if the
 * request came from one of the runtime's worker threads. */
#ifndef BERTH_ONNXRUNTIME_H
#define BERTH_ONNXRUNTIME_H
#include <berth/manager.h>
BERTH_BEGIN_DECLS

struct OrtApi;
struct OrtEnv;
struct OrtSessionOptions;

typedef struct berth_onnxruntime berth_onnxruntime;

/* The manager and the environment must outlive the adapter. Give an environment no other allocator
 * for the CPU: the runtime lets a later one replace the adapter. */
BERTH_API berth_status berth_onnxruntime_register(berth_manager *manager, const struct OrtApi *api,
                                                  struct OrtEnv *env, berth_onnxruntime **out);

/* Sessions that are made with these options allocate from the manager. Their memory patterns are
 * off, so that Berth sees each tensor. They have no arena on the CPU, so a run that asks to shrink
 * that arena fails. */
BERTH_API berth_status berth_onnxruntime_configure(const berth_onnxruntime *adapter,
                                                   struct OrtSessionOptions *options);

/* Those sessions, and the values that they gave, must be released first. NULL is ignored. */
BERTH_API berth_status berth_onnxruntime_unregister(berth_onnxruntime *adapter);

BERTH_END_DECLS
#endif
