// cuDNN: it offers one engine for each convolution and attention, needs no workspace, and lays out an RNN's weights.
#include <cudnn.h>

#include <algorithm>
#include <vector>

struct cudnnContext {
  cudaStream_t stream;
};

struct cudnnTensorStruct {
  cudnnDataType_t type;
  std::vector<int> sizes;
};

// Without projections. Each layer and direction holds its gates' matrices, for the input and then the state, and then
// their biases.
struct cudnnRNNStruct {
  cudnnDataType_t type;
  int gates, directions, inputs, hidden, layers;

  size_t element_bytes() const { return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2; }

  int columns(int layer, int matrix) const {
    if (matrix >= gates) return hidden;
    return layer < directions ? inputs : directions * hidden;
  }

  // In elements. A layer's biases start where a matrix after its last one would.
  size_t offset(int layer, int matrix) const {
    size_t total = layer ? offset(layer - 1, 2 * gates) + 2 * gates * hidden : 0;
    for (int earlier = 0; earlier < matrix; earlier++) total += size_t(hidden) * columns(layer, earlier);
    return total;
  }
};

namespace {

constexpr size_t scratch_bytes = 1024;

template <class T>
cudnnStatus_t answer(T* result, std::type_identity_t<T> value) {
  if (result) *result = value;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* value) {
  return answer(value, which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL);
}

const char* cudnnGetErrorString(cudnnStatus_t) { return "an error in the mock of cuDNN"; }

void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return answer(handle, new cudnnContext{}); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { return answer(&handle->stream, stream); }

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) { return answer(stream, handle->stream); }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  static char any;
  return answer(descriptor, &any);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t* count, void* values) {
  if (wanted == 1 && type == CUDNN_TYPE_INT32) answer(static_cast<int32_t*>(values), 0);
  if (wanted == 1 && type == CUDNN_TYPE_INT64)
    answer(static_cast<int64_t*>(values), name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
  return answer(count, name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                       cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                       cudnnTensorDescriptor_t,
                                                                       cudnnActivationDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
                                                                size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) { return answer(bytes, scratch_bytes); }

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return answer(tensor, new cudnnTensorStruct{});
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  delete tensor;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int, cudnnDataType_t* type, int* rank,
                                         int* sizes, int*) {
  std::ranges::copy(tensor->sizes, sizes);
  *type = tensor->type;
  return answer(rank, tensor->sizes.size());
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* rnn) { return answer(rnn, new cudnnRNNStruct{}); }

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t, int32_t inputs,
                                       int32_t hidden, int32_t projected, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t) {
  if (projected && projected != hidden) return CUDNN_STATUS_NOT_SUPPORTED;
  int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  return answer(rnn, {type, gates, direction == CUDNN_BIDIRECTIONAL ? 2 : 1, inputs, hidden, layers});
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* bytes) {
  return answer(bytes, rnn->element_bytes() * rnn->offset(rnn->layers * rnn->directions, 0));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t layer, size_t,
                                      const void* weights, int32_t index, cudnnTensorDescriptor_t matrix,
                                      void** matrix_address, cudnnTensorDescriptor_t bias, void** bias_address) {
  auto at = [&](size_t offset) {
    return static_cast<char*>(const_cast<void*>(weights)) + offset * rnn->element_bytes();
  };
  answer(matrix, {rnn->type, {1, rnn->hidden, rnn->columns(layer, index)}});
  answer(matrix_address, at(rnn->offset(layer, index)));
  answer(bias, {rnn->type, {1, rnn->hidden, 1}});
  return answer(bias_address, at(rnn->offset(layer, 2 * rnn->gates) + index * rnn->hidden));
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace, size_t* reserve) {
  answer(reserve, scratch_bytes);
  return answer(workspace, scratch_bytes);
}
}
