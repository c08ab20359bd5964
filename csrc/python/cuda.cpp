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

void bind_cuda(py::module_& module) {
  py::class_<CudaFunction>(module, "CudaFunction")
      .def(py::init<int32_t, const std::string&, const std::string&, uint32_t, uint32_t>(),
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
