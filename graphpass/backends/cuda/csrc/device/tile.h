/* A tile is the elements that one thread holds at a time, in parts of one or more lanes. */
#pragma once

#include "launch.h"
#include "primitives.h"

struct gp_small {
  typedef unsigned index;
  typedef gp_small_space space;
  typedef gp_small_operand operand;

  static GP_DEVICE index divide(index n, const gp_small_axis &by) {
    return (__umulhi(n, by.multiplier) + n) >> by.shift;
  }

  /* The axes are padded to a fixed number, so all operands share one chain of divisions. */
  static GP_DEVICE index row_offset(const space &in, const operand &of, index row) {
    index offset = 0;
    GP_UNROLLED(i, GP_SMALL_RANK - 2) {
      const index rest = divide(row, in.axes[i + 1]);
      offset += (row - rest * in.axes[i + 1].size) * of.strides[i + 1];
      row = rest;
    }
    return offset + row * of.strides[GP_SMALL_RANK - 1];
  }
};

struct gp_wide {
  typedef unsigned long long index;
  typedef gp_wide_space space;
  typedef gp_wide_operand operand;

  static GP_DEVICE index divide(index n, const gp_wide_axis &by) {
    return (__umul64hi(n, by.multiplier) + n) >> by.shift;
  }

  static GP_DEVICE index row_offset(const space &in, const operand &of, index row) {
    index offset = 0;
    int axis = 1;
#pragma unroll 1
    for (; axis + 1 < (int)in.rank; axis++) {
      const index rest = divide(row, in.axes[axis]);
      offset += (row - rest * in.axes[axis].size) * of.strides[axis];
      row = rest;
    }
    return offset + row * of.strides[axis];
  }
};

constexpr int gp_access_bytes(int bytes) {
  return bytes < GP_WIDEST_ACCESS ? bytes : GP_WIDEST_ACCESS;
}

/* Its alignment lets the widest instructions read and write it. */
template <class Item, int Lanes>
struct alignas(gp_access_bytes(sizeof(Item) * Lanes)) gp_vector {
  Item items[Lanes];

  static GP_DEVICE gp_vector read_if(bool is_wanted, const char *address) {
    constexpr int step = alignof(gp_vector), steps = sizeof(gp_vector) / step;
    gp_words<step> read[steps];
    GP_UNROLLED(n, steps) read[n] = gp_read_if<step>(is_wanted, address + n * step);
    gp_vector vector;
    memcpy(&vector, read, sizeof vector);
    return vector;
  }
};

/* The parts of a tile lie in one row, or each in a row of its own. */
template <class Width, int Lanes, int Parts, int Rows>
struct gp_tile {
  typedef typename Width::index index;
  enum { lanes = Lanes, parts = Parts, size = Lanes * Parts };

  const typename Width::space &space;
  const typename Width::operand *operands;
  /* A part that lies outside the sweep has the place of one inside, and is only never stored. */
  index rows[Rows], columns[Parts];
  bool is_inside[Parts];

  GP_DEVICE void locate(int k, char **addresses) const {
    index offsets[Rows];
    GP_UNROLLED(row, Rows) offsets[row] = Width::row_offset(space, operands[k], rows[row]);
    GP_UNROLLED(part, Parts)
      addresses[part] =
          operands[k].data + (offsets[part % Rows] + columns[part] * operands[k].strides[0]);
  }

  /* A vector of an operand is either dense, or one item repeated. */
  template <class Element>
  GP_DEVICE void load(int k, typename Element::value *values) const {
    typedef typename Element::item item;
    typedef gp_vector<item, Lanes> vector;
    const bool is_dense = Lanes > 1 && operands[k].strides[0];
    char *addresses[Parts];
    locate(k, addresses);
    GP_UNROLLED(part, Parts) {
      const auto one = gp_vector<item, 1>::read_if(!is_dense && operands[k].data, addresses[part]);
      const vector all = Lanes > 1 ? vector::read_if(is_dense, addresses[part]) : vector{};
      GP_UNROLLED(lane, Lanes)
        values[part * Lanes + lane] = Element::widen(is_dense ? all.items[lane] : one.items[0]);
    }
  }

  template <class Element>
  GP_DEVICE void store(int k, const typename Element::value *values) const {
    typedef gp_vector<typename Element::item, Lanes> vector;
    char *addresses[Parts];
    locate(k, addresses);
    GP_UNROLLED(part, Parts) {
      vector all;
      GP_UNROLLED(lane, Lanes) all.items[lane] = Element::to_item(values[part * Lanes + lane]);
      if (is_inside[part] && operands[k].data) *(vector *)addresses[part] = all;
    }
  }

  /* The first element of the row. */
  GP_DEVICE gp_tile<Width, 1, 1, 1> head() const {
    return {space, operands, {rows[0]}, {0}, {true}};
  }
};

/* Generated code is made of these. A register that varies is an array, with an element `i`. */
#define GP_LOAD(element, name, k)              \
  gp_element_##element::value name[tile.size]; \
  tile.template load<gp_element_##element>(k, name)

#define GP_LET(type, name, expression) \
  gp_##type name[tile.size];           \
  GP_UNROLLED(i, tile.size) name[i] = expression

#define GP_STORE(element, k, expression)                   \
  do {                                                     \
    gp_element_##element::value results[tile.size];        \
    GP_UNROLLED(i, tile.size) results[i] = expression;     \
    tile.template store<gp_element_##element>(k, results); \
  } while (0)

/* An entry point takes the space of a sweep, and its loads and stores. */
template <class Width, int Count>
struct gp_operands {
  typename Width::operand of[Count];
};

/* Without the bound of one block, ptxas spills a few registers to make room for another. */
#define GP_ENTRY(kernel, variant, threads, Width, ...)                                            \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                        \
      kernel##_##variant(const __grid_constant__ Width::space space,                              \
                         const __grid_constant__ gp_operands<Width, kernel::operands> operands) { \
    __VA_ARGS__({space, operands.of});                                                            \
  }
