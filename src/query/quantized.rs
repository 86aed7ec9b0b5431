//! Scalar quantization: a byte for each component of a vector, to rule out rows of an exact search.
//!
//! Scanning vectors is bound by memory, and their codes are a quarter of the size. A code gives
//! bounds on the true distance, so only rows that can be among the nearest need to be measured, and
//! the result is that of measuring all.

use arrow::array::{Array, AsArray, FixedSizeListArray};
use arrow::datatypes::Float32Type;
use lance_linalg::distance::DistanceType;
use lance_linalg::distance::dot_u8::dot_u8;

/// Beyond this the dot product of two codes could overflow.
const MAX_DIMENSIONS: usize = 1 << 16;
/// Outside of this range of lengths, arithmetic in `f32` may overflow or lose all precision.
const SAFE_NORMS: std::ops::Range<f64> = 1e-9..1e9;

pub struct QuantizedVectors {
    dimensions: usize,
    codes: Vec<u8>,
    /// `None` for a vector whose distances have no bounds.
    scales: Vec<Option<Scale>>,
}

/// A component is about `least + step * code`.
#[derive(Clone, Copy)]
struct Scale {
    least: f64,
    step: f64,
    sum_of_codes: f64,
    /// The length of the vector, and of its difference from what its code stands for.
    norm: f64,
    error: f64,
}

impl QuantizedVectors {
    pub fn new(vectors: &FixedSizeListArray) -> Option<Self> {
        let values = vectors.values().as_primitive_opt::<Float32Type>()?.values();
        let dimensions = usize::try_from(vectors.value_length()).ok();
        let dimensions = dimensions.filter(|it| (1..=MAX_DIMENSIONS).contains(it))?;
        let mut codes = vec![0; values.len()];
        let pairs = values.chunks(dimensions).zip(codes.chunks_mut(dimensions)).enumerate();
        let scale =
            |(row, (vector, code))| quantize(vector, code).filter(|_| vectors.is_valid(row));
        let scales = pairs.map(scale).collect();
        Some(Self { dimensions, codes, scales })
    }

    pub fn bytes(&self) -> usize {
        self.codes.len() + size_of_val(self.scales.as_slice())
    }

    /// Those of `rows`, each an index and a label, that can be among the `k` nearest to `query`.
    pub fn candidates<T>(
        &self,
        query: &[f32],
        metric: DistanceType,
        k: usize,
        rows: impl Iterator<Item = (usize, T)>,
    ) -> Vec<(usize, T)> {
        let mut query_code = vec![0; self.dimensions];
        let query = quantize(query, &mut query_code);
        let bounds = |index: usize| {
            let scale = self.scales.get(index)?.as_ref()?;
            let code = self.codes.get(index * self.dimensions..)?.get(..self.dimensions)?;
            self.bounds(metric, query.as_ref()?, scale, dot_u8(&query_code, code))
        };
        // The `k` lowest upper bounds so far, in order. No row beyond the last of them can win.
        let mut lowest = vec![f64::INFINITY; k];
        let reach = |lowest: &[f64]| lowest.last().copied().unwrap_or(f64::NEG_INFINITY);
        let mut found = Vec::new();
        for row in rows {
            let (lower, upper) = bounds(row.0).unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
            if lower <= reach(&lowest) {
                lowest.insert(lowest.partition_point(|it| *it <= upper), upper);
                lowest.pop();
                found.push((lower, row));
            }
        }
        found.into_iter().filter(|it| it.0 <= reach(&lowest)).map(|it| it.1).collect()
    }

    /// Bounds on the distance that Lance computes for two vectors, from the product of their codes.
    fn bounds(&self, metric: DistanceType, a: &Scale, b: &Scale, codes: u32) -> Option<(f64, f64)> {
        let dimensions = f64::from(u32::try_from(self.dimensions).ok()?);
        let dot = a.least * (b.least * dimensions + b.step * b.sum_of_codes)
            + a.step * (b.least * a.sum_of_codes + b.step * f64::from(codes));
        // By the Cauchy-Schwarz inequality.
        let error = (a.norm + a.error) * b.error + a.error * b.norm;
        let (distance, error, magnitude) = match metric {
            DistanceType::L2 => {
                let squares = a.norm * a.norm + b.norm * b.norm;
                (squares - 2.0 * dot, 2.0 * error, 2.0 * squares)
            }
            DistanceType::Dot => (1.0 - dot, error, 1.0 + a.norm * b.norm),
            DistanceType::Cosine => {
                let inverse = (a.norm * b.norm).recip();
                (1.0 - dot * inverse, error * inverse, 2.0)
            }
            DistanceType::Hamming => return None,
        };
        let rounding = magnitude * (dimensions + 8.0) * f64::from(f32::EPSILON);
        Some((distance - error - rounding, distance + error + rounding))
    }
}

fn quantize(vector: &[f32], code: &mut [u8]) -> Option<Scale> {
    let least = f64::from(vector.iter().copied().reduce(f32::min)?);
    let greatest = f64::from(vector.iter().copied().reduce(f32::max)?);
    let step = (greatest - least) / f64::from(u8::MAX);
    let per_step = step.recip();
    let (mut sum_of_codes, mut squares, mut errors) = (0.0, 0.0, 0.0);
    for (value, code) in vector.iter().map(|value| f64::from(*value)).zip(code) {
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
        let nearest = ((value - least) * per_step + 0.5) as u8;
        *code = nearest;
        sum_of_codes += f64::from(nearest);
        squares += value * value;
        errors += (value - least - step * f64::from(nearest)).powi(2);
    }
    let norm = f64::sqrt(squares);
    let scale = Scale { least, step, sum_of_codes, norm, error: f64::sqrt(errors) };
    SAFE_NORMS.contains(&norm).then_some(scale)
}

#[cfg(test)]
mod tests {
    use arrow::array::Float32Array;
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    const METRICS: [DistanceType; 3] = [DistanceType::L2, DistanceType::Cosine, DistanceType::Dot];

    fn array(vectors: &[Vec<f32>]) -> FixedSizeListArray {
        let rows = vectors.iter().map(|it| Some(it.iter().copied().map(Some)));
        let width = vectors[0].len().try_into().unwrap();
        FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, width)
    }

    fn candidates(
        vectors: &[Vec<f32>],
        query: &[f32],
        metric: DistanceType,
        k: usize,
    ) -> Vec<usize> {
        let quantized = QuantizedVectors::new(&array(vectors)).unwrap();
        let rows = (0..vectors.len()).map(|index| (index, ()));
        quantized.candidates(query, metric, k, rows).into_iter().map(|it| it.0).collect()
    }

    #[test]
    fn no_row_is_ruled_out_that_is_as_near_as_the_last_of_the_nearest() {
        let mut rng = SmallRng::seed_from_u64(3);
        for round in 0..600 {
            let dimensions = *[1, 2, 7, 16, 33].choose(&mut rng).unwrap();
            let size = *[1e-25, 1e-8, 1e-3, 1.0, 1e4, 1e19].choose(&mut rng).unwrap();
            let spread = *[1e-7, 1e-3, 1.0].choose(&mut rng).unwrap();
            let centre: Vec<f32> = (0..dimensions).map(|_| rng.random_range(-1.0..1.0)).collect();
            let mut vector = || -> Vec<f32> {
                if rng.random_bool(0.05) {
                    return vec![
                        *[0.0, size, f32::NAN, f32::MAX].choose(&mut rng).unwrap();
                        dimensions
                    ];
                }
                centre.iter().map(|it| (it + spread * rng.random_range(-1.0..1.0)) * size).collect()
            };
            let vectors: Vec<_> = (0..100).map(|_| vector()).collect();
            let query = vector();
            let (metric, k) = (METRICS[round % 3], 1 + round % 7);

            let measure = metric.arrow_batch_func();
            let distances = measure(&Float32Array::from(query.clone()), &array(&vectors)).unwrap();
            let mut sorted: Vec<_> = distances.values().iter().filter(|it| !it.is_nan()).collect();
            sorted.sort_by(|a, b| a.total_cmp(b));
            let reach = sorted.get(k - 1).map_or(f32::INFINITY, |it| **it);
            let kept = candidates(&vectors, &query, metric, k);
            for (index, distance) in distances.values().iter().enumerate() {
                let is_out = distance.is_nan() || *distance > reach;
                assert!(is_out || kept.contains(&index), "round {round}, row {index}");
            }
        }
    }

    #[test]
    fn most_rows_are_ruled_out() {
        let mut rng = SmallRng::seed_from_u64(4);
        let mut vector = || (0..64).map(|_| rng.random_range(-1.0..1.0)).collect::<Vec<f32>>();
        let vectors: Vec<_> = (0..1000).map(|_| vector()).collect();
        for metric in METRICS {
            assert!(candidates(&vectors, &vector(), metric, 10).len() < 40);
        }
    }
}
