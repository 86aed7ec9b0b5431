//! A seeded mutation fuzzer for the tests named `fuzz_…`. `make fuzz` runs many more iterations.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const PIECES: [&str; 36] = [
    "$",
    ".",
    "..",
    "=",
    "/",
    "\\",
    "%",
    "%24",
    "%ff",
    "+",
    "*",
    "'",
    "\"",
    "`",
    "(",
    ")",
    ",",
    " ",
    "\n",
    "\0",
    "-",
    "0",
    "1",
    "9999999999999999999",
    "null",
    "v1",
    "v4294967296",
    "é",
    "𝄞",
    "\u{feff}",
    " AS ",
    "col0",
    "{",
    "}",
    "e9",
    "A",
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Gives `target` the samples, then mutations of them and of earlier mutations.
pub fn run(samples: &[&str], target: impl Fn(&str)) {
    let seed = setting("PENNON_SEED", 0);
    let mut rng = SmallRng::seed_from_u64(seed);
    let check = |text: &str| {
        assert!(catch_unwind(AssertUnwindSafe(|| target(text))).is_ok(), "seed {seed}: {text:?}");
    };
    for sample in samples {
        check(sample);
    }
    let mut text: Vec<char> = Vec::new();
    for _ in 0..setting("PENNON_FUZZ_RUNS", 2000) {
        let sample: Vec<char> = samples.choose(&mut rng).unwrap().chars().collect();
        if rng.random_bool(0.4) || text.len() > 2048 {
            text.clone_from(&sample);
        }
        let start = rng.random_range(0..=text.len());
        let end = (start + rng.random_range(0..4)).min(text.len());
        let new: Vec<char> = match rng.random_range(0..5) {
            0 => Vec::new(),
            1 => vec![rng.random_range(' '..='~')],
            2 => sample[rng.random_range(0..=sample.len())..].to_vec(),
            3 => text[start..end].repeat(rng.random_range(2..200)),
            _ => PIECES.choose(&mut rng).unwrap().chars().collect(),
        };
        text.splice(start..end, new);
        check(&text.iter().collect::<String>());
    }
}
