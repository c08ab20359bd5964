// The runtime's streams, events and graphs. As in CUDA, a wait during a capture fails, and invalidates the capture.
#include "gpu.h"

struct CUevent_st {};

struct CUgraph_st {
  size_t nodes;
};

struct CUgraphExec_st {};

using namespace mock;

namespace {

CUstream_st default_streams[device_count] = {{0}, {1}};
thread_local cudaStream_t capturing_stream = nullptr;
std::atomic<unsigned long long> captures = 0;

CUstream_st& resolve(cudaStream_t stream) {
  bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? default_streams[current_device] : *stream;
}

cudaError_t wait_for(cudaStream_t stream) {
  if (resolve(stream).capture == cudaStreamCaptureStatusNone) return cudaSuccess;
  stream->capture = cudaStreamCaptureStatusInvalidated;
  return fail(cudaErrorStreamCaptureUnsupported);
}

}  // namespace

cudaError_t mock::enqueue(cudaStream_t handle) {
  activate(current_device);
  auto& stream = resolve(handle);
  if (stream.capture == cudaStreamCaptureStatusInvalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (stream.capture == cudaStreamCaptureStatusActive)
    stream.captured_nodes++;
  else
    stream.operations++;
  return cudaSuccess;
}

cudaError_t mock::launch(cudaStream_t stream, dim3 grid, dim3 block, size_t shared_memory) {
  auto fits = [](size_t count, cudaDeviceAttr limit) { return count > 0 && count <= size_t(attribute(limit)); };
  bool is_valid = fits(grid.x, cudaDevAttrMaxGridDimX) && fits(grid.y, cudaDevAttrMaxGridDimY) &&
                  fits(grid.z, cudaDevAttrMaxGridDimZ) &&
                  fits(block.x * block.y * block.z, cudaDevAttrMaxThreadsPerBlock) &&
                  shared_memory <= largest_shared_memory;
  if (!is_valid) return fail(cudaErrorInvalidValue);
  if (resolve(stream).device != current_device) return fail(cudaErrorInvalidResourceHandle);
  return enqueue(stream);
}

extern "C" {

// For tests: how many launches, copies and replays a stream has been given.
long mock_operations(cudaStream_t stream) { return resolve(stream).operations; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st{current_device};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }

cudaError_t cudaDeviceSynchronize() { return wait_for(capturing_stream); }

cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for(capturing_stream); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

// Long, so that a benchmark which fills a budget of the device's time makes few launches.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 50;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (&resolve(stream) != stream) return fail(cudaErrorStreamCaptureUnsupported);
  stream->capture = cudaStreamCaptureStatusActive;
  stream->capture_id = ++captures;
  stream->captured_nodes = 0;
  capturing_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  bool is_valid = stream->capture == cudaStreamCaptureStatusActive;
  stream->capture = cudaStreamCaptureStatusNone;
  capturing_stream = nullptr;
  *graph = is_valid ? new CUgraph_st{stream->captured_nodes} : nullptr;
  return is_valid ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = resolve(stream).capture;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  static CUgraph_st unfinished;
  *status = resolve(stream).capture;
  if (id) *id = resolve(stream).capture_id;
  if (graph) *graph = &unfinished;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  *executable = new CUgraphExec_st;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return enqueue(stream); }
}
