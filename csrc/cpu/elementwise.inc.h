// Loops that apply a function of vectors to matrices of any width.

template <typename T, bool kBroadcasts>
struct Row {
  const T* data;
  int64_t stride;

  Vector at(int64_t column) const {
    return kBroadcasts && stride == 0 ? splat(*data) : load(data + column);
  }
};

template <auto kFunction, typename Out, typename... Rows>
[[gnu::flatten]] inline void map_row(Out* out, int64_t columns, Rows... in) {
  if (columns < kLanes) {
    return store_part(out, kFunction(load_part(in.data, in.stride, columns)...), columns);
  }
  int64_t at = 0;
  for (; at + 2 * kLanes <= columns; at += 2 * kLanes) {  // Two at once hide each other's latency.
    const Vector first = kFunction(in.at(at)...);
    const Vector second = kFunction(in.at(at + kLanes)...);
    store(out + at, first);
    store(out + at + kLanes, second);
  }
  for (; at < columns; at += kLanes) {
    at = std::min(at, columns - kLanes);  // The last vector overlaps the one before.
    store(out + at, kFunction(in.at(at)...));
  }
}

template <auto kFunction, bool kBroadcasts, typename Out, typename... In, size_t... k>
[[gnu::flatten]] inline void map_rows(const KernelArguments call, std::index_sequence<k...>) {
  for (int64_t row = 0; row < call.rows; ++row) {
    map_row<kFunction>(row_of<Out>(call.operands[0], row), call.columns,
                       Row<In, kBroadcasts>{row_of<In>(call.operands[k + 1], row),
                                            call.operands[k + 1].column_stride}...);
  }
}

// Makes one long row of the first `count` operands, if that describes the same elements.
inline void flatten(KernelArguments& call, int count) {
  for (int k = 0; k < count; ++k) {
    const Matrix& matrix = call.operands[k];
    if (call.columns == 1 ? matrix.row_stride > 1
                          : matrix.row_stride != call.columns * matrix.column_stride) {
      return;
    }
  }
  for (int k = 0; k < count && call.columns == 1; ++k) {
    call.operands[k].column_stride = call.operands[k].row_stride;
  }
  call.columns *= std::exchange(call.rows, 1);
}

template <auto kFunction, typename Out, typename... In>
void map(const KernelArguments& given) {
  KernelArguments call = given;
  flatten(call, 1 + sizeof...(In));
  bool broadcasts = false;
  for (size_t k = 1; k <= sizeof...(In); ++k) {
    broadcasts |= call.operands[k].column_stride == 0;
  }
  if (broadcasts) {
    map_rows<kFunction, true, Out, In...>(call, std::index_sequence_for<In...>());
  } else {
    map_rows<kFunction, false, Out, In...>(call, std::index_sequence_for<In...>());
  }
}

// result += operands[1], which has a column stride of 1.
void accumulate(const KernelArguments& given) {
  KernelArguments call = given;  // A local copy cannot alias the sums.
  if (call.columns > 1) {
    flatten(call, 2);
  }
  for (int64_t row = 0; row < call.rows; ++row) {
    float* sum = row_of<float>(call.operands[0], row);
    const float* addend = row_of<float>(call.operands[1], row);
    int64_t at = 0;
    for (; at + kLanes <= call.columns; at += kLanes) {
      store(sum + at, load(sum + at) + load(addend + at));
    }
    for (; at < call.columns; ++at) {
      sum[at] += addend[at];
    }
  }
}

// Combines each row of operands[1], which has a column stride of 1, into one number.
template <auto kCombine, bool kStartsAtZero>
void reduce_rows(const KernelArguments& call) {
  // Partial results over blocks keep the rounding error of a long sum small.
  constexpr int64_t kBlock = 64 * kLanes;
  const Vector start = splat(kStartsAtZero ? 0 : -kInfinity);
  const int64_t whole = call.inner / kLanes * kLanes;
  const int left = call.inner - whole;
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* in = row_of<float>(call.operands[1], row);
    Vector total = first_lanes(left) ? load_part(in + whole, 1, left) : start;
    for (int64_t block = 0; block < whole; block += kBlock) {
      Vector partial = start;
      for (int64_t at = block; at < std::min(block + kBlock, whole); at += kLanes) {
        partial = kCombine(partial, load(in + at));
      }
      total = kCombine(total, partial);
    }
    *row_of<float>(call.operands[0], row) = combine_lanes<kCombine>(kCombine(start, total));
  }
}

// The same for each column. The result is one row.
template <auto kCombine, bool kStartsAtZero>
void reduce_columns(const KernelArguments& given) {
  const KernelArguments call = given;
  const int64_t count = std::min<int64_t>(call.columns, kLanes);
  for (int64_t at = 0; at < call.columns; at += kLanes) {
    at = std::min(at, call.columns - count);
    Vector total = splat(kStartsAtZero ? 0 : -kInfinity);
    for (int64_t row = 0; row < call.rows; ++row) {
      const float* in = row_of<float>(call.operands[1], row) + at;
      total = kCombine(total, count == kLanes ? load(in) : load_part(in, 1, count));
    }
    float* out = row_of<float>(call.operands[0], 0) + at;
    count == kLanes ? store(out, total) : store_part(out, total, count);
  }
}
