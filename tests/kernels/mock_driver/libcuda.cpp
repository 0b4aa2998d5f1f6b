// A libcuda.so.1 with two cards that runs nothing, and prints each call that matters as a line of JSON.
// It keeps the real one's rules on contexts and alignment. MOCK_STATUS_<function> makes that function fail.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {
constexpr int INVALID_VALUE = 1, INVALID_CONTEXT = 201, FIRST_CONTEXT = 0xC0;

struct Attribute { int id; alignas(8) unsigned value[16]; };
struct Config {
  unsigned grid[3], block[3], smem_bytes;
  intptr_t stream;
  Attribute* attributes;
  unsigned count;
};

thread_local std::vector<intptr_t> contexts;
thread_local int capture_mode;

template <class T> std::string list(const T* values, unsigned count) {
  std::string text;
  for (unsigned i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(values[i]);
  return "[" + text + "]";
}

std::string describe(const Config& config) {
  std::string attributes;
  for (unsigned i = 0; i < config.count; ++i) {
    const Attribute& it = config.attributes[i];
    attributes += (i ? ",\"" : "\"") + std::to_string(it.id) + "\":" + list(it.value, it.id == 4 ? 3 : 1);
  }
  return "\"grid\":" + list(config.grid, 3) + ",\"block\":" + list(config.block, 3) + ",\"smem\":" +
         std::to_string(config.smem_bytes) + ",\"stream\":" + std::to_string(config.stream) + ",\"attributes\":{" +
         attributes + "}";
}

int forced_status(const char* function) {
  const char* status = getenv((std::string("MOCK_STATUS_") + function).c_str());
  return status ? atoi(status) : 0;
}
}  // namespace

#define REPORT(format, ...)                                                                             \
  if (contexts.empty()) return INVALID_CONTEXT;                                                         \
  if (const int status = forced_status(__func__)) return status;                                        \
  printf("{\"call\":\"%s\",\"card\":%d," format "}\n", __func__, int(contexts.back() - FIRST_CONTEXT), __VA_ARGS__); \
  fflush(stdout)

extern "C" {
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (found) *found = !*function;
  return 0;
}

int cuInit(unsigned) { return forced_status(__func__); }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, index < 2 ? 0 : 101; }
int cuDeviceGetName(char* name, int, int device) { return sprintf(name, "Mock %d", device), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? 9 - device : attribute == 76 ? 6 * device : attribute == 16 ? 132 : 228 * 1024;
  return attribute == 75 || attribute == 76 || attribute == 16 || attribute == 81 ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = FIRST_CONTEXT + device, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = contexts.empty() ? 0 : contexts.back(), 0; }
int cuCtxPushCurrent(intptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent(intptr_t* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

int cuModuleLoadData(intptr_t* module, const char* image) {
  REPORT("\"format\":\"%.3s\",\"capture_mode\":%d", image + 1, capture_mode);
  return *module = 0xA0, 0;
}

int cuModuleGetFunction(char** function, intptr_t module, const char* name) {
  return *function = strdup(name), module == 0xA0 ? 0 : INVALID_VALUE;
}

int cuFuncSetAttribute(const char* function, int attribute, int value) {
  REPORT("\"function\":\"%s\",\"attribute\":%d,\"value\":%d", function, attribute, value);
  return 0;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const char* function, int threads, size_t smem_bytes) {
  REPORT("\"function\":\"%s\",\"threads\":%d,\"smem\":%zu", function, threads, smem_bytes);
  return *blocks = 2, 0;
}

int cuOccupancyMaxActiveClusters(int* clusters, const char* function, const Config* config) {
  REPORT("\"function\":\"%s\",%s", function, describe(*config).c_str());
  return *clusters = 30, 0;
}

int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, uint64_t address, const uint64_t* extents,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (uintptr_t(map) % 64 || address % 16) return INVALID_VALUE;
  REPORT("\"type\":%d,\"extents\":%s,\"strides\":%s,\"box\":%s,\"steps\":%s,\"modes\":[%d,%d,%d,%d]", type,
         list(extents, rank).c_str(), list(strides, rank - 1).c_str(), list(box, rank).c_str(),
         list(steps, rank).c_str(), interleave, swizzle, promotion, fill);
  for (int word = 0; word < 16; ++word) map[word] = word ? word : address;
  return 0;
}

int cuTensorMapReplaceAddress(uint64_t* map, uint64_t address) {
  if (uintptr_t(map) % 64 || address % 16) return INVALID_VALUE;
  REPORT("\"address\":%lu", address);
  return map[0] = address, 0;
}

int cuLaunchKernelEx(const Config* config, const char* function, uint64_t** parameters, void** extra) {
  if (extra) return INVALID_VALUE;
  REPORT("\"function\":\"%s\",%s,\"words\":%s,\"capture_mode\":%d", function, describe(*config).c_str(),
         list(parameters[0], 40).c_str(), capture_mode);
  return 0;
}
}
