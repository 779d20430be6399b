#pragma once

// Modes in which work must go through the dispatcher, because something is watching it.

#include <ATen/TracerMode.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace tensorarray {

// Whether operations are being recorded into a graph, or run on fake tensors.
inline bool is_tracing() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::impl::TorchDispatchModeKey;
  return at::tracer::impl::is_dispatch_enabled() ||
         (Modes::any_modes_set() && (Modes::get_mode(Key::FAKE) || Modes::get_mode(Key::PROXY)));
}

inline bool is_transformed_or_traced() {
  return at::tracer::impl::is_dispatch_enabled() ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

inline bool has_tangent(const at::Tensor& value) {
  return value._fw_grad(/*level=*/0).defined();
}

}  // namespace tensorarray
