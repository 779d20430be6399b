#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "array/element_spec.h"
#include "array/ledger.h"
#include "array/lock.h"
#include "array/storage.h"

namespace tensorarray {

class BlockStorage;
class GradientTap;
class SlotStorage;
struct Block;
struct Selection;

struct Options {
  std::optional<at::ScalarType> dtype;
  c10::IValue size = 0;
  bool dynamic_size = false;
  bool clear_after_read = true;
  std::optional<std::vector<int64_t>> element_shape;
  bool identical_element_shapes = false;
  std::string name;
  std::optional<at::Device> device;
  bool overwrite = false;
  bool contiguous = false;
};

// TensorFlow's TensorArray. docs/reference/api.md describes each operation.
//
// - The ledger and the element spec hold the rules; the storage holds the values.
// - An operation checks, then has the storage do the work, then records. So one that fails has
//   changed nothing.
// - A public method locks once. Private methods expect the lock to be held. A forward array may
//   lock its gradient arrays, never the reverse.
// - Autograd graphs never own an array, so an array and its elements form no cycle.
//
// An index is an int or an integer tensor, and a list of them may also be a tensor.
class TensorArray final : public torch::CustomClassHolder {
 public:
  using Handle = c10::intrusive_ptr<TensorArray>;

  explicit TensorArray(Options options);
  // The constructor as TorchScript and Python call it.
  static Handle create(std::optional<at::ScalarType> dtype, c10::IValue size, bool dynamic_size,
                       bool clear_after_read, std::optional<std::vector<int64_t>> element_shape,
                       bool identical_element_shapes, std::string name,
                       std::optional<at::Device> device, bool overwrite, bool contiguous);

  // TensorFlow's operations.
  void write(const c10::IValue& index, const at::Tensor& value);
  at::Tensor read(const c10::IValue& index);
  at::Tensor read_as(const c10::IValue& index, std::optional<at::ScalarType> dtype);
  void scatter(const c10::IValue& indices, const at::Tensor& value);
  at::Tensor gather(const c10::IValue& indices);
  void unstack(const at::Tensor& value, int64_t dim = 0);
  at::Tensor stack(int64_t dim = 0);
  void split(const at::Tensor& value, const c10::IValue& lengths);
  at::Tensor concat();
  std::tuple<at::Tensor, at::Tensor> concat_with_lengths();
  int64_t size();
  void close();

  // The array as a Python list. These reads never clear.
  int64_t length();
  void append(const at::Tensor& value);
  at::Tensor get(const c10::IValue& index);
  void set(const c10::IValue& index, const at::Tensor& value);
  at::Tensor slice(const c10::IValue& start, const c10::IValue& stop);
  std::tuple<at::Tensor, at::Tensor> jagged_parts();

  // For contiguous arrays, in unlocated.cpp.
  at::Tensor read_rows(const c10::IValue& index);
  void write_rows(const c10::IValue& index, const at::Tensor& value,
                  const std::optional<at::Tensor>& mask);
  at::Tensor lengths();

  // In masked.cpp. A mask is a bool, or a bool tensor with one element. None is true.
  void write_if(const c10::IValue& index, const at::Tensor& value, const c10::IValue& mask);
  void append_if(const at::Tensor& value, const c10::IValue& mask);

  // For rolled loops, in carried.cpp. They hold any array as the tensors of a Block.
  //
  // At most `count` slots from the start, without the effects of a read. Those that it leaves out
  // below `count` are empty. While there is no element, the values are [slots, 0].
  std::tuple<at::Tensor, at::Tensor, at::Tensor> leading_slots(int64_t count);
  // Takes such slots as a loop has left them. An array that can grow does so to hold them.
  void assign(const at::Tensor& values, const at::Tensor& cells, const at::Tensor& lengths);

  // TensorArrayGrad, in gradients.cpp.
  Handle grad(const std::string& source);
  Handle grad_with_shape(const std::string& source, const c10::IValue& shape);
  void retain_grad(const std::string& source);

  Handle to(at::Device device);
  Handle detach();

  // The saved form, in saved_state.cpp.
  c10::IValue save();
  static Handle load(const c10::IValue& state);

  std::optional<at::ScalarType> dtype();
  std::optional<at::Device> device();
  std::optional<std::vector<int64_t>> element_shape();
  std::string name() const { return name_; }
  bool closed();
  std::string repr();

  // Runs when the last owner goes. The destructor would wait for the weak references of taps.
  void release_resources() override;

  // The array's one Python object, if it has one. Not owned, and guarded by the GIL.
  void* python_object = nullptr;

 private:
  friend class GradientTap;
  friend class Inspector;
  class Operation;

  // Saved arrays hold these numbers.
  enum class Role : uint8_t {
    Snapshot = 0,  // From grad(): it knows the slots written before that call.
    Widened = 1,   // From grad_with_shape().
    Retained = 2,  // From retain_grad(): it follows later writes too.
  };
  struct GradientArray {
    Handle array;
    Role role;
  };

  Access tensorflow_read() const { return clear_after_read_ ? Access::ReadAndClear : Access::Read; }
  bool is_gradient() const { return ledger_.rewrite() == Rewrite::Sum; }
  SlotStorage& slot_storage();
  BlockStorage& block_storage(const Call& call);
  void refit_block(const Call& call, const ElementSpec& spec);
  int64_t current_length(const Call& call);
  ElementSpec admitted_rows(const Call& call, int64_t count, const at::Tensor& rows) const;

  int64_t from_end(const Call& call, int64_t index);
  void write_one(const Call& call, const c10::IValue& index, bool counts_back,
                 const at::Tensor& value);
  at::Tensor read_one(const Call& call, Access access, const c10::IValue& index, bool counts_back);
  void write_slot(const Call& call, int64_t slot, const at::Tensor& value);
  void write_stacked(const Call& call, at::IntArrayRef slots, const at::Tensor& rows);
  void commit_write(at::IntArrayRef slots, ElementSpec spec);
  at::Tensor read_slot(const Call& call, Access access, int64_t slot);
  at::Tensor read_stacked(const Call& call, Access access, at::IntArrayRef slots, int64_t dim,
                          bool as_view);
  std::tuple<at::Tensor, std::vector<int64_t>> read_concatenated(const Call& call, Access access,
                                                                 int64_t count);
  Handle converted(const Call& call, const Storage::Convert& convert,
                   std::optional<at::Device> device);

  // `index` as an int64 vector if it can stay on the GPU, else undefined. Writes give `value`.
  at::Tensor index_on_device(const Call& call, const c10::IValue& index, bool is_list,
                             const at::Tensor& value = {});
  // `spec` has admitted the type of `values`.
  void write_unlocated(const Call& call, const Selection& selection, const at::Tensor& values,
                       ElementSpec spec);
  at::Tensor read_unlocated(const Call& call, Access access, const Selection& selection);

  // Writes nothing, but checks the value and learns from it as a write would.
  void skip_write(const Call& call, const at::Tensor& value);
  // Returns whether the mask could stay on its GPU. Without an index, it appends.
  bool write_if_on_device(const Call& call, const c10::IValue* index, const at::Tensor& value,
                          const c10::IValue& mask);

  // The shape that all elements have, if there are any. Raises if they differ.
  std::optional<at::IntArrayRef> common_shape(const Call& call);
  void assign_to_slots(const Block& block);

  static Handle parse_state(const c10::IValue& state, bool is_nested);

  GradientArray& gradient_array(const Call& call, const std::string& source,
                                at::IntArrayRef leading_shape);
  void describe_slots_to(TensorArray& gradient, at::IntArrayRef slots,
                         at::IntArrayRef leading_shape = {});
  bool should_tap(const at::Tensor& result);
  void receive_gradients(at::IntArrayRef slots, at::TensorList gradients);

  const std::string name_;
  const bool clear_after_read_;
  const bool contiguous_;

  Mutex mutex_;
  ElementSpec spec_;
  Ledger ledger_;
  std::unique_ptr<Storage> storage_;  // Null once closed.

  std::map<std::string, GradientArray> gradients_;
  std::shared_ptr<GradientTap> tap_;  // Set by retain_grad.
  bool made_untapped_read_ = false;
  bool made_tapped_read_ = false;
};

// Holds the array's lock for one public call.
class TensorArray::Operation : public Call {
 public:
  enum Requirement { kOpen, kOpenOrClosed };
  Operation(TensorArray& array, const char* operation, Requirement requirement = kOpen);

 private:
  std::unique_lock<Mutex> lock_;
};

}  // namespace tensorarray
