// Scores one batch with the portable.pt of deploy.py, linked to libtorch alone: serve MODEL < BATCH
//
// The batch is three lines of numbers: the dense features, the ids, and the bag lengths.
#include <ATen/ops/tensor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <iterator>
#include <sstream>

template <typename T>
at::Tensor read_line() {
  std::string line;
  std::getline(std::cin, line);
  std::istringstream numbers(line);
  return at::tensor(std::vector<T>(std::istream_iterator<T>(numbers), {}));
}

int main(int count, char** arguments) {
  if (count != 2) return std::cerr << "usage: serve MODEL < BATCH\n", 2;
  const c10::InferenceMode inference;
  torch::jit::Module model = torch::jit::load(arguments[1]);
  const at::Tensor dense = read_line<float>().view({-1, 4}), ids = read_line<int64_t>(), lengths = read_line<int64_t>();
  const at::Tensor scores = model.forward({dense, ids, lengths}).toTensor();
  std::cout.precision(9);
  for (int64_t row = 0; row < scores.size(0); ++row) std::cout << scores[row].item<float>() << '\n';
}
