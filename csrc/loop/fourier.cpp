// Fourier transforms on the CPU with plans that last. ATen plans each call anew, which takes many
// times as long as a short transform. The library is the MKL within torch, where it has one.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <cmath>
#include <map>
#include <memory>
#include <vector>

namespace tensorarray::loop {
namespace {

// Torch ships none of MKL's headers. These numbers are part of its interface.
enum Dfti {
  kForwardScale = 4,
  kBackwardScale = 5,
  kTransformCount = 7,
  kHalfStorage = 10,
  kPlacement = 11,
  kInputStrides = 12,
  kOutputStrides = 13,
  kInputDistance = 14,
  kOutputDistance = 15,
  kComplexDomain = 32,
  kRealDomain = 33,
  kAsComplexNumbers = 39,
  kNotInPlace = 44,
};

template <typename Function>
Function* from_mkl(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

struct Mkl {
  using Create = long(void**, int, long, const long*);
  using Compute = long(void*, void*, ...);

  Create* create_single = from_mkl<Create>("DftiCreateDescriptor_s_md");
  Create* create_double = from_mkl<Create>("DftiCreateDescriptor_d_md");
  long (*set)(void*, int, ...) = from_mkl<long(void*, int, ...)>("DftiSetValue");
  long (*commit)(void*) = from_mkl<long(void*)>("DftiCommitDescriptor");
  long (*free)(void**) = from_mkl<long(void**)>("DftiFreeDescriptor");
  Compute* forward = from_mkl<Compute>("DftiComputeForward");
  Compute* backward = from_mkl<Compute>("DftiComputeBackward");
};

const Mkl& mkl() {
  static const Mkl functions;
  return functions;
}

bool has_fourier_plans() {
  const Mkl& m = mkl();
  return m.create_single && m.create_double && m.set && m.commit && m.free && m.forward &&
         m.backward;
}

void check_mkl(long status) {
  TORCH_CHECK(status == 0, "a Fourier transform failed with MKL's code ", status);
}

// Says how the last `rank` dimensions of a contiguous tensor lie.
void set_layout(void* plan, const at::Tensor& tensor, int64_t rank, Dfti strides, Dfti distance) {
  std::vector<long> steps(rank + 1);  // The first is an offset.
  long size = 1;
  for (int64_t k = rank; k > 0; --k) {
    steps[k] = size;
    size *= tensor.size(k - 1 - rank);
  }
  check_mkl(mkl().set(plan, strides, steps.data()));
  check_mkl(mkl().set(plan, distance, size));
  check_mkl(mkl().set(plan, kTransformCount, static_cast<long>(tensor.numel() / size)));
}

std::shared_ptr<void> new_plan(const at::Tensor& x, const at::Tensor& out, int64_t rank,
                               int64_t normalization, bool is_forward) {
  const at::Tensor& signal = out.is_complex() ? x : out;
  const at::IntArrayRef sizes = signal.sizes().slice(signal.dim() - rank);
  const std::vector<long> lengths(sizes.begin(), sizes.end());
  const bool is_double = c10::toRealValueType(x.scalar_type()) == at::kDouble;
  void* handle = nullptr;
  check_mkl((is_double ? mkl().create_double : mkl().create_single)(
      &handle, signal.is_complex() ? kComplexDomain : kRealDomain, rank, lengths.data()));
  const std::shared_ptr<void> plan(handle, [](void* own) { mkl().free(&own); });
  check_mkl(mkl().set(handle, kPlacement, kNotInPlace));
  if (!signal.is_complex()) {
    check_mkl(mkl().set(handle, kHalfStorage, kAsComplexNumbers));
  }
  set_layout(handle, x, rank, kInputStrides, kInputDistance);
  set_layout(handle, out, rank, kOutputStrides, kOutputDistance);
  // ATen's modes divide by nothing, by the root of the length, and by the length.
  const double scale = std::pow(c10::multiply_integers(sizes), -0.5 * normalization);
  check_mkl(mkl().set(handle, is_forward ? kForwardScale : kBackwardScale, scale));
  check_mkl(mkl().commit(handle));
  return plan;
}

// A real signal's spectrum mirrors itself in the first column, and in the last one of an even
// length. ATen drops what breaks that symmetry, where MKL would give other numbers for several
// dimensions.
template <typename Complex>
void make_symmetric(const at::Tensor& spectrum, int64_t rank, int64_t length) {
  const int64_t columns = spectrum.size(-1), rows = spectrum.size(-2);
  const int64_t planes = rank == 3 ? spectrum.size(-3) : 1;
  Complex* first = spectrum.mutable_data_ptr<Complex>();
  for (Complex* end = first + spectrum.numel(); first < end; first += planes * rows * columns) {
    for (int64_t row = 0; row < planes * rows; ++row) {
      const int64_t mirror = (planes - row / rows) % planes * rows + (rows - row % rows) % rows;
      for (const int64_t column : {int64_t{0}, length % 2 == 0 ? length / 2 : 0}) {
        Complex &a = first[row * columns + column], &b = first[mirror * columns + column];
        a = (a + std::conj(b)) / Complex(2);
        b = std::conj(a);
      }
    }
  }
}

// Over the last `rank` dimensions of contiguous tensors. If one is real, the other is one-sided.
void fourier_transform(const at::Tensor& x, const at::Tensor& out, int64_t rank,
                       int64_t normalization, bool is_forward) {
  constexpr size_t kMostPlans = 32;
  thread_local std::map<std::vector<int64_t>, std::shared_ptr<void>> plans;
  std::vector<int64_t> key{static_cast<int64_t>(x.scalar_type()),
                           static_cast<int64_t>(out.scalar_type()),
                           out.size(-1),
                           rank,
                           normalization,
                           is_forward,
                           at::get_num_threads()};
  key.insert(key.end(), x.sizes().begin(), x.sizes().end());
  auto found = plans.find(key);
  if (found == plans.end()) {
    if (plans.size() == kMostPlans) {
      plans.clear();
    }
    found = plans.emplace(key, new_plan(x, out, rank, normalization, is_forward)).first;
  }
  // On its way to reals, MKL may overwrite its input.
  const at::Tensor input = out.is_complex() ? x : x.clone();
  if (!out.is_complex() && rank > 1) {
    const bool is_double = out.scalar_type() == at::kDouble;
    (is_double ? make_symmetric<c10::complex<double>>
               : make_symmetric<c10::complex<float>>)(input, rank, out.size(-1));
  }
  check_mkl((is_forward ? mkl().forward : mkl().backward)(
      found->second.get(), const_cast<void*>(input.const_data_ptr()), out.mutable_data_ptr()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_tensorarray_internal, library) {
  library.def("has_fourier_plans() -> bool", &has_fourier_plans);
  library.def(
      "fourier_transform(Tensor x, Tensor(a!) out, int rank, int normalization, bool is_forward)"
      " -> ()",
      &fourier_transform);
}

}  // namespace tensorarray::loop
