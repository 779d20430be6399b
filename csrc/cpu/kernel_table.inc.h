// The kernels by name. After the colon come the types of the result and of each operand: f for
// float32, and b for bool.

#include "cpu/math.inc.h"
// The loops come second, because they use those functions.
#include "cpu/elementwise.inc.h"
#include "cpu/matmul.inc.h"

using F = float;
using B = bool;

constexpr std::pair<std::string_view, Kernel> kKernels[] = {
    {"copy:ff", map<identity, F, F>},
    {"copy:fb", map<identity, F, B>},
    {"copy:bb", map<identity, B, B>},
    {"neg:ff", map<neg, F, F>},
    {"abs:ff", map<abs, F, F>},
    {"sign:ff", map<sign, F, F>},
    {"sqrt:ff", map<sqrt, F, F>},
    {"rsqrt:ff", map<rsqrt, F, F>},
    {"exp:ff", map<exp, F, F>},
    {"expm1:ff", map<expm1, F, F>},
    {"log:ff", map<log, F, F>},
    {"log1p:ff", map<log1p, F, F>},
    {"tanh:ff", map<tanh, F, F>},
    {"sigmoid:ff", map<sigmoid, F, F>},
    {"erf:ff", map<erf, F, F>},
    {"sin:ff", map<sin, F, F>},
    {"cos:ff", map<cos, F, F>},
    {"add:fff", map<add, F, F, F>},
    {"sub:fff", map<sub, F, F, F>},
    {"mul:fff", map<mul, F, F, F>},
    {"mul:ffb", map<mul, F, F, B>},
    {"div:fff", map<div, F, F, F>},
    {"maximum:fff", map<maximum, F, F, F>},
    {"minimum:fff", map<minimum, F, F, F>},
    {"maximum:bbb", map<maximum, B, B, B>},
    {"minimum:bbb", map<minimum, B, B, B>},
    {"lt:bff", map<lt, B, F, F>},
    {"le:bff", map<le, B, F, F>},
    {"eq:bff", map<eq, B, F, F>},
    {"ne:bff", map<ne, B, F, F>},
    {"where:fbff", map<where, F, B, F, F>},
    {"tanh_backward:fff", map<tanh_backward, F, F, F>},
    {"sigmoid_backward:fff", map<sigmoid_backward, F, F, F>},
    {"threshold_backward:ffff", map<threshold_backward, F, F, F, F>},
    {"accumulate:ff", accumulate},
    {"sum:ff", reduce_rows<add, true>},
    {"amax:ff", reduce_rows<maximum, false>},
    {"sum_columns:ff", reduce_columns<add, true>},
    {"amax_columns:ff", reduce_columns<maximum, false>},
    {"matmul:fff", matmul},
    {"matmul:ffff", matmul},
};
