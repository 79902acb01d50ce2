// How an AOTInductor package runs the programs that it carries. It needs no database, compiler or Python.
#include <fstream>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace tuner {
namespace {

void check(int status) {
  if (status) throw std::runtime_error(std::string("a tuned kernel of this package failed: ") + tuner_error(status));
}

// A chain's stages, as in chain.h, for every size of its range. A stage names its programs by their indices.
struct Table {
  const char* stages;
  const int32_t* offsets;
  TunerPackaged* programs;

  void run(int64_t point, std::initializer_list<AtenTensorHandle> tensors, int32_t gpu) const {
    if (offsets[point] < 0) throw std::runtime_error("this package has no kernel for these sizes");
    const TunerStage* stage = reinterpret_cast<const TunerStage*>(stages + offsets[point]);
    TunerProgram* opened[stage->call_count];
    for (int64_t i = 0; i < stage->call_count; i++)
      check(tuner_packaged_program(&programs[tuner_program_words(stage)[i]], gpu, &opened[i]));
    void *addresses[tensors.size()], **address = addresses;
    for (AtenTensorHandle tensor : tensors) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, address++));
    check(tuner_run_stage(stage, opened, addresses, gpu));
  }
};

// Takes the names that Linux gives the instructions.
bool require_instructions(const std::string& made_for, std::initializer_list<std::string> names) {
  std::ifstream info("/proc/cpuinfo");
  std::string line, lacking;
  while (std::getline(info, line) && line.rfind("flags", 0) && line.rfind("Features", 0)) {}
  for (const std::string& name : names)
    if ((line + " ").find(" " + name + " ") == std::string::npos) lacking += " " + name;
  if (!lacking.empty()) throw std::runtime_error("this package was tuned for " + made_for + ", and this processor lacks" + lacking);
  return true;
}

std::string text_of(const int64_t* numbers, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; i++) text += (i ? ", " : "") + std::to_string(numbers[i]);
  return "(" + text + ")";
}

void require_range(const char* what, int64_t size, int64_t least, int64_t most) {
  if (least <= size && size <= most) return;
  const std::string range = std::to_string(least) + (most == INT64_MAX ? " or more" : " to " + std::to_string(most));
  const char* advice = size == 1 && least == 2 ? "; for a size of 1, export it with a named Dim whose min is 1" : "";
  throw std::runtime_error("this package takes " + range + " for " + what + ", not " + std::to_string(size) + advice);
}

void require(bool holds, const char* condition) {
  if (!holds) throw std::runtime_error(std::string("this package was exported for inputs with ") + condition);
}

// The stride of a dimension of size 1 does not count.
void require_layout(const char* name, AtenTensorHandle tensor, int32_t dtype, const char* dtype_name, int32_t device_type,
                    const char* device_name, std::vector<int64_t> shape, std::vector<int64_t> strides) {
  int64_t rank, *given_shape, *given_strides;
  int32_t given_dtype, given_device_type;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &given_shape));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &given_strides));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &given_dtype));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &given_device_type));
  const auto refuse = [name](const std::string& wanted) {
    throw std::runtime_error(std::string("this package takes ") + name + " " + wanted);
  };
  if (given_device_type != device_type) refuse(std::string("on the device ") + device_name);
  if (given_dtype != dtype) refuse(std::string("of the type ") + dtype_name);
  if (shape != std::vector<int64_t>(given_shape, given_shape + rank))
    refuse("with the shape " + text_of(shape.data(), shape.size()) + ", not " + text_of(given_shape, rank));
  for (int64_t i = 0; i < rank; i++)
    if (shape[i] > 1 && strides[i] != given_strides[i])
      refuse("with the strides " + text_of(strides.data(), rank) + ", not " + text_of(given_strides, rank) +
             "; pass a copy that is laid out as the example was");
}

}  // namespace
}  // namespace tuner
