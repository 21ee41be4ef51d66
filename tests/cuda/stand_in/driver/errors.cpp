// The names and descriptions of the errors that the stand-in returns. These work before cuInit.
#include "entry.h"

namespace stand_in {
namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define NAMED(code) code, #code
constexpr ErrorText kErrors[] = {
    {NAMED(CUDA_SUCCESS), "no error"},
    {NAMED(CUDA_ERROR_INVALID_VALUE), "invalid argument"},
    {NAMED(CUDA_ERROR_OUT_OF_MEMORY), "out of memory"},
    {NAMED(CUDA_ERROR_NOT_INITIALIZED), "initialization error"},
    {NAMED(CUDA_ERROR_DEINITIALIZED), "driver shutting down"},
    {NAMED(CUDA_ERROR_NO_DEVICE), "no CUDA-capable device is detected"},
    {NAMED(CUDA_ERROR_INVALID_DEVICE), "invalid device ordinal"},
    {NAMED(CUDA_ERROR_INVALID_CONTEXT), "invalid device context"},
    {NAMED(CUDA_ERROR_OPERATING_SYSTEM), "OS call failed or operation not supported on this OS"},
    {NAMED(CUDA_ERROR_INVALID_HANDLE), "invalid resource handle"},
    {NAMED(CUDA_ERROR_ILLEGAL_STATE), "the operation cannot be performed in the present state"},
    {NAMED(CUDA_ERROR_NOT_READY), "device not ready"},
    {NAMED(CUDA_ERROR_NOT_SUPPORTED), "operation not supported"},
    {NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED), "operation not permitted when stream is capturing"},
    {NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED), "operation failed due to a previous error during capture"},
    {NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION), "dependency created on uncaptured work in another stream"},
    {NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT), "the legacy stream would depend on a capturing stream"},
    {NAMED(CUDA_ERROR_CAPTURED_EVENT), "the event was last recorded in a capturing stream"},
    {NAMED(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD), "another thread began the capture"},
};
#undef NAMED

CUresult look_up(CUresult code, const char* ErrorText::*part, const char** text) {
  *text = nullptr;
  for (const auto& error : kErrors) {
    if (error.code == code) *text = error.*part;
  }
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** str) { return look_up(error, &ErrorText::name, str); }

CUresult cuGetErrorString(CUresult error, const char** str) {
  return look_up(error, &ErrorText::description, str);
}

}  // extern "C"
}  // namespace stand_in
