// Starts a kernel, which is prepared the first time on each device.
#pragma once

#include <atomic>

#include "cuda/runtime/runtime.h"

namespace tmm {

// `launch.kernel` is filled in here. The arguments must have the types of the kernel's parameters.
template <auto KERNEL, typename... Parameters>
tmm_status start_kernel(tmm_cuda_launch launch, const tmm_device_info &info, tmm_error *err,
                        const Parameters &...arguments) {
    static std::atomic<uint64_t> prepared_devices;
    const uint64_t device = uint64_t{1} << info.device.index;
    void (*const kernel)(Parameters...) = KERNEL;
    launch.kernel = reinterpret_cast<const void *>(kernel);
    if (!(prepared_devices.load() & device)) {
        TMM_TRY(tmm_cuda_prepare_kernel(launch.kernel, &info, err));
        prepared_devices |= device;
    }
    void *parameters[] = {const_cast<Parameters *>(&arguments)...};
    return tmm_cuda_start(&launch, parameters, &info, err);
}

} // namespace tmm
