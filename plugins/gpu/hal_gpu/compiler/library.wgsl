// Functions that generated shaders call. Each shader gets only those that it needs.
//
// WGSL lets exp, log, pow, sin and their kin be coarse, and division and sqrt be a few ULP off. It
// lets a driver rearrange arithmetic, and assume that nothing is NaN or infinite, as Metal does.
// These are built from arithmetic and bits, so they are good to a few ULP on any adapter.
// Polynomials are Taylor series, or least-squares fits at Chebyshev nodes where it says so.

// The driver cannot know that `launch.zero` is 0, so it can assume nothing about these results.
fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits ^ launch.zero);
}

fn to_bits(x: f32) -> u32 {
  return bitcast<u32>(x) ^ launch.zero;
}

// The identity. A driver cannot reassociate arithmetic across it.
fn apply_barrier(x: f32) -> f32 {
  return bitcast<f32>(to_bits(x));
}

fn infinity() -> f32 {
  return from_bits(0x7f800000u);
}

fn not_a_number() -> f32 {
  return from_bits(0x7fc00000u);
}

fn is_nan(x: f32) -> bool {
  return (to_bits(x) & 0x7fffffffu) > 0x7f800000u;
}

fn is_infinite(x: f32) -> bool {
  return (to_bits(x) & 0x7fffffffu) == 0x7f800000u;
}

fn is_finite(x: f32) -> bool {
  return (to_bits(x) & 0x7fffffffu) < 0x7f800000u;
}

fn copy_sign(magnitude: f32, like: f32) -> f32 {
  let sign_bit = bitcast<u32>(like) & 0x80000000u;
  return bitcast<f32>((bitcast<u32>(magnitude) & 0x7fffffffu) | sign_bit);
}

// `y`, unless `x` is NaN.
fn propagate_nan(x: f32, y: f32) -> f32 {
  return select(y, x, is_nan(x));
}

// An integer that sorts as `x` does, with NaN above all numbers.
fn compute_sort_key(x: f32) -> i32 {
  let size = bitcast<i32>(to_bits(x) & 0x7fffffffu);
  return select(select(size, -size, to_bits(x) >= 0x80000000u), 0x7fffffff, is_nan(x));
}

// The upper 12 bits of the significand. Products of two such parts are exact.
fn get_high_bits(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u);
}

// a - q * b, where these two are within a few ULP. WGSL's fma may round twice, so it cannot serve.
fn compute_residual(a: f32, q: f32, b: f32) -> f32 {
  let q_low = apply_barrier(q - get_high_bits(q));
  let b_low = apply_barrier(b - get_high_bits(b));
  var residual = apply_barrier(a - get_high_bits(q) * get_high_bits(b));
  residual = apply_barrier(residual - get_high_bits(q) * b_low);
  residual = apply_barrier(residual - q_low * get_high_bits(b));
  return apply_barrier(residual - q_low * b_low);
}

// The quotient q of a and b, with its error taken out, unless that would overflow or underflow.
fn refine_quotient(q: f32, a: f32, b: f32, factor: f32) -> f32 {
  let refined = q + factor * compute_residual(a, q, b) / b;
  return select(q, refined, is_finite(refined) & (min(abs(a), abs(b)) > 1e-24));
}

// a / b to the nearest float. A GPU multiplies by 1 / b, which makes 41 / 41 less than 1.
fn divide_exactly(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 8e37);  // or 1 / b would be subnormal
  let dividend = apply_barrier(a * scale);
  let divisor = apply_barrier(b * scale);
  return refine_quotient(apply_barrier(dividend / divisor), dividend, divisor, 1.0);
}

fn compute_sqrt(x: f32) -> f32 {
  let root = apply_barrier(sqrt(x));
  return refine_quotient(root, x, root, 0.5);
}

// To the nearest float16, ties to even.
fn round_to_float16(x: f32) -> f32 {
  let bits = bitcast<u32>(x) & 0x7fffffffu;
  let normal = bitcast<f32>((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
  let tiny = round(abs(x) * 16777216.0) / 16777216.0;
  let size = select(normal, tiny, bits < 0x38800000u);
  return propagate_nan(x, copy_sign(select(size, infinity(), bits >= 0x477ff000u), x));
}

// x * 2^n for n in -252..254. Two steps, since one factor could overflow.
fn scale_by_power_of_two(x: f32, n: i32) -> f32 {
  let first = n >> 1u;
  let partly = bitcast<f32>(bitcast<i32>(x) + (first << 23u));
  return partly * bitcast<f32>((n - first + 127) << 23u);
}

// exp(r) - 1 for |r| < 0.36.
fn expm1_near_zero(r: f32) -> f32 {
  var p = 1.0 / 5040.0;
  p = p * r + 1.0 / 720.0;
  p = p * r + 1.0 / 120.0;
  p = p * r + 1.0 / 24.0;
  p = p * r + 1.0 / 6.0;
  p = p * r + 0.5;
  return p * (r * r) + r;
}

fn compute_exp(x: f32) -> f32 {
  let clamped = clamp(x, -110.0, 90.0);
  let n = round(clamped * 1.44269504);
  let r = apply_barrier(clamped - n * 0.693359375) + n * 2.12194440e-4;
  return propagate_nan(x, scale_by_power_of_two(1.0 + expm1_near_zero(r), i32(n)));
}

fn compute_expm1(x: f32) -> f32 {
  return select(compute_exp(x) - 1.0, expm1_near_zero(x), abs(x) < 0.35);
}

// log((1 + s) / (1 - s)) for |s| < 0.18.
fn log_ratio(s: f32) -> f32 {
  let z = s * s;
  var p = 2.0 / 9.0;
  p = p * z + 2.0 / 7.0;
  p = p * z + 2.0 / 5.0;
  p = p * z + 2.0 / 3.0;
  return p * z * s + 2.0 * s;
}

// (e, log(m)), where the positive x is m * 2^e and m is within a factor of sqrt(2) of 1.
fn log_parts(x: f32) -> vec2f {
  let tiny = bitcast<u32>(x) < 0x00800000u;
  let bits = bitcast<i32>(select(x, f32(bitcast<u32>(x)), tiny));
  let e = (bits - 0x3f3504f3) >> 23u;
  let m = bitcast<f32>(bits - (e << 23u));
  return vec2f(f32(e - select(0, 149, tiny)), log_ratio((m - 1.0) / (m + 1.0)));
}

fn compute_log(x: f32) -> f32 {
  let parts = log_parts(x);
  var y = select(parts.x * 0.693147181 + parts.y, x, is_infinite(x));
  y = select(y, not_a_number(), bitcast<u32>(x) > 0x80000000u);
  return propagate_nan(x, select(y, -infinity(), (bitcast<u32>(x) << 1u) == 0u));
}

fn compute_log1p(x: f32) -> f32 {
  return select(compute_log(1.0 + x), log_ratio(x / (2.0 + x)), abs(x) < 0.29);
}

fn compute_pow(x: f32, y: f32) -> f32 {
  let size = abs(x);
  let parts = log_parts(size);
  // The exponent y * e is split in two exact products, so that its size costs no precision.
  let clamped = clamp(y, -1e30, 1e30);
  let coarse = apply_barrier(get_high_bits(clamped) * parts.x);
  let fine = apply_barrier(clamped - get_high_bits(clamped)) * parts.x + clamped * parts.y * 1.44269504;
  let n = round(coarse + fine);
  let r = clamp(apply_barrier(coarse - n) + fine, -0.52, 0.52) * 0.693147181;
  var result = scale_by_power_of_two(1.0 + expm1_near_zero(r), i32(clamp(n, -160.0, 130.0)));
  let extreme = select(0.0, infinity(), (size > 1.0) == (y > 0.0));
  result = select(result, extreme, size == 0.0 || is_infinite(x));
  let whole = floor(y) == y;
  result = select(result, copy_sign(result, x), whole && floor(y * 0.5) != y * 0.5);
  result = select(result, not_a_number(), x < 0.0 && !whole && !is_infinite(x));
  return select(propagate_nan(x, propagate_nan(y, result)), 1.0, y == 0.0 || x == 1.0);
}

fn compute_sigmoid(x: f32) -> f32 {
  let e = compute_exp(-abs(x));
  return select(e, 1.0, x >= 0.0) / (1.0 + e);
}

fn compute_softplus(x: f32) -> f32 {
  return max(x, 0.0) + compute_log1p(compute_exp(-abs(x)));
}

fn compute_tanh(x: f32) -> f32 {
  let e = compute_expm1(-2.0 * abs(x));
  return copy_sign(e / (e + 2.0), x);
}

fn compute_cosh(x: f32) -> f32 {
  let root = compute_exp(0.5 * abs(x));
  return apply_barrier(0.5 * root) * root + 0.5 * compute_exp(-abs(x));
}

fn compute_sinh(x: f32) -> f32 {
  let e = compute_expm1(abs(x));
  return copy_sign(select(0.5 * (e + e / (e + 1.0)), compute_cosh(x), abs(x) > 10.0), x);
}

fn compute_asinh(x: f32) -> f32 {
  let a = abs(x);
  let near = compute_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
  return copy_sign(select(near, compute_log(a) + 0.693147181, a > 1e6), x);
}

fn compute_acosh(x: f32) -> f32 {
  let near = compute_log1p((x - 1.0) + sqrt((x - 1.0) * (x + 1.0)));
  return select(select(near, compute_log(x) + 0.693147181, x > 1e6), not_a_number(), x < 1.0);
}

fn compute_atanh(x: f32) -> f32 {
  let y = copy_sign(0.5 * compute_log1p(2.0 * abs(x) / (1.0 - abs(x))), x);
  return select(y, not_a_number(), abs(x) > 1.0);
}

// erfc(x) for x >= 0. The fit is of erfc(x) exp(x^2) / t.
fn erfc_positive(x: f32) -> f32 {
  let a = min(x, 10.5);
  let t = 2.0 / (2.0 + a);
  let u = t - 0.5;
  var p = 0.0161138212;
  p = p * u - 0.0701505885;
  p = p * u + 0.0454348204;
  p = p * u + 0.0980297517;
  p = p * u - 0.102870965;
  p = p * u - 0.172078485;
  p = p * u + 0.145740137;
  p = p * u + 0.55894456;
  p = p * u + 0.687160971;
  p = p * u + 0.510791351;
  return p * t * compute_exp(-a * a);
}

// Below 1 the fit is of erf(x) / x.
fn compute_erf(x: f32) -> f32 {
  let z = x * x;
  var p = 7.88249708e-05;
  p = p * z - 0.000801885498;
  p = p * z + 0.00518931194;
  p = p * z - 0.0268543288;
  p = p * z + 0.112835975;
  p = p * z - 0.376126269;
  p = p * z + 1.12837917;
  return propagate_nan(x, select(copy_sign(1.0 - erfc_positive(abs(x)), x), p * x, z < 1.0));
}

fn compute_gelu(x: f32) -> f32 {
  let tail = 0.5 * erfc_positive(abs(x) * 0.707106781);
  return x * select(1.0 - tail, tail, x < 0.0);
}

// x * 2 / pi modulo 4, in steps of 2^-30, for x above 1 (Payne and Hanek's reduction). Bits of
// 2 / pi that are further left than the 56 used here would add only multiples of 4.
fn reduce_large_angle(x: f32) -> u32 {
  var two_by_pi = array(
    0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
  );
  let whole = (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
  let bit_offset = (bitcast<u32>(x) >> 23u) - 120u;
  let word = bit_offset / 32u;
  let shift = bit_offset % 32u;
  let high = (two_by_pi[word] << shift) | ((two_by_pi[word + 1u] >> 1u) >> (31u - shift));
  let low = (two_by_pi[word + 1u] << shift) | ((two_by_pi[word + 2u] >> 1u) >> (31u - shift));
  var turns = whole * high;
  turns += (whole * (low >> 24u)) >> 8u;
  turns += (whole * ((low >> 16u) & 0xffu)) >> 16u;
  return turns + ((whole * ((low >> 8u) & 0xffu)) >> 24u);
}

// sin(x + quarters * pi / 2).
fn sin_shifted(x: f32, quarters: i32) -> f32 {
  let n = round(x * 0.636619772);
  var quadrant = i32(n);
  var r = apply_barrier(x - n * 1.5703125);
  r = apply_barrier(r - n * 4.837512969970703125e-4);
  r = apply_barrier(r - n * 7.54978995489188e-8);
  if abs(x) > 8192.0 {  // where those products are no longer exact
    let turns = bitcast<i32>(reduce_large_angle(abs(x))) * select(1, -1, x < 0.0);
    quadrant = (turns + 0x20000000) >> 30u;
    r = f32(turns - (quadrant << 30u)) * 1.46291808e-9;
  }
  let z = r * r;
  let odd = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
  let even = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z / 40320.0)));
  quadrant += quarters;
  let y = select(odd, even, (quadrant & 1) == 1);
  return select(not_a_number(), select(y, -y, (quadrant & 2) == 2), is_finite(x));
}

fn compute_sin(x: f32) -> f32 {
  return sin_shifted(x, 0);
}

fn compute_cos(x: f32) -> f32 {
  return sin_shifted(x, 1);
}

// The fit is of atan(t) / t, for t up to 1.
fn compute_atan(x: f32) -> f32 {
  let large = abs(x) > 1.0;
  let t = select(abs(x), 1.0 / abs(x), large);
  let z = t * t;
  var p = -0.00174370115;
  p = p * z + 0.0106807195;
  p = p * z - 0.030717509;
  p = p * z + 0.0574635579;
  p = p * z - 0.0837206395;
  p = p * z + 0.10940199;
  p = p * z - 0.142615737;
  p = p * z + 0.199982306;
  p = p * z - 0.333332823;
  let y = p * z * t + t;
  return copy_sign(select(y, 1.57079633 - y, large), x);
}

fn compute_asin(x: f32) -> f32 {
  return compute_atan(x / sqrt((1.0 - x) * (1.0 + x)));
}

fn compute_acos(x: f32) -> f32 {
  return 2.0 * compute_atan(sqrt((1.0 - x) / (1.0 + x)));
}
