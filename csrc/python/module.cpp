#include "python.h"

PYBIND11_MODULE(_C, module) {
  pycompile::bind_tensors(module);
  pycompile::bind_guards(module);
  pycompile::bind_frame_hook(module);
  pycompile::bind_cuda(module);
  pycompile::bind_plans(module);
  pycompile::bind_appends(module);
}
