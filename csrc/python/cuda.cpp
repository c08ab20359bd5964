// The classes that `pycompile.runtime.gpu.launcher` builds on.
#include "cuda.h"

#include "python.h"
#include "tensor.h"

namespace pycompile {

void launch_on_current_stream(const CudaFunction& function, int64_t programs, std::span<const int64_t> arguments) {
  void* stream = current_cuda_stream(function.device());
  py::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
  function.launch(programs, arguments, stream);
}

namespace {

py::bytes addresses(const py::sequence& values, const py::tuple& positions) {
  std::vector<const char*> found;
  found.reserve(positions.size());
  for (py::handle position : positions) {
    const py::object value = values[PyLong_AsSize_t(position.ptr())];
    if (!Tensor::is_tensor(value.ptr())) throw py::type_error("only a tensor has an address");
    found.push_back(Tensor(value.ptr()).data());
  }
  return {reinterpret_cast<const char*>(found.data()), found.size() * sizeof(char*)};
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("addresses", addresses, "Where the tensors at these positions start, as one value to compare or hash.");
  py::class_<CudaFunction>(module, "CudaFunction")
      .def(py::init<int32_t, const std::string&, const std::string&, uint32_t, uint32_t, bool>(),
           py::call_guard<py::gil_scoped_release>(), "Takes the device's index, and the fields of a `Cubin`.")
      .def("launch", [](const CudaFunction& function, int64_t programs, const std::vector<int64_t>& arguments) {
        launch_on_current_stream(function, programs, arguments);
      });
  py::class_<CudaKernel>(module, "CudaKernel")
      .def(py::init<std::vector<int64_t>, int64_t>())
      .def(
          "install",
          [](CudaKernel& kernel, bool is_aligned, bool is_wide, const CudaFunction& function, size_t configuration) {
            kernel[{is_aligned, is_wide}] = {function, configuration};
          },
          "Has plans launch this function for the variant, where they would call the method `missed`.");
}

}  // namespace pycompile
