// NVML, and the version of the driver.
#include "simulator.h"

enum { NVML_SUCCESS = 0, NVML_DRIVER_NOT_LOADED = 9 };

static const char* driver_version(void) {
  const char* chosen = getenv("SIM_DRIVER");
  if (chosen && *chosen) return chosen;
  if (!setting("SIM_OLD_DRIVER", 0)) return "580.65.06";
  return RUNTIME_VERSION >= 13000 ? "535.104.05" : "470.82.01";
}

// The newest CUDA that the driver supports, such as 12020 for 12.2.
int driver_cuda_version(void) {
  static const int BRANCHES[][2] = {{580, 13000}, {570, 12080}, {560, 12060}, {550, 12040},
                                    {535, 12020}, {525, 12000}, {0, 11040}};
  int branch = abs(atoi(driver_version())), row = 0;
  while (branch < BRANCHES[row][0]) row++;
  return BRANCHES[row][1];
}

int cuDriverGetVersion(int* version) {
  *version = driver_cuda_version();
  return 0;
}

int nvmlInit(void) {
  note("NVML init");
  return setting("SIM_NO_NVML", 0) ? NVML_DRIVER_NOT_LOADED : NVML_SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlShutdown(void) { return NVML_SUCCESS; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  snprintf(version, size, "%s", driver_version());
  return NVML_SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int* version) { return cuDriverGetVersion(version); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(int* count) {
  *count = setting("SIM_GPUS", 1);
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = (void*)(uintptr_t)(index + 1);
  return NVML_SUCCESS;
}

int nvmlDeviceGetName(void* device, char* name, unsigned size) {
  snprintf(name, size, "Simulated GPU");
  return NVML_SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
  int capability = setting("SIM_CAPABILITY", 86);
  *major = capability / 10;
  *minor = capability % 10;
  return NVML_SUCCESS;
}

// torch needs the rest to word an out-of-memory error.

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, void* processes) {
  *count = 0;
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(void) { return NVML_SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_SUCCESS; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_SUCCESS; }
