/* Runs an exported model for each request on its standard input: `server FOLDER THREADS INPUTS OUTPUTS`.
   A request is the inputs. An answer is the seconds that the run took, and then the outputs.
   A tensor is its struct, whose pointer means nothing, and then its data. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static size_t bytes_of(const pycompile_tensor* tensor) {
  static const size_t element_bytes[] = {0, 4, 8, 2, 2, 1, 2, 4, 8, 1, 1};
  size_t bytes = element_bytes[tensor->dtype];
  for (int dim = 0; dim < tensor->rank; ++dim) bytes *= tensor->sizes[dim];
  return bytes;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int fail(void) {
  fprintf(stderr, "%s\n", pycompile_last_error());
  return 1;
}

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const int input_count = atoi(arguments[3]), output_count = atoi(arguments[4]);
  pycompile_tensor inputs[input_count], outputs[output_count];
  pycompile_model* model = pycompile_create(arguments[1], atoi(arguments[2]));
  if (!model) return fail();
  for (;;) {
    for (pycompile_tensor* input = inputs; input < inputs + input_count; ++input) {
      if (fread(input, sizeof *input, 1, stdin) != 1) return pycompile_destroy(model), 0;
      input->data = aligned_alloc(64, bytes_of(input) / 64 * 64 + 64);
      if (fread(input->data, 1, bytes_of(input), stdin) != bytes_of(input)) return 2;
    }
    double seconds = -now();
    if (pycompile_run(model, inputs, input_count, outputs, output_count)) return fail();
    seconds += now();
    fwrite(&seconds, sizeof seconds, 1, stdout);
    for (pycompile_tensor* output = outputs; output < outputs + output_count; ++output) {
      fwrite(output, sizeof *output, 1, stdout);
      fwrite(output->data, 1, bytes_of(output), stdout);
      free(output->data);
    }
    fflush(stdout);
    for (int at = 0; at < input_count; ++at) free(inputs[at].data);
  }
}
