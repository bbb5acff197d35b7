/* The way into ONNX Runtime from Python. The runtime hands its C API to a library of custom
 * operators, and there CreateEnv() gives the environment that Python's sessions have. */
#include "glue.h"

#include <string.h>

#define ORT_VERSION 17
#define PLACE_OF_CREATE_ENV 3
#define ORT_LOGGING_LEVEL_WARNING 2

/* OrtApiBase */
typedef struct api_base {
    const struct OrtApi *(*get_api)(uint32_t version);
} api_base;

static const struct OrtApi *api;

BERTH_API void *RegisterCustomOps(void *options, const api_base *base);

void *RegisterCustomOps(void *options, const api_base *base)
{
    (void)options;
    api = base->get_api(ORT_VERSION);
    return NULL;
}

berth_status berth_python_serve_onnxruntime(berth_manager *manager)
{
    static berth_onnxruntime *adapter;
    void *(*create_env)(int level, const char *name, struct OrtEnv **out) = NULL;
    struct OrtEnv *env = NULL;
    if (api != NULL) {
        memcpy(&create_env, (const char *)api + PLACE_OF_CREATE_ENV * sizeof(create_env),
               sizeof(create_env));
    }
    if (create_env == NULL || create_env(ORT_LOGGING_LEVEL_WARNING, "berth", &env) != NULL) {
        return berth_fail(BERTH_ERR_UNSUPPORTED,
                          "berth.onnxruntime needs ONNX Runtime 1.23 or later");
    }
    return berth_onnxruntime_register(manager, api, env, &adapter);
}
