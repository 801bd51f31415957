// int64 as vec2u(low word, high word), for adapters that have no such type.

fn add_int64(a: vec2u, b: vec2u) -> vec2u {
  let low = a.x + b.x;
  return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn negate_int64(a: vec2u) -> vec2u {
  return add_int64(~a, vec2u(1u, 0u));
}

fn multiply_int64(a: vec2u, b: vec2u) -> vec2u {
  let x = vec2u(a.x & 0xffffu, a.x >> 16u);
  let y = vec2u(b.x & 0xffffu, b.x >> 16u);
  let middle = x.y * y.x + ((x.x * y.x) >> 16u);
  let carry = (middle >> 16u) + ((x.x * y.y + (middle & 0xffffu)) >> 16u);
  return vec2u(a.x * b.x, x.y * y.y + carry + a.x * b.y + a.y * b.x);
}

fn is_less_int64(a: vec2u, b: vec2u) -> bool {
  return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}

fn convert_i32_to_int64(x: i32) -> vec2u {
  return bitcast<vec2u>(vec2i(x, x >> 31u));
}

fn min_int64(a: vec2u, b: vec2u) -> vec2u {
  return select(a, b, is_less_int64(b, a));
}

fn max_int64(a: vec2u, b: vec2u) -> vec2u {
  return select(a, b, is_less_int64(a, b));
}

fn abs_int64(a: vec2u) -> vec2u {
  return select(a, negate_int64(a), bitcast<i32>(a.y) < 0);
}

fn subtract_int64(a: vec2u, b: vec2u) -> vec2u {
  return add_int64(a, negate_int64(b));
}

fn convert_f32_to_int64(x: f32) -> vec2u {
  let high = floor(abs(x) * 0x1p-32f);
  let size = vec2u(u32(abs(x) - high * 0x1p32f), u32(high));
  return select(size, negate_int64(size), x < 0.0);
}

// The top 32 bits are converted, with the last of them set if any below is, so it rounds once.
fn convert_int64_to_f32(a: vec2u) -> f32 {
  let negative = bitcast<i32>(a.y) < 0;
  let size = select(a, negate_int64(a), negative);
  let leading_zeros = countLeadingZeros(size.y);
  let top = (size.y << leading_zeros) | ((size.x >> 1u) >> (31u - leading_zeros)) | u32((size.x << leading_zeros) != 0u);
  let result = select(f32(top) * bitcast<f32>((159u - leading_zeros) << 23u), f32(size.x), size.y == 0u);
  return select(result, -result, negative);
}
