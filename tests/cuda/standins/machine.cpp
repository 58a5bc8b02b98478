/* Cards and errors. docs/testing.md lists the variables that describe the machine. */
#include "machine.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>
#include <vector>

namespace standin
{

const char *running = "";

namespace
{

size_t setting(const char *name, size_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoull(text, nullptr, 10) : otherwise;
}

struct host_thread {
    card *context; /* none until a card is set */
    cudaError_t last_error;
};

struct machine {
    bool has_driver = setting("STANDIN_DRIVER", 1) != 0;
    std::vector<card> cards{setting("STANDIN_CARDS", 1),
                            card{setting("STANDIN_MEMORY_MIB", 2048) << 20, 0, 0}};
    size_t capability = setting("STANDIN_CAPABILITY", 80);
    size_t failing_call = setting("STANDIN_FAIL_AT", SIZE_MAX);
    std::minstd_rand random{setting("STANDIN_SEED", 1)};
    size_t calls = 0;
    std::map<std::thread::id, host_thread> threads;
    std::recursive_mutex mutex;
};

machine &the_machine()
{
    static machine &made = *new machine; /* never destroyed, so that exit may call in any order */
    return made;
}

host_thread &caller()
{
    return the_machine().threads[std::this_thread::get_id()];
}

/* Appends one line of JSON, so that ranks can share the file. */
__attribute__((destructor)) void write_report()
{
    const char *path = getenv("STANDIN_REPORT");
    FILE *file = path ? fopen(path, "a") : nullptr;
    if (!file)
        return;
    fprintf(file, "{\"calls\": %zu, \"has_context\": %s, \"cards\": [", the_machine().calls,
            caller().context ? "true" : "false");
    const char *separator = "";
    for (const card &each : the_machine().cards) {
        fprintf(file, "%s{\"peak_bytes\": %zu, \"leaked_bytes\": %zu}", separator, each.peak_bytes,
                each.used_bytes);
        separator = ", ";
    }
    fputs("]}\n", file);
    fclose(file);
}

/* A fault on the device spoils the context, so every later call returns it too. */
cudaError_t lasting_error()
{
    const machine &m = the_machine();
    if (!m.has_driver)
        return cudaErrorInsufficientDriver;
    if (m.cards.empty())
        return cudaErrorNoDevice;
    return m.calls >= m.failing_call ? cudaErrorIllegalAddress : cudaSuccess;
}

bool exists(int device)
{
    return device >= 0 && size_t(device) < the_machine().cards.size();
}

int cuCtxGetCurrent(void **context)
{
    const std::lock_guard lock(the_machine().mutex);
    *context = caller().context;
    return 0;
}

int cuCtxSetCurrent(void *context)
{
    const std::lock_guard lock(the_machine().mutex);
    caller().context = static_cast<card *>(context);
    return 0;
}

} // namespace

void broken(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "CUDA rule broken in %s: ", running);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

api_call::api_call(const char *name) : lock(the_machine().mutex)
{
    running = name;
    the_machine().calls++;
    error = lasting_error();
}

cudaError_t fail(cudaError_t error)
{
    caller().last_error = error;
    return error;
}

int current_device()
{
    const card *context = caller().context;
    return context ? int(context - the_machine().cards.data()) : 0;
}

card &card_of(int device)
{
    return the_machine().cards.at(size_t(device));
}

unsigned choose(unsigned count)
{
    return unsigned(the_machine().random() >> 8) % count;
}

} // namespace standin

using namespace standin;

cudaError_t cudaGetLastError()
{
    const api_call call(__func__);
    const cudaError_t last = std::exchange(caller().last_error, cudaSuccess);
    return call.error ? call.error : last;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "the stand-in card is out of memory";
    case cudaErrorInsufficientDriver: return "the stand-in machine has no driver";
    case cudaErrorNoDevice: return "the stand-in machine has no card";
    case cudaErrorInvalidDevice: return "the stand-in machine has no such card";
    case cudaErrorIllegalAddress: return "an injected fault";
    default: return "an error that the stand-ins never return";
    }
}

const char *cudaGetErrorName(cudaError_t error)
{
    switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInsufficientDriver: return "cudaErrorInsufficientDriver";
    case cudaErrorNoDevice: return "cudaErrorNoDevice";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorIllegalAddress: return "cudaErrorIllegalAddress";
    default: return "cudaErrorUnknown";
    }
}

/* It works without a driver. */
cudaError_t cudaDriverGetVersion(int *version)
{
    *version = the_machine().has_driver ? CUDART_VERSION : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned,
                                             unsigned long long, std::nullptr_t)
{
    const api_call call(__func__);
    if (call.error)
        return call.error;
    *function = nullptr;
    if (strcmp(symbol, "cuCtxGetCurrent") == 0)
        *function = reinterpret_cast<void *>(cuCtxGetCurrent);
    if (strcmp(symbol, "cuCtxSetCurrent") == 0)
        *function = reinterpret_cast<void *>(cuCtxSetCurrent);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    const api_call call(__func__);
    if (!call.error)
        *count = int(the_machine().cards.size());
    return call.error;
}

cudaError_t cudaSetDevice(int device)
{
    const api_call call(__func__);
    if (call.error)
        return call.error;
    if (!exists(device))
        return fail(cudaErrorInvalidDevice);
    caller().context = &card_of(device);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    const api_call call(__func__);
    if (!call.error)
        *device = current_device();
    return call.error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device)
{
    const api_call call(__func__);
    if (call.error)
        return call.error;
    if (!exists(device))
        return fail(cudaErrorInvalidDevice);
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "Stand-in card");
    properties->totalGlobalMem = card_of(device).memory_bytes;
    properties->major = int(the_machine().capability / 10);
    properties->minor = int(the_machine().capability % 10);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    const api_call call(__func__);
    if (call.error)
        return call.error;
    const card &own = card_of(current_device());
    *free = own.memory_bytes - own.used_bytes;
    *total = own.memory_bytes;
    return cudaSuccess;
}
